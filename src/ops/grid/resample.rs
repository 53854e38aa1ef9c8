//! Pools and upsampling: ops whose kernel is a sparse matrix along one dim.

use std::ops::Range;

use crate::dispatch::{Backward, Op, Outputs};
use crate::error::{Result, ensure};
use crate::local::cast::widen;
use crate::local::taps::Taps;
use crate::rules::boundary::Boundary;
use crate::rules::{Fetch, follow, hull};
use crate::sharding::Split;
use crate::tensor::{ShardTensor, Spec};

/// An op that makes each row from a window of rows. `len` is always the length of the input's dim.
pub(super) trait Resample: Op + Clone {
    fn dim(&self) -> usize;

    /// The length of the result's dim.
    fn result_len(&self, len: usize) -> usize;

    /// The rows of the extended input that make a row of the result. Neither end ever falls.
    fn window(&self, len: usize, row: usize) -> Range<i64>;

    /// The weight of the `tap`-th row of a window.
    fn weight(&self, _len: usize, _row: usize, _tap: usize) -> f64 {
        1.
    }

    /// What divides each weighted sum.
    fn divisor(&self) -> f64 {
        1.
    }

    /// The row of the input with which a row of the result lies.
    fn middle(&self, len: usize, row: usize) -> i64 {
        let window = self.window(len, row);
        (window.start + window.end - 1).div_euclid(2)
    }
}

/// A resampling on tensors of one spec.
pub(super) struct Plan {
    pub input: Spec,
    pub result: Spec,
    pub fetch: Fetch,
    pub taps: Taps,
}

impl Plan {
    pub fn new<S: Resample>(op: &S, input: &Spec) -> Result<Self> {
        let (dim, len) = (op.dim(), input.dims()[op.dim()]);
        let mut sharding = input.sharding().reduced();
        if let Some(ranges) = sharding.split_of(dim).map(Split::as_ranges) {
            sharding = sharding.with_split(dim, ranges);
        }
        let input = input.with_sharding(S::NAME, sharding)?;
        let result = follow(S::NAME, &input, dim, op.result_len(len), |row| op.middle(len, row))?;
        let reach = |rows| hull(rows, |row| op.window(len, row));
        let fetch = Fetch::new(&input, &result, dim, Boundary::Replicate, reach)?;
        let taps = fetch.taps(result.span(dim).map(|row| {
            op.window(len, row).enumerate().map(move |(tap, at)| (at, op.weight(len, row, tap)))
        }))?;
        Ok(Self { input, result, fetch, taps: taps.over(op.divisor()) })
    }
}

/// The handler of a resampling that is a weighted sum.
pub(super) fn weighted_sum<S: Resample>(op: &S, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let Plan { input, result, fetch, taps } = Plan::new(op, inputs[0].spec())?;
    let rows = fetch.forward(&inputs[0].moved(&input)?.local)?;
    Ok(ShardTensor::from_share(taps.sum(&rows, op.dim())?, result)?.into())
}

/// Its gradient.
pub(super) fn gradient<S: Resample>(
    op: &S,
    backward: &Backward,
) -> Result<Vec<Option<ShardTensor>>> {
    let Plan { input, result, fetch, taps } = Plan::new(op, backward.spec(0)?)?;
    backward.transposed(op, |g| {
        let rows = taps.transposed()?.sum(&widen(&g.moved(&result)?.local)?, op.dim())?;
        ShardTensor::from_sums(&fetch.reverse(&rows)?, input)
    })
}

/// Declares a resampling that is a weighted sum as an op, whose `check` is its method `fits`.
macro_rules! linear_resample {
    ($type:ty, $name:literal) => {
        impl $crate::dispatch::Op for $type {
            const NAME: &str = $name;

            fn check(&self, inputs: &[&Spec]) -> Result<()> {
                $crate::dispatch::check_numbers($name, inputs, 1)?;
                self.fits(inputs[0])
            }

            fn gradient(
                &self,
                backward: &$crate::dispatch::Backward,
            ) -> Result<Vec<Option<ShardTensor>>> {
                super::resample::gradient(self, backward)
            }

            fn keep(&self) -> $crate::dispatch::Keep {
                $crate::dispatch::Keep::Nothing
            }
        }

        $crate::register!($crate::dispatch::Handler::new(
            "halo",
            super::resample::weighted_sum::<$type>
        ));
    };
}
pub(super) use linear_resample;

impl ShardTensor {
    pub(super) fn check_spatial(&self, op: &'static str, spatial: usize) -> Result<()> {
        let dims = self.dims();
        ensure!(
            dims.len() == 2 + spatial,
            op,
            "needs a batch, channels and {spatial} spatial dims, but got shape {dims:?}"
        );
        Ok(())
    }

    /// Applies `step` to each spatial dim with its setting, from the last to the first.
    pub(super) fn each_spatial_dim<T: Copy>(
        &self,
        op: &'static str,
        settings: &[T],
        step: impl Fn(&Self, usize, T) -> Result<Self>,
    ) -> Result<Self> {
        self.check_spatial(op, settings.len())?;
        (2..self.rank()).rev().try_fold(self.clone(), |x, dim| step(&x, dim, settings[dim - 2]))
    }
}
