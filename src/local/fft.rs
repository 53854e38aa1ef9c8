//! Fourier transforms of lines. A complex number is a pair along the last dim.

use candle_core::{DType, Device, Tensor};
use rustfft::num_complex::Complex;
use rustfft::{FftDirection, FftNum, FftPlanner};

use super::binary::Binary;
use super::cast::{cast, widen};
use super::check::check;
use super::copy::{compact, contiguous, join, pad};
use super::cuda::Gpu;
use super::device::zeros;
use super::dims::with_len;
use super::host::view;
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, filled};
use super::real::{Real, with_real};
use super::rows::Rows;
use crate::error::Result;

/// A linear map between a signal and some of its frequencies. Flipping `inverse` transposes it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transform {
    /// The length of the signal.
    pub len: usize,
    /// Whether the signal is real.
    pub real: bool,
    /// The spectrum holds the first so many frequencies, and then the last so many.
    pub modes: (usize, usize),
    /// Whether it goes from the spectrum to the signal.
    pub inverse: bool,
    /// Whether frequencies are weighted as they must be to undo the plain transform.
    pub weighted: bool,
}

impl Transform {
    /// The length of a resulting line, and the numbers in each of its elements.
    pub fn result(&self) -> [usize; 2] {
        match self.inverse {
            true => [self.len, if self.real { 1 } else { 2 }],
            false => [self.modes.0 + self.modes.1, 2],
        }
    }

    /// Transforms `[lines, length, 1 or 2]`.
    pub fn apply(&self, lines: &Tensor) -> Result<Tensor> {
        let (&Self { len, modes: (low, high), .. }, [rows, parts]) = (self, self.result());
        if lines.elem_count() == 0 {
            return zeros((lines.dims()[0], rows, parts), lines.dtype(), lines.device());
        }
        let x = widen(lines)?;
        let run = |x: &Tensor, rows| Rows::Range(rows).select(x, 1);
        let result = if self.inverse {
            let x = self.weigh(x)?;
            let gap = zeros(with_len(x.dims(), 1, len - low - high), x.dtype(), x.device())?;
            let spectrum = join(&[run(&x, 0..low)?, gap, run(&x, low..low + high)?], 1)?;
            complex(&spectrum, true)?.narrow(2, 0, parts)?
        } else {
            let signal = if self.real { pad(&x, 2, [0, 1])? } else { x };
            let x = complex(&signal, false)?;
            self.weigh(join(&[run(&x, 0..low)?, run(&x, len - high..len)?], 1)?)?
        };
        contiguous(&cast(&result, lines.dtype())?)
    }

    fn weigh(&self, spectrum: Tensor) -> Result<Tensor> {
        if !self.weighted {
            return Ok(spectrum);
        }
        // In a real signal, a frequency also stands for its mirror image, unless it is its own.
        let count =
            |mode: usize| if self.real && !(2 * mode).is_multiple_of(self.len) { 2. } else { 1. };
        let weights = (0..spectrum.dims()[1]).flat_map(|mode| [count(mode) / self.len as f64; 2]);
        let weights = cast(&Tensor::from_iter(weights, spectrum.device())?, spectrum.dtype())?;
        Binary::Mul.apply(&spectrum, &weights.reshape(((), 2))?.broadcast_as(spectrum.shape())?)
    }
}

/// The unscaled transform of `[lines, length, 2]`, in f32 or f64.
fn complex(lines: &Tensor, inverse: bool) -> Result<Tensor> {
    Fft { lines: lines.clone(), inverse }.run(lines.device())
}

struct Fft {
    lines: Tensor,
    inverse: bool,
}
movable!(Fft { lines });

impl Kernel for Fft {
    const NAME: &str = "fft";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        with_real!(self.lines.dtype(), T => complex_on_host::<T>(&contiguous(&self.lines)?, self.inverse))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        // On a copy, which is aligned to whole pairs as a view may not be.
        let result = compact(&self.lines)?;
        gpu.fft(&result, self.inverse)?;
        Ok(result)
    }
}

check!(Fft, |trial| {
    for dtype in [DType::F32, DType::F64] {
        for (len, inverse) in [(1, false), (12, false), (7, true)] {
            let lines = trial.random(&[3, len, 2], dtype)?;
            trial.close(format_args!("inverse: {inverse}"), &complex(&lines, inverse)?)?;
        }
    }
    Ok(())
});

fn complex_on_host<T: Real + FftNum>(lines: &Tensor, inverse: bool) -> Result<Tensor> {
    let (len, input) = (lines.dims()[1], &*view::<T>(lines)?);
    let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
    let plan = FftPlanner::<T>::new().plan_fft(len, direction);
    let result =
        filled(input.len(), GRAIN.next_multiple_of(2 * len), &|start, output: &mut [T]| {
            let pairs = input[start..][..output.len()].as_chunks().0;
            let mut numbers: Vec<_> = pairs.iter().map(|&[re, im]| Complex { re, im }).collect();
            plan.process(&mut numbers);
            for (pair, number) in output.as_chunks_mut().0.iter_mut().zip(numbers) {
                *pair = [number.re, number.im];
            }
        })?;
    Ok(Tensor::from_vec(result, lines.shape(), &Device::Cpu)?)
}
