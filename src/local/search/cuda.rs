//! The search on a GPU: launches `kernels/{tree,search,lists}.cu`.
//!
//! A [`Tree`] here has 32 children to a node. Its labels are rows of the cloud, `boxes` is
//! `[groups, columns, 2, 32]` with the levels end to end from the lowest, and `lowest` holds ids.

use candle_core::backend::BackendDevice;
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Storage, Tensor};

use super::{Cloud, Ids, Kernels, LEAF, Lists, Packed, Probe, Room, Space, Tree};
use crate::error::Result;
use crate::local::cuda::{self, Argument, Grid, WARPS, launch, sort_runs, typed, uninit};
use crate::local::rows::{id_tensor, tensor_ids};

/// Above this many dimensions, boxes are taken to prune too little to pay for themselves.
const MOST_TREE_DIMS: usize = 12;
/// As in `kernels/search.cu`.
const MOST_LEVELS: usize = 6;
const QUERIES_PER_TILE: usize = 32;
/// The shared memory of a block's lists. With the kernels' own, it stays within 48 KiB.
const LIST_BYTES: usize = 32 << 10;

pub(super) struct Cuda;

impl Kernels for Cuda {
    fn wrap(&self, space: &Space, points: &Tensor) -> Result<Tensor> {
        let (output, len) =
            (uninit(points.shape(), points.dtype(), points.device())?, points.elem_count());
        let space = Metric::new(space, points)?;
        start(points, "wrap", Grid::threads(len), &[&space, points, &output, &len])?;
        Ok(output)
    }

    fn order(&self, space: &Space, rows: &Tensor) -> Result<Tensor> {
        let (device, all) = (rows.device(), rows.dim(0)?);
        let (keys, unusable) =
            (uninit(all, DType::I64, device)?, Tensor::zeros((), DType::U32, device)?);
        start(
            rows,
            "key_finite",
            Grid::threads(all),
            &[rows, &keys, &unusable, &all, &space.columns()],
        )?;
        let len = all - unusable.to_scalar::<u32>()? as usize;
        if len < all {
            sort_runs(&keys, all.next_power_of_two())?;
        }
        let keys = keys.narrow(0, 0, len)?;
        if has_tree(space) {
            let (space, most) = (Metric::new(space, rows)?, len.div_ceil(2 * LEAF));
            let (axes, origins) =
                (uninit(most, DType::U32, device)?, uninit(most, rows.dtype(), device)?);
            for level in (LEAF.ilog2()..len.next_power_of_two().ilog2()).rev() {
                let run = 2usize << level;
                let splits: &[&dyn Argument] = &[&space, rows, &keys, &len, &run, &axes, &origins];
                start(rows, "choose_axes", Grid::warps(len.div_ceil(run)), splits)?;
                start(rows, "key_along_axes", Grid::threads(len), splits)?;
                sort_runs(&keys, run)?;
            }
        }
        let order = uninit(len, DType::U32, device)?;
        launch(device, "rows_of_keys", Grid::threads(len), &[&keys, &order, &len])?;
        Ok(order)
    }

    fn tree(&self, space: &Space, points: &Cloud) -> Result<Tree> {
        let (rows, len, columns) = (&points.rows, points.usable(), space.columns());
        let (device, leaves) = (rows.device(), len.div_ceil(LEAF));
        let starts = if has_tree(space) { level_starts(leaves) } else { vec![0] };
        let groups = starts[starts.len() - 1];
        let tree = Tree {
            leaves: uninit((leaves, columns, LEAF), rows.dtype(), device)?,
            labels: uninit((leaves, LEAF), DType::U32, device)?,
            boxes: uninit((groups, columns, 2, LEAF), rows.dtype(), device)?,
            lowest: uninit((groups, LEAF), DType::I64, device)?,
            names: match &points.ids {
                &Ids::From(first) => Tensor::new(&[first], device)?,
                Ids::List(ids) => ids.contiguous()?,
            },
        };
        let arguments: &[&dyn Argument] =
            &[rows, &points.order, &tree.leaves, &tree.labels, &len, &columns];
        start(rows, "fill_leaves", Grid::warps(leaves), arguments)?;
        let (mut below, mut count) = (0, leaves);
        for &[first, end] in starts.array_windows() {
            let arguments: &[&dyn Argument] =
                &[&tree, &tree.boxes, &tree.lowest, &first, &below, &count, &columns];
            start(rows, "measure_boxes", Grid::warps((end - first) * LEAF), arguments)?;
            (below, count) = (first, end - first);
        }
        Ok(tree)
    }

