//! Attention of each query in a block of a grid to a window of keys. No scores are stored.

mod cpu;
mod geometry;

use std::ops::Range;

use candle_core::Tensor;

use self::cpu::Host;
use self::geometry::Geometry;
pub(crate) use self::geometry::Windows;
use super::cast::{cast, widen};
use super::check::{FLOATS, Trial, check};
use super::copy::{compact, contiguous, reshape};
use super::cuda::{Argument, Gpu, Grid, Team, typed};
use super::device::zeros;
use super::dims::with_len;
use super::host::view;
use super::kernel::{Kernel, movable};
use super::number::accumulator;
use super::real::with_real;
use super::rowwise::{height, width};
use crate::error::Result;

/// A block of queries, and the keys and values that they [reach](Windows::reach). All are
/// `[batch, heads, spatial dims.., width]`.
#[derive(Clone)]
pub(crate) struct Neighborhoods {
    geometry: Geometry,
    inputs: [Tensor; 3],
    scale: f64,
}
movable!(Neighborhoods { inputs });

impl Neighborhoods {
    /// `dims` has the windows along each spatial dim, and the rows of the queries.
    pub fn new(dims: &[(Windows, Range<usize>)], [q, k, v]: [&Tensor; 3]) -> Result<Self> {
        Ok(Self {
            geometry: Geometry::new(dims, q.dims()[0] * q.dims()[1]),
            inputs: [contiguous(q)?, contiguous(k)?, contiguous(v)?],
            scale: (width(q) as f64).sqrt().recip(),
        })
    }

    pub fn forward(self) -> Result<Tensor> {
        let q = self.inputs[0].clone();
        match q.elem_count() {
            0 => zeros(self.result_dims(), q.dtype(), q.device()),
            _ => Attend(self).run(q.device()),
        }
    }

    /// The gradients of the three inputs from that of the result, in the dtype in which they are summed.
    pub fn backward(self, gradient: &Tensor) -> Result<[Tensor; 3]> {
        if gradient.elem_count() > 0 {
            return Gradients { x: self, gradient: contiguous(gradient)? }.run(gradient.device());
        }
        let [q, k, v] = self.inputs.map(|x| zeros(x.shape(), accumulator(x.dtype()), x.device()));
        Ok([q?, k?, v?])
    }

    fn result_dims(&self) -> Vec<usize> {
        let [q, _, v] = &self.inputs;
        with_len(q.dims(), q.rank() - 1, width(v))
    }

    fn widened(&self) -> Result<[Tensor; 3]> {
        let [q, k, v] = self.inputs.each_ref().map(widen);
        Ok([q?, k?, v?])
    }

    /// The team that works on a part of a row, and the number of parts.
    fn teams(&self) -> (Team, usize) {
        /// A warp holds so many columns.
        const PART: usize = 128;
        let widest = width(&self.inputs[0]).max(width(&self.inputs[2]));
        (Team::for_width(widest.min(PART)), widest.div_ceil(PART))
    }

    /// The grid for the rows of an input.
    fn grid(&self, input: usize) -> Grid {
        let (team, parts) = self.teams();
        team.grid(height(&self.inputs[input]) * parts)
    }
}

impl Argument for Neighborhoods {
    fn write(&self, words: &mut Vec<u64>) -> Result<()> {
        let ((team, parts), [q, k, v]) = (self.teams(), &self.inputs);
        let fields: [&dyn Argument; _] =
            [&team, &parts, &self.geometry, q, k, v, &width(q), &width(v), &self.scale];
        fields.write(words)
    }
}

struct Attend(Neighborhoods);
movable!(Attend { 0 });

impl Kernel for Attend {
    const NAME: &str = "neighborhood";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let (x, inputs, dtype) = (&self.0, self.0.widened()?, self.0.inputs[0].dtype());
        let y = with_real!(dtype, T => Host::<T>::new(&x.geometry, &inputs, x.scale)?.forward()?);
        reshape(&cast(&y, dtype)?, &x.result_dims())
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (x, dtype) = (&self.0, self.0.inputs[0].dtype());
        let y = gpu.uninit(x.result_dims(), dtype)?;
        // SAFETY: the fields of `neighborhood` in `kernels/neighborhood.cu`.
        unsafe { gpu.launch(&typed("neighborhood", dtype), x.grid(0), &[x, &y]) }?;
        Ok(y)
    }
}

