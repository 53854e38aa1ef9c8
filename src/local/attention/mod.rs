//! Attention of some queries to one block of keys, without ever holding all their scores.

mod cpu;
mod cuda;
mod rules;
mod state;

use candle_core::{DType, Tensor};

pub(crate) use self::state::{Attention, Dropout, Mask, MaskKind, Running, Tokens, Upstream};
use super::binary::Binary;
use super::cast::{cast, widen};
use super::check::{FLOATS, Trial, check};
use super::copy::contiguous;
use super::cuda::Gpu;
use super::device::zeros;
use super::dims::with_len;
use super::generate::Stream;
use super::kernel::{Kernel, movable};
use super::number::accumulator;
use super::real::with_real;
use super::reduce::reduce;
use crate::error::Result;
use crate::sharding::ReduceOp;

/// Results are in `dtype`, which is that of the inputs or its accumulator.
impl Attention {
    /// Carries a softmax on over these keys. The `earlier` one is in the accumulator.
    pub fn forward(&self, earlier: Option<Running>, dtype: DType) -> Result<Running> {
        let q = &self.queries;
        if q.elem_count() == 0 {
            let rows = |width, dtype| zeros(with_len(q.dims(), 3, width), dtype, q.device());
            return Ok(Running {
                result: rows(self.values.dims()[3], dtype)?,
                statistics: rows(2, accumulator(dtype))?,
            });
        }
        Forward { block: self.clone(), earlier, dtype }.run(q.device())
    }

    /// What this block adds to the gradients of the queries, the keys and the values.
    pub fn backward(&self, upstream: &Upstream, dtype: DType) -> Result<[Tensor; 3]> {
        let none = |x: &Tensor| zeros(x.shape(), dtype, x.device());
        match self.queries.elem_count().min(self.keys.elem_count()) {
            0 => Ok([none(&self.queries)?, none(&self.keys)?, none(&self.values)?]),
            _ => Backward { block: self.clone(), upstream: upstream.clone(), dtype }
                .run(self.queries.device()),
        }
    }

    /// As the CPU takes it.
    fn packed(mut self) -> Result<Self> {
        for x in [&mut self.queries, &mut self.keys, &mut self.values] {
            *x = contiguous(&widen(x)?)?;
        }
        for mask in &mut self.masks {
            mask.values = widen(&mask.values)?;
        }
        Ok(self)
    }
}

/// Each row of a result times that of its gradient, in the accumulator.
pub(crate) fn overlap(result: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    match result.elem_count() {
        0 => zeros(with_len(result.dims(), 3, 1), accumulator(result.dtype()), result.device()),
        _ => Overlap([result.clone(), gradient.clone()]).run(result.device()),
    }
}

struct Forward {
    block: Attention,
    earlier: Option<Running>,
    dtype: DType,
}

movable!(Forward { block, earlier });

impl Kernel for Forward {
    const NAME: &str = "attention";
    type Output = Running;

    fn cpu(self) -> Result<Running> {
        let (block, earlier) = (self.block.packed()?, self.earlier.as_ref());
        let running = with_real!(self.dtype, T => cpu::forward::<T>(&block, earlier))?;
        Ok(Running { result: cast(&running.result, self.dtype)?, ..running })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Running> {
        cuda::forward(gpu, &self.block, self.earlier.as_ref(), self.dtype)
    }
}

struct Backward {
    block: Attention,
    upstream: Upstream,
    dtype: DType,
}

movable!(Backward { block, upstream });

impl Kernel for Backward {
    const NAME: &str = "attention_backward";
    type Output = [Tensor; 3];

    fn cpu(self) -> Result<[Tensor; 3]> {
        let gradient = contiguous(&widen(&self.upstream.gradient)?)?;
        let (block, upstream) = (self.block.packed()?, Upstream { gradient, ..self.upstream });
        let gradients = with_real!(self.dtype, T => cpu::backward::<T>(&block, &upstream))?;
        let [of_q, of_k, of_v] = gradients.map(|gradient| cast(&gradient, self.dtype));
        Ok([of_q?, of_k?, of_v?])
    }

