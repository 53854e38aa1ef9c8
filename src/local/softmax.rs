//! Softmax along the last dim.

use candle_core::Tensor;

use super::check::{FLOATS, check};
use super::copy::Pitched;
use super::cuda::{Gpu, Team, typed};
use super::kernel::{Kernel, movable};
use super::memory::Sink;
use super::real::{Real, fold_lanes, vectorized, with_real};
use super::rowwise::{SHAPES, by_rows, height, sum, width};
use crate::error::Result;

/// The softmax, or its logarithm.
pub(crate) fn softmax(x: &Tensor, log: bool) -> Result<Tensor> {
    Forward { x: x.clone(), log }.run(x.device())
}

/// The gradient of a softmax's argument, from its result `y` and that one's gradient.
pub(crate) fn softmax_backward(gradient: &Tensor, y: &Tensor, log: bool) -> Result<Tensor> {
    Backward { gradient: gradient.clone(), y: y.clone(), log }.run(y.device())
}

struct Forward {
    x: Tensor,
    log: bool,
}
movable!(Forward { x });

impl Kernel for Forward {
    const NAME: &str = "softmax";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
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

        let (x, log, width) = (&self.x, self.log, width(&self.x));
        with_real!(x.dtype(), T => by_rows::<T, 1>([x], |_, [x], y| vectorized!(rows(x, y, width, log))))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (Self { x, log }, team) = (&self, Team::for_width(width(&self.x)));
        let y = gpu.uninit(x.shape(), x.dtype())?;
        // SAFETY: the fields of `softmax_rows` in `kernels/softmax.cu`.
        unsafe {
            gpu.launch(
                &typed("softmax_rows", x.dtype()),
                team.grid(height(x)),
                &[&team, &Pitched::rows(x)?, &y, &height(x), &width(x), log],
            )
        }?;
        Ok(y)
    }
}

check!(Forward, |trial| {
    for (dtype, log) in FLOATS.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)]) {
        for [rows, width] in SHAPES {
            let x = trial.random(&[rows, width + 1], dtype)?.narrow(1, 1, width)?;
            trial.close(format_args!("log: {log}"), &softmax(&x, log)?)?;
        }
        let special = trial.special(&[3, 40], dtype)?.t()?;
        trial.close("special values", &softmax(&special, log)?)?;
    }
    Ok(())
});

struct Backward {
    gradient: Tensor,
    y: Tensor,
    log: bool,
}
movable!(Backward { gradient, y });

impl Kernel for Backward {
    const NAME: &str = "softmax_backward";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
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

        let (inputs, log, width) = ([&self.gradient, &self.y], self.log, width(&self.y));
        with_real!(self.y.dtype(), T => by_rows::<T, 2>(inputs, |_, [g, y], output| vectorized!(rows(g, y, output, width, log))))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (Self { gradient, y, log }, team) = (&self, Team::for_width(width(&self.y)));
        let output = gpu.uninit(y.shape(), y.dtype())?;
        // SAFETY: the fields of `softmax_rows_backward` in `kernels/softmax.cu`.
        unsafe {
            gpu.launch(
                &typed("softmax_rows_backward", y.dtype()),
                team.grid(height(y)),
                &[
                    &team,
                    &Pitched::rows(gradient)?,
                    &Pitched::rows(y)?,
                    &output,
                    &height(y),
                    &width(y),
                    log,
                ],
            )
        }?;
        Ok(output)
    }
}

check!(Backward, |trial| {
    for (dtype, log) in FLOATS.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)]) {
        for dims in SHAPES {
            let g = trial.random(&dims, dtype)?;
            let y =
                trial.draw(&dims, dtype, |uniform| if log { -9. * uniform } else { uniform })?;
            trial.close(format_args!("log: {log}"), &softmax_backward(&g, &y, log)?)?;
        }
    }
    Ok(())
});
