//! A tensor with some of its elements replaced.

use std::ops::{Range, RangeBounds};

use candle_core::shape::Dim;
use candle_core::{DType, Shape, Tensor};

use super::indexer::run_of;
use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call, check_count};
use crate::error::{Result, ensure};
use crate::local::copy::join;
use crate::local::rows::Rows;
use crate::register;
use crate::rules::{Pick, like};
use crate::sharding::{Along, Placement, overlap};
use crate::tensor::{ShardTensor, Spec};

/// Its first input, with its second in place of a block.
#[derive(Debug)]
#[non_exhaustive]
pub struct SliceAssign {
    /// The rows of the block along each dim.
    pub block: Vec<Range<usize>>,
}

impl Op for SliceAssign {
    const NAME: &str = "slice_assign";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(Self::NAME, inputs, 2)?;
        let (block, x, source) = (&self.block, inputs[0], inputs[1]);
        let is_within =
            |(rows, &len): (&Range<usize>, _)| rows.start <= rows.end && rows.end <= len;
        ensure!(
            block.len() == x.dims().len() && block.iter().zip(x.dims()).all(is_within),
            Self::NAME,
            "{block:?} is no block of shape {:?}",
            x.dims()
        );
        let (dims, dtype) = (Vec::from_iter(block.iter().map(Range::len)), x.dtype());
        ensure!(
            (source.dims(), source.dtype()) == (&dims, dtype),
            Self::NAME,
            "the source must be {dtype:?} {dims:?}, but is {:?} {:?}",
            source.dtype(),
            source.dims()
        );
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        like(inputs[0])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (g, block) = (backward.grad()?, &self.block);
        backward.each(|input| match input {
            0 => call(Self { block: block.clone() }, &[&g, &backward.spec(1)?.zeros()?]),
            _ => (0..)
                .zip(block)
                .try_fold(g.clone(), |g, (dim, rows)| g.narrow(dim, rows.start, rows.len())),
        })
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

fn assign(SliceAssign { block }: &SliceAssign, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let mut sharding = inputs[0].sharding().reduced().in_ranges();
    // Where only the source is split, so is the result, which spares gathering it.
    for (axis, along) in inputs[1].spec.axes().iter().enumerate() {
        if let Some((dim, _)) = along.sharded()
            && sharding.axes()[axis] == Along::REPLICATE
            && sharding.axis_of(dim).is_none()
        {
            sharding = sharding.with(axis, Along::bare(Placement::Shard(dim)));
        }
    }
    let x = inputs[0].redistribute(sharding)?;
    let rows = || block.iter().cloned().enumerate();
    let window = rows().fold(x.sharding().clone(), |all, (dim, rows)| all.window(dim, rows));
    let own = Vec::from_iter(rows().map(|(dim, rows)| overlap(&rows, &x.spec.span(dim))));
    let share = replace(&x.local, &own, &inputs[1].redistribute(window)?.local)?;
    Ok(ShardTensor::from_share(share, x.spec)?.into())
}

register!(Handler::new("join", assign));

/// `x` with `source` in place of a block along its last dims.
fn replace(x: &Tensor, block: &[Range<usize>], source: &Tensor) -> Result<Tensor> {
    let Some((rows, rest)) = block.split_first() else { return Ok(source.clone()) };
    let dim = x.rank() - block.len();
    let part = |rows| Rows::Range(rows).select(x, dim);
    let middle = replace(&part(rows.clone())?, rest, source)?;
    join(&[part(0..rows.start)?, middle, part(rows.end..x.dims()[dim])?], dim)
}

impl ShardTensor {
    /// This tensor with `source` in place of a block, which has a range for each dim. Communicates
    /// the parts of the source that are on other ranks than their place.
    #[track_caller]
    pub fn slice_assign(&self, ranges: &[impl RangeBounds<usize>], source: &Self) -> Result<Self> {
        let lens = self.dims().iter().chain(std::iter::repeat(&0));
        let block = ranges.iter().zip(lens).map(|(range, &len)| run_of(range, len)).collect();
        call(SliceAssign { block }, &[self, source])
    }

    /// This tensor with `source` in place of its rows along a dim from `start` on. Communicates as
    /// [`slice_assign`](Self::slice_assign).
    #[track_caller]
    pub fn slice_scatter(&self, source: &Self, dim: impl Dim, start: usize) -> Result<Self> {
        let dim = self.dim_index("slice_scatter", dim)?;
        let mut block = Vec::from_iter(self.dims().iter().map(|&len| 0..len));
        block[dim] = start..start.saturating_add(source.dims().get(dim).copied().unwrap_or(0));
        call(SliceAssign { block }, &[self, source])
    }

    /// [`slice_scatter`](Self::slice_scatter) along dim 0.
    #[track_caller]
    pub fn slice_scatter0(&self, source: &Self, start: usize) -> Result<Self> {
        self.slice_scatter(source, 0, start)
    }

    /// Writes each element of `source` at its index along a dim. Where indices repeat, the last
    /// wins. Communicates as [`sort_last_dim`](Self::sort_last_dim) of the indices, and as
    /// [`gather`](Self::gather).
    #[track_caller]
    pub fn scatter(&self, indices: &Self, source: &Self, dim: impl Dim) -> Result<Self> {
        const OP: &str = "scatter";
        let dim = self.dim_index(OP, dim)?;

        let shape = Pick::Element.shape(OP, self.spec(), dim, indices.spec())?;
        let dims = source.dims();
        ensure!(dims == shape.dims(), OP, "the source must have shape {shape:?}, but has {dims:?}");
        if dims[dim] == 0 {
            return Ok(self.clone());
        }
        let (targets, rows) = indices.sorted(dim, false, dims[dim])?;
        let is_final = targets.spec.positions_along(dim, DType::U32)?.eq(dims[dim] as i64 - 1)?;
        let is_last = targets.ne(&targets.roll(-1, dim)?)?.broadcast_maximum(&is_final)?;
        // For each element, one more than the row of the source that it takes, or 0.
        let none = Self::zeros(self.shape(), DType::U32, self.mesh(), self.sharding().reduced())?;
        let taken = none.scatter_add(&targets, &(rows + 1.)?.masked(&is_last)?, dim)?.reduced()?;
        taken.where_cond(&source.gather(&(taken.maximum(1)? - 1.)?, dim)?, self)
    }
}
