//! The running result of a search.

use candle_core::{DType, Device, Tensor, WithDType};
use num_traits::Float;
use rayon::prelude::*;

use super::cpu::lists::{Layout, Slices};
use super::cpu::simd::SimdFloat;
use super::{REALS, cpu};
use crate::error::Result;
use crate::local::binary::Binary;
use crate::local::cast::cast;
use crate::local::check::{Trial, check};
use crate::local::copy::contiguous;
use crate::local::cuda::{Argument, Gpu, Grid, fields, typed};
use crate::local::host::{change, view};
use crate::local::ids::sequence;
use crate::local::indices::{offsets, offsets_and_sum};
use crate::local::kernel::{Kernel, Movable, movable};
use crate::local::memory::zeroed;
use crate::local::real::with_real;
use crate::local::rows::Rows;
use crate::local::scan::cumsum;

/// How many neighbors each list can hold.
#[derive(Clone)]
pub(crate) enum Capacity {
    Every(usize),
    /// An i64 vector: where each list starts, from 0, and then where the last one ends. That is
    /// the second field too.
    Offsets(Tensor, usize),
}

impl Capacity {
    /// For lists of these lengths. It reads their sum from the device.
    pub fn for_lens(lens: &Tensor) -> Result<Self> {
        let (offsets, entries) = offsets_and_sum(lens)?;
        Ok(Self::Offsets(offsets, entries))
    }

    /// The capacity of so many lists together.
    pub fn entries(&self, lists: usize) -> usize {
        match *self {
            Self::Every(k) => k.saturating_mul(lists),
            Self::Offsets(_, entries) => entries,
        }
    }
}

impl Movable for Capacity {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        match self {
            Self::Every(_) => Ok(()),
            Self::Offsets(offsets, _) => offsets.move_to(device),
        }
    }
}

impl Argument for Capacity {
    fn write(&self, words: &mut Vec<u64>) -> Result<()> {
        let (every, offsets) = match self {
            &Self::Every(k) => (k, None),
            Self::Offsets(offsets, _) => (0, Some(offsets)),
        };
        <[&dyn Argument; _]>::write(&[&every, &offsets], words)
    }
}

/// For each query, the nearest points so far, sorted by (squared distance, id).
///
/// Kernels change the tensors in place, so nobody else sees them until the lists are done.
pub(crate) struct Lists {
    pub(super) capacity: Capacity,
    /// u32: how much of its capacity each list uses.
    pub(super) lens: Tensor,
    pub(super) squared: Tensor,
    pub(super) ids: Tensor,
}
movable!(Lists { capacity, lens, squared, ids });
fields!(Lists: |lists| [&lists.capacity, &lists.lens, &lists.squared, &lists.ids]);

/// Lists without their unused capacity, end to end.
#[derive(Clone)]
pub(crate) struct Packed {
    /// u32.
    pub lens: Tensor,
    pub squared: Tensor,
    pub ids: Tensor,
}
movable!(Packed { lens, squared, ids });

impl Lists {
    /// An empty list for each row of `queries`, in its dtype and on its device.
    pub fn new(queries: &Tensor, capacity: Capacity) -> Result<Self> {
        Reserve { capacity, len: queries.dim(0)?, dtype: queries.dtype() }.run(queries.device())
    }

    /// For each query, the squared distance beyond which nothing can enter its list: that of its
    /// last entry if it is full, minus infinity if it has no capacity, and otherwise `limit`.
    pub fn bounds(&self, limit: f64) -> Result<Tensor> {
        Bounds { lists: self.lend(), limit }.run(self.ids.device())
    }

    pub fn pack(self) -> Result<Packed> {
        Pack(self.lend()).run(self.ids.device())
    }

    /// Merges the lists of `other` into those of `rows`, an i64 vector of distinct rows.
    pub fn merge(&mut self, rows: &Tensor, other: Packed) -> Result<()> {
        *self = Merge { lists: self.lend(), rows: contiguous(rows)?, other }.run(rows.device())?;
        Ok(())
    }

    /// The ids and the distances, as vectors. Unused capacity holds -1 and infinity.
    pub fn finish(self) -> Result<(Tensor, Tensor)> {
        Finish(self.lend()).run(self.ids.device())
    }

    /// The same memory, for a kernel.
    pub(super) fn lend(&self) -> Self {
        let [lens, squared, ids] = [&self.lens, &self.squared, &self.ids].map(Tensor::clone);
        Self { capacity: self.capacity.clone(), lens, squared, ids }
    }

    pub(super) fn len(&self) -> usize {
        self.lens.elem_count()
    }

