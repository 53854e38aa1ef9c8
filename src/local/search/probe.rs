//! Looks for the neighbors of some queries in a tree.

use bytemuck::cast_slice;
use candle_core::{DType, Tensor, WithDType};
use pulp::Arch;

use super::cloud::with_ids;
use super::cpu::names::Names;
use super::cpu::packets::Job;
use super::cpu::simd::{SimdFloat, Task};
use super::lists::with_slices;
use super::space::{metric, periods};
use super::{Capacity, Cloud, Ids, Lists, Space, Tree, cpu};
use crate::error::Result;
use crate::local::check::{Trial, check};
use crate::local::cuda::{Argument, Gpu, Grid, THREADS, WARPS, typed};
use crate::local::host::view;
use crate::local::ids::sequence;
use crate::local::kernel::{Kernel, movable};
use crate::local::memory::zeroed;
use crate::local::real::with_real;

/// Above this many dimensions, boxes are taken to prune too little to pay for themselves on a GPU.
const MOST_TREE_DIMS: usize = 12;
/// The queries and the leaves of a tile, as in `kernels/exact/search.cu`.
const TILE: [usize; 2] = [32, 4];
/// The shared memory of a block's lists. With the kernels' own, it stays within 48 KiB.
const LIST_BYTES: usize = 32 << 10;

/// Queries, and what they look for.
#[derive(Clone)]
pub(crate) struct Probe<'a> {
    pub space: &'a Space,
    pub queries: Cloud,
    /// The greatest squared distance of a neighbor, inclusive: `[1]` for all queries, or one each.
    pub limits: Tensor,
    /// Whether a search leaves out the point that has the query's id. A count never does.
    pub exclude_self: bool,
    /// Told how many more queries are done, from any thread.
    pub progress: &'a (dyn Fn(usize) + Sync),
}
movable!(Probe<'_> { queries, limits });

impl Probe<'_> {
    /// For each query, the number of points of `tree` within its limit, up to `most`, as i64.
    pub fn count(&self, tree: &Tree, most: usize) -> Result<Tensor> {
        Count { probe: self.clone(), tree: tree.clone(), most }.run(self.limits.device())
    }

    /// Merges the nearest points of `tree` into the list of each query.
    pub fn search(&self, tree: &Tree, lists: &mut Lists) -> Result<()> {
        let search = Search { probe: self.clone(), tree: tree.clone(), lists: lists.lend() };
        *lists = search.run(self.limits.device())?;
        Ok(())
    }

    /// Whether a GPU compares each query with every point.
    fn scans(&self) -> bool {
        self.space.dim > MOST_TREE_DIMS && !self.space.batched && self.space.periods.is_empty()
    }

    /// Starts a kernel whose first fields are a `Probe`, unless the tree is empty.
    ///
    /// # Safety
    /// As for [`Gpu::launch`].
    unsafe fn launch(
        &self,
        gpu: &Gpu,
        tree: &Tree,
        (kernel, grid): (&str, Grid),
        rest: &[&dyn Argument],
    ) -> Result<()> {
        let Self { space, queries: Cloud { rows, ids, order }, limits, exclude_self, .. } = self;
        if tree.lowest.elem_count() == 0 {
            return Ok(());
        }
        let (space, count, each) =
            (space.beside(rows)?, order.elem_count(), limits.elem_count() > 1);
        let probe: &[&dyn Argument] =
            &[&space, tree, rows, ids, order, &count, limits, &each, exclude_self];
        // SAFETY: the caller's.
        unsafe { gpu.launch(&typed(kernel, rows.dtype()), grid, &[probe, rest].concat()) }
    }

    /// The blocks of a scan, and into how many slices of how many leaves it cuts the points, so that
    /// few queries fill a GPU. Each slice has its own results, of `entries` numbers.
    fn slices(&self, tree: &Tree, entries: usize) -> (Grid, [usize; 2]) {
        let (blocks, leaves) = (self.queries.usable().div_ceil(TILE[0]), tree.leaves.dims()[0]);
        let most = (Grid::FULL / blocks.max(1)).min((1 << 22) / entries.max(1)).max(1);
        let len = leaves.div_ceil(most).max(4 * TILE[1]).next_multiple_of(TILE[1]);
        (Grid::blocks(blocks * leaves.div_ceil(len)), [leaves.div_ceil(len), len])
    }
}

