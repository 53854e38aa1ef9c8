//! Layer norm and RMS norm along the last dim.

use candle_core::{DType, Device, Tensor};
use parking_lot::Mutex;

use super::cast::widen;
use super::check::{FLOATS, check};
use super::copy::{Pitched, contiguous};
use super::cuda::{Gpu, Grid, THREADS, Team, fields, typed};
use super::host::view;
use super::kernel::{Kernel, movable};
use super::memory::Sink;
use super::number::accumulator;
use super::real::{Real, vectorized, with_real};
use super::reduce::reduce_to;
use super::rowwise::{SHAPES, by_rows, height, piece, sum, width};
use crate::error::Result;
use crate::sharding::ReduceOp;

/// Layer norm, or RMS norm if it does not center.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Norm {
    pub eps: f64,
    pub center: bool,
}
fields!(Norm: |norm| [&norm.center, &norm.eps]);

impl Norm {
    /// A residual has the shape of `x`, and is added to the result.
    pub fn forward(
        self,
        x: &Tensor,
        [weight, bias]: [&Tensor; 2],
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (weight, bias, residual) = (contiguous(weight)?, contiguous(bias)?, residual.cloned());
        Forward { norm: self, x: x.clone(), weight, bias, residual }.run(x.device())
    }

    /// The gradient of `x`, and in the dtype `sums` those of the weight and the bias.
    pub fn backward(
        self,
        gradient: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        sums: DType,
    ) -> Result<[Tensor; 3]> {
        let (gradient, weight) = (gradient.clone(), contiguous(weight)?);
        Backward { norm: self, gradient, x: x.clone(), weight, sums }.run(x.device())
    }

    /// What takes a row's mean away, and what then scales it to 1.
    #[inline(always)]
    fn statistics<T: Real>(self, x: &[T]) -> (impl Fn(T) -> T + Copy, T) {
        let (len, zero) = (T::of(x.len() as f64), T::of(0.));
        let share = len.recip();
        let mean = if self.center { sum(x, x, |x, _| x) * share } else { zero };
        let (mut offset, mut variance) = (zero, sum(x, x, |x, _| (x - mean) * (x - mean)) * share);
        // So far from zero, the rounding of the mean shows.
        if mean * mean > T::of(64.) * variance {
            offset = sum(x, x, |x, _| x - mean) / len;
            variance = sum(x, x, |x, _| (x - mean - offset) * (x - mean - offset)) / len;
        }
        (move |x| x - mean - offset, (variance + T::of(self.eps)).sqrt().recip())
    }

    #[inline(always)]
    fn forward_rows<T: Real>(
        self,
        (x, residual): (&[T], Option<&[T]>),
        [weight, bias]: [&[T]; 2],
        output: &mut Sink<T>,
    ) {
        for (row, x) in x.chunks_exact(weight.len()).enumerate() {
            let (centered, scale) = self.statistics(x);
            let y = output.zip(x, weight, |x, weight| centered(x) * scale * weight);
            y.iter_mut().zip(bias).for_each(|(y, &bias)| *y += bias);
            if let Some(residual) = residual {
                y.iter_mut().zip(&residual[row * x.len()..]).for_each(|(y, &other)| *y += other);
            }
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
            let (centered, scale) = self.statistics(x);
            for (((of_weight, of_bias), &g), &x) in
                of_weight.iter_mut().zip(&mut *of_bias).zip(g).zip(x)
            {
                *of_weight += g * centered(x) * scale;
                *of_bias += g;
            }
            let output = output.zip(g, weight, |g, weight| g * weight);
            let shift = if self.center { sum(output, output, |g, _| g) * share } else { T::of(0.) };
            let tilt = sum(output, x, |g, x| g * centered(x)) * share * scale * scale;
            output
                .iter_mut()
                .zip(x)
                .for_each(|(g, &x)| *g = (*g - shift - centered(x) * tilt) * scale);
        }
    }
}

const NORMS: [Norm; 2] = [Norm { eps: 1e-3, center: true }, Norm { eps: 1e-3, center: false }];

struct Forward {
    norm: Norm,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Option<Tensor>,
}
movable!(Forward { x, weight, bias, residual });

