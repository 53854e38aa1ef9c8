//! Makes each row along a dim from a few others: their weighted sum, or their maximum.

mod cpu;
mod table;

use std::convert::identity;

use candle_core::{DType, Tensor};
use half::bf16;

pub(crate) use self::table::Taps;
use super::cast::{cast, widen};
use super::check::{FLOATS, check, numbers};
use super::copy::contiguous;
use super::cuda::{Argument, Gpu, Grid, typed};
use super::device::zeros;
use super::dims::{row_width, with_len};
use super::host::with_accumulator;
use super::kernel::{Kernel, movable};
use super::number::{LONG_SUM, Number, accumulator, no_arithmetic};
use super::stored::{Stored, with_stored};
use crate::error::Result;
use crate::sharding::ReduceOp;

impl Taps {
    /// The weighted sums. A row without taps is zero.
    pub fn sum(&self, x: &Tensor, dim: usize) -> Result<Tensor> {
        self.fold(x, dim, ReduceOp::Sum)
    }

    /// The maxima, or NaN where a tap is.
    pub fn max(&self, x: &Tensor, dim: usize) -> Result<Tensor> {
        self.fold(x, dim, ReduceOp::Max)
    }

    fn fold(&self, x: &Tensor, dim: usize, op: ReduceOp) -> Result<Tensor> {
        if x.elem_count() == 0 || self.is_empty() {
            return zeros(with_len(x.dims(), dim, self.len()), x.dtype(), x.device());
        }
        let is_long = op == ReduceOp::Sum && x.dtype().is_float() && self.widest() > LONG_SUM;
        cast(&Fold { taps: self, x: computable(x)?, dim, op, is_long }.run(x.device())?, x.dtype())
    }

    /// The gradient of [`max`](Self::max), in which the first of equal taps wins, in at least f32.
    pub fn max_backward(&self, gradient: &Tensor, x: &Tensor, dim: usize) -> Result<Tensor> {
        if gradient.elem_count() == 0 {
            return zeros(x.shape(), accumulator(x.dtype()), x.device());
        }
        ToWinners { taps: self, inputs: [computable(gradient)?, computable(x)?], dim }
            .run(x.device())
    }

    /// Starts a kernel of `kernels/taps.cu` on rows of `x`, and gives its output.
    ///
    /// # Safety
    /// Its fields are the taps, `x`, those `before` the output, the output, and those `after` it.
    unsafe fn launch(
        &self,
        gpu: &Gpu,
        (kernel, dtype): (&str, DType),
        (x, dim): (&Tensor, usize),
        [before, after]: [&[&dyn Argument]; 2],
    ) -> Result<Tensor> {
        let (table, output) =
            (gpu.table(self.words())?, gpu.uninit(with_len(x.dims(), dim, self.len()), dtype)?);
        let slabs: usize = x.dims()[..dim].iter().product();
        let taps: [&dyn Argument; _] =
            [&table, &slabs, &self.len(), &self.sources, &row_width(x, dim), x];
        let fields = [&taps, before, &[&output], after].concat();
        // SAFETY: the caller's.
        unsafe {
            gpu.launch(&typed(kernel, x.dtype()), Grid::threads(output.elem_count()), &fields)
        }?;
        Ok(output)
    }
}

/// Contiguous, and not of 8-bit floats.
fn computable(x: &Tensor) -> Result<Tensor> {
    contiguous(&if x.dtype().size_in_bytes() == 1 { widen(x)? } else { x.clone() })
}

struct Fold<'a> {
    taps: &'a Taps,
    x: Tensor,
    dim: usize,
    op: ReduceOp,
    /// Whether it is summed in f64.
    is_long: bool,
}

movable!(Fold<'_> { x });

impl Kernel for Fold<'_> {
    const NAME: &'static str = "taps";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { taps, x, dim, op, is_long } = self;
        // The usual pool under mixed precision, which is worth a form of its own.
        if (x.dtype(), op) == (DType::BF16, ReduceOp::Max) {
            return cpu::fold(taps, (&x, dim), (bf16::widen, bf16::narrow), f32::greater);
        }
        let x = &if is_long { cast(&x, DType::F64)? } else { widen(&x)? };
        with_accumulator!(x.dtype(), T => match op {
            ReduceOp::Sum => cpu::fold(taps, (x, dim), (identity, identity), T::plus),
            _ => cpu::fold(taps, (x, dim), (identity, identity), T::greater),
        }, else Err(no_arithmetic(x.dtype())))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { taps, x, dim, op, is_long } = &self;
        // SAFETY: the fields of `taps`.
        unsafe {
            taps.launch(gpu, ("taps", x.dtype()), (x, *dim), [&[], &[op, is_long, &taps.divisor]])
        }
    }
}

struct ToWinners<'a> {
    taps: &'a Taps,
    /// The gradient, and the argument of the maxima.
    inputs: [Tensor; 2],
    dim: usize,
}

movable!(ToWinners<'_> { inputs });

impl Kernel for ToWinners<'_> {
    const NAME: &'static str = "max_pool_backward";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { taps, inputs: [g, x], dim } = self;
        with_stored!(x.dtype(), S => cpu::to_winners::<S>(taps, &g, &x, dim))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { taps, inputs: [g, x], dim } = self;
        // SAFETY: the fields of `winners` and of `to_winners`.
        unsafe {
            let winners = taps.launch(gpu, ("winners", DType::I64), (&x, dim), [&[], &[]])?;
            taps.transposed()?.launch(
                gpu,
                ("to_winners", accumulator(x.dtype())),
                (&g, dim),
                [&[&winners], &[]],
            )
        }
    }
}

/// For checks: three windows that overlap, over seven rows.
fn pool() -> Result<Taps> {
    Taps::new(7, (0..3).map(|row| (2 * row..2 * row + 3).map(|at| (at, 1.))))
}

check!(Fold<'_>, |trial| {
    let ragged = Taps::new(7, (0..4).map(|row| (row..2 * row).map(|at| (at, at as f64 / 3.))))?;
    let long = Taps::new(200, (0..2).map(|row| (row..199).map(|at| (at, 0.25))))?.over(3.);
    for (dtype, width) in numbers().flat_map(|dtype| [(dtype, 1), (dtype, 3)]) {
        let (x, special) =
            (trial.random(&[2, 7, width], dtype)?, trial.special(&[23, 7, width], dtype)?);
        trial.close("sums", &ragged.sum(&x, 1)?)?;
        trial.close("maxima", &pool()?.max(&special, 1)?)?;
        if dtype.is_float() {
            let x = trial.random(&[2, 200, width], dtype)?;
            trial.close("long sums", &long.sum(&x, 1)?)?;
        }
    }
    Ok(())
});

check!(ToWinners<'_>, |trial| {
    for (dtype, width) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 3)]) {
        let tie = |uniform: f64| if uniform < 0.1 { f64::NAN } else { (3. * uniform).floor() };
        let (ties, gradient) =
            (trial.draw(&[23, 7, width], dtype, tie)?, trial.random(&[23, 3, width], dtype)?);
        trial.close("with ties", &pool()?.max_backward(&gradient, &ties, 1)?)?;
    }
    Ok(())
});
