//! Sorts ids, and what follows from that: groups, distinct ids, and places among sorted ones.
//!
//! Ids are i64 vectors, which order as u64 do.

use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use super::check::check;
use super::copy::contiguous;
use super::cuda::{Gpu, Grid, THREADS};
use super::host::view;
use super::ids::{id_tensor, into_id_tensor, tensor_ids};
use super::kernel::{Kernel, movable};
use super::memory::{prefer_huge_pages, zeroed};
use super::rows::{Rows, read_at};
use super::scan::cumsum;
use crate::error::Result;

/// As in `kernels/sort.cu`.
const DIGIT_BITS: u32 = 8;
const TILE: usize = 16 * THREADS;

/// The keys in ascending order, and where each was. Equal keys keep their order. The work depends
/// on `most`, which no key exceeds, but that -1 may stand for "after all that are below `most`".
pub(crate) fn sort(keys: &Tensor, most: u64) -> Result<[Tensor; 2]> {
    Sort { keys: contiguous(keys)?, most }.run(keys.device())
}

struct Sort {
    keys: Tensor,
    most: u64,
}
movable!(Sort { keys });

impl Kernel for Sort {
    const NAME: &str = "sort";
    type Output = [Tensor; 2];

    fn cpu(self) -> Result<[Tensor; 2]> {
        let keys = view::<i64>(&self.keys)?;
        let mut pairs: Vec<(usize, usize)> =
            keys.iter().map(|&key| key as usize).zip(0..).collect();
        pairs.par_sort_unstable();
        let (keys, positions) = pairs.into_iter().unzip();
        Ok([into_id_tensor(keys, &Device::Cpu)?, into_id_tensor(positions, &Device::Cpu)?])
    }

    fn cuda(self, gpu: &Gpu) -> Result<[Tensor; 2]> {
        let len = self.keys.elem_count();
        let pair = || Result::<_>::Ok([gpu.uninit(len, DType::I64)?, gpu.uninit(len, DType::I64)?]);
        let mut sorted = pair()?;
        if len == 0 {
            return Ok(sorted);
        }
        let passes = (self.most.max(1).ilog2() / DIGIT_BITS + 1) as usize;
        let (tiles, counts) = (len.div_ceil(TILE), passes << DIGIT_BITS);
        let totals = gpu.zeros(counts + passes + (tiles << DIGIT_BITS), DType::I64)?;
        let claimed = totals.narrow(0, counts, passes)?;
        let notices = totals.narrow(0, counts + passes, tiles << DIGIT_BITS)?;
        // SAFETY: the fields of `count_digits` in `kernels/sort.cu`.
        unsafe {
            gpu.launch("count_digits", Grid::turns(len), &[&self.keys, &totals, &len, &passes])
        }?;
        let launch = |pass: usize, keys: &Tensor, positions: Option<&Tensor>, to: &[Tensor; 2]| {
            // SAFETY: the fields of `sort_by_digit` in `kernels/sort.cu`.
            unsafe {
                gpu.launch(
                    "sort_by_digit",
                    Grid::blocks(tiles),
                    &[keys, &positions, &to[0], &to[1], &totals, &claimed, &notices, &len, &pass],
                )
            }
        };
        launch(0, &self.keys, None, &sorted)?;
        if passes > 1 {
            let mut spare = pair()?;
            for pass in 1..passes {
                launch(pass, &sorted[0], Some(&sorted[1]), &spare)?;
                std::mem::swap(&mut sorted, &mut spare);
            }
        }
        Ok(sorted)
    }
}

check!(Sort, |trial| {
    let sizes =
        [(0, 1), (1, 1), (33, 2), (2048, 256), (2049, 257), (6500, 1 << 17), (600, 1 << 62)];
    for (len, end) in sizes {
        for result in sort(&trial.ids(len, end)?, end as u64 - 1)? {
            trial.exact(format_args!("keys below {end}"), &result)?;
        }
    }
    let signed = trial.draw(&[300], DType::I64, |uniform| (uniform - 0.5) * 1e19)?;
    trial.exact("all 64 bits", &sort(&signed, u64::MAX)?[1])
});

/// The positions of some keys, grouped by key.
pub(crate) struct Groups {
    /// They ascend within each group.
    pub members: Tensor,
    /// Where each group starts, and then where the last one ends.
    pub starts: Tensor,
}
movable!(Groups { members, starts });

impl Groups {
    /// Keys are in `0..count`, or -1 for no group. Those follow the last group.
    pub fn new(keys: &Tensor, count: usize) -> Result<Self> {
        Group { keys: contiguous(keys)?, count }.run(keys.device())
    }

    /// The members of each group. It reads three numbers for each from the device.
    pub fn rows(&self) -> Result<Vec<Rows>> {
        Rows::runs(&self.members, &tensor_ids(&self.starts)?)
    }
}

struct Group {
    keys: Tensor,
    count: usize,
}
movable!(Group { keys });

impl Kernel for Group {
    const NAME: &str = "group";
    type Output = Groups;

