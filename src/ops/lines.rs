//! Gives each rank whole lines of a sharded dim, for ops that mix all of a line.

use candle_core::{Shape, Tensor};

use crate::comm::Communicator;
use crate::error::Result;
use crate::local::copy::join;
use crate::local::dims::with_len;
use crate::local::rows::Rows;
use crate::sharding::Split;

/// Turns lines that are split along one of their first two dims into lines split along the other.
pub(super) fn transpose(
    comm: &Communicator,
    x: &Tensor,
    (dim, from): (usize, &Split),
    to: &Split,
) -> Result<Tensor> {
    let parts = (0..comm.size()).map(|rank| Rows::Range(to.span(rank)).select(x, 1 - dim));
    let mine = with_len(x.dims(), 1 - dim, to.share(comm.rank()));
    let shapes: Vec<Shape> =
        from.shares().into_iter().map(|len| with_len(&mine, dim, len).into()).collect();
    join(&comm.all_to_all_into(&parts.collect::<Result<Vec<_>>>()?, &shapes)?, dim)
}
