//! The search on a CPU. This file turns tensors into slices, and the others work on those.

mod build;
mod collect;
mod filter;
mod lists;
mod memory;
mod metric;
mod names;
mod network;
mod packets;
mod regions;
mod simd;
#[cfg(test)]
mod tests;
mod walk;

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{CpuStorage, DType, Device, Storage, Tensor, WithDType};
use pulp::Arch;
use rayon::prelude::*;

use self::lists::{Layout, Slices};
use self::metric::Metric;
use self::names::{Names, RowIds};
use self::packets::{Count, Job, Search};
use self::regions::Question;
use self::simd::{Real, Task};
use super::{
    Cloud, Ids, Kernels, LEAF, Lists, NONE, Packed, Probe, Region, Regions, Room, Space, Tree,
};
use crate::error::{Error, Result};
use crate::local::host::view;

/// Evaluates `$body` with `$T` as f64 if `$dtype` is, and otherwise as f32.
macro_rules! with_real {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $dtype == DType::F64 {
            type $T = f64;
            $body
        } else {
            type $T = f32;
            $body
        }
    };
}

/// An element type that kernels change in place.
trait Element: WithDType + bytemuck::Pod {
    fn vector(storage: &mut Storage) -> &mut Vec<Self>;

    fn slice(storage: &Storage) -> Result<&[Self]> {
        match storage {
            Storage::Cpu(storage) => Ok(Self::cpu_storage_as_slice(storage)?),
            _ => unreachable!("the device chose these kernels"),
        }
    }
}

macro_rules! elements {
    ($($variant:ident $type:ty),+) => {$(
        impl Element for $type {
            fn vector(storage: &mut Storage) -> &mut Vec<Self> {
                match storage {
                    Storage::Cpu(CpuStorage::$variant(vector)) => vector,
                    _ => unreachable!("the device and the dtype chose this kernel"),
                }
            }
        }
    )+};
}
elements!(U32 u32, I64 i64, F32 f32, F64 f64);

pub(super) struct Cpu;

impl Kernels for Cpu {
    fn wrap(&self, space: &Space, points: &Tensor) -> Result<Tensor> {
        with_real!(points.dtype(), T => {
            let (values, periods) = (view::<T>(points)?, periods::<T>(space));
            let wrap = |(&x, &period): (&T, &T)| if period.is_finite() { x.rem_euclid(period) } else { x };
            tensor(values.iter().zip(periods.iter().cycle()).map(wrap).collect(), points.dims())
        })
    }

    fn order(&self, space: &Space, rows: &Tensor) -> Result<Tensor> {
        vector(with_real!(rows.dtype(), T => build::order(&view::<T>(rows)?, metric(space, &[]))))
    }

    fn tree(&self, space: &Space, points: &Cloud) -> Result<Tree> {
        with_real!(points.rows.dtype(), T => tree::<T>(space.columns(), points))
    }

    fn count(&self, probe: Probe, tree: &Tree, most: usize) -> Result<Tensor> {
        let mut counts = zeroed::<i64>(probe.queries.len())?;
        with_real!(probe.limits.dtype(), T => with_job::<T>(probe, tree, |job| {
            Count { job, most, counts: &mut counts }.run_on(Arch::new());
        })?);
        vector(counts)
    }

    fn search(&self, probe: Probe, tree: &Tree, lists: &mut Lists) -> Result<()> {
        with_real!(probe.limits.dtype(), T => search::<T>(Arch::new(), probe, tree, lists))
    }

    fn free_memory(&self, _: &Device) -> Option<(String, usize)> {
        memory::free()
    }

    fn lists(&self, queries: &Tensor, room: Room) -> Result<Lists> {
        fn storage<T: Element>(len: usize) -> Result<Storage> {
            Ok(Storage::Cpu(T::to_cpu_storage_owned(zeroed(len)?)))
        }
        let len = queries.dim(0)?;
        let entries = match &room {
            Room::Every(k) => k.saturating_mul(len),
            Room::Offsets(offsets) => view::<i64>(offsets)?[len] as usize,
        };
        let squared = with_real!(queries.dtype(), T => storage::<T>(entries)?);
        Ok(Lists {
            room,
            entries,
            lens: storage::<u32>(len)?,
            squared,
            ids: storage::<i64>(entries)?,
        })
    }