    fn cuda(self, gpu: &Gpu) -> Result<[Tensor; 3]> {
        cuda::backward(gpu, &self.block, &self.upstream, self.dtype)
    }
}

struct Overlap([Tensor; 2]);

movable!(Overlap { 0 });

impl Kernel for Overlap {
    const NAME: &str = "attention_overlap";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        reduce(
            &Binary::Mul.apply(&widen(&self.0[0])?, &widen(&self.0[1])?)?,
            &[3],
            ReduceOp::Sum,
            1.,
        )
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        cuda::overlap(gpu, &self.0[0], &self.0[1])
    }
}

/// For checks: whole and ragged tiles, heads that are wider than a tile, every mask, and queries that see nothing.
fn samples(trial: &mut Trial, visit: impl Fn(&mut Trial, Attention) -> Result<()>) -> Result<()> {
    // Samples, heads of keys and their group, the two widths, and the runs of the queries and of the keys.
    let cases = [
        ([1, 1, 1, 16, 8], [0..66, 66..66], [0..70, 70..70], false),
        ([2, 2, 2, 3, 5], [2..9, 20..23], [4..7, 10..14], true),
        ([1, 1, 1, 130, 19], [3..8, 8..8], [0..0, 1..7], false),
        ([1, 1, 1, 9, 131], [0..3, 90..92], [0..40, 60..99], true),
    ];
    for (dtype, ([samples, heads, group, width, depth], queries, keys, causal)) in
        FLOATS.into_iter().flat_map(|dtype| cases.clone().map(|case| (dtype, case)))
    {
        let (tokens, all) = ([Tokens(queries), Tokens(keys)], 100);
        let [len, count] = tokens.each_ref().map(|tokens| tokens.ids().count());
        let mut mask = |kind, dims: [usize; 4]| {
            let values = if kind == MaskKind::Add {
                trial.random(&dims, dtype)?
            } else {
                trial.draw(&dims, DType::U8, |x| 2. * x)?
            };
            Result::<_>::Ok(Mask { kind, values })
        };
        let masks = match width {
            3 => {
                vec![mask(MaskKind::Add, [1, 4, len, all])?, mask(MaskKind::Hide, [2, 1, 1, all])?]
            }
            130 => vec![mask(MaskKind::Keep, [1, 1, len, all])?],
            _ => Vec::new(),
        };
        let dropout = (width == 3).then_some(Dropout {
            stream: Stream(5),
            p: 0.25,
            start: 7,
            strides: [40_000, 10_000, 100],
        });
        let queries =
            trial.random(&[samples, len, heads * group, width], dtype)?.transpose(1, 2)?;
        let both = trial.random(&[samples, heads, count, width + depth], dtype)?;
        let (keys, values) = (both.narrow(3, 0, width)?, both.narrow(3, width, depth)?);
        let scale = 0.5 / (width as f64).sqrt();
        visit(trial, Attention { queries, keys, values, tokens, causal, scale, masks, dropout })?;
    }
    Ok(())
}

check!(Forward, |trial| samples(trial, |trial, block| {
    let dtype = block.queries.dtype();
    let first =
        Attention { scale: -block.scale, ..block.clone() }.forward(None, accumulator(dtype))?;
    let second = block.forward(Some(first.clone()), dtype)?;
    for (case, Running { result, statistics }) in [("one block", first), ("a second block", second)]
    {
        trial.close_in(dtype, case, &result)?;
        trial.close(format_args!("the statistics of {case}"), &statistics)?;
    }
    Ok(())
}));

check!(Backward, |trial| samples(trial, |trial, block| {
    let dtype = block.queries.dtype();
    let Running { result, statistics } = block.forward(None, dtype)?;
    let gradient = trial.random(result.dims(), dtype)?;
    let overlap = trial.random(&with_len(result.dims(), 3, 1), accumulator(dtype))?;
    let output = if block.causal { accumulator(dtype) } else { dtype };
    let gradients = block.backward(&Upstream { gradient, statistics, overlap }, output)?;
    let mut gradients = gradients.iter().zip(["queries", "keys", "values"]);
    gradients
        .try_for_each(|(gradient, of)| trial.close_in(dtype, format_args!("of the {of}"), gradient))
}));

check!(Overlap, |trial| {
    for (dtype, width) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 5), (dtype, 133)]) {
        let (a, b) =
            (trial.random(&[2, 3, 7, width], dtype)?, trial.random(&[2, 7, 3, width], dtype)?);
        trial.close("strided", &overlap(&a, &b.transpose(1, 2)?)?)?;
    }
    Ok(())
});