struct Count<'a> {
    probe: Probe<'a>,
    tree: Tree,
    most: usize,
}
movable!(Count<'_> { probe, tree });

impl Kernel for Count<'_> {
    const NAME: &'static str = "count_neighbors";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        with_real!(self.probe.limits.dtype(), T => count_on_host::<T>(&self.probe, &self.tree, self.most))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { probe, tree, most } = self;
        let (counts, most) =
            (gpu.zeros(probe.queries.len(), DType::I64)?, most.min(u32::MAX as usize));
        if probe.scans() {
            let ((grid, [slices, len]), no_lists) = (probe.slices(&tree, 0), vec![0u64; 7]);
            // SAFETY: the fields of `scan_tiles` in `kernels/exact/search.cu`.
            unsafe {
                probe.launch(
                    gpu,
                    &tree,
                    ("scan_tiles", grid),
                    &[&slices, &len, &no_lists, &counts, &most],
                )
            }?;
        } else {
            let grid = Grid::threads(probe.queries.usable());
            // SAFETY: the fields of `count_in_tree` in `kernels/exact/search.cu`.
            unsafe { probe.launch(gpu, &tree, ("count_in_tree", grid), &[&counts, &most]) }?;
        }
        (probe.progress)(probe.queries.usable());
        Ok(counts)
    }
}

check!(Count, |trial| {
    for (space, dtype) in Space::samples() {
        let (probe, trees) = sample(trial, &space, dtype)?;
        for (tree, most) in trees.iter().zip([7, usize::MAX, 1]) {
            trial.exact(format_args!("up to {most} in {space:?}"), &probe.count(tree, most)?)?;
        }
    }
    Ok(())
});

