//! Running sums.

use candle_core::shape::Dim;
use candle_core::{DType, Shape, Tensor};

use crate::comm::Communicator;
use crate::dispatch::{Backward, Cast, Handler, Keep, Op, Outputs, call, check_numbers};
use crate::error::Result;
use crate::local::binary::Binary;
use crate::local::cast::widen;
use crate::local::copy::{flatten, join, pad, reshape};
use crate::local::reduce::reduce;
use crate::local::rows::{Rows, cut};
use crate::local::scan::cumsum;
use crate::register;
use crate::rules::like;
use crate::sharding::{ReduceOp, Split};
use crate::tensor::{ShardTensor, Spec};

/// The running sum along a dim.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cumsum {
    /// The dim.
    pub dim: usize,
    /// Whether the sum starts at the end.
    pub reverse: bool,
}

impl Op for Cumsum {
    const NAME: &str = "cumsum";

    fn cast(&self) -> Cast {
        Cast::Widen
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_numbers(Self::NAME, inputs, 1)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        like(inputs[0])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward
            .each(|_| call(Self { dim: self.dim, reverse: !self.reverse }, &[&backward.grad()?]))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

/// Each rank sums its own rows, and adds the totals of the ranks before it.
fn scan(&Cumsum { dim, reverse }: &Cumsum, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let x = inputs[0].reduced()?.in_order(dim)?;
    let share = widen(&x.local)?;
    let mut sums = cumsum(&share, dim, reverse)?;
    if let Some(axis) = x.sharding().axis_of(dim) {
        let total = reduce(&share, &[dim], ReduceOp::Sum, 1.)?;
        let before = sum_before(x.mesh().axis_comm(axis)?, &total, reverse)?;
        sums = Binary::Add.apply(&sums, &before.broadcast_as(sums.shape())?)?;
    }
    Ok(ShardTensor::from_sums(&sums, x.spec)?.into())
}

/// The sum of the earlier ranks' totals. Each rank scans some of their elements for all.
fn sum_before(comm: &Communicator, total: &Tensor, reverse: bool) -> Result<Tensor> {
    let (ranks, columns) = (comm.size(), Split::even(total.elem_count(), comm.size()));
    let shape = |rank| Shape::from(columns.share(rank));
    let parts = cut(&flatten(total)?, columns.offsets())?;
    let mine = join(&comm.all_to_all_into(&parts, &vec![shape(comm.rank()); ranks])?, 0)?;
    let mine = reshape(&mine, &[ranks, columns.share(comm.rank())])?;
    let sums = pad(&cumsum(&mine, 0, reverse)?, 0, [1, 1])?;
    let row = |rank| if reverse { rank + 2 } else { rank };
    let parts =
        (0..ranks).map(|rank| flatten(&Rows::Range(row(rank)..row(rank) + 1).select(&sums, 0)?));
    let shapes = Vec::from_iter((0..ranks).map(shape));
    let parts = comm.all_to_all_into(&parts.collect::<Result<Vec<_>>>()?, &shapes)?;
    reshape(&join(&parts, 0)?, total.dims())
}

register!(Handler::new("scan", scan));

impl ShardTensor {
    /// The running sum along a dim. If the dim is sharded, communicates one total for each rank.
    #[track_caller]
    pub fn cumsum(&self, dim: impl Dim) -> Result<Self> {
        call(Cumsum { dim: self.dim_index(Cumsum::NAME, dim)?, reverse: false }, &[self])
    }
}