    /// Starts a kernel whose first fields are these lists.
    ///
    /// # Safety
    /// As for [`Gpu::launch`].
    unsafe fn launch(
        &self,
        gpu: &Gpu,
        kernel: &str,
        grid: Grid,
        rest: &[&dyn Argument],
    ) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(&typed(kernel, self.squared.dtype()), grid, &[&[self as _], rest].concat())
        }
    }

    /// Merges `copies` sets of lists, which lie end to end, into those of `rows` or into all.
    pub(super) fn merge_on(
        &self,
        gpu: &Gpu,
        rows: Option<&Tensor>,
        others: &dyn Argument,
        copies: usize,
    ) -> Result<()> {
        let count = rows.map_or(self.len(), Tensor::elem_count);
        // SAFETY: the fields of `merge_lists` in `kernels/exact/lists.cu`.
        unsafe {
            self.launch(gpu, "merge_lists", Grid::warps(count), &[others, &rows, &count, &copies])
        }
    }

    /// Keeps the finished lists as results of a check.
    pub(super) fn report(self, trial: &mut Trial, case: &str) -> Result<()> {
        let (ids, distances) = self.finish()?;
        trial.exact(format_args!("ids of {case}"), &ids)?;
        trial.exact(format_args!("distances of {case}"), &distances)
    }
}

struct Reserve {
    capacity: Capacity,
    len: usize,
    dtype: DType,
}
movable!(Reserve { capacity });

impl Kernel for Reserve {
    const NAME: &str = "reserve_lists";
    type Output = Lists;

    fn cpu(self) -> Result<Lists> {
        with_real!(self.dtype, T => reserve_on_host::<T>(self.capacity, self.len))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Lists> {
        let entries = self.capacity.entries(self.len);
        Ok(Lists {
            capacity: self.capacity,
            lens: gpu.zeros(self.len, DType::U32)?,
            squared: gpu.uninit(entries, self.dtype)?,
            ids: gpu.uninit(entries, DType::I64)?,
        })
    }
}

check!(Reserve, |trial| {
    let queries = trial.random(&[5, 2], DType::F32)?;
    Lists::new(&queries, Capacity::Every(3))?.report(trial, "empty lists")
});

struct Bounds {
    lists: Lists,
    limit: f64,
}
movable!(Bounds { lists });

impl Kernel for Bounds {
    const NAME: &str = "list_bounds";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        with_real!(self.lists.squared.dtype(), T => bounds_on_host::<T>(&self.lists, self.limit))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { lists, limit } = self;
        let (len, bounds) = (lists.len(), gpu.uninit(lists.len(), lists.squared.dtype())?);
        // SAFETY: the fields of `list_bounds` in `kernels/exact/lists.cu`.
        unsafe { lists.launch(gpu, "list_bounds", Grid::threads(len), &[&len, &limit, &bounds]) }?;
        Ok(bounds)
    }
}

check!(Bounds, |trial| {
    let all = samples(trial, 0)?;
    all.iter().try_for_each(|lists| trial.exact("a limit of 0.3", &lists.bounds(0.3)?))
});

struct Pack(Lists);
movable!(Pack { 0 });

impl Kernel for Pack {
    const NAME: &str = "pack_lists";
    type Output = Packed;

    fn cpu(self) -> Result<Packed> {
        with_real!(self.0.squared.dtype(), T => pack_on_host::<T>(self.0))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Packed> {
        let (lists, len) = (&self.0, self.0.len());
        let capacity = Capacity::for_lens(&lists.lens)?;
        let squared = gpu.uninit(capacity.entries(len), lists.squared.dtype())?;
        let (lens, ids) = (lists.lens.clone(), gpu.uninit(capacity.entries(len), DType::I64)?);
        // SAFETY: the fields of `pack_lists` in `kernels/exact/lists.cu`.
        unsafe {
            lists.launch(
                gpu,
                "pack_lists",
                Grid::warps(len),
                &[&capacity, &lens, &squared, &ids, &len],
            )
        }?;
        Ok(Packed { lens, squared, ids })
    }
}

check!(Pack, |trial| {
    for lists in samples(trial, 0)? {
        let Packed { lens, squared, ids } = lists.pack()?;
        [lens, squared, ids].iter().try_for_each(|part| trial.exact("packed lists", part))?;
    }
    Ok(())
});

struct Merge {
    lists: Lists,
    rows: Tensor,
    other: Packed,
}
movable!(Merge { lists, rows, other });

impl Kernel for Merge {
    const NAME: &str = "merge_lists";
    type Output = Lists;

    fn cpu(self) -> Result<Lists> {
        let Self { lists, rows, other } = self;
        with_real!(lists.squared.dtype(), T => merge_on_host::<T>(&lists, &rows, &other))?;
        Ok(lists)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Lists> {
        let Self { lists, rows, other: Packed { lens, squared, ids } } = self;
        let capacity = Capacity::Offsets(offsets(&lens)?, ids.elem_count());
        lists.merge_on(gpu, Some(&rows), &Lists { capacity, lens, squared, ids }, 1)?;
        Ok(lists)
    }
}

check!(Merge, |trial| {
    for (mut lists, other) in samples(trial, 0)?.into_iter().zip(samples(trial, 1000)?) {
        let rows = sequence(lists.len() as i64 - 1, -1, lists.len(), trial.device())?;
        lists.merge(&rows, other.pack()?)?;
        lists.report(trial, "merged lists")?;
    }
    Ok(())
});

struct Finish(Lists);
movable!(Finish { 0 });

impl Kernel for Finish {
    const NAME: &str = "finish_lists";
    type Output = (Tensor, Tensor);

