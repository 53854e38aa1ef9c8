//! Dropout in one pass, with no mask in memory.

use candle_core::{Tensor, WithDType};

use super::check::{FLOATS, check};
use super::copy::contiguous;
use super::cuda::{Gpu, typed};
use super::floats::{FloatView, rounded};
use super::generate::Stream;
use super::host::with_number;
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, Scratch, Sink};
use super::positions::Positions;
use super::real::{vectorized, with_real};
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
        let scale = with_number!(x.dtype(), T => T::from_f64(scale).to_f64(), else scale);
        with_real!(x.dtype(), T => {
            let stored = FloatView::<T>::new(&x)?;
            let values = stored.floats();
            positions.on_host(|locate| rounded((x.shape(), x.dtype()), GRAIN, &|start, output: &mut Sink<T>| {
                let (mut copy, mut places) = (Scratch::new(), Scratch::new());
                let (values, places) = (values.run(start, output.len(), &mut copy), places.take(output.len()));
                locate(start, places);
                vectorized!(output.zip(values, places, #[inline(always)] move |value, at| {
                    // Both are below 2^63, and vectors compare signed numbers faster.
                    let is_dropped = ((stream.bits(at as u64) >> 11) as i64) < threshold as i64;
                    value * if is_dropped { 0. } else { scale as T }
                }));
            }))
        })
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
