//! Moves a tensor between any two layouts of ranges in one all-to-all: each rank sends each other
//! the block where its share meets that rank's new share.

use candle_core::{Shape, Tensor};
use std::collections::HashMap;

use super::spec::Spec;
use crate::comm::Communicator;
use crate::error::Result;
use crate::local::copy::join;
use crate::local::device::zeros;
use crate::local::rows::Rows;
use crate::sharding::{Block, Sharding, grid, overlap};

/// This rank's share under `to`, from its share under `from`.
///
/// Both meshes have the same ranks, and `comm` has all that hold a part of the new share.
/// Scattered and partial axes must be the same in both.
pub(super) fn move_blocks(
    comm: &Communicator,
    share: &Tensor,
    from: &Spec,
    to: &Spec,
) -> Result<Tensor> {
    let (sources, targets) = (coordinates(comm, from), coordinates(comm, to));
    let (me, nothing) = (comm.rank(), zeros(0, share.dtype(), share.device())?);
    let at = |spec: &Spec, coordinate: &[usize]| block(spec.dims(), spec.sharding(), coordinate);
    let (held, wanted) = (at(from, &sources[me]), at(to, &targets[me]));
    let mut parts = vec![nothing; comm.size()];
    let mut shapes = vec![Shape::from(0); comm.size()];
    // Of all replicas, a rank trades with those that are in its own place on the replicated axes.
    let unsplit = |axis: &usize| from.axes()[*axis].sharded().is_none();
    let trades = |peer: &usize| {
        (0..sources[me].len()).filter(unsplit).all(|axis| sources[*peer][axis] == sources[me][axis])
    };
    for peer in (0..comm.size()).filter(trades) {
        parts[peer] = cut(share, &held, &at(to, &targets[peer]))?;
        shapes[peer] = meeting(&at(from, &sources[peer]), &wanted);
    }
    let received = comm.all_to_all_into(&parts, &shapes)?;
    if to.local_shape().elem_count() == 0 {
        return zeros(to.local_shape(), share.dtype(), share.device());
    }
    let pieces = sources
        .iter()
        .map(Vec::as_slice)
        .zip(received)
        .filter(|(_, piece)| piece.elem_count() > 0)
        .collect();
    join_blocks(from.sharding(), pieces)
}

/// The part of a share, which is the block `held`, that lies in another block.
pub(super) fn cut(share: &Tensor, held: &Block, wanted: &Block) -> Result<Tensor> {
    wanted.iter().zip(held).enumerate().try_fold(share.clone(), |part, (dim, (wanted, held))| {
        Rows::Range(overlap(wanted, held)).select(&part, dim)
    })
}

/// The shape of what two blocks have in common.
pub(super) fn meeting(one: &Block, other: &Block) -> Shape {
    one.iter().zip(other).map(|(one, other)| overlap(one, other).len()).collect::<Vec<_>>().into()
}

/// Joins one or more pieces, each cut from the share at a coordinate under the sharding `from`.
pub(super) fn join_blocks(from: &Sharding, mut pieces: Vec<(&[usize], Tensor)>) -> Result<Tensor> {
    pieces.sort_by_key(|&(coordinate, _)| coordinate);
    // The pieces form a grid, which is joined from its fastest axis to its slowest.
    for (axis, along) in from.axes().iter().enumerate().rev() {
        let Some((dim, _)) = along.sharded() else { continue };
        let join_line = |line: &[(&'_ [usize], Tensor)]| {
            join(&line.iter().map(|(_, piece)| piece.clone()).collect::<Vec<_>>(), dim)
        };
        let lines = pieces.chunk_by(|(a, _), (b, _)| a[..axis] == b[..axis]);
        pieces = lines.map(|line| Ok((line[0].0, join_line(line)?))).collect::<Result<_>>()?;
    }
    Ok(pieces.swap_remove(0).1)
}

/// Where each rank of the communicator sits in a spec's mesh.
fn coordinates(comm: &Communicator, spec: &Spec) -> Vec<Vec<usize>> {
    let cells: HashMap<usize, usize> = spec.mesh().ranks().iter().copied().zip(0..).collect();
    comm.members().iter().map(|rank| grid::coordinate(cells[rank], spec.mesh().shape())).collect()
}

pub(super) fn block(dims: &[usize], sharding: &Sharding, coordinate: &[usize]) -> Block {
    let mut block: Block = dims.iter().map(|&len| 0..len).collect();
    for (along, &part) in sharding.axes().iter().zip(coordinate) {
        if let Some((dim, split)) = along.sharded() {
            block[dim] = split.span(part);
        }
    }
    block
}
