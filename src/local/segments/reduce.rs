//! From the entries of each segment to one row.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};

use super::table::{Present, Table, in_two_passes};
use crate::error::Result;
use crate::local::cast::widen;
use crate::local::check::{FLOATS, check};
use crate::local::copy::{contiguous, join};
use crate::local::cuda::{Gpu, Grid, typed};
use crate::local::host::view;
use crate::local::ids::{id_tensor, tensor_ids};
use crate::local::indices::offsets;
use crate::local::kernel::{Kernel, movable};
use crate::local::memory::{GRAIN, Scratch, with_capacity};
use crate::local::number::{LONG_SUM, accumulator};
use crate::local::real::{Real, vectorized, with_real};
use crate::sharding::ReduceOp;

/// Entries in consecutive runs, each of which names a row of some table.
#[derive(Clone, Copy)]
pub(crate) struct Segments<'a> {
    /// Where each run starts, and then their end.
    pub offsets: &'a Tensor,
    /// Each entry's row. By default it is the entry's own index.
    pub rows: Option<&'a Tensor>,
}

impl Segments<'_> {
    /// The sum, minimum or maximum of each segment's rows, and zeros for an empty one. `dtype` is
    /// the table's, or its accumulator.
    ///
    /// `weights` is `[entries, heads]`, and scales each of a row's `heads` equal parts in a sum.
    pub fn reduce(
        self,
        table: Table,
        weights: Option<&Tensor>,
        op: ReduceOp,
        dtype: DType,
    ) -> Result<Tensor> {
        let (offsets, rows) = (self.offsets.clone(), self.rows.cloned());
        let weights = weights.map(contiguous).transpose()?;
        Reduce { offsets, rows, table, weights, op, dtype }.run(self.offsets.device())
    }

    /// The segment of each entry, given how many there are.
    pub fn owners(self, entries: usize) -> Result<Tensor> {
        Owners { offsets: self.offsets.clone(), entries }.run(self.offsets.device())
    }
}

struct Reduce<'a> {
    offsets: Tensor,
    rows: Option<Tensor>,
    table: Table<'a>,
    weights: Option<Tensor>,
    op: ReduceOp,
    dtype: DType,
}
movable!(Reduce<'_> { offsets, rows, table, weights });

impl Reduce<'_> {
    fn heads(&self) -> usize {
        self.weights.as_ref().map_or(1, |weights| weights.dims()[1])
    }
}

impl Kernel for Reduce<'_> {
    const NAME: &'static str = "reduce_segments";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let (heads, weights) = (self.heads(), self.weights.as_ref().map(widen).transpose()?);
        let (offsets, rows) =
            (view::<i64>(&self.offsets)?, self.rows.as_ref().map(view::<i64>).transpose()?);
        let (offsets, rows, len) = (&*offsets, rows.as_deref(), offsets.len() - 1);
        let run = (4 * GRAIN * len)
            .div_ceil((offsets[len] as usize + len) * self.table.own.dims()[1] + 1)
            .max(1);
        with_real!(self.dtype, T => {
            let weights = weights.as_ref().map(view::<T>).transpose()?;
            let fold = Fold { offsets, rows, weights: weights.as_deref(), heads, op: self.op };
            in_two_passes::<T>(self.table, (len, self.dtype), run, |table, first, output, skipped| vectorized!(fold.run(table, first, output, skipped)))
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (heads, Self { offsets, rows, table, weights, op, dtype }) = (self.heads(), self);
        let (len, width) = (offsets.elem_count() - 1, table.own.dims()[1]);
        let kernel = typed(&typed("reduce_segments", table.own.dtype()), dtype);
        let (output, grid) = (gpu.uninit((len, width), dtype)?, Grid::packets(len, width));
        table.launch_twice(|table| {
            // SAFETY: the fields of `reduce_segments` in `kernels/exact/segments.cu`.
            unsafe {
                gpu.launch(
                    &kernel,
                    grid,
                    &[table, &offsets, &rows, &weights, &output, &len, &width, &heads, &op],
                )
            }
        })?;
        Ok(output)
    }
}

#[derive(Clone, Copy)]
struct Fold<'a, T> {
    offsets: &'a [i64],
    rows: Option<&'a [i64]>,
    weights: Option<&'a [T]>,
    heads: usize,
    op: ReduceOp,
}

