//! Adds rows into a tensor, in an order that no thread count changes.

use std::collections::HashMap;
use std::sync::OnceLock;

use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use super::cast::{cast, widen};
use super::check::{check, numbers};
use super::copy::{contiguous, join};
use super::cuda::{Gpu, Grid, typed};
use super::device::zeros;
use super::dims::{row_width, with_len};
use super::host::{change, view, with_accumulator};
use super::kernel::{Kernel, movable};
use super::memory::{filled, prefetch_run, zeroed};
use super::number::{LONG_SUM, Number, accumulator, no_arithmetic};
use super::rows::{GRAIN, Rows};
use super::sort::Groups;
use crate::error::Result;

/// The reverse of [`Rows::select`]: `len` rows of zeros, to which each of one or more terms is
/// added at its rows, in order. Narrow floats are summed in f32.
pub(crate) fn add_rows(terms: &[(&Rows, &Tensor)], dim: usize, len: usize) -> Result<Tensor> {
    Adder::default().add(terms, dim, len)
}

/// Does [`add_rows`] many times with the same rows and length. A GPU groups the rows by where they
/// go, and this keeps the groups.
#[derive(Default)]
pub(crate) struct Adder(OnceLock<Groups>);

impl Adder {
    pub fn add(&self, terms: &[(&Rows, &Tensor)], dim: usize, len: usize) -> Result<Tensor> {
        let like = terms[0].1;
        let terms: Vec<_> = terms.iter().filter(|(_, term)| term.elem_count() > 0).collect();
        match terms[..] {
            [] => return zeros(with_len(like.dims(), dim, len), like.dtype(), like.device()),
            [(Rows::Range(rows), term)] if rows.len() == len => return Ok((*term).clone()),
            _ => {}
        }
        let dtype = if like.dtype() == DType::F8E4M3 { DType::F32 } else { like.dtype() };
        let terms = terms.iter().map(|&&(rows, term)| Ok((rows.clone(), cast(term, dtype)?)));
        let kernel = AddRows { terms: terms.collect::<Result<_>>()?, dim, len, groups: &self.0 };
        cast(&kernel.run(like.device())?, like.dtype())
    }
}

struct AddRows<'a> {
    terms: Vec<(Rows, Tensor)>,
    dim: usize,
    len: usize,
    groups: &'a OnceLock<Groups>,
}
movable!(AddRows<'_> { terms });

impl Kernel for AddRows<'_> {
    const NAME: &'static str = "add_rows";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { terms, dim, len, .. } = &self;
        let (dims, dtype) = (with_len(terms[0].1.dims(), *dim, *len), terms[0].1.dtype());
        let terms = terms
            .iter()
            .map(|(rows, term)| Ok((rows.list(&Device::Cpu)?, contiguous(&widen(term)?)?)));
        let terms = terms.collect::<Result<Vec<_>>>()?;
        let mut total = with_accumulator!(accumulator(dtype), T => add_on_host::<T>(&terms, dims, *dim)?,
            else return Err(no_arithmetic(dtype)));
        if total.dtype() == DType::F32 {
            total = with_long_sums(total, &terms, *dim)?;
        }
        cast(&total, dtype)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { terms, dim, len, groups } = self;
        let (rows, terms): (Vec<_>, Vec<_>) = terms.into_iter().unzip();
        let Groups { members, starts } = match groups.get() {
            Some(groups) => groups,
            None => {
                let lists = rows.iter().map(|rows| rows.list(gpu.device()));
                let new = Groups::new(&join(&lists.collect::<Result<Vec<_>>>()?, 0)?, len)?;
                groups.get_or_init(|| new)
            }
        };
        let term = contiguous(&join(&terms, dim)?)?;
        let total = gpu.uninit(with_len(term.dims(), dim, len), term.dtype())?;
        let (elements, width) = (total.elem_count(), row_width(&term, dim));
        // SAFETY: the fields of `add_rows` in `kernels/rows.cu`.
        unsafe {
            gpu.launch(
                &typed("add_rows", term.dtype()),
                Grid::threads(elements),
                &[&term, members, starts, &total, &elements, &term.dims()[dim], &len, &width],
            )
        }?;
        Ok(total)
    }
}

