//! Values that follow from an element's position in the whole tensor, and so from no split. Their
//! bits are the same on every device.

use candle_core::{DType, Device, Shape, Tensor};

use super::cast::cast;
use super::check::{FLOATS, check, numbers};
use super::cuda::{Gpu, fields, typed};
use super::device::zeros;
use super::fill::full;
use super::kernel::{Kernel, movable};
use super::number::Number;
use super::positions::Positions;
use crate::error::Result;
use crate::fingerprint::{GOLDEN, fingerprint, scramble};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Pattern {
    Zeros,
    /// `start + position * step`, in floats or in exact integers.
    Floats(f64, f64),
    Integers(i64, i64),
    Uniform(Stream, f64, f64),
    Normal(Stream, f64, f64),
    /// 1 at the multiples of this.
    Every(u64),
}

impl Pattern {
    /// A share of this shape. A constant does not ask where its elements lie.
    pub fn at(
        self,
        positions: impl FnOnce() -> Result<Positions>,
        shape: &Shape,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        match self {
            Self::Zeros => zeros(shape, dtype, device),
            Self::Floats(value, 0.) => full(value, shape, dtype, device),
            Self::Integers(value, 0) => full(value, shape, dtype, device),
            _ => Generate { pattern: self, positions: positions()?, shape: shape.clone(), dtype }
                .run(device),
        }
    }

    /// The kind, offset, factor and seed of `Pattern` in `kernels/exact/generate.cu`.
    fn words(self) -> Vec<u64> {
        match self {
            Self::Zeros => vec![0; 4],
            Self::Floats(start, step) => vec![0, start.to_bits(), step.to_bits(), 0],
            Self::Integers(start, step) => vec![1, start as u64, step as u64, 0],
            Self::Uniform(Stream(seed), low, high) => {
                vec![2, low.to_bits(), (high - low).to_bits(), seed]
            }
            Self::Normal(Stream(seed), mean, std) => vec![3, mean.to_bits(), std.to_bits(), seed],
            Self::Every(period) => vec![4, 0, period, 0],
        }
    }
}
fields!(Pattern: |pattern| [&pattern.words()]);

struct Generate {
    pattern: Pattern,
    positions: Positions,
    shape: Shape,
    dtype: DType,
}
movable!(Generate { positions });

impl Generate {
    /// With no more digits than the dtype has, a draw from 0 to 1 never rounds up to 1.
    fn digits(&self) -> u32 {
        match self.dtype {
            DType::F32 => 24,
            DType::F16 => 11,
            DType::BF16 => 8,
            _ => 53,
        }
    }

    /// The greatest value that is not rounded up to the open end of a uniform range.
    fn ceiling(&self) -> Result<f64> {
        let Pattern::Uniform(_, low, end) = self.pattern else { return Ok(f64::INFINITY) };
        let is_inside = |value: f64| {
            let rounded = cast(&Tensor::new(value, &Device::Cpu)?, self.dtype)?;
            Result::<_>::Ok(cast(&rounded, DType::F64)?.to_scalar::<f64>()? < end)
        };
        let greatest = low + (end - low) * (1. - 0.5f64.powi(self.digits() as i32));
        if is_inside(greatest)? || !is_inside(low)? {
            return Ok(f64::INFINITY);
        }
        let (mut inside, mut outside) = (low, end);
        for _ in 0..64 {
            let middle = inside.midpoint(outside);
            *if is_inside(middle)? { &mut inside } else { &mut outside } = middle;
        }
        Ok(inside)
    }
}

impl Kernel for Generate {
    const NAME: &str = "generate";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let (Self { positions, shape, dtype, .. }, digits, cpu) =
            (&self, self.digits(), &Device::Cpu);
        let floats = |value: &(dyn Fn(u64) -> f64 + Sync)| match dtype {
            DType::F32 => Result::<_>::Ok(Tensor::from_vec(
                positions.map(|_, at| value(at) as f32)?,
                shape,
                cpu,
            )?),
            _ => Ok(Tensor::from_vec(positions.map(|_, at| value(at))?, shape, cpu)?),
        };
        let values = match self.pattern {
            Pattern::Zeros => floats(&|_| 0.)?,
            Pattern::Floats(start, step) => floats(&|at| start + at as f64 * step)?,
            Pattern::Integers(start, step) => {
                let value = |_, at| start.wrapping_add((at as i64).wrapping_mul(step));
                Tensor::from_vec(positions.map(value)?, shape, cpu)?
            }
            Pattern::Uniform(stream, low, high) => {
                let ceiling = self.ceiling()?;
                floats(&|at| (low + (high - low) * stream.uniform(at, digits)).lesser(ceiling))?
            }
            Pattern::Normal(stream, mean, std) => floats(&|at| mean + std * stream.normal(at))?,
            Pattern::Every(period) => floats(&|at| f64::from(at % period == 0))?,
        };
        cast(&values, *dtype)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (output, digits) = (gpu.uninit(&self.shape, self.dtype)?, self.digits() as usize);
        let kernel = typed("generate", self.dtype);
        // SAFETY: the fields of `generate` in `kernels/exact/generate.cu`.
        unsafe {
            gpu.launch(
                &kernel,
                self.positions.grid(),
                &[&self.pattern, &digits, &self.ceiling()?, &self.positions, &output],
            )
        }?;
        Ok(output)
    }
}

check!(Generate, |trial| {
    let exact = [Pattern::Floats(-3., 0.37), Pattern::Integers(5, -3), Pattern::Every(8)];
    let narrow = Pattern::Uniform(Stream(3), 64., 65.);
    let random =
        [Pattern::Uniform(Stream(1), -1., 2.5), narrow, Pattern::Normal(Stream(2), 0.5, 3.)];
    for (positions, dims) in Positions::samples(trial.ids(5, 9)?) {
        let exact = numbers().chain([DType::F8E4M3]).flat_map(|dtype| exact.map(|p| (p, dtype)));
        for (pattern, dtype) in exact.chain(FLOATS.into_iter().flat_map(|d| random.map(|p| (p, d))))
        {
            let values =
                pattern.at(|| Ok(positions.clone()), &(&dims).into(), dtype, trial.device())?;
            trial.exact(format_args!("{pattern:?}"), &values)?;
        }
    }
    Ok(())
});

/// A counter-based random generator: SplitMix64, entered at any point of its sequence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream(pub u64);

impl Stream {
    #[inline(always)]
    pub fn bits(self, position: u64) -> u64 {
        scramble(self.0.wrapping_add(position.wrapping_add(1).wrapping_mul(GOLDEN)))
    }

    /// In `[0, 1)`, with so many binary digits.
    pub fn uniform(self, position: u64, digits: u32) -> f64 {
        (self.bits(position) >> (64 - digits)) as f64 / (1u64 << digits) as f64
    }

    /// By Box and Muller, with a math library that is the same on every machine.
    pub fn normal(self, position: u64) -> f64 {
        let [radius, angle] = [0, 1].map(|half| self.uniform(2 * position + half, 53));
        libm::sqrt(-2. * libm::log(1. - radius)) * libm::cos(std::f64::consts::TAU * angle)
    }
}

/// An f64 tensor of reproducible numbers from -1 to 1, to check a function on.
pub fn sample(dims: &[usize], seed: u64) -> Tensor {
    let (stream, len) = (Stream(fingerprint(seed)), dims.iter().product::<usize>());
    let values = (0..len as u64).map(|at| 2. * stream.uniform(at, 53) - 1.).collect();
    Tensor::from_vec(values, dims, &Device::Cpu).expect("the values fill the shape")
}