impl Kernel for Forward {
    const NAME: &str = "layer_norm";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let (norm, x, weight, bias) =
            (self.norm, &self.x, widen(&self.weight)?, widen(&self.bias)?);
        with_real!(x.dtype(), T => {
            let affine = [&*view::<T>(&weight)?, &*view::<T>(&bias)?];
            match &self.residual {
                None => by_rows([x], |_, [x], y| vectorized!(norm.forward_rows((x, None), affine, y))),
                Some(other) => by_rows([x, other], |_, [x, other], y| {
                    vectorized!(norm.forward_rows((x, Some(other)), affine, y))
                }),
            }
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (Self { norm, x, weight, bias, residual }, team) =
            (&self, Team::for_width(width(&self.x)));
        let residual = residual.as_ref().map(Pitched::rows).transpose()?.unwrap_or_default();
        let y = gpu.uninit(x.shape(), x.dtype())?;
        // SAFETY: the fields of `norm_rows` in `kernels/norm.cu`.
        unsafe {
            gpu.launch(
                &typed("norm_rows", x.dtype()),
                team.grid(height(x)),
                &[
                    &team,
                    &Pitched::rows(x)?,
                    weight,
                    &height(x),
                    &width(x),
                    norm,
                    bias,
                    &residual,
                    &y,
                ],
            )
        }?;
        Ok(y)
    }
}

check!(Forward, |trial| {
    for (dtype, norm) in FLOATS.into_iter().flat_map(|dtype| NORMS.map(|norm| (dtype, norm))) {
        for [rows, width] in SHAPES {
            let mut make = |dims: &[usize]| trial.random(dims, dtype);
            let (x, residual) =
                (make(&[rows, width + 1])?.narrow(1, 1, width)?, make(&[rows, width])?);
            let affine = [&make(&[width])?, &make(&[width])?];
            trial.close(format_args!("{norm:?}"), &norm.forward(&x, affine, None)?)?;
            trial.close("with a residual", &norm.forward(&x, affine, Some(&residual))?)?;
        }
    }
    Ok(())
});

struct Backward {
    norm: Norm,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    sums: DType,
}
movable!(Backward { gradient, x, weight });

impl Kernel for Backward {
    const NAME: &str = "layer_norm_backward";
    type Output = [Tensor; 3];

    fn cpu(self) -> Result<[Tensor; 3]> {
        let Self { norm, gradient, x, weight, .. } = &self;
        let (weight, width, runs) = (widen(weight)?, width(x), x.elem_count().div_ceil(piece(x)));
        with_real!(x.dtype(), T => {
            // Each run has its own sums, which are added in order afterwards.
            let (weight, sums) = (&*view::<T>(&weight)?, Mutex::new(vec![T::of(0.); runs * 2 * width]));
            let of_x = by_rows::<T, 2>([gradient, x], |run, [g, x], output| {
                let mut mine = vec![T::of(0.); 2 * width];
                vectorized!(norm.backward_rows(g, x, weight, output, &mut mine));
                sums.lock()[run * mine.len()..][..mine.len()].copy_from_slice(&mine);
            })?;
            self.gradients(of_x, &Tensor::from_vec(sums.into_inner(), (runs, 2, width), &Device::Cpu)?)
        })
    }

    fn cuda(self, gpu: &Gpu) -> Result<[Tensor; 3]> {
        let (Self { norm, gradient, x, weight, .. }, team) =
            (&self, Team::for_width(width(&self.x)));
        let (rows, least) = (height(x), team.per_block().max(16));
        let band = (rows / Grid::FULL).next_power_of_two().clamp(least, THREADS);
        let of_x = gpu.uninit(x.shape(), x.dtype())?;
        let terms = gpu.uninit((rows.div_ceil(band), 2, width(x)), accumulator(x.dtype()))?;
        let (input, gradient) = (Pitched::rows(x)?, Pitched::rows(gradient)?);
        // SAFETY: the fields of `norm_rows_backward` in `kernels/norm.cu`.
        unsafe {
            gpu.launch(
                &typed("norm_rows_backward", x.dtype()),
                Grid::blocks(rows.div_ceil(band)),
                &[&team, &input, weight, &rows, &width(x), norm, &gradient, &of_x, &terms, &band],
            )
        }?;
        self.gradients(of_x, &terms)
    }
}

impl Backward {
    /// All three, from that of `x` and `[any, 2, width]` terms of the others.
    fn gradients(&self, of_x: Tensor, terms: &Tensor) -> Result<[Tensor; 3]> {
        let sums = reduce_to(self.sums, terms, &[0], ReduceOp::Sum, 1.)?.squeeze(0)?;
        Ok([of_x, sums.get(0)?, sums.get(1)?])
    }
}

check!(Backward, |trial| {
    for (dtype, norm) in FLOATS.into_iter().flat_map(|dtype| NORMS.map(|norm| (dtype, norm))) {
        // The gradient of a row of one is all cancellation.
        for dims in SHAPES.into_iter().filter(|dims| dims[1] > 1) {
            let mut make = |dims: &[usize]| trial.random(dims, dtype);
            let found = norm.backward(&make(&dims)?, &make(&dims)?, &make(&dims[1..])?, dtype)?;
            for (gradient, of) in found.iter().zip(["input", "weight", "bias"]) {
                trial.close(format_args!("{norm:?}, of the {of}"), gradient)?;
            }
        }
    }
    Ok(())
});
