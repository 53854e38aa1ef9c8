//! The arithmetic of boxes in a row-major tensor.

use std::ops::Range;

use crate::error::Result;
use crate::sharding::{Along, Block, Sharding, grid};
use crate::tensor::Spec;

pub(super) fn sides(block: &Block) -> Vec<usize> {
    block.iter().map(Range::len).collect()
}

pub(super) fn volume(block: &Block) -> usize {
    block.iter().map(Range::len).product()
}

/// The sharding with no reduction pending and no lists of ids, in which each share is a block.
pub(super) fn in_blocks(sharding: &Sharding) -> Sharding {
    let as_ranges =
        |along: &Along| along.sharded().map(|(dim, split)| Along::shard(dim, split.as_ranges()));
    sharding.reduced().map(as_ranges)
}

/// The caller's share of a tensor that is [in blocks](in_blocks).
pub(super) fn my_block(spec: &Spec) -> Block {
    (0..spec.dims().len()).map(|dim| spec.span(dim)).collect()
}

/// The cells, in row-major order, of a grid whose dims are cut into these lengths.
pub(super) fn cells(cuts: &[Vec<usize>]) -> Vec<Block> {
    if cuts.iter().any(Vec::is_empty) {
        return Vec::new();
    }
    cuts.iter().fold(vec![Block::new()], |cells, lengths| {
        let mut longer = Vec::new();
        for cell in cells {
            let mut start = 0;
            for len in lengths {
                longer.push(cell.iter().cloned().chain(Some(start..start + len)).collect());
                start += len;
            }
        }
        longer
    })
}

/// Visits each run of elements that two blocks have in common, in ascending order, with its place
/// in the one, its place in the other, and its length.
pub(super) fn common_runs(
    one: &Block,
    other: &Block,
    mut visit: impl FnMut(usize, usize, usize) -> Result<()>,
) -> Result<()> {
    let common: Block =
        one.iter().zip(other).map(|(a, b)| a.start.max(b.start)..a.end.min(b.end)).collect();
    if volume(&common) == 0 {
        return Ok(());
    }
    let cut = (0..common.len()).rfind(|&dim| one[dim] != other[dim]).unwrap_or(0);
    let run: usize = common[cut..].iter().map(Range::len).product();
    let mut at: Vec<usize> = common.iter().map(|range| range.start).collect();
    loop {
        let place = |block: &Block| {
            block.iter().zip(&at).fold(0, |place, (side, at)| place * side.len() + at - side.start)
        };
        visit(place(one), place(other), run)?;
        let Some(dim) = (0..cut).rfind(|&dim| at[dim] + 1 < common[dim].end) else { return Ok(()) };
        at[dim] += 1;
        (dim + 1..cut).for_each(|dim| at[dim] = common[dim].start);
    }
}

/// Cuts a tensor, in order, into blocks of at most `most` consecutive elements.
pub(super) fn bands(dims: &[usize], most: usize) -> Vec<Block> {
    let whole: Block = dims.iter().map(|&len| 0..len).collect();
    if volume(&whole) <= most {
        return Vec::from_iter((volume(&whole) > 0).then_some(whole));
    }
    let width = |dim: usize| dims[dim + 1..].iter().product::<usize>();
    let dim = (0..dims.len()).find(|&dim| width(dim) <= most).expect("the last has width 1");
    let (rows, mut bands) = (most / width(dim), Vec::new());
    for outer in 0..dims[..dim].iter().product() {
        let outer = grid::coordinate(outer, &dims[..dim]);
        for start in (0..dims[dim]).step_by(rows) {
            let mut band = whole.clone();
            band.iter_mut().zip(&outer).for_each(|(side, &at)| *side = at..at + 1);
            band[dim] = start..dims[dim].min(start + rows);
            bands.push(band);
        }
    }
    bands
}