    fn bounds(&self, lists: &Lists, limit: f64) -> Result<Tensor> {
        with_real!(lists.squared.dtype(), T => {
            let (lens, squared) = (u32::slice(&lists.lens)?, T::slice(&lists.squared)?);
            vector(with_layout(&lists.room, |layout| {
                let bound = |(row, &len)| lists::bound(len, &squared[layout.range(row)]).min(T::nearest(limit));
                lens.par_iter().enumerate().with_min_len(4096).map(bound).collect()
            })?)
        })
    }

    fn pack(&self, mut lists: Lists) -> Result<Packed> {
        fn take<T: Element>(storage: &mut Storage, len: usize) -> Result<Tensor> {
            let mut values = std::mem::take(T::vector(storage));
            values.truncate(len);
            vector(values)
        }
        with_real!(lists.squared.dtype(), T => {
            let (queries, entries) = with_slices::<T, _>(&mut lists, |lists| (lists.lens.len(), lists.pack()))?;
            Ok(Packed {
                lens: take::<u32>(&mut lists.lens, queries)?,
                squared: take::<T>(&mut lists.squared, entries)?,
                ids: take::<i64>(&mut lists.ids, entries)?,
            })
        })
    }

    fn merge(&self, lists: &mut Lists, rows: &Tensor, other: &Packed) -> Result<()> {
        let (rows, lens, ids) = (view(rows)?, view(&other.lens)?, view(&other.ids)?);
        with_real!(lists.squared.dtype(), T => {
            let squared = view::<T>(&other.squared)?;
            with_slices(lists, |lists| lists.merge(&rows, &lens, &squared, &ids))
        })
    }

    fn finish(&self, lists: &mut Lists) -> Result<()> {
        with_real!(lists.squared.dtype(), T => with_slices::<T, _>(lists, |lists| lists.finish()))
    }
}

pub(super) fn around(rows: &Tensor) -> Result<Region> {
    with_real!(rows.dtype(), T => {
        let sides = regions::around(&view::<T>(rows)?, rows.dim(1)?);
        Ok(sides.into_iter().map(|side| side.map(WithDType::to_f64)).collect())
    })
}

pub(super) fn reached(
    regions: &Regions,
    rows: &Tensor,
    bounds: &Tensor,
) -> Result<Vec<Vec<usize>>> {
    with_real!(rows.dtype(), T => survey::<T>(regions, rows, Question::Reached(&view(bounds)?)))
}

pub(super) fn nearest(regions: &Regions, rows: &Tensor) -> Result<Vec<Vec<usize>>> {
    with_real!(rows.dtype(), T => survey::<T>(regions, rows, Question::Nearest))
}

fn survey<T: Real + Element>(
    all: &Regions,
    rows: &Tensor,
    question: Question<T>,
) -> Result<Vec<Vec<usize>>> {
    let convert = |sides: &Region| sides.iter().map(|side| side.map(T::nearest)).collect();
    let (boxes, periods): (Vec<_>, _) =
        (all.boxes.iter().map(convert).collect(), periods(&all.space));
    Ok(regions::survey(metric(&all.space, &periods), &view(rows)?, (&boxes, all.own), question))
}

