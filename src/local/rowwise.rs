//! Softmax and normalization along the last dim, each in one pass over memory.

use candle_core::{DType, Device, Tensor};
use parking_lot::Mutex;

use super::host::view;
use super::memory::{GRAIN, Sink, written};
use super::real::{Real, fold_lanes, vectorized, with_real};
use super::reduce::reduce;
use crate::error::Result;
use crate::sharding::ReduceOp;

/// Whether these kernels exist for a device and dtype.
pub(crate) fn is_fused(device: &Device, dtype: DType) -> bool {
    device.is_cpu() && matches!(dtype, DType::F32 | DType::F64)
}

/// Runs `kernel` on runs of whole rows. It gets the index of the run, and its inputs.
fn by_rows<T: Real, const N: usize>(
    inputs: [&Tensor; N],
    kernel: impl Fn(usize, [&[T]; N], &mut Sink<T>) + Sync,
) -> Result<Tensor> {
    let packed = inputs.iter().map(|input| input.contiguous()).collect::<Result<Vec<_>, _>>()?;
    let views = packed.iter().map(view::<T>).collect::<Result<Vec<_>>>()?;
    let slices: [&[T]; N] = std::array::from_fn(|index| &*views[index]);
    let piece = piece(inputs[0]);
    let output = written(slices[0].len(), piece, &|start, output| {
        kernel(start / piece, slices.map(|slice| &slice[start..][..output.len()]), output)
    });
    Ok(Tensor::from_vec(output, inputs[0].shape(), &Device::Cpu)?)
}

fn width(x: &Tensor) -> usize {
    x.dims()[x.rank() - 1]
}

fn piece(x: &Tensor) -> usize {
    (4 * GRAIN).next_multiple_of(width(x).max(1))
}

#[inline(always)]
fn sum<T: Real>(a: &[T], b: &[T], term: impl Fn(T, T) -> T) -> T {
    fold_lanes(a, b, T::of(0.), term, |a, b| a + b)
}

/// The softmax, or its logarithm.
pub(crate) fn softmax(x: &Tensor, log: bool) -> Result<Tensor> {
    #[inline(always)]
    fn rows<T: Real>(x: &[T], output: &mut Sink<T>, width: usize, log: bool) {
        for x in x.chunks_exact(width) {
            // A NaN that this skips still reaches the sum.
            let top = fold_lanes(x, x, T::LEAST, |x, _| x, |a, b| if b > a { b } else { a });
            let y = output.map(
                x,
                #[inline(always)]
                |x| (x - top).quick_decay(),
            );
            let total = sum(y, y, |y, _| y);
            if log {
                let total = total.ln();
                y.iter_mut().zip(x).for_each(|(y, &x)| *y = x - top - total);
            } else {
                let scale = total.recip();
                y.iter_mut().for_each(|y| *y *= scale);
            }
        }
    }

    with_real!(x.dtype(), T => by_rows::<T, 1>([x], |_, [input], y| vectorized!(rows(input, y, width(x), log))))
}

/// The gradient of a softmax's argument, from its result `y` and that one's gradient.
pub(crate) fn softmax_backward(gradient: &Tensor, y: &Tensor, log: bool) -> Result<Tensor> {
    #[inline(always)]
    fn rows<T: Real>(g: &[T], y: &[T], output: &mut Sink<T>, width: usize, log: bool) {
        for (g, y) in g.chunks_exact(width).zip(y.chunks_exact(width)) {
            if log {
                let total = sum(g, g, |g, _| g);
                output.zip(
                    g,
                    y,
                    #[inline(always)]
                    |g, y| g - y.quick_decay() * total,
                );
            } else {
                let total = sum(g, y, |g, y| g * y);
                output.zip(g, y, |g, y| y * (g - total));
            }
        }
    }

    let width = width(y);
    with_real!(y.dtype(), T => by_rows::<T, 2>([gradient, y], |_, [g, y], output| vectorized!(rows(g, y, output, width, log))))
}

