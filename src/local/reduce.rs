//! Reductions along dims.

use candle_core::{DType, Device, Tensor};

use super::cast::{cast, widen};
use super::check::{check, numbers};
use super::copy::contiguous;
use super::cuda::{Gpu, Grid, THREADS, typed};
use super::dims::{row_width, with_len};
use super::fill::{identity, neutral};
use super::floats::{FloatView, Floats};
use super::host::with_accumulator;
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, Scratch, filled};
use super::number::{Number, accumulator, no_arithmetic};
use super::real::fold_lanes;
use super::unary::Unary;
use crate::error::Result;
use crate::sharding::ReduceOp;

pub(super) const OPS: [ReduceOp; 4] =
    [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max];

/// Reduces some dims to length 1, and divides by `divisor` before any rounding to 16 bits.
pub(crate) fn reduce(x: &Tensor, dims: &[usize], op: ReduceOp, divisor: f64) -> Result<Tensor> {
    reduce_to(x.dtype(), x, dims, op, divisor)
}

/// The same into another dtype, which has the same accumulator.
pub(crate) fn reduce_to(
    dtype: DType,
    x: &Tensor,
    dims: &[usize],
    op: ReduceOp,
    divisor: f64,
) -> Result<Tensor> {
    if x.elem_count() == 0 {
        let nothing = identity(op, &without(x.dims(), dims).into(), dtype, x.device())?;
        return divided(nothing, divisor);
    }
    let (mut dims, mut total) = (dims.to_vec(), x.clone());
    dims.sort_unstable();
    let mut runs = dims.chunk_by(|a, b| a + 1 == *b).peekable();
    while let Some(run) = runs.next() {
        let (dtype, divisor) =
            if runs.peek().is_some() { (accumulator(dtype), 1.) } else { (dtype, divisor) };
        total = Reduce { x: contiguous(&total)?, run, op, divisor, dtype }.run(x.device())?;
    }
    cast(&total, dtype)
}

/// A shape with some dims at length 1.
fn without(shape: &[usize], dims: &[usize]) -> Vec<usize> {
    dims.iter().fold(shape.to_vec(), |shape, &dim| with_len(&shape, dim, 1))
}

fn divided(x: Tensor, divisor: f64) -> Result<Tensor> {
    if divisor == 1. { Ok(x) } else { Unary::Over(divisor).apply(&x) }
}

struct Reduce<'a> {
    x: Tensor,
    /// Adjacent dims.
    run: &'a [usize],
    op: ReduceOp,
    divisor: f64,
    dtype: DType,
}
movable!(Reduce<'_> { x });

impl Kernel for Reduce<'_> {
    const NAME: &'static str = "reduce";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let x = if self.x.dtype() == DType::F8E4M3 { widen(&self.x)? } else { self.x };
        let total = with_accumulator!(accumulator(x.dtype()), T => on_host::<T>(&x, self.run, self.op)?,
            else return Err(no_arithmetic(x.dtype())));
        cast(&divided(total, self.divisor)?, self.dtype)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        /// The rows that a thread folds in one pass, and the columns of a tile.
        const DEPTH: usize = 64;
        const TILE: usize = 16;
        let Self { mut x, run, op, .. } = self;
        let (shape, width) = (without(x.dims(), run), row_width(&x, run[run.len() - 1]));
        let slabs = shape.iter().product::<usize>() / width;
        loop {
            let (len, tile) =
                (x.elem_count() / (slabs * width), width.min(TILE).next_power_of_two());
            let team = len.div_ceil(4).next_power_of_two().min(THREADS / tile);
            let chunks = len.div_ceil(team * DEPTH);
            let (dtype, divisor) = match chunks {
                1 => (self.dtype, self.divisor),
                _ => (accumulator(self.dtype), 1.),
            };
            let output = gpu.uninit((slabs, chunks, width), dtype)?;
            // SAFETY: the fields of `reduce` in `kernels/reduce.cu`.
            unsafe {
                gpu.launch(
                    &typed(&typed("reduce", x.dtype()), dtype),
                    Grid::threads(slabs * chunks * width.next_multiple_of(tile) * team),
                    &[&x, &output, &slabs, &len, &width, &chunks, &tile, &team, &op, &divisor],
                )
            }?;
            if chunks == 1 {
                return Ok(output.reshape(shape)?);
            }
            x = output;
        }
    }
}