impl<T: Real> Fold<'_, T> {
    /// Gives `None` if a row is missing. Inlined, it would slow the loop over short segments.
    #[inline(never)]
    fn long_sum(self, table: Present<T>, entries: Range<usize>, total: &mut [T]) -> Option<()> {
        let (mut sums, part) = (vec![0.; table.width], table.width / self.heads);
        let mut copy = Scratch::new();
        for entry in entries {
            let row = table.row(self.rows.map_or(entry as i64, |rows| rows[entry]), &mut copy)?;
            for (head, (sums, row)) in sums.chunks_mut(part).zip(row.chunks(part)).enumerate() {
                let weight = self.weights.map_or(1., |all| all[entry * self.heads + head].to_f64());
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += weight * value.to_f64());
            }
        }
        total.iter_mut().zip(sums).for_each(|(total, sum)| *total = T::of(sum));
        Some(())
    }

    #[inline(always)]
    fn run(self, table: Present<T>, first: usize, output: &mut [T], skipped: &mut Vec<usize>) {
        #[inline(always)]
        fn update<T: Copy>(total: &mut [T], row: &[T], f: impl Fn(T, T) -> T) {
            total.iter_mut().zip(row).for_each(|(total, &value)| *total = f(*total, value));
        }

        let (part, mut copy) = (table.width / self.heads, Scratch::new());
        for (segment, total) in (first..).zip(output.chunks_exact_mut(table.width)) {
            let entries = self.offsets[segment] as usize..self.offsets[segment + 1] as usize;
            if entries.len() > LONG_SUM && self.op == ReduceOp::Sum {
                if self.long_sum(table, entries, total).is_none() {
                    skipped.push(segment);
                }
                continue;
            }
            for entry in entries.clone() {
                let row = self.rows.map_or(entry as i64, |rows| rows[entry]);
                let Some(row) = table.row(row, &mut copy) else {
                    total.fill(T::of(0.));
                    skipped.push(segment);
                    break;
                };
                match (self.weights, self.op) {
                    (Some(weights), _) => {
                        for (head, &weight) in
                            weights[entry * self.heads..][..self.heads].iter().enumerate()
                        {
                            update(
                                &mut total[head * part..][..part],
                                &row[head * part..],
                                |total, value| total + weight * value,
                            );
                        }
                    }
                    _ if entry == entries.start => total.copy_from_slice(row),
                    (_, ReduceOp::Min) => update(total, row, T::lesser),
                    (_, ReduceOp::Max) => update(total, row, T::greater),
                    _ => update(total, row, T::plus),
                }
            }
        }
    }
}

check!(Reduce<'_>, |trial| {
    let long = id_tensor(&[LONG_SUM, LONG_SUM + 1], trial.device())?;
    let offsets = offsets(&join(&[trial.ids(41, 4)?, long], 0)?)?;
    let entries = tensor_ids(&offsets)?[43];
    let rows = trial.ids(entries, 11)?;
    let named = Segments { offsets: &offsets, rows: Some(&rows) };
    for (dtype, width) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 3), (dtype, 18)]) {
        for (table, to) in
            Table::samples(trial, width, dtype)?.into_iter().zip([dtype, accumulator(dtype), dtype])
        {
            let (own, weights) = (table.own.dims()[0], trial.random(&[entries, 3], dtype)?);
            let sums = named.reduce(table, Some(&weights), ReduceOp::Sum, to)?;
            trial.exact(format_args!("weighted, with {own} rows at hand"), &sums)?;
        }
        for op in [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max] {
            let table = trial.special(&[entries, width], dtype)?.into();
            let totals = Segments { rows: None, ..named }.reduce(table, None, op, dtype)?;
            trial.exact(format_args!("{op:?}"), &totals)?;
        }
    }
    Ok(())
});

struct Owners {
    offsets: Tensor,
    entries: usize,
}
movable!(Owners { offsets });

impl Kernel for Owners {
    const NAME: &str = "segment_owners";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let mut owners = with_capacity::<i64>(self.entries)?;
        for (segment, &end) in (0..).zip(&view::<i64>(&self.offsets)?[1..]) {
            owners.resize(end as usize, segment);
        }
        Ok(Tensor::from_vec(owners, self.entries, &Device::Cpu)?)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { offsets, entries } = self;
        let (owners, segments) = (gpu.uninit(entries, DType::I64)?, offsets.elem_count() - 1);
        // SAFETY: the fields of `segment_owners` in `kernels/exact/segments.cu`.
        unsafe {
            gpu.launch(
                "segment_owners",
                Grid::threads(entries),
                &[&offsets, &owners, &segments, &entries],
            )
        }?;
        Ok(owners)
    }
}

check!(Owners, |trial| {
    for (segments, longest) in [(0, 1), (3, 1), (1, 200), (150, 3)] {
        let offsets = offsets(&trial.ids(segments, longest)?)?;
        let owners =
            Segments { offsets: &offsets, rows: None }.owners(tensor_ids(&offsets)?[segments])?;
        trial.exact(format_args!("of {segments} segments"), &owners)?;
    }
    Ok(())
});