struct Search<'a> {
    probe: Probe<'a>,
    tree: Tree,
    lists: Lists,
}
movable!(Search<'_> { probe, tree, lists });

impl Kernel for Search<'_> {
    const NAME: &'static str = "find_neighbors";
    type Output = Lists;

    fn cpu(self) -> Result<Lists> {
        let Self { probe, tree, lists } = self;
        with_real!(probe.limits.dtype(), T => search_on_host::<T>(Arch::new(), &probe, &tree, &lists))?;
        Ok(lists)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Lists> {
        if self.probe.scans() { self.scan(gpu) } else { self.walk(gpu) }?;
        (self.probe.progress)(self.probe.queries.usable());
        Ok(self.lists)
    }
}

impl Search<'_> {
    /// A thread fills a short list, and a warp a long one.
    fn walk(&self, gpu: &Gpu) -> Result<()> {
        let Self { probe, tree, lists } = self;
        let (count, entry) = (probe.queries.usable(), 2 * lists.squared.dtype().size_in_bytes());
        let most_short = LIST_BYTES / (THREADS * entry);
        let (short, has_long) = match lists.capacity {
            Capacity::Every(k) if k <= most_short => (k, false),
            Capacity::Every(_) => (0, true),
            Capacity::Offsets(..) => (most_short, true),
        };
        if short > 0 {
            let grid = Grid { shared: short * THREADS * entry, ..Grid::threads(count) };
            // SAFETY: the fields of `fill_short_lists` in `kernels/exact/search.cu`.
            unsafe { probe.launch(gpu, tree, ("fill_short_lists", grid), &[lists, &short]) }?;
        }
        if has_long {
            let (on_chip, shared) = self.on_chip(WARPS, 256);
            let grid = Grid { shared, ..Grid::warps(count) };
            // SAFETY: the fields of `fill_long_lists` in `kernels/exact/search.cu`.
            unsafe {
                probe.launch(gpu, tree, ("fill_long_lists", grid), &[lists, &on_chip, &short])
            }?;
        }
        Ok(())
    }

    fn scan(&self, gpu: &Gpu) -> Result<()> {
        let Self { probe, tree, lists } = self;
        let (rows, entries) = (lists.len(), lists.ids.elem_count());
        let (grid, [slices, len]) = probe.slices(tree, rows.max(entries));
        let (on_chip, shared) = self.on_chip(TILE[0], 64);
        let scan_into = |lists: &Lists| {
            let rest: &[&dyn Argument] =
                &[&slices, &len, lists, &on_chip, &rows, &None::<Tensor>, &0usize];
            // SAFETY: the fields of `scan_tiles` in `kernels/exact/search.cu`.
            unsafe { probe.launch(gpu, tree, ("scan_tiles", Grid { shared, ..grid }), rest) }
        };
        if slices <= 1 {
            return scan_into(lists);
        }
        let copies = Lists {
            capacity: lists.capacity.clone(),
            lens: gpu.zeros(slices * rows, DType::U32)?,
            squared: gpu.uninit(slices * entries, lists.squared.dtype())?,
            ids: gpu.uninit(slices * entries, DType::I64)?,
        };
        scan_into(&copies)?;
        lists.merge_on(gpu, None, &copies, slices)
    }

    /// The capacity that each of a block's lists gets in shared memory, and the bytes of all. It is
    /// `usual` if their lengths differ. A longer list is merged where it lies.
    fn on_chip(&self, lists: usize, usual: usize) -> (usize, usize) {
        let bytes = lists * (size_of::<i64>() + self.lists.squared.dtype().size_in_bytes());
        let capacity = if let Capacity::Every(k) = self.lists.capacity { k } else { usual };
        if capacity <= LIST_BYTES / bytes { (capacity, capacity * bytes) } else { (0, 0) }
    }
}

check!(Search, |trial| {
    for (case, (space, dtype)) in Space::samples().enumerate() {
        let (probe, trees) = sample(trial, &space, dtype)?;
        let lens = trial.draw(&[probe.queries.len()], DType::I64, |x| 300. * x.powi(6))?;
        let long = Capacity::Every(if case == 0 { 700 } else { 33 });
        for capacity in [Capacity::Every(1 + 2 * case), long, Capacity::for_lens(&lens)?] {
            let mut lists = Lists::new(&probe.queries.rows, capacity)?;
            trees.iter().try_for_each(|tree| probe.search(tree, &mut lists))?;
            lists.report(trial, &format!("{space:?}"))?;
        }
    }
    Ok(())
});

/// Queries with limits of their own, and trees of three sizes, for checks.
fn sample<'a>(trial: &mut Trial, space: &'a Space, dtype: DType) -> Result<(Probe<'a>, [Tree; 3])> {
    const QUERIES: usize = 35;
    let rows = space.sample(trial, 700, dtype)?;
    let cloud = |start, len, ids| Cloud::new(space, rows.narrow(0, start, len)?, ids);
    let far_apart = Ids::List(sequence(1 << 50, -1 << 33, 70, trial.device())?);
    let trees = [
        Tree::new(&cloud(0, 630, Ids::From(5))?)?,
        Tree::new(&cloud(630, 70, far_apart)?)?,
        Tree::new(&cloud(0, 0, Ids::From(0))?)?,
    ];
    let queries = cloud(0, QUERIES, Ids::From(5))?;
    let limits = trial.draw(&[QUERIES], dtype, |uniform| uniform * space.dim as f64)?;
    Ok((Probe { space, queries, limits, exclude_self: true, progress: &drop }, trees))
}

