//! Recursive coordinate bisection, in parallel: no point moves until its part is known.
//!
//! Every cell of a level is cut at once, across the longest side of the box around its points. The
//! ranks narrow down each cut with histograms, until exactly the right number of points lie below
//! it. Ties go by id, so the parts depend on the points alone, and not on how they are sharded.

use std::ops::Range;

use candle_core::{DType, Device, Tensor, WithDType};

use super::owners::{by_owner, shard_rows};
use crate::comm::{Communicator, Scope};
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::host::view;
use crate::local::number::widen;
use crate::local::rows::{id_tensor, tensor_ids};
use crate::local::search::Ids;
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
    let (points, comm) = shard_rows(points)?;
    let (_scope, ids) = (Scope::enter(OP, points.lineage), points.spec().global_ids(0));
    let parts = parts(&comm, &points.local, &Ids::List(id_tensor(&ids, &Device::Cpu)?), count)?;
    let mut owners = vec![usize::MAX; ids.len()];
    for (part, rows) in parts.iter().enumerate() {
        rows.iter().for_each(|&row| owners[row] = part);
    }
    let stray = ids.iter().zip(&owners).filter(|&(_, &owner)| owner == usize::MAX).min();
    comm.settle_first(
        OP,
        stray.map(|(&row, _)| (row, format!("row {row} has a coordinate that is not finite"))),
    )?;
    let spec = Spec::new(dims[0], DType::I64, points.mesh(), points.sharding())?;
    Ok(ShardTensor::from_share(id_tensor(&owners, comm.device())?, spec)?
        .with_lineage(fingerprint((points.lineage, count))))
}

/// Divides the finite rows of all ranks into `count` parts with the shares of [`Split::even`], and
/// gives this rank's rows in each. `points` is `[rows, dim]`, with `dim` at least 1.
pub(crate) fn parts(
    comm: &Communicator,
    points: &Tensor,
    ids: &Ids,
    count: usize,
) -> Result<Vec<Vec<usize>>> {
    let points = widen(points)?.to_device(&Device::Cpu)?.contiguous()?;
    let (dim, list) = (
        points.dim(1)?,
        match ids {
            Ids::From(_) => Vec::new(),
            Ids::List(ids) => tensor_ids(ids)?,
        },
    );
    let id = |row: usize| match *ids {
        Ids::From(first) => first as usize + row,
        Ids::List(_) => list[row],
    };
    match points.dtype() {
        DType::F32 => Bisection { comm, values: &view::<f32>(&points)?, dim, id }.run(count),
        _ => Bisection { comm, values: &view::<f64>(&points.to_dtype(DType::F64)?)?, dim, id }
            .run(count),
    }
}

struct Bisection<'a, T, I> {
    comm: &'a Communicator,
    values: &'a [T],
    dim: usize,
    id: I,
}

/// A piece of space that is yet to be divided among some parts.
struct Cell {
    parts: Range<usize>,
    rows: Vec<usize>,
}

/// The search for the key at which a cell is cut.
struct Cut {
    axis: usize,
    /// The cut is among these keys. Once it is found, they are none.
    keys: Range<u128>,
    /// How many of the points with such a key belong below the cut.
    below: usize,
    /// This rank's keys among them, once they are few enough to be worth a list.
    candidates: Option<Vec<u128>>,
}