check!(AddRows, |trial| {
    for dtype in numbers() {
        for ([slabs, count, width], len) in
            [([1, 2, 1], 1), ([3, 130, 3], 9), ([2, 390, 2], 3), ([1, 70, 5], 300)]
        {
            let rows = [Rows::List(trial.ids(count, len)?), Rows::Range(len / 2..len)];
            let adder = Adder::default();
            for time in ["first", "second"] {
                let first = trial.random(&[slabs, count, width], dtype)?;
                let second = trial.special(&[slabs, rows[1].len(), width], dtype)?;
                let total = adder.add(&[(&rows[0], &first), (&rows[1], &second)], 1, len)?;
                trial.exact(format_args!("{count} rows, the {time} time"), &total)?;
            }
        }
    }
    Ok(())
});

fn add_on_host<T: Number>(
    terms: &[(Tensor, Tensor)],
    dims: Vec<usize>,
    dim: usize,
) -> Result<Tensor> {
    let mut total = filled::<T>(dims.iter().product(), GRAIN, &|_, _| {})?;
    for (list, term) in terms {
        let width = row_width(term, dim);
        let (list, term) = (view::<i64>(list)?, view::<T>(term)?);
        let list = &*list;
        // Each thread owns a band of the output and scans the whole list, which fixes the order.
        let band = dims[dim].div_ceil(rayon::current_num_threads()).max(GRAIN / width).max(1);
        let slabs =
            total.par_chunks_mut(dims[dim] * width).zip(term.par_chunks(list.len() * width));
        slabs.for_each(|(total, term)| {
            total.par_chunks_mut(band * width).enumerate().for_each(|(index, total)| {
                let mut own = [(0, 0); 1024];
                for (list, term) in list.chunks(own.len()).zip(term.chunks(own.len() * width)) {
                    // Without a branch, as no processor can guess whose a row is.
                    let mut len = 0;
                    for (at, &row) in list.iter().enumerate() {
                        own[len] = ((row as usize).wrapping_sub(index * band), at);
                        len += usize::from(own[len].0 < band);
                    }
                    for (index, &(row, at)) in own[..len].iter().enumerate() {
                        if let Some(&(row, at)) = own[..len].get(index + 16) {
                            prefetch_run(total.as_ptr().wrapping_add(row * width), width);
                            prefetch_run(term.as_ptr().wrapping_add(at * width), width);
                        }
                        let (to, from) = (&mut total[row * width..][..width], &term[at * width..]);
                        to.iter_mut().zip(from).for_each(|(to, &from)| *to = to.plus(from));
                    }
                }
            });
        });
    }
    Ok(Tensor::from_vec(total, dims, &Device::Cpu)?)
}

/// Sums again, in f64, the rows of a fresh f32 total that have many terms.
fn with_long_sums(total: Tensor, terms: &[(Tensor, Tensor)], dim: usize) -> Result<Tensor> {
    let (len, width) = (total.dims()[dim], row_width(&total, dim));
    let (mut counts, mut places) = (zeroed::<u8>(len)?, HashMap::new());
    for (list, _) in terms {
        for row in view::<i64>(list)?.iter().map(|&row| row as usize) {
            if usize::from(counts[row]) == LONG_SUM {
                places.insert(row, places.len() * width);
            }
            counts[row] = counts[row].saturating_add(1);
        }
    }
    if places.is_empty() {
        return Ok(total);
    }
    change(&total, |total: &mut [f32]| {
        for (slab, total) in total.chunks_mut(len * width).enumerate() {
            let mut sums = vec![0f64; places.len() * width];
            for (list, term) in terms {
                let (list, term) = (view::<i64>(list)?, view::<f32>(term)?);
                for (&row, from) in list.iter().zip(term[slab * list.len() * width..].chunks(width))
                {
                    if usize::from(counts[row as usize]) > LONG_SUM {
                        let to = &mut sums[places[&(row as usize)]..];
                        to.iter_mut().zip(from).for_each(|(to, &from)| *to += f64::from(from));
                    }
                }
            }
            for (&row, &place) in &places {
                let to = &mut total[row * width..][..width];
                to.iter_mut().zip(&sums[place..]).for_each(|(to, &sum)| *to = sum as f32);
            }
        }
        Ok(())
    })?;
    Ok(total)
}
