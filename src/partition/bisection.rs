//! Recursive coordinate bisection, in parallel: no point moves until its part is known.
//!
//! Every cell of a level is cut at once, across the longest side of the box around its points. The
//! ranks narrow down each cut with histograms, until exactly the right number of points lie below
//! it. Ties go by id, so the parts depend on the points alone, and not on how they are sharded.

use std::ops::Range;

use candle_core::{DType, Tensor};

use super::owners::{by_owner, shard_rows};
use crate::comm::{Communicator, Scope};
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::cast::cast;
use crate::local::copy::to_host;
use crate::local::ids::tensor_ids;
use crate::local::indices::Indices;
use crate::local::number::accumulator;
use crate::local::search::{Cells, Cut, Ids, key};
use crate::sharding::{ReduceOp, Split};
use crate::tensor::{ShardTensor, Spec};

/// The bins of one round of histograms, over all cells, and the least for one cell.
const BINS: Range<usize> = 16..256;

/// A split of the rows of `[points, dim]` coordinates in which each rank owns a compact box of
/// space, and the shares are even. Communicates.
///
/// It is made for the mesh axis that shards the rows, or else for the first. Each rank's ids
/// ascend. A coordinate that is not finite is an error that names its row.
///
/// ```
/// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::Tensor, partition::bisect};
/// Launcher::new().ranks(2).run(|world| {
///     let line = Tensor::new(&[[9f32], [0.], [8.], [1.]], world.device())?;
///     let points = ShardTensor::from_full(&line, &world.mesh(), &[Shard(0)])?;
///     let points = points.redistribute(bisect(&points)?)?;
///     assert_eq!(points.global_ids(0)?, [[1, 3], [0, 2]][world.rank()]);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[track_caller]
pub fn bisect(points: &ShardTensor) -> Result<Split> {
    let ranks = points.mesh().shape()[points.sharding().axis_of(0).unwrap_or_default()];
    by_owner(&bisect_owners(points, ranks)?)
}

/// Each row's part among any number, as [`bisect`] finds it. Communicates.
#[track_caller]
pub fn bisect_owners(points: &ShardTensor, count: usize) -> Result<ShardTensor> {
    const OP: &str = "bisect";
    let dims = points.dims();
    ensure!(
        matches!(dims, [_, dim] if *dim > 0),
        OP,
        "points must have the shape [rows, coordinates], not {dims:?}"
    );
    ensure!(count > 0, OP, "there must be a part");
    ensure!(count <= 1 << 24, OP, "{count} parts are beyond the limit of 2^24");
    let (points, comm) = shard_rows(points)?;
    let _scope = Scope::enter(OP, points.lineage);
    let owners = owners(&comm, &points.local, &points.spec().rows(0)?.into(), count)?;
    let mut stray = None;
    if !Indices::new(&owners)?.lie_in(&(0..count)) {
        let rows = points.spec().global_ids(0).into_iter().zip(tensor_ids(&owners)?);
        stray = rows.filter(|&(_, owner)| owner >= count).min();
    }
    comm.settle_first(
        OP,
        stray.map(|(row, _)| (row, format!("row {row} has a coordinate that is not finite"))),
    )?;
    let spec = Spec::new(dims[0], DType::I64, points.mesh(), points.sharding())?;
    Ok(ShardTensor::from_share(owners, spec)?.with_lineage(fingerprint((points.lineage, count))))
}