impl<T: WithDType, I: Fn(usize) -> usize> Bisection<'_, T, I> {
    fn run(&self, count: usize) -> Result<Vec<Vec<usize>>> {
        let finite = |&row: &usize| self.point(row).iter().all(|x| x.to_f64().is_finite());
        let rows: Vec<usize> = (0..self.values.len() / self.dim).filter(finite).collect();
        let even = Split::even(self.comm.share("bisection", &rows.len())?.iter().sum(), count);
        let mut parts = vec![Vec::new(); count];
        let mut cells = vec![Cell { parts: 0..count, rows }];
        loop {
            // Every rank knows from the shares whether a cell has points.
            let share =
                |parts: &Range<usize>| even.span(parts.end - 1).end - even.span(parts.start).start;
            for cell in
                cells.extract_if(.., |cell| cell.parts.len() == 1 || share(&cell.parts) <= 1)
            {
                parts[cell.parts.start] = cell.rows;
            }
            if cells.is_empty() {
                return Ok(parts);
            }
            let halves = |cell: &Cell| {
                let middle = cell.parts.start + cell.parts.len() / 2;
                [cell.parts.start..middle, middle..cell.parts.end]
            };
            let mut cuts = self.start(&cells, |cell| share(&halves(cell)[0]))?;
            while cuts.iter().any(|cut| !cut.keys.is_empty()) {
                self.narrow(&cells, &mut cuts)?;
            }
            let divide = |(cell, cut): (Cell, Cut)| {
                let mut children = halves(&cell).map(|parts| Cell { parts, rows: Vec::new() });
                for row in cell.rows {
                    children[usize::from(self.key(row, cut.axis) >= cut.keys.start)].rows.push(row);
                }
                children
            };
            cells = cells.into_iter().zip(cuts).flat_map(divide).collect();
        }
    }

    /// Measures the cells, and starts a cut across the longest side of each.
    fn start(&self, cells: &[Cell], below: impl Fn(&Cell) -> usize) -> Result<Vec<Cut>> {
        // The greatest value is negated, so that one minimum finds both ends.
        let mut ends = vec![[f64::INFINITY; 2]; cells.len() * self.dim];
        for (cell, ends) in cells.iter().zip(ends.chunks_mut(self.dim)) {
            for &row in &cell.rows {
                for (ends, x) in ends.iter_mut().zip(self.point(row)) {
                    let x = x.to_f64();
                    if x < ends[0] || -x < ends[1] {
                        *ends = [ends[0].min(x), ends[1].min(-x)];
                    }
                }
            }
        }
        let ends = self.reduce(ends.into_flattened(), ReduceOp::Min)?;
        let cut = |(cell, sides): (&Cell, &[[f64; 2]])| {
            let length = |axis: usize| -sides[axis][1] - sides[axis][0];
            let axis = (1..self.dim)
                .fold(0, |best, axis| if length(axis) > length(best) { axis } else { best });
            let keys = key(sides[axis][0], 0)..key(-sides[axis][1], usize::MAX);
            Cut { axis, keys, below: below(cell), candidates: None }
        };
        Ok(cells.iter().zip(ends.as_chunks().0.chunks(self.dim)).map(cut).collect())
    }

    /// Narrows each open cut to the bin of a histogram in which it lies.
    fn narrow(&self, cells: &[Cell], cuts: &mut [Cut]) -> Result<()> {
        let mut open: Vec<_> =
            cells.iter().zip(cuts).filter(|(_, cut)| !cut.keys.is_empty()).collect();
        let bins = (BINS.end / open.len()).max(BINS.start);
        let shift = |keys: &Range<u128>| {
            (keys.end - keys.start).div_ceil(bins as u128).next_power_of_two().ilog2()
        };
        let mut counts = vec![0i64; open.len() * bins];
        for ((cell, cut), counts) in open.iter().zip(counts.chunks_mut(bins)) {
            let shift = shift(&cut.keys);
            let add = |key: u128| counts[((key - cut.keys.start) >> shift) as usize] += 1;
            match &cut.candidates {
                Some(keys) => keys.iter().copied().for_each(add),
                None => cell.rows.iter().map(|&row| self.key(row, cut.axis)).for_each(add),
            }
        }
        let counts = self.reduce(counts, ReduceOp::Sum)?;
        for ((cell, cut), counts) in open.iter_mut().zip(counts.chunks(bins)) {
            let (width, mut start) = (1 << shift(&cut.keys), cut.keys.start);
            for &count in counts {
                if cut.below == 0 || cut.below < count as usize {
                    break;
                }
                (cut.below, start) = (cut.below - count as usize, start.saturating_add(width));
            }
            cut.keys = start..if cut.below == 0 { start } else { start.saturating_add(width) };
            let within = |key: &u128| cut.keys.contains(key);
            cut.candidates = Some(match cut.candidates.take() {
                Some(keys) => keys.into_iter().filter(within).collect(),
                None => {
                    cell.rows.iter().map(|&row| self.key(row, cut.axis)).filter(within).collect()
                }
            });
        }
        Ok(())
    }

    fn reduce<V: WithDType>(&self, values: Vec<V>, op: ReduceOp) -> Result<Vec<V>> {
        let len = values.len();
        Ok(self
            .comm
            .all_reduce(&Tensor::from_vec(values, len, self.comm.device())?, op)?
            .to_vec1()?)
    }

    fn point(&self, row: usize) -> &[T] {
        &self.values[row * self.dim..][..self.dim]
    }

    fn key(&self, row: usize, axis: usize) -> u128 {
        key(self.values[row * self.dim + axis].to_f64(), (self.id)(row))
    }
}

/// A number that orders as (value, id) does.
fn key(value: f64, id: usize) -> u128 {
    // Adding zero makes the two zeros one.
    let bits = (value + 0.).to_bits();
    u128::from(bits ^ ((bits as i64 >> 63) as u64 | 1 << 63)) << 64 | id as u128
}