/// Takes off each count the point in the query's own row, if that is within the limit. Counting
/// takes whole subtrees without looking at ids.
pub(crate) struct DeductSelf<'a> {
    pub space: &'a Space,
    pub points: Tensor,
    pub queries: Tensor,
    pub counts: Tensor,
    pub limit: f64,
}
movable!(DeductSelf<'_> { points, queries, counts });

impl Kernel for DeductSelf<'_> {
    const NAME: &'static str = "deduct_self";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        with_real!(self.points.dtype(), T => deduct_self_on_host::<T>(&self))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { space, points, queries, counts, limit } = self;
        let (others, len) = (gpu.uninit(counts.shape(), DType::I64)?, counts.elem_count());
        // SAFETY: the fields of `deduct_self` in `kernels/exact/search.cu`.
        unsafe {
            gpu.launch(
                &typed("deduct_self", points.dtype()),
                Grid::threads(len),
                &[&space.beside(&points)?, &points, &queries, &counts, &others, &len, &limit],
            )
        }?;
        Ok(others)
    }
}

check!(DeductSelf, |trial| {
    for (space, dtype) in Space::samples() {
        let (points, queries) =
            (space.sample(trial, 131, dtype)?, space.sample(trial, 131, dtype)?);
        let (counts, limit) = (trial.ids(131, 9)?, 0.75 * space.dim as f64);
        let others =
            DeductSelf { space: &space, points, queries, counts, limit }.run(trial.device())?;
        trial.exact(format_args!("{space:?}"), &others)?;
    }
    Ok(())
});

fn count_on_host<T: SimdFloat + WithDType>(
    probe: &Probe,
    tree: &Tree,
    most: usize,
) -> Result<Tensor> {
    let mut counts = zeroed::<i64>(probe.queries.len())?;
    with_job::<T>(probe, tree, |job| {
        cpu::packets::Count { job, most, counts: &mut counts }.run_on(Arch::new())
    })?;
    cpu::vector(counts)
}

pub(super) fn search_on_host<T: SimdFloat + WithDType>(
    arch: Arch,
    probe: &Probe,
    tree: &Tree,
    lists: &Lists,
) -> Result<()> {
    let names = view::<i64>(&tree.names)?;
    with_ids(&probe.queries.ids, |ids| {
        with_slices(lists, |lists| {
            with_job::<T>(probe, tree, |job| {
                let excluded = probe.exclude_self.then_some(ids);
                cpu::packets::Search { job, names: Names(&names), excluded, lists }.run_on(arch);
            })
        })?
    })?
}

fn deduct_self_on_host<T: SimdFloat + WithDType>(kernel: &DeductSelf) -> Result<Tensor> {
    let DeductSelf { space, points, queries, counts, limit } = kernel;
    let (points, queries, periods) = (view::<T>(points)?, view::<T>(queries)?, periods(space));
    let pairs = points.chunks(space.columns()).zip(queries.chunks(space.columns()));
    let near = pairs.map(|(a, b)| metric(space, &periods).between(a, b) <= T::nearest(*limit));
    cpu::vector(
        view::<i64>(counts)?
            .iter()
            .zip(near)
            .map(|(count, near)| count - i64::from(near))
            .collect(),
    )
}

/// Calls `run`, unless the tree is empty.
fn with_job<T: SimdFloat + WithDType>(
    probe: &Probe,
    tree: &Tree,
    run: impl FnOnce(Job<T>),
) -> Result<()> {
    if tree.lowest.elem_count() == 0 {
        (probe.progress)(probe.queries.usable());
        return Ok(());
    }
    run(Job {
        tree: cpu::walk::Nodes {
            leaves: cast_slice(&view::<T>(&tree.leaves)?),
            labels: cast_slice(&view::<u32>(&tree.labels)?),
            boxes: cast_slice(&view::<T>(&tree.boxes)?),
            lowest: &view(&tree.lowest)?,
        },
        metric: metric(probe.space, &periods(probe.space)),
        queries: &view(&probe.queries.rows)?,
        order: &view(&probe.queries.order)?,
        limits: &view(&probe.limits)?,
        progress: probe.progress,
    });
    Ok(())
}
