//! Compares the CUDA form of each kernel with the CPU's.

use std::collections::BTreeSet;
use std::fmt::Display;

use candle_core::{DType, Device, Tensor};

use super::cuda::{Choices, Gpu};
use super::host::with_bytes;
use super::kernel::Movable;
use crate::error::{Error, Result};
use crate::fingerprint::{fingerprint, scramble};

pub(crate) const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::BF16, DType::F16];
pub(crate) const INTEGERS: [DType; 5] = [DType::U8, DType::U32, DType::I16, DType::I32, DType::I64];

/// Every dtype that has arithmetic.
pub(crate) fn numbers() -> impl Iterator<Item = DType> + Clone {
    FLOATS.into_iter().chain(INTEGERS)
}

/// The cases of one kernel. They run once on each device, and their results must agree.
pub(crate) struct Check {
    pub kernel: &'static str,
    pub cases: fn(&mut Trial) -> Result<()>,
}
inventory::collect!(Check);

/// Registers a function of a [`Trial`] as a kernel's [`Check`].
macro_rules! check {
    ($kernel:ty, $cases:expr) => {
        const _: () = {
            const CHECK: $crate::local::check::Check = $crate::local::check::Check {
                kernel: <$kernel as $crate::local::kernel::Kernel>::NAME,
                cases: $cases,
            };
            // In unit tests it would only compile every kernel a second time.
            #[cfg(not(test))]
            inventory::submit!(CHECK);
            let _ = CHECK;
        };
    };
}
pub(crate) use check;

/// The names of all kernels.
pub(crate) fn kernels() -> BTreeSet<&'static str> {
    inventory::iter::<Check>().map(|check| check.kernel).collect()
}

/// Fails with the first case in which a kernel differs on `device` from the CPU.
pub(crate) fn compare(kernel: &str, device: &Device) -> Result<()> {
    for check in inventory::iter::<Check>().filter(|check| check.kernel == kernel) {
        let [expected, found] = [&Device::Cpu, device].map(|device| {
            let mut trial = Trial { device: device.clone(), draws: 0, results: Vec::new() };
            trial.under(|own| Choices { tf32: false, ..own }, check.cases).map(|()| trial.results)
        });
        let (expected, found) = (expected?, found?);
        if expected.len() != found.len() {
            return Err(Error::other(format!("{} results, not {}", found.len(), expected.len())));
        }
        for (expected, found) in expected.iter().zip(found) {
            if let Some(difference) = expected.difference(&found.values)? {
                return Err(Error::other(format!("{}: {difference}", expected.case)));
            }
        }
    }
    Ok(())
}

/// One run of a [`Check`]: it makes the same inputs for any device, and keeps the results.
pub(crate) struct Trial {
    device: Device,
    draws: u64,
    results: Vec<Outcome>,
}

impl Trial {
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Runs some cases with other choices for the GPU.
    pub fn under(
        &mut self,
        change: impl FnOnce(Choices) -> Choices,
        cases: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let device = self.device.clone();
        let Some(gpu) = Gpu::of(&device) else { return cases(self) };
        let own = gpu.choices();
        gpu.choose(change(own));
        let result = cases(self);
        gpu.choose(own);
        result
    }

    /// Floats from -2 to 2, or integers of up to 100.
    pub fn random(&mut self, dims: &[usize], dtype: DType) -> Result<Tensor> {
        self.draw(dims, dtype, |uniform| ordinary(uniform, dtype))
    }

    /// The same, but for a quarter that are on an edge: not finite, zero, tied, huge or tiny.
    pub fn special(&mut self, dims: &[usize], dtype: DType) -> Result<Tensor> {
        const EDGES: [f64; 8] = [f64::NAN, f64::INFINITY, 0., 0.5, 1., 1e-30, 3e9, 1e19];
        self.draw(dims, dtype, |uniform| match (uniform * 4096.) as usize % 64 {
            edge @ 0..8 => EDGES[edge],
            edge @ 8..16 => -EDGES[edge - 8],
            _ => ordinary(uniform, dtype),
        })
    }

    /// Pairs of tensors of one shape, with special values: dense, off alignment, sliced, transposed
    /// and broadcast.
    pub fn views(&mut self, dtype: DType) -> Result<Vec<[Tensor; 2]>> {
        let mut make = |dims: &[usize]| self.special(dims, dtype);
        Ok(vec![
            [make(&[])?, make(&[])?],
            [make(&[0, 3])?, make(&[0, 3])?],
            [make(&[133])?, make(&[134])?.narrow(0, 1, 133)?],
            [make(&[9, 14])?.narrow(1, 4, 8)?, make(&[8, 9])?.t()?],
            [make(&[3, 1, 5])?.broadcast_as((3, 4, 5))?, make(&[4, 1])?.broadcast_as((3, 4, 5))?],
        ])
    }