    fn cpu(self) -> Result<Self::Output> {
        with_real!(self.0.squared.dtype(), T => finish_on_host::<T>(&self.0))?;
        Ok((self.0.ids, self.0.squared))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Self::Output> {
        // SAFETY: the fields of `finish_lists` in `kernels/exact/lists.cu`.
        unsafe { self.0.launch(gpu, "finish_lists", Grid::warps(self.0.len()), &[&self.0.len()]) }?;
        Ok((self.0.ids, self.0.squared))
    }
}

check!(Finish, |trial| {
    samples(trial, 0)?.into_iter().try_for_each(|lists| lists.report(trial, "lists"))
});

/// Lists of each kind, for checks: some full, some not, and some without capacity. Their distances
/// tie, and their ids start at `first`.
fn samples(trial: &mut Trial, first: i64) -> Result<Vec<Lists>> {
    const LEN: usize = 19;
    let mut all = Vec::new();
    for (dtype, every) in REALS.into_iter().flat_map(|dtype| [(dtype, true), (dtype, false)]) {
        let capacities =
            trial.draw(&[LEN], DType::I64, |x| if every { 40. } else { 70. * x * x * x })?;
        let lens = Binary::Minimum.apply(&capacities, &trial.ids(LEN, 60)?)?;
        let capacity = if every { Capacity::Every(40) } else { Capacity::for_lens(&capacities)? };
        let entries = capacity.entries(LEN);
        let steps = trial.draw(&[entries], dtype, |uniform| (2. * uniform).floor() / 1024.)?;
        let (lens, squared) = (cast(&lens, DType::U32)?, cumsum(&steps, 0, false)?);
        all.push(Lists {
            capacity,
            lens,
            squared,
            ids: sequence(first, 1, entries, trial.device())?,
        });
    }
    Ok(all)
}

fn reserve_on_host<T: SimdFloat + WithDType>(capacity: Capacity, len: usize) -> Result<Lists> {
    let entries = capacity.entries(len);
    let (squared, ids) =
        (cpu::vector(zeroed::<T>(entries)?)?, cpu::vector(zeroed::<i64>(entries)?)?);
    Ok(Lists { capacity, lens: cpu::vector(zeroed::<u32>(len)?)?, squared, ids })
}

fn bounds_on_host<T: SimdFloat + WithDType>(lists: &Lists, limit: f64) -> Result<Tensor> {
    let (lens, squared) = (&*view::<u32>(&lists.lens)?, &*view::<T>(&lists.squared)?);
    cpu::vector(with_layout(&lists.capacity, |layout| {
        let bound = |(row, &len)| {
            Float::min(cpu::lists::bound(len, &squared[layout.range(row)]), T::nearest(limit))
        };
        lens.par_iter().enumerate().with_min_len(4096).map(bound).collect()
    })?)
}

fn pack_on_host<T: SimdFloat + WithDType>(lists: Lists) -> Result<Packed> {
    let used = Rows::Range(0..with_slices::<T, _>(&lists, |lists| lists.pack())?);
    let (squared, ids) = (used.select(&lists.squared, 0)?, used.select(&lists.ids, 0)?);
    Ok(Packed { lens: lists.lens, squared, ids })
}

fn merge_on_host<T: SimdFloat + WithDType>(
    lists: &Lists,
    rows: &Tensor,
    other: &Packed,
) -> Result<()> {
    let rows = cast(rows, DType::U32)?;
    let (rows, lens) = (view(&rows)?, view(&other.lens)?);
    let (squared, ids) = (view::<T>(&other.squared)?, view(&other.ids)?);
    with_slices(lists, |lists| lists.merge(&rows, &lens, &squared, &ids))
}

fn finish_on_host<T: SimdFloat + WithDType>(lists: &Lists) -> Result<()> {
    with_slices::<T, _>(lists, |lists| lists.finish())
}

pub(super) fn with_layout<R>(capacity: &Capacity, run: impl FnOnce(Layout) -> R) -> Result<R> {
    Ok(match capacity {
        &Capacity::Every(k) => run(Layout::Every(k)),
        Capacity::Offsets(offsets, _) => run(Layout::Offsets(&view(offsets)?)),
    })
}

pub(super) fn with_slices<T: WithDType, R>(
    lists: &Lists,
    run: impl FnOnce(Slices<T>) -> R,
) -> Result<R> {
    change(&lists.lens, |lens| {
        change(&lists.squared, |squared| {
            change(&lists.ids, |ids| {
                with_layout(&lists.capacity, |layout| run(Slices { layout, lens, squared, ids }))
            })
        })
    })
}
