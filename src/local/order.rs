//! Sorts numbers of any dtype, by way of unsigned keys of the same order.

use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use super::binary::Binary;
use super::cast::{cast, widen};
use super::check::{check, numbers};
use super::copy::{contiguous, flatten, reshape};
use super::cuda::{Gpu, typed};
use super::device::zeros;
use super::elementwise::map;
use super::host::view;
use super::indices::with_each;
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, filled};
use super::rows::Rows;
use super::sort::sort;
use crate::error::Result;

/// An order of numbers, in which NaN is the greatest and the two zeros are equal.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub descending: bool,
}

/// The bits of a key for this dtype.
pub(crate) fn key_bits(dtype: DType) -> u32 {
    if dtype.size_in_bytes() > 4 { 64 } else { 32 }
}

fn most(dtype: DType) -> u64 {
    u64::MAX >> (64 - key_bits(dtype))
}

impl Order {
    /// An i64 for each element, which as a u64 ascends in this order.
    pub fn keys(self, x: &Tensor) -> Result<Tensor> {
        let least = match x.dtype() {
            _ if x.elem_count() == 0 => return zeros(x.shape(), DType::I64, x.device()),
            DType::I64 => i64::MIN,
            DType::I16 | DType::I32 => i32::MIN.into(),
            _ => 0,
        };
        let flip = if self.descending { most(x.dtype()) } else { 0 };
        let x = if x.dtype().is_int() { cast(x, DType::I64)? } else { widen(x)? };
        Keys { x: x.clone(), least: least as u64, flip }.run(x.device())
    }

    /// Sorts the last dim of `values`, keeping the order of equal ones, and `ids` along with it. Of
    /// each line it gives at most the first `keep`.
    pub fn sort(self, [values, ids]: [&Tensor; 2], keep: usize) -> Result<[Tensor; 2]> {
        let mut dims = values.dims().to_vec();
        let len = dims.pop().expect("a last dim");
        let keep = keep.min(len);
        dims.push(keep);
        let places = match dims.contains(&0) {
            true => Rows::Range(0..0),
            false => {
                let keys = reshape(&self.keys(values)?, &[values.elem_count() / len, len])?;
                let most = most(values.dtype());
                Rows::List(SortLines { keys, most, keep }.run(values.device())?)
            }
        };
        let pick = |x: &Tensor| reshape(&places.select(&flatten(x)?, 0)?, &dims);
        Ok([pick(values)?, pick(ids)?])
    }
}

struct Keys {
    /// In f32, f64 or i64.
    x: Tensor,
    least: u64,
    flip: u64,
}
movable!(Keys { x });

impl Kernel for Keys {
    const NAME: &str = "sort_keys";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { x, least, flip } = self;
        let of_float = |bits: u64, x: f64, all: u64| {
            let sign = all ^ (all >> 1);
            let key = if bits & sign == 0 { bits | sign } else { bits ^ all };
            (if x.is_nan() {
                all
            } else if x == 0. {
                sign
            } else {
                key
            } ^ flip) as i64
        };
        match x.dtype() {
            DType::F32 => map::<f32, i64, 1>([&x], &|[x], keys| {
                keys.map(x, |x| of_float(x.to_bits().into(), x.into(), u32::MAX.into()));
            }),
            DType::F64 => map::<f64, i64, 1>([&x], &|[x], keys| {
                keys.map(x, |x| of_float(x.to_bits(), x, u64::MAX));
            }),
            _ => map::<i64, i64, 1>([&x], &|[x], keys| {
                keys.map(x, |x| ((x as u64).wrapping_sub(least) ^ flip) as i64);
            }),
        }
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { x, least, flip } = self;
        // SAFETY: the fields of `sort_keys` in `kernels/keys.cu`.
        unsafe { gpu.map(&typed("sort_keys", x.dtype()), &[&least, &flip], [&x], DType::I64) }
    }
}

check!(Keys, |trial| {
    for (dtype, descending) in numbers().zip([false, true].into_iter().cycle()) {
        for x in [trial.special(&[133], dtype)?, trial.random(&[5, 7], dtype)?.t()?] {
            trial.exact(format_args!("of {dtype:?}"), &Order { descending }.keys(&x)?)?;
        }
    }
    Ok(())
});

/// For each line in turn, where its `keep` least keys lie in the whole matrix, from the least.
struct SortLines {
    keys: Tensor,
    most: u64,
    keep: usize,
}
movable!(SortLines { keys });

impl SortLines {
    /// `entry` joins a key and its place in the line into something that sorts by both.
    fn on_host<E: Ord + Send>(
        &self,
        entry: impl Fn(u64, u64) -> E + Sync,
        place: impl Fn(&E) -> u64 + Sync,
    ) -> Result<Tensor> {
        let (keys, keep, (lines, len)) = (contiguous(&self.keys)?, self.keep, self.keys.dims2()?);
        let keys = &*view::<i64>(&keys)?;
        let places =
            filled(lines * keep, GRAIN.div_ceil(len) * keep, &|start, places: &mut [i64]| {
                let mut entries = Vec::with_capacity(len);
                for (places, line) in places.chunks_mut(keep).zip(start / keep..) {
                    entries.clear();
                    let keys = keys[line * len..][..len].iter().zip(0..);
                    entries.extend(keys.map(|(&key, at)| entry(key as u64, at)));
                    if keep < len {
                        entries.select_nth_unstable(keep);
                        entries.truncate(keep);
                    }
                    // What other ranks have sorted comes in a few runs, which a stable sort merges.
                    let is_in_runs =
                        entries.array_windows().filter(|[a, b]| a > b).nth(64).is_none();
                    match rayon::current_num_threads() {
                        _ if is_in_runs => entries.sort(),
                        1 => entries.sort_unstable(),
                        _ => entries.par_sort_unstable(),
                    }
                    for (to, entry) in places.iter_mut().zip(&entries) {
                        *to = (line * len) as i64 + place(entry) as i64;
                    }
                }
            })?;
        Ok(Tensor::from_vec(places, lines * keep, &Device::Cpu)?)
    }
}

impl Kernel for SortLines {
    const NAME: &str = "sort_lines";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        match (self.most | self.keys.dims()[1] as u64) >> 32 {
            0 => self.on_host(|key, at| key << 32 | at, |entry| entry & u64::from(u32::MAX)),
            _ => self.on_host(|key, at| (key, at), |entry| entry.1),
        }
    }

    /// Sorts all keys as one line, and then by their line.
    fn cuda(self, _: &Gpu) -> Result<Tensor> {
        let (lines, len) = self.keys.dims2()?;
        let [_, mut places] = sort(&flatten(&self.keys)?, self.most)?;
        if lines > 1 {
            let [_, order] = sort(&with_each(&places, Binary::Div, len)?, lines as u64 - 1)?;
            places = Rows::List(order).select(&places, 0)?;
        }
        flatten(&reshape(&places, &[lines, len])?.narrow(1, 0, self.keep)?)
    }
}

check!(SortLines, |trial| {
    for (lines, len, keep, end) in [(1, 1, 1, 1), (1, 300, 7, 50), (5, 33, 33, 1 << 40)] {
        let keys = trial.ids(lines * len, end)?.reshape((lines, len))?;
        let places = SortLines { keys, most: end as u64, keep }.run(trial.device())?;
        trial.exact(format_args!("{lines} lines of {len}"), &places)?;
    }
    Ok(())
});