    fn count(&self, probe: Probe, tree: &Tree, most: usize) -> Result<Tensor> {
        let counts = Tensor::zeros(probe.queries.len(), DType::I64, probe.limits.device())?;
        let (most, null) = (most.min(u32::MAX as usize), None::<&Tensor>);
        let no_lists: [&dyn Argument; 6] = [&most, &null, &null, &null, &null, &counts];
        seek(probe, tree, &no_lists, 0)?;
        Ok(counts)
    }

    fn search(&self, probe: Probe, tree: &Tree, lists: &mut Lists) -> Result<()> {
        let room = match lists.room {
            Room::Every(k) => k,
            // Longer lists are merged where they lie.
            Room::Offsets(_) => {
                (4 * lists.entries.div_ceil(probe.queries.len().max(1))).min(LEAF * 2)
            }
        };
        let no_counts: [&dyn Argument; 2] = [&*lists, &None::<&Tensor>];
        seek(probe, tree, &no_counts, room)
    }

    fn free_memory(&self, device: &Device) -> Option<(String, usize)> {
        let stream = cuda::stream(device).ok()?;
        // What has been freed goes back to the driver only now.
        stream.synchronize().ok()?;
        Some((cuda::identity(device).ok()?, stream.context().mem_get_info().ok()?.0))
    }

    fn lists(&self, queries: &Tensor, room: Room) -> Result<Lists> {
        let (device, len) = (queries.device().as_cuda_device()?, queries.dim(0)?);
        let entries = match &room {
            Room::Every(k) => k.saturating_mul(len),
            Room::Offsets(offsets) => offsets.get(len)?.to_scalar::<i64>()? as usize,
        };
        let zeros = |len: usize, dtype| device.zeros_impl(&len.into(), dtype).map(Storage::Cuda);
        let (squared, ids) = (zeros(entries, queries.dtype())?, zeros(entries, DType::I64)?);
        Ok(Lists { room, entries, lens: zeros(len, DType::U32)?, squared, ids })
    }

    fn bounds(&self, lists: &Lists, limit: f64) -> Result<Tensor> {
        let count = count_of(lists)?;
        let bounds = uninit(count, lists.squared.dtype(), &lists.ids.device())?;
        start(&bounds, "list_bounds", Grid::threads(count), &[lists, &count, &limit, &bounds])?;
        Ok(bounds)
    }

    fn pack(&self, lists: Lists) -> Result<Packed> {
        let (device, count) = (lists.ids.device(), count_of(&lists)?);
        let Lists { room, lens, squared, ids, .. } = lists;
        let lens = Tensor::from_storage(lens, count, BackpropOp::none(), false);
        let (packed_room, entries) = end_to_end(&lens)?;
        let packed = Packed {
            squared: uninit(entries, squared.dtype(), &device)?,
            ids: uninit(entries, DType::I64, &device)?,
            lens,
        };
        let arguments: &[&dyn Argument] =
            &[&room, &packed.lens, &squared, &ids, &packed_room, &packed, &count];
        start(&packed.squared, "pack_lists", Grid::warps(count), arguments)?;
        Ok(packed)
    }

    fn merge(&self, lists: &mut Lists, rows: &Tensor, other: &Packed) -> Result<()> {
        let (count, (room, _)) = (rows.elem_count(), end_to_end(&other.lens)?);
        start(
            &other.squared,
            "merge_lists",
            Grid::warps(count),
            &[&*lists, &room, other, rows, &count],
        )
    }

    fn finish(&self, lists: &mut Lists) -> Result<()> {
        let (kernel, count) = (typed("finish_lists", lists.squared.dtype()), count_of(lists)?);
        launch(&lists.ids.device(), &kernel, Grid::warps(count), &[&*lists, &count])
    }
}

/// Whether a search walks a tree, and does not scan every point.
fn has_tree(space: &Space) -> bool {
    space.dim <= MOST_TREE_DIMS || space.batched || !space.periods.is_empty()
}

/// The first group of boxes of each level, and then the number of groups.
fn level_starts(leaves: usize) -> Vec<usize> {
    let first = Some(leaves.div_ceil(LEAF));
    let groups =
        std::iter::successors(first, |&groups| (groups > 1).then(|| groups.div_ceil(LEAF)));
    running_totals(groups)
}

