//! Picks rows: the slices of a tensor along one dim.

use std::ops::Range;

use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::check::{check, numbers};
use super::copy::contiguous;
use super::cuda::{Gpu, Grid, address};
use super::device::zeros;
use super::dims::{part_of, row_width, with_len};
use super::host::{Buffer, byte_len, view, with_bytes};
use super::ids::{id_tensor, sequence, tensor_ids};
use super::kernel::{Kernel, Movable, movable};
use super::memory::with_capacity;
use crate::error::Result;

/// Bytes that are worth a task of their own.
pub(super) const GRAIN: usize = 1 << 16;

/// Some rows of a tensor, in order. Whoever makes it keeps them in range.
#[derive(Clone)]
pub(crate) enum Rows {
    Range(Range<usize>),
    /// An i64 vector on the device of the tensor.
    List(Tensor),
}

impl Rows {
    /// A list of rows, as a range if it is one.
    pub fn new(rows: &[usize], device: &Device) -> Result<Self> {
        let start = rows.first().copied().unwrap_or_default();
        let range = start..start + rows.len();
        if rows.iter().copied().eq(range.clone()) {
            return Ok(Self::Range(range));
        }
        Ok(Self::List(id_tensor(rows, device)?))
    }

    /// The runs between the `cuts` of an i64 vector, each of which ascends strictly. Those without
    /// gaps become ranges. It reads the ends of each from the device.
    pub fn runs(list: &Tensor, cuts: &[usize]) -> Result<Vec<Self>> {
        let filled = cuts.array_windows().filter(|[start, end]| start < end);
        let ends: Vec<usize> = filled.flat_map(|&[start, end]| [start, end - 1]).collect();
        let ends = read_at(list, &ends)?;
        let mut ends = ends.as_chunks().0.iter();
        let run = |&[start, end]: &[usize; 2]| match (start < end).then(|| ends.next()).flatten() {
            None => Ok(Self::Range(0..0)),
            Some(&[first, last]) if last - first < end - start => Ok(Self::Range(first..last + 1)),
            Some(_) => Ok(Self::List(list.narrow(0, start, end - start)?)),
        };
        cuts.array_windows().map(run).collect()
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Range(range) => range.len(),
            Self::List(list) => list.elem_count(),
        }
    }

    /// One of so many nearly equal runs of them.
    pub fn part(&self, part: usize, parts: usize) -> Result<Self> {
        let run = part_of(self.len(), part, parts);
        Ok(match self {
            Self::Range(rows) => Self::Range(rows.start + run.start..rows.start + run.end),
            Self::List(list) => Self::List(Self::Range(run).select(list, 0)?),
        })
    }

    /// These rows of a tensor. A range is a view.
    pub fn select(&self, tensor: &Tensor, dim: usize) -> Result<Tensor> {
        let dims = with_len(tensor.dims(), dim, self.len());
        match self {
            _ if dims.contains(&0) => zeros(dims, tensor.dtype(), tensor.device()),
            Self::Range(range) => Ok(tensor.narrow(dim, range.start, range.len())?),
            Self::List(list) => {
                SelectRows { table: contiguous(tensor)?, list: contiguous(list)?, dim }
                    .run(tensor.device())
            }
        }
    }

    /// As a contiguous i64 vector.
    pub fn list(&self, device: &Device) -> Result<Tensor> {
        match self {
            Self::Range(range) => sequence(range.start as i64, 1, range.len(), device),
            Self::List(list) => contiguous(list),
        }
    }
}

impl Movable for Rows {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        match self {
            Self::Range(_) => Ok(()),
            Self::List(list) => list.move_to(device),
        }
    }
}

struct SelectRows {
    table: Tensor,
    list: Tensor,
    dim: usize,
}
movable!(SelectRows { table, list });

impl Kernel for SelectRows {
    const NAME: &str = "select_rows";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { table, list, dim } = &self;
        let list = view::<i64>(list)?;
        let mut output = Buffer::new(with_len(table.dims(), *dim, list.len()), table.dtype())?;
        let width = row_width(table, *dim) * table.dtype().size_in_bytes();
        with_bytes(table, |input| {
            copy_rows(output.bytes_mut(), input, &list, table.dims()[*dim], width);
        })?;
        Ok(output.into_tensor())
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { table, list, dim } = self;
        let (count, len) = (list.elem_count(), table.dims()[dim]);
        let output = gpu.uninit(with_len(table.dims(), dim, count), table.dtype())?;
        let bytes = row_width(&table, dim) * table.dtype().size_in_bytes();
        // The widest word to which every row is aligned.
        let word = 1 << (bytes | address(&table)? as usize | 16).trailing_zeros();
        let (words, width) = (byte_len(&output) / word, bytes / word);
        // SAFETY: the fields of `select_rows` in `kernels/rows.cu`.
        unsafe {
            gpu.launch(
                &format!("select_rows_{word}"),
                Grid::threads(words),
                &[&table, &list, &output, &words, &count, &len, &width],
            )
        }?;
        Ok(output)
    }
}

check!(SelectRows, |trial| {
    for dtype in numbers() {
        for (dims, count) in [([1, 2, 1], 1), ([3, 9, 3], 43), ([1, 40, 16], 9), ([2, 7, 2], 130)] {
            // A view, whose rows are less aligned than their width allows.
            let table = trial.special(&[dims.iter().product::<usize>() + 2], dtype)?;
            for start in [0, 2] {
                let table = table.narrow(0, start, table.elem_count() - 2)?.reshape(&dims)?;
                let rows = Rows::List(trial.ids(count, dims[1])?);
                trial.exact(format_args!("from element {start}"), &rows.select(&table, 1)?)?;
            }
        }
    }
    Ok(())
});

fn copy_rows(output: &mut [u8], input: &[u8], list: &[i64], len: usize, width: usize) {
    let slabs = output.par_chunks_mut(list.len() * width).zip(input.par_chunks(len * width));
    slabs.for_each(|(output, input)| {
        let run = GRAIN.div_ceil(width);
        output.par_chunks_mut(run * width).zip(list.par_chunks(run)).for_each(|(output, list)| {
            // With a constant width, a short row is moved without a call.
            match width {
                4 => copy_run(output, input, list, 4),
                8 => copy_run(output, input, list, 8),
                32 => copy_run(output, input, list, 32),
                64 => copy_run(output, input, list, 64),
                _ => copy_run(output, input, list, width),
            }
        });
    });
}

#[inline(always)]
fn copy_run(output: &mut [u8], input: &[u8], list: &[i64], width: usize) {
    for (to, &row) in output.chunks_exact_mut(width).zip(list) {
        to.copy_from_slice(&input[row as usize * width..][..width]);
    }
}

/// Some elements of an integer vector, as ids. The copies on the way are of one run at a time.
pub(crate) fn read_at(vector: &Tensor, places: &[usize]) -> Result<Vec<usize>> {
    let (vector, mut ids) = (contiguous(vector)?, with_capacity(places.len())?);
    for places in places.chunks(GRAIN) {
        ids.extend(tensor_ids(&Rows::new(places, vector.device())?.select(&vector, 0)?)?);
    }
    Ok(ids)
}

/// The runs of dim 0 between some cuts.
pub(crate) fn cut(tensor: &Tensor, cuts: &[usize]) -> Result<Vec<Tensor>> {
    cuts.array_windows().map(|&[start, end]| Rows::Range(start..end).select(tensor, 0)).collect()
}