fn tree<T: Real + Element>(columns: usize, points: &Cloud) -> Result<Tree> {
    let (rows, order) = (view::<T>(&points.rows)?, view::<u32>(&points.order)?);
    let count = order.len().div_ceil(LEAF);
    let nodes = (2 * count).saturating_sub(1);
    let (mut leaves, mut labels) =
        (zeroed::<T>(count * columns * LEAF)?, zeroed::<u32>(count * LEAF)?);
    let (mut boxes, mut lowest) = (zeroed::<T>(nodes * columns * 2)?, zeroed::<u32>(nodes)?);
    let names = with_ids(&points.ids, |ids| {
        let table = ids.table();
        let parts = build::Parts {
            leaves: cast_slice_mut(&mut leaves),
            labels: cast_slice_mut(&mut labels),
            boxes: cast_slice_mut(&mut boxes),
            lowest: &mut lowest,
        };
        if count > 0 {
            build::fill(parts, &rows, columns, &order, &|row| Names(&table).label(ids.get(row)));
        }
        table
    })?;
    Ok(Tree {
        leaves: tensor(leaves, &[count, columns, LEAF])?,
        labels: tensor(labels, &[count, LEAF])?,
        boxes: tensor(boxes, &[nodes, columns, 2])?,
        lowest: vector(lowest)?,
        names: vector(names)?,
    })
}

fn search<T: Real + Element>(
    arch: Arch,
    probe: Probe,
    tree: &Tree,
    lists: &mut Lists,
) -> Result<()> {
    let names = view::<i64>(&tree.names)?;
    with_ids(&probe.queries.ids, |ids| {
        with_slices(lists, |lists| {
            with_job::<T>(probe, tree, |job| {
                let excluded = probe.exclude_self.then_some(ids);
                Search { job, names: Names(&names), excluded, lists }.run_on(arch);
            })
        })?
    })?
}

/// Calls `run`, unless the tree is empty.
fn with_job<T: Real + Element>(probe: Probe, tree: &Tree, run: impl FnOnce(Job<T>)) -> Result<()> {
    if tree.lowest.elem_count() == 0 {
        (probe.progress)(probe.queries.usable());
        return Ok(());
    }
    run(Job {
        tree: walk::Nodes {
            leaves: cast_slice(&view::<T>(&tree.leaves)?),
            labels: cast_slice(&view::<u32>(&tree.labels)?),
            boxes: cast_slice(&view::<T>(&tree.boxes)?),
            lowest: &view(&tree.lowest)?,
        },
        metric: metric(probe.space, &periods(probe.space)),
        queries: &view(&probe.queries.rows)?,
        order: &view(&probe.queries.order)?,
        limits: &view(probe.limits)?,
        progress: probe.progress,
    });
    Ok(())
}

fn with_ids<R>(ids: &Ids, run: impl FnOnce(RowIds) -> R) -> Result<R> {
    Ok(match ids {
        &Ids::From(first) => run(RowIds::From(first)),
        Ids::List(ids) => run(RowIds::List(&view(ids)?)),
    })
}

fn with_layout<R>(room: &Room, run: impl FnOnce(Layout) -> R) -> Result<R> {
    Ok(match room {
        &Room::Every(k) => run(Layout::Every(k)),
        Room::Offsets(offsets) => run(Layout::Offsets(&view(offsets)?)),
    })
}

fn with_slices<T: Element, R>(lists: &mut Lists, run: impl FnOnce(Slices<T>) -> R) -> Result<R> {
    let (lens, ids) = (u32::vector(&mut lists.lens), i64::vector(&mut lists.ids));
    let squared = T::vector(&mut lists.squared);
    with_layout(&lists.room, |layout| run(Slices { layout, lens, squared, ids }))
}

fn periods<T: Real>(space: &Space) -> Vec<T> {
    space.periods.iter().copied().map(T::nearest).collect()
}

fn metric<'a, T>(space: &Space, periods: &'a [T]) -> Metric<'a, T> {
    Metric { dim: space.dim, batched: space.batched, periods }
}

fn zeroed<T: Element>(len: usize) -> Result<Vec<T>> {
    let complaint =
        || Error::other(format!("no memory for {len} {:?} values of a neighbor search", T::DTYPE));
    memory::zeroed(len).ok_or_else(complaint)
}

fn tensor<T: WithDType>(values: Vec<T>, dims: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_vec(values, dims, &Device::Cpu)?)
}

fn vector<T: WithDType>(values: Vec<T>) -> Result<Tensor> {
    let len = values.len();
    tensor(values, &[len])
}