    /// An i64 vector of numbers from 0 to below `end`.
    pub fn ids(&mut self, len: usize, end: usize) -> Result<Tensor> {
        self.draw(&[len], DType::I64, |uniform| uniform * end as f64)
    }

    /// Values that follow from random numbers in `[0, 1)`.
    pub fn draw(&mut self, dims: &[usize], dtype: DType, f: impl Fn(f64) -> f64) -> Result<Tensor> {
        self.draws += 1;
        let (seed, len) = (fingerprint(self.draws), dims.iter().product::<usize>() as u64);
        let uniform = |at| (scramble(seed.wrapping_add(at)) >> 11) as f64 / (1u64 << 53) as f64;
        let values = (0..len).map(|at| f(uniform(at))).collect();
        let mut values = Tensor::from_vec(values, dims, &Device::Cpu)?.to_dtype(dtype)?;
        values.move_to(&self.device)?;
        Ok(values)
    }

    /// Keeps a result that must have the same bits on every device, save those of a NaN.
    pub fn exact(&mut self, case: impl Display, result: &Tensor) -> Result<()> {
        self.keep(case, result, 0.)
    }

    /// Keeps a result that may differ by the rounding of its dtype.
    pub fn close(&mut self, case: impl Display, result: &Tensor) -> Result<()> {
        self.keep(case, result, rounding(result.dtype()))
    }

    /// Keeps a result whose terms may each have been rounded to `dtype`, as for tensor cores. In 16 bits, any
    /// element is then as uncertain as the largest.
    pub fn close_in(&mut self, dtype: DType, case: impl Display, result: &Tensor) -> Result<()> {
        self.keep(case, result, rounding(dtype))?;
        self.results.last_mut().expect("just kept").is_of_largest = dtype.size_in_bytes() < 4;
        Ok(())
    }

    fn keep(&mut self, case: impl Display, result: &Tensor, tolerance: f64) -> Result<()> {
        let case = format!("{case}, {} {:?}", result.dtype().as_str(), result.dims());
        let mut values = result.clone();
        values.move_to(&Device::Cpu)?;
        self.results.push(Outcome {
            case,
            tolerance,
            is_of_largest: false,
            values: values.contiguous()?,
        });
        Ok(())
    }
}

fn rounding(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-12,
        DType::F32 => 2e-5,
        DType::F16 => 1. / 1024.,
        DType::BF16 => 1. / 128.,
        _ => 0.,
    }
}

fn ordinary(uniform: f64, dtype: DType) -> f64 {
    match dtype {
        DType::U8 | DType::U32 => 100. * uniform,
        _ if dtype.is_int() => 200. * uniform - 100.,
        _ => 4. * uniform - 2.,
    }
}

struct Outcome {
    case: String,
    tolerance: f64,
    is_of_largest: bool,
    values: Tensor,
}

impl Outcome {
    fn difference(&self, found: &Tensor) -> Result<Option<String>> {
        let expected = &self.values;
        if (found.dims(), found.dtype()) != (expected.dims(), expected.dtype()) {
            return Ok(Some(format!("it is {} {:?}", found.dtype().as_str(), found.dims())));
        }
        if with_bytes(expected, |expected| with_bytes(found, |found| found == expected))?? {
            return Ok(None);
        }
        if found.dtype().is_int() {
            let [a, b] =
                [found, expected].map(|x| x.flatten_all()?.to_dtype(DType::I64)?.to_vec1());
            return Ok(first_unlike::<i64>(&a?, &b?, |a, b| a == b));
        }
        let [found, expected] = [found, expected].map(|x| {
            let through = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            x.flatten_all()?.to_dtype(through)?.to_dtype(DType::F64)?.to_vec1::<f64>()
        });
        let (found, expected) = (found?, expected?);
        // A sum whose terms cancel is as uncertain as one of the usual size.
        let mut sizes: Vec<_> = expected.iter().map(|x| x.abs()).filter(|&x| x < 1e6).collect();
        sizes.sort_by(f64::total_cmp);
        let usual = if self.is_of_largest { sizes.last() } else { sizes.get(sizes.len() * 3 / 4) }
            .unwrap_or(&0.);
        Ok(first_unlike(&found, &expected, |a, b| {
            let is_close = b.is_finite() && (a - b).abs() <= self.tolerance * (b.abs() + usual);
            a.to_bits() == b.to_bits()
                || (a.is_nan() && b.is_nan())
                || (self.tolerance > 0. && is_close)
        }))
    }
}

fn first_unlike<T: Copy + std::fmt::Debug>(
    found: &[T],
    expected: &[T],
    alike: impl Fn(T, T) -> bool,
) -> Option<String> {
    let at = found.iter().zip(expected).position(|(&a, &b)| !alike(a, b))?;
    Some(format!("element {at} is {:?}, but {:?} on the CPU", found[at], expected[at]))
}