check!(Reduce<'_>, |trial| {
    for dtype in numbers() {
        for dims in [[1, 1, 1], [37, 3, 1], [1, 8200, 1], [2, 70, 3], [1, 515, 17]] {
            let (x, divisor) = (trial.random(&dims, dtype)?, if dtype.is_int() { 1. } else { 3. });
            trial.close("sum", &reduce(&x, &[1], ReduceOp::Sum, divisor)?)?;
        }
        let (x, special) = (trial.random(&[3, 5, 2], dtype)?, trial.special(&[33, 5], dtype)?);
        for op in OPS {
            trial.close(format_args!("{op:?} of two runs"), &reduce(&x, &[0, 2], op, 1.)?)?;
        }
        for op in [ReduceOp::Min, ReduceOp::Max] {
            trial.close(
                format_args!("{op:?} of special values"),
                &reduce(&special, &[1], op, 1.)?,
            )?;
        }
    }
    Ok(())
});

/// Reduces adjacent dims block by block, and then the blocks' results. Rounding errors so grow
/// with the logarithm of the length, and do not depend on the number of threads.
fn on_host<T: Number>(x: &Tensor, run: &[usize], op: ReduceOp) -> Result<Tensor> {
    let (first, last) = (run[0], run[run.len() - 1]);
    let mut len: usize = x.dims()[first..=last].iter().product();
    let width: usize = x.dims()[last + 1..].iter().product();
    let block = if width == 1 { 2048 } else { 128 };
    let pass = |input: Floats<T>, slabs: usize, len: usize| {
        let blocks = len.div_ceil(block);
        let piece = GRAIN.div_ceil(len.min(block) * width) * width;
        let first = |total: usize| (total / blocks * len + total % blocks * block) * width;
        filled(slabs * blocks * width, piece, &|start, output: &mut [T]| {
            let [from, to] = [start, start + output.len()].map(|at| first(at / width));
            let (mut copy, mut done) = (Scratch::new(), start / width % blocks * block);
            let mut rest = input.run(from, to - from, &mut copy);
            for total in output.chunks_exact_mut(width) {
                let rows;
                (rows, rest) = rest.split_at(block.min(len - done) * width);
                done = if done + block < len { done + block } else { 0 };
                match op {
                    ReduceOp::Sum => fold_rows(rows, total, neutral(op), T::plus),
                    ReduceOp::Product => fold_rows(rows, total, neutral(op), T::times),
                    ReduceOp::Min => fold_rows(rows, total, neutral(op), T::lesser),
                    ReduceOp::Max => fold_rows(rows, total, neutral(op), T::greater),
                }
            }
        })
    };
    let slabs = x.elem_count() / (len * width);
    let mut total = pass(FloatView::new(x)?.floats(), slabs, len)?;
    while len > block {
        len = len.div_ceil(block);
        total = pass(Floats::Wide(&total), slabs, len)?;
    }
    Ok(Tensor::from_vec(total, without(x.dims(), run), &Device::Cpu)?)
}

fn fold_rows<T: Copy>(rows: &[T], total: &mut [T], start: T, fold: impl Fn(T, T) -> T) {
    if let [total] = total {
        *total = fold_lanes(rows, rows, start, |value, _| value, fold);
        return;
    }
    total.fill(start);
    // Memory gives several streams faster than one.
    let width = total.len();
    let quarter = rows.len() / (4 * width) * width;
    for at in (0..quarter).step_by(width) {
        let [a, b, c, d] = [0, 1, 2, 3].map(|stream| &rows[stream * quarter + at..][..width]);
        for (total, (((&a, &b), &c), &d)) in total.iter_mut().zip(a.iter().zip(b).zip(c).zip(d)) {
            *total = fold(*total, fold(fold(a, b), fold(c, d)));
        }
    }
    for row in rows[4 * quarter..].chunks_exact(width) {
        total.iter_mut().zip(row).for_each(|(total, &value)| *total = fold(*total, value));
    }
}