/// A pass over the queries leaves three statistics of each, with which a pass over the keys works out
/// the weights again.
struct Gradients {
    x: Neighborhoods,
    gradient: Tensor,
}
movable!(Gradients { x, gradient });

impl Kernel for Gradients {
    const NAME: &str = "neighborhood_backward";
    type Output = [Tensor; 3];

    fn cpu(self) -> Result<[Tensor; 3]> {
        let (x, inputs, gradient) = (&self.x, self.x.widened()?, widen(&self.gradient)?);
        let [q, k, v] = &inputs;
        let columns = |all: &Tensor, start, like: &Tensor| {
            reshape(&compact(&all.narrow(1, start, width(like))?)?, like.dims())
        };
        with_real!(q.dtype(), T => {
            let (host, gradient) = (Host::<T>::new(&x.geometry, &inputs, x.scale)?, view(&gradient)?);
            let (of_queries, statistics) = {
                let both = host.to_queries(&gradient)?;
                (columns(&both, 0, q)?, contiguous(&both.narrow(1, width(q), 3)?)?)
            };
            let both = host.to_keys(&gradient, &view(&statistics)?)?;
            Ok([of_queries, columns(&both, 0, k)?, columns(&both, width(k), v)?])
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<[Tensor; 3]> {
        let (Self { x, gradient }, dtype) = (&self, self.gradient.dtype());
        let [q, k, v] = x.inputs.each_ref().map(|x| gpu.uninit(x.shape(), accumulator(dtype)));
        let (q, k, v) = (q?, k?, v?);
        let statistics = gpu.uninit((height(&q), 3), q.dtype())?;
        let [first, second] =
            ["neighborhood_queries", "neighborhood_keys"].map(|name| typed(name, dtype));
        // SAFETY: the fields of those two in `kernels/neighborhood.cu`.
        unsafe {
            gpu.launch(&first, x.grid(0), &[x, gradient, &q, &statistics])?;
            gpu.launch(&second, x.grid(1), &[x, gradient, &statistics, &k, &v])?;
        }
        Ok([q, k, v])
    }
}

/// For checks: blocks at an edge and within, with even and dilated windows, and rows of two parts.
fn samples(
    trial: &mut Trial,
    visit: impl Fn(&mut Trial, Neighborhoods) -> Result<()>,
) -> Result<()> {
    let along = |len, size, dilation, queries| (Windows { len, size, dilation }, queries);
    let cases = [
        (vec![along(23, 4, 3, 0..23)], [3, 2]),
        (vec![along(9, 3, 2, 4..5), along(7, 2, 1, 2..7)], [8, 13]),
        (vec![along(3, 2, 1, 0..2), along(4, 1, 2, 1..3), along(5, 3, 1, 0..5)], [4, 4]),
        (vec![along(4, 3, 1, 1..3)], [133, 6]),
    ];
    for dtype in FLOATS {
        for (dims, [width, value_width]) in &cases {
            let queries = Vec::from_iter(dims.iter().map(|(_, rows)| rows.len()));
            let keys = Vec::from_iter(dims.iter().map(|(of, rows)| of.reach(rows.clone()).len()));
            let mut make =
                |rows: &[usize], width| trial.random(&[&[1, 2], rows, &[width]].concat(), dtype);
            let inputs =
                [make(&queries, *width)?, make(&keys, *width)?, make(&keys, *value_width)?];
            visit(trial, Neighborhoods::new(dims, inputs.each_ref())?)?;
        }
    }
    Ok(())
}

check!(Attend, |trial| samples(trial, |trial, x| trial.close("the result", &x.forward()?)));

check!(Gradients, |trial| samples(trial, |trial, x| {
    let gradient = trial.random(&x.result_dims(), x.inputs[0].dtype())?;
    let mut found = ["of queries", "of keys", "of values"].into_iter().zip(x.backward(&gradient)?);
    found.try_for_each(|(case, found)| trial.close(case, &found))
}));