    fn cpu(self) -> Result<Groups> {
        let keys = view::<i64>(&self.keys)?;
        let groups = keys.iter().map(|&key| (key as usize).min(self.count));
        let (mut starts, mut total) = (vec![0; self.count + 1], 0);
        groups.clone().for_each(|group| starts[group] += 1);
        starts.iter_mut().for_each(|start| (*start, total) = (total, total + *start));
        let (mut members, mut ends) = (zeroed::<i64>(keys.len())?, starts.clone());
        for (group, position) in groups.zip(0..) {
            members[ends[group]] = position;
            ends[group] += 1;
        }
        Ok(Groups {
            members: Tensor::from_vec(members, keys.len(), &Device::Cpu)?,
            starts: into_id_tensor(starts, &Device::Cpu)?,
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Groups> {
        let [keys, members] = sort(&self.keys, self.count as u64)?;
        Ok(Groups { members, starts: places(gpu, &keys, None, self.count + 1)? })
    }
}

check!(Group, |trial| {
    for (len, count) in [(0, 2), (1, 1), (700, 255), (700, 256), (130, 3000)] {
        let key = |uniform: f64| (uniform * 1.1 * count as f64).floor().min(count as f64) - 1.;
        let groups = Groups::new(&trial.draw(&[len], DType::I64, key)?, count)?;
        trial.exact(format_args!("members of {count} groups"), &groups.members)?;
        trial.exact("starts", &groups.starts)?;
    }
    Ok(())
});

/// For each of a few ids, how many of the ascending ones in `sorted` are less.
pub(crate) fn locate(sorted: &Tensor, ids: &[usize]) -> Result<Vec<usize>> {
    if sorted.elem_count() == 0 {
        return Ok(vec![0; ids.len()]);
    }
    let device = sorted.device();
    tensor_ids(&Locate { sorted: contiguous(sorted)?, ids: id_tensor(ids, device)? }.run(device)?)
}

struct Locate {
    sorted: Tensor,
    ids: Tensor,
}
movable!(Locate { sorted, ids });

impl Kernel for Locate {
    const NAME: &str = "locate";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let sorted = view::<i64>(&self.sorted)?;
        let place = |&id: &i64| sorted.partition_point(|&other| (other as u64) < id as u64);
        into_id_tensor(view::<i64>(&self.ids)?.iter().map(place).collect(), &Device::Cpu)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        places(gpu, &self.sorted, Some(&self.ids), self.ids.elem_count())
    }
}

/// Locates `ids`, or else `0..count`.
fn places(gpu: &Gpu, sorted: &Tensor, ids: Option<&Tensor>, count: usize) -> Result<Tensor> {
    let (places, len) = (gpu.uninit(count, DType::I64)?, sorted.elem_count());
    // SAFETY: the fields of `locate_ids` in `kernels/ids.cu`.
    unsafe {
        gpu.launch("locate_ids", Grid::threads(count), &[sorted, &ids, &places, &len, &count])
    }?;
    Ok(places)
}

check!(Locate, |trial| {
    for len in [0, 1, 300] {
        let (sorted, ids) = (cumsum(&trial.ids(len, 3)?, 0, false)?, trial.ids(131, len + 20)?);
        let places = Locate { sorted, ids }.run(trial.device())?;
        trial.exact(format_args!("among {len}"), &places)?;
    }
    Ok(())
});

/// [`distinct`] on a device, for one or more ids of up to `most`. It reads their number from there.
pub(super) struct Distinct {
    pub ids: Tensor,
    pub most: u64,
}
movable!(Distinct { ids });

impl Kernel for Distinct {
    const NAME: &str = "distinct";
    type Output = [Tensor; 2];

    fn cpu(self) -> Result<[Tensor; 2]> {
        let (ids, places) = distinct(bytemuck::cast_slice(&view::<i64>(&self.ids)?));
        Ok([into_id_tensor(ids, &Device::Cpu)?, into_id_tensor(places, &Device::Cpu)?])
    }

    fn cuda(self, gpu: &Gpu) -> Result<[Tensor; 2]> {
        let ([sorted, positions], len) = (sort(&self.ids, self.most)?, self.ids.elem_count());
        let steps = gpu.uninit(len, DType::I64)?;
        // SAFETY: the fields of `mark_steps` in `kernels/ids.cu`.
        unsafe { gpu.launch("mark_steps", Grid::threads(len), &[&sorted, &steps, &len]) }?;
        let numbers = cumsum(&steps, 0, false)?;
        let (ids, places) = (gpu.uninit(read_at(&numbers, &[len - 1])?[0] + 1, DType::I64)?, steps);
        // SAFETY: the fields of `collect_distinct` in `kernels/ids.cu`.
        unsafe {
            gpu.launch(
                "collect_distinct",
                Grid::threads(len),
                &[&sorted, &positions, &numbers, &ids, &places, &len],
            )
        }?;
        Ok([ids, places])
    }
}

check!(Distinct, |trial| {
    for (len, end) in [(1, 1), (2100, 300), (130, 1 << 40)] {
        let ids = trial.ids(len, end)?;
        for result in (Distinct { ids, most: end as u64 }).run(trial.device())? {
            trial.exact(format_args!("{len} ids below {end}"), &result)?;
        }
    }
    Ok(())
});

/// The distinct values in ascending order, and the place of each value among them.
pub(crate) fn distinct(values: &[usize]) -> (Vec<usize>, Vec<usize>) {
    let (Some(&low), Some(&high)) = (values.iter().min(), values.iter().max()) else {
        return Default::default();
    };
    if (high - low) / 4 > values.len() {
        let mut sorted = values.to_vec();
        sorted.par_sort_unstable();
        sorted.dedup();
        let places =
            values.par_iter().map(|value| sorted.partition_point(|other| other < value)).collect();
        return (sorted, places);
    }
    // Values this dense are quicker to tick off in a table.
    let mut table = vec![0; high - low + 1];
    values.iter().for_each(|value| table[value - low] = 1);
    let mut sorted = Vec::new();
    for (value, slot) in (low..).zip(&mut table).filter(|(_, slot)| **slot == 1) {
        *slot = sorted.len();
        sorted.push(value);
    }
    let mut places = Vec::with_capacity(values.len());
    prefer_huge_pages(places.spare_capacity_mut());
    places.extend(values.iter().map(|value| table[value - low]));
    (sorted, places)
}
