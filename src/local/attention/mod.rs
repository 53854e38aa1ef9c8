//! Attention of some queries to one block of keys, without ever holding all their scores.

mod composed;
mod cpu;
mod state;

use candle_core::{DType, Tensor};

use self::state::lowest;
pub(crate) use self::state::{Attention, Running, Upstream};
use super::check::{Trial, check};
use super::cuda::Gpu;
use super::device::zeros;
use super::dims::with_len;
use super::kernel::{Kernel, movable};
use super::real::with_real;
use crate::error::Result;

impl Attention<'_> {
    pub fn forward(&self) -> Result<Running> {
        let q = &self.queries;
        if self.is_idle() {
            let rows = |width| zeros(with_len(q.dims(), 3, width), q.dtype(), q.device());
            let (total, sum) = (rows(1)?, rows(self.values.dims()[3])?);
            return Ok(Running { top: lowest(&total)?, total, sum });
        }
        self.clone().run(q.device())
    }

    /// What this block adds to the gradients of the queries, the keys and the values.
    pub fn backward(&self, upstream: &Upstream) -> Result<[Tensor; 3]> {
        let none = |x: &Tensor| zeros(x.shape(), x.dtype(), x.device());
        match self.is_idle() {
            true => Ok([none(&self.queries)?, none(&self.keys)?, none(&self.values)?]),
            false => Backward(self.clone(), upstream.clone()).run(self.queries.device()),
        }
    }

    fn is_idle(&self) -> bool {
        self.queries.elem_count() == 0 || self.seen.last() == Some(&0)
    }
}

impl Kernel for Attention<'_> {
    const NAME: &'static str = "attention";
    type Output = Running;

    fn cpu(self) -> Result<Running> {
        with_real!(self.queries.dtype(), T => cpu::forward::<T>(&self))
    }

    fn cuda(self, _: &Gpu) -> Result<Running> {
        composed::forward(&self)
    }
}

struct Backward<'a>(Attention<'a>, Upstream);
movable!(Backward<'_> { 0, 1 });

impl Kernel for Backward<'_> {
    const NAME: &'static str = "attention_backward";
    type Output = [Tensor; 3];

    fn cpu(self) -> Result<[Tensor; 3]> {
        with_real!(self.0.queries.dtype(), T => cpu::backward::<T>(&self.0, &self.1))
    }

    fn cuda(self, _: &Gpu) -> Result<[Tensor; 3]> {
        composed::backward(&self.0, &self.1)
    }
}

/// For checks: more queries than fit a band, some of which see nothing.
fn samples(trial: &mut Trial, visit: impl Fn(&mut Trial, Attention) -> Result<()>) -> Result<()> {
    let seen: Vec<usize> = (0..520usize).map(|query| query.saturating_sub(5).min(9)).collect();
    [DType::F32, DType::F64].into_iter().try_for_each(|dtype| {
        let mut make = |heads, tokens, width| trial.random(&[2, heads, tokens, width], dtype);
        let (queries, keys, values) = (make(2, 520, 3)?, make(1, 9, 3)?, make(1, 9, 2)?);
        visit(trial, Attention { queries, keys, values, seen: &seen, scale: 0.7 })
    })
}

check!(Attention<'_>, |trial| samples(trial, |trial, block| {
    let Running { top, total, sum } = block.forward()?;
    [("top", top), ("total", total), ("sum", sum)]
        .iter()
        .try_for_each(|(case, x)| trial.close(case, x))
}));

check!(Backward<'_>, |trial| samples(trial, |trial, block| {
    let mut make = |width| trial.random(&[2, 2, 520, width], block.queries.dtype());
    let upstream = Upstream { gradient: make(2)?, log_total: make(1)?, overlap: make(1)? };
    let mut gradients = block.backward(&upstream)?.into_iter().zip(["queries", "keys", "values"]);
    gradients.try_for_each(|(gradient, of)| trial.close(format_args!("of the {of}"), &gradient))
}));

#[cfg(test)]
mod tests {
    use super::{Attention, Upstream, composed};
    use crate::local::assert_near;
    use crate::local::generate::sample;

    #[test]
    fn the_tiled_form_matches_the_composed_one() {
        // More queries and keys than fit a tile, and some queries that see nothing.
        let (queries, keys) = (sample(&[2, 2, 520, 3], 1), sample(&[2, 1, 450, 3], 2));
        let seen: Vec<usize> =
            (0..520usize).map(|query| query.saturating_sub(5).min(450)).collect();
        let block = Attention {
            queries,
            keys,
            values: sample(&[2, 1, 450, 2], 3),
            seen: &seen,
            scale: 0.7,
        };
        let (composed, fused) = (composed::forward(&block).unwrap(), block.forward().unwrap());
        assert_near(&composed.top, &fused.top);
        assert_near(&composed.total, &fused.total);
        assert_near(&composed.sum, &fused.sum);
        let [gradient, log_total, overlap] =
            [(2, 4), (1, 5), (1, 6)].map(|(width, seed)| sample(&[2, 2, 520, width], seed));
        let upstream = Upstream { gradient, log_total, overlap };
        let composed = composed::backward(&block, &upstream).unwrap();
        composed
            .iter()
            .zip(&block.backward(&upstream).unwrap())
            .for_each(|(a, b)| assert_near(a, b));
    }
}