/// Divides the finite rows of all ranks into `count` parts with the shares of [`Split::even`], and
/// gives the part of each of this rank's rows, or -1. `points` is `[rows, dim]`, with `dim` at least 1.
pub(crate) fn owners(
    comm: &Communicator,
    points: &Tensor,
    ids: &Ids,
    count: usize,
) -> Result<Tensor> {
    let real = if accumulator(points.dtype()) == DType::F32 { DType::F32 } else { DType::F64 };
    let mut cells = Cells::new(&cast(points, real)?, ids.clone())?;
    let even =
        Split::even(comm.all_gather_object("bisection", &cells.usable()?)?.iter().sum(), count);
    // Every rank knows from the shares how many points a cell has.
    let share = |parts: &Range<usize>| even.span(parts.end - 1).end - even.span(parts.start).start;
    let halves = |parts: &Range<usize>| {
        let middle = parts.start + parts.len() / 2;
        (parts.len() > 1 && share(parts) > 1).then_some([parts.start..middle, middle..parts.end])
    };
    // The parts among which each cell is yet to be divided.
    let mut level = Vec::from([0..count; 1]);
    while level.iter().any(|parts| halves(parts).is_some()) {
        let sides = measure(comm, &cells, level.len())?;
        let start = |(parts, sides)| match halves(parts) {
            Some([lower, _]) => (across_longest(sides), share(&lower)),
            None => (Cut::none(0), 0),
        };
        let (mut cuts, mut below): (Vec<_>, Vec<_>) =
            level.iter().zip(sides.chunks(points.dim(1)?)).map(start).unzip();
        while cuts.iter().any(|cut| !cut.keys.is_empty()) {
            narrow(comm, &mut cells, &mut cuts, &mut below)?;
        }
        let mut next = Vec::new();
        for (parts, cut) in level.into_iter().zip(&mut cuts) {
            cut.first = next.len();
            next.extend(halves(&parts).map_or(vec![parts], Vec::from));
        }
        cells.divide(&cuts)?;
        level = next;
    }
    if level.len() < count {
        cells.divide(&Vec::from_iter(level.iter().map(|parts| Cut::none(parts.start))))?;
    }
    Ok(cells.of_rows)
}

/// The least and the greatest value along each axis of each cell, over all ranks.
fn measure(comm: &Communicator, cells: &Cells, count: usize) -> Result<Vec<[f64; 2]>> {
    // The greatest value is negated, so that one minimum finds both ends.
    let flip = |&[low, high]: &[f64; 2]| [low, -high];
    let own = Tensor::from_iter(cells.measure(count)?.iter().flat_map(flip), comm.device())?;
    let ends = to_host(&comm.all_reduce(&own, ReduceOp::Min)?)?.to_vec1()?;
    Ok(ends.as_chunks().0.iter().map(flip).collect())
}

/// A cut that may be anywhere along the longest side of a box.
fn across_longest(sides: &[[f64; 2]]) -> Cut {
    let length = |axis: usize| sides[axis][1] - sides[axis][0];
    let longer = |best, axis| if length(axis) > length(best) { axis } else { best };
    let axis = (1..sides.len()).fold(0, longer);
    Cut { axis, keys: key(sides[axis][0], 0)..key(sides[axis][1], usize::MAX), shift: 0, first: 0 }
}

/// Narrows the keys of each cut to the bin of a histogram in which it lies, or to none once it is
/// found. `below` says how many of the points with such keys belong below each.
fn narrow(
    comm: &Communicator,
    cells: &mut Cells,
    cuts: &mut [Cut],
    below: &mut [usize],
) -> Result<()> {
    let open = Vec::from_iter((0..cuts.len()).filter(|&cell| !cuts[cell].keys.is_empty()));
    let bins = (BINS.end / open.len()).max(BINS.start);
    for (place, &cell) in open.iter().enumerate() {
        let width = (cuts[cell].keys.end - cuts[cell].keys.start).div_ceil(bins as u128);
        (cuts[cell].first, cuts[cell].shift) = (place * bins, width.next_power_of_two().ilog2());
    }
    let counts = comm.all_reduce(&cells.tally(cuts, open.len() * bins)?, ReduceOp::Sum)?;
    for (&cell, counts) in open.iter().zip(tensor_ids(&counts)?.chunks(bins)) {
        let (Cut { keys, shift, .. }, below) = (&mut cuts[cell], &mut below[cell]);
        let (width, mut start) = (1 << *shift, keys.start);
        for &count in counts {
            if *below == 0 || *below < count {
                break;
            }
            (*below, start) = (*below - count, start.saturating_add(width));
        }
        *keys = start..if *below == 0 { start } else { start.saturating_add(width) };
    }
    Ok(())
}
