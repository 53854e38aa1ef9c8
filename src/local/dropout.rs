//! Dropout in one pass, with no mask in memory.

use candle_core::{Device, Tensor, WithDType};

use super::check::{FLOATS, check};
use super::copy::contiguous;
use super::cuda::{Gpu, typed};
use super::generate::Stream;
use super::host::{view, with_number};
use super::kernel::{Kernel, movable};
use super::number::{Number, no_arithmetic};
use super::positions::Positions;
use crate::error::Result;

/// Multiplies each element by 0 with probability `p`, and else by what keeps the mean.
pub(crate) fn dropout(x: &Tensor, positions: Positions, stream: Stream, p: f64) -> Result<Tensor> {
    let (threshold, scale) = threshold_and_scale(p);
    Dropout { x: contiguous(x)?, positions, stream, threshold, scale }.run(x.device())
}

pub(super) fn threshold_and_scale(p: f64) -> (u64, f64) {
    ((p * (1u64 << 53) as f64).ceil() as u64, 1. / (1. - p))
}

struct Dropout {
    x: Tensor,
    positions: Positions,
    stream: Stream,
    /// An element is dropped if its 53 random bits are below this.
    threshold: u64,
    scale: f64,
}
movable!(Dropout { x, positions });

impl Kernel for Dropout {
    const NAME: &str = "dropout";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { x, positions, stream, threshold, scale } = self;
        with_number!(x.dtype(), T => {
            let (values, factors) = (&*view::<T>(&x)?, [T::from_f64(scale), T::from_f64(0.)]);
            let factor = |at| factors[usize::from(stream.bits(at) >> 11 < threshold)];
            let kept = positions.map(|index, at| values[index].times(factor(at)))?;
            Ok(Tensor::from_vec(kept, x.shape(), &Device::Cpu)?)
        }, else Err(no_arithmetic(x.dtype())))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { x, positions, stream, threshold, scale } = &self;
        let (y, kernel) = (gpu.uninit(x.shape(), x.dtype())?, typed("dropout", x.dtype()));
        // SAFETY: the fields of `dropout` in `kernels/exact/generate.cu`.
        unsafe {
            gpu.launch(&kernel, positions.grid(), &[&stream.0, threshold, scale, positions, x, &y])
        }?;
        Ok(y)
    }
}

check!(Dropout, |trial| {
    for (positions, dims) in Positions::samples(trial.ids(5, 9)?) {
        for dtype in FLOATS {
            let x = trial.special(&dims, dtype)?;
            trial.exact("p = 0.3", &dropout(&x, positions.clone(), Stream(3), 0.3)?)?;
        }
    }
    Ok(())
});
