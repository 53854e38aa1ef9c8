//! Moves a tensor between any two layouts of ranges in one all-to-all: each rank sends each other
//! the block where its share meets that rank's new share.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{Shape, Tensor};

use super::spec::Spec;
use crate::comm::Communicator;
use crate::error::Result;
use crate::local::host;
use crate::local::rows::{Rows, join};
use crate::sharding::{grid, overlap};

/// A range of every dim.
type Block = Vec<Range<usize>>;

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
    let (me, nothing) = (comm.rank(), host::zeros(0, share.dtype(), share.device())?);
    let (held, wanted) = (block(from, &sources[me]), block(to, &targets[me]));
    let mut parts = vec![nothing; comm.size()];
    let mut shapes = vec![Shape::from(0); comm.size()];
    // Of all replicas, a rank trades with those that are in its own place on the replicated axes.
    let unsplit = |axis: &usize| from.axes()[*axis].sharded().is_none();
    let trades = |peer: &usize| {
        (0..sources[me].len()).filter(unsplit).all(|axis| sources[*peer][axis] == sources[me][axis])
    };
    for peer in (0..comm.size()).filter(trades) {
        let mut theirs = block(to, &targets[peer]).into_iter().zip(&held).enumerate();
        parts[peer] = theirs.try_fold(share.clone(), |part, (dim, (theirs, held))| {
            Rows::Range(overlap(&theirs, held)).select(&part, dim)
        })?;
        let lens = block(from, &sources[peer])
            .into_iter()
            .zip(&wanted)
            .map(|(theirs, wanted)| overlap(&theirs, wanted).len());
        shapes[peer] = lens.collect::<Vec<_>>().into();
    }
    let received = comm.all_to_all_into(&parts, &shapes)?;
    if to.local_shape().elem_count() == 0 {
        return host::zeros(to.local_shape(), share.dtype(), share.device());
    }
    let mut pieces: Vec<_> = sources
        .iter()
        .map(Vec::as_slice)
        .zip(received)
        .filter(|(_, piece)| piece.elem_count() > 0)
        .collect();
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

fn block(spec: &Spec, coordinate: &[usize]) -> Block {
    let mut block: Block = spec.dims().iter().map(|&len| 0..len).collect();
    for (along, &part) in spec.axes().iter().zip(coordinate) {
        if let Some((dim, split)) = along.sharded() {
            block[dim] = split.span(part);
        }
    }
    block
}