/// Layer norm, or RMS norm if it does not center.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Norm {
    pub eps: f64,
    pub center: bool,
}

impl Norm {
    pub fn forward(self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (weight.contiguous()?, bias.contiguous()?);
        with_real!(x.dtype(), T => {
            let (weight, bias) = (&*view::<T>(&weight)?, &*view::<T>(&bias)?);
            by_rows::<T, 1>([x], |_, [x], y| vectorized!(self.forward_rows(x, weight, bias, y)))
        })
    }

    /// The gradients of `x`, the weight and the bias.
    pub fn backward(self, gradient: &Tensor, x: &Tensor, weight: &Tensor) -> Result<[Tensor; 3]> {
        let (weight, width, runs) =
            (weight.contiguous()?, width(x), x.elem_count().div_ceil(piece(x)));
        let (of_x, sums) = with_real!(x.dtype(), T => {
            // Each run has its own sums, which are added in order afterwards.
            let (weight, sums) = (&*view::<T>(&weight)?, Mutex::new(vec![T::of(0.); runs * 2 * width]));
            let of_x = by_rows::<T, 2>([gradient, x], |run, [g, x], output| {
                let mut mine = vec![T::of(0.); 2 * width];
                vectorized!(self.backward_rows(g, x, weight, output, &mut mine));
                sums.lock()[run * mine.len()..][..mine.len()].copy_from_slice(&mine);
            })?;
            (of_x, Tensor::from_vec(sums.into_inner(), (runs, 2, width), &Device::Cpu)?)
        });
        let sums = reduce(&sums, &[0], ReduceOp::Sum, 1.)?.squeeze(0)?;
        Ok([of_x, sums.get(0)?, sums.get(1)?])
    }

    /// A row's mean, and what scales its deviations to 1. Two passes keep this exact far from zero.
    #[inline(always)]
    fn statistics<T: Real>(self, x: &[T]) -> (T, T) {
        let share = T::of(1. / x.len() as f64);
        let mean = if self.center { sum(x, x, |x, _| x) * share } else { T::of(0.) };
        (mean, (sum(x, x, |x, _| (x - mean) * (x - mean)) * share + T::of(self.eps)).sqrt().recip())
    }

    #[inline(always)]
    fn forward_rows<T: Real>(self, x: &[T], weight: &[T], bias: &[T], output: &mut Sink<T>) {
        for x in x.chunks_exact(weight.len()) {
            let (mean, scale) = self.statistics(x);
            let y = output.zip(x, weight, |x, weight| (x - mean) * scale * weight);
            y.iter_mut().zip(bias).for_each(|(y, &bias)| *y += bias);
        }
    }

    #[inline(always)]
    fn backward_rows<T: Real>(
        self,
        g: &[T],
        x: &[T],
        weight: &[T],
        output: &mut Sink<T>,
        sums: &mut [T],
    ) {
        let width = weight.len();
        let ((of_weight, of_bias), share) = (sums.split_at_mut(width), T::of(1. / width as f64));
        for (g, x) in g.chunks_exact(width).zip(x.chunks_exact(width)) {
            let (mean, scale) = self.statistics(x);
            for (((of_weight, of_bias), &g), &x) in
                of_weight.iter_mut().zip(&mut *of_bias).zip(g).zip(x)
            {
                *of_weight += g * (x - mean) * scale;
                *of_bias += g;
            }
            let output = output.zip(g, weight, |g, weight| g * weight);
            let shift = if self.center { sum(output, output, |g, _| g) * share } else { T::of(0.) };
            let tilt = sum(output, x, |g, x| g * (x - mean)) * share * scale * scale;
            output
                .iter_mut()
                .zip(x)
                .for_each(|(g, &x)| *g = (*g - shift - (x - mean) * tilt) * scale);
        }
    }
}