fn running_totals(counts: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut totals = vec![0];
    counts.into_iter().for_each(|count| totals.push(totals[totals.len() - 1] + count));
    totals
}

/// Searches or counts. `results` are the fields `lists` and `counts`, and lists of up to `room`
/// entries are kept in shared memory if they fit.
fn seek(probe: Probe, tree: &Tree, results: &dyn Argument, room: usize) -> Result<()> {
    let Probe { space, queries, limits, .. } = probe;
    let (rows, leaves) = (&queries.rows, tree.labels.dim(0)?);
    let count = if leaves == 0 { 0 } else { queries.usable() };
    let (own_ids, first_id) = match &queries.ids {
        _ if !probe.exclude_self => (None, -1),
        &Ids::From(first) => (None, first),
        Ids::List(ids) => (Some(ids.contiguous()?), -1),
    };
    let per_block = if has_tree(space) { WARPS } else { QUERIES_PER_TILE };
    let entry = per_block * (size_of::<i64>() + rows.dtype().size_in_bytes());
    let room = if room <= LIST_BYTES / entry { room } else { 0 };
    let grid = Grid { blocks: count.div_ceil(per_block), shared: room * entry };
    let search: [&dyn Argument; 11] = [
        &Metric::new(space, rows)?,
        tree,
        rows,
        &queries.order,
        &count,
        limits,
        &(limits.elem_count() > 1),
        &own_ids.as_ref(),
        &first_id,
        results,
        &room,
    ];
    if has_tree(space) {
        let starts = level_starts(leaves);
        let padded: [&dyn Argument; MOST_LEVELS] =
            std::array::from_fn(|level| starts.get(level).unwrap_or(&0) as _);
        start(
            rows,
            "walk_tree",
            grid,
            &[&search, &tree.boxes, &tree.lowest, &(starts.len() - 1), &padded],
        )?;
    } else {
        start(rows, "scan_tiles", grid, &[&search])?;
    }
    (probe.progress)(queries.usable());
    Ok(())
}

/// Starts the instance of a kernel for the dtype and the device of `like`.
fn start(like: &Tensor, kernel: &str, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
    launch(like.device(), &typed(kernel, like.dtype()), grid, arguments)
}

fn count_of(lists: &Lists) -> Result<usize> {
    let Storage::Cuda(lens) = &lists.lens else { unreachable!("the device chose these kernels") };
    Ok(lens.as_cuda_slice::<u32>()?.len())
}

/// The room of packed lists, and its sum. The host adds it up, as it plans their journey anyway.
fn end_to_end(lens: &Tensor) -> Result<(Room, usize)> {
    let offsets = running_totals(tensor_ids(lens)?);
    Ok((Room::Offsets(id_tensor(&offsets, lens.device())?), offsets[offsets.len() - 1]))
}

/// A space with its periods on the device: `Space` in the kernels.
struct Metric<'a> {
    space: &'a Space,
    periods: Option<Tensor>,
}

impl<'a> Metric<'a> {
    fn new(space: &'a Space, like: &Tensor) -> Result<Self> {
        let upload = || Tensor::new(&*space.periods, like.device())?.to_dtype(like.dtype());
        Ok(Self { space, periods: (!space.periods.is_empty()).then(upload).transpose()? })
    }
}

/// Says which fields of a kernel a value fills.
macro_rules! fields {
    ($($type:ty: |$value:ident| $fields:expr;)+) => {$(
        impl Argument for $type {
            fn push(&self, words: &mut Vec<u64>) -> Result<()> {
                let $value = self;
                <[&dyn Argument; _]>::push(&$fields, words)
            }
        }
    )+};
}
fields! {
    Metric<'_>: |metric| [&metric.space.dim, &metric.space.batched, &metric.periods.as_ref()];
    Tree: |tree| [&tree.leaves, &tree.labels, &tree.names, &(tree.names.elem_count() > 1), &tree.labels.dim(0)?];
    Lists: |lists| [&lists.room, &lists.lens, &lists.squared, &lists.ids];
    Packed: |packed| [&packed.lens, &packed.squared, &packed.ids];
}

impl Argument for Room {
    fn push(&self, words: &mut Vec<u64>) -> Result<()> {
        let (every, offsets) = match self {
            &Self::Every(k) => (k, None),
            Self::Offsets(offsets) => (0, Some(offsets)),
        };
        every.push(words)?;
        offsets.push(words)
    }
}
