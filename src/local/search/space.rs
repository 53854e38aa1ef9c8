//! How distances are measured.

use candle_core::{DType, Device, Tensor};

use super::cpu::metric::Metric;
use super::cpu::simd::SimdFloat;
use super::{REALS, cpu};
use crate::error::Result;
use crate::local::cast::{cast, widen};
use crate::local::check::{Trial, check};
use crate::local::copy::{contiguous, join, reshape};
use crate::local::cuda::{Argument, Gpu, Grid, fields, typed};
use crate::local::device::zeros;
use crate::local::host::view;
use crate::local::kernel::{Kernel, Movable, movable};
use crate::local::real::with_real;

#[derive(Clone, Debug)]
pub(crate) struct Space {
    /// The number of coordinates.
    pub dim: usize,
    /// Whether a last column holds a batch id. Points of different batches are never neighbors.
    pub batched: bool,
    /// The period of each axis, which is infinite if it is open. Empty if all are.
    pub periods: Vec<f64>,
}

impl Space {
    /// Batch ids are below this, so that an f32 holds them exactly.
    pub const BATCHES: usize = 1 << 24;

    pub fn columns(&self) -> usize {
        self.dim + usize::from(self.batched)
    }

    /// `[n, dim]` points as the kernels take them: f32 or f64, within the periods, with their batch.
    pub fn rows(&self, points: &Tensor, batch: Option<&Tensor>) -> Result<Tensor> {
        let mut rows = contiguous(&widen(points)?)?;
        if rows.elem_count() == 0 {
            return zeros((0, self.columns()), rows.dtype(), rows.device());
        }
        if !self.periods.is_empty() {
            rows = Wrap { space: self, points: rows }.run(points.device())?;
        }
        if let Some(batch) = batch {
            let column = reshape(&cast(batch, rows.dtype())?, &[rows.dim(0)?, 1])?;
            rows = join(&[rows, column], 1)?;
        }
        contiguous(&rows)
    }

    /// `Space` of `kernels/exact/space.cuh`, for the dtype and the device of `rows`.
    pub(super) fn beside(&self, rows: &Tensor) -> Result<impl Argument + '_> {
        let periods = (!self.periods.is_empty()).then(|| upload(&self.periods, rows));
        Ok(OnGpu { space: self, periods: periods.transpose()? })
    }

    /// One of each kind, in each dtype, for checks.
    pub(super) fn samples() -> impl Iterator<Item = (Self, DType)> {
        let open = |dim| Self { dim, batched: false, periods: Vec::new() };
        let periodic = Self { periods: vec![1.5, f64::INFINITY], ..open(2) };
        let spaces = [open(3), periodic, Self { batched: true, ..open(5) }, open(19)];
        spaces.into_iter().flat_map(|space| REALS.map(|dtype| (space.clone(), dtype)))
    }

    /// Rows for checks. They lie on a grid, which makes ties, and a few are not finite.
    pub(super) fn sample(&self, trial: &mut Trial, len: usize, dtype: DType) -> Result<Tensor> {
        let points = trial.draw(&[len, self.dim], dtype, |uniform| match uniform {
            ..0.002 => f64::NAN,
            ..0.004 => f64::NEG_INFINITY,
            _ => (uniform * 24.).floor() * 0.1 - 1.15,
        })?;
        self.rows(&points, self.batched.then(|| trial.ids(len, 3)).transpose()?.as_ref())
    }
}

struct OnGpu<'a> {
    space: &'a Space,
    periods: Option<Tensor>,
}
fields!(OnGpu<'_>: |on_gpu| [&on_gpu.space.dim, &on_gpu.space.batched, &on_gpu.periods]);

/// A few numbers as a vector with the dtype and the device of `like`.
pub(super) fn upload(numbers: &[f64], like: &Tensor) -> Result<Tensor> {
    let mut vector = cast(&Tensor::new(numbers, &Device::Cpu)?, like.dtype())?;
    vector.move_to(like.device())?;
    Ok(vector)
}

/// Brings periodic coordinates into `0..=period`, as `rem_euclid` does.
struct Wrap<'a> {
    space: &'a Space,
    points: Tensor,
}
movable!(Wrap<'_> { points });

impl Kernel for Wrap<'_> {
    const NAME: &'static str = "wrap_points";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        wrap_on_host(self.space, &self.points)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { space, points } = self;
        let (output, len) = (gpu.uninit(points.shape(), points.dtype())?, points.elem_count());
        // SAFETY: the fields of `wrap` in `kernels/exact/tree.cu`.
        unsafe {
            gpu.launch(
                &typed("wrap", points.dtype()),
                Grid::threads(len),
                &[&space.beside(&points)?, &points, &output, &len],
            )
        }?;
        Ok(output)
    }
}

check!(Wrap, |trial| {
    let space = Space { dim: 3, batched: false, periods: vec![0.7, f64::INFINITY, 1.] };
    for dtype in REALS {
        let points = trial.special(&[131, 3], dtype)?;
        trial.exact("periods of 0.7, none and 1", &space.rows(&points, None)?)?;
    }
    Ok(())
});

fn wrap_on_host(space: &Space, points: &Tensor) -> Result<Tensor> {
    with_real!(points.dtype(), T => {
        let (values, periods) = (view::<T>(points)?, periods::<T>(space));
        let wrap = |(&x, &period): (&T, &T)| if period.is_finite() { x.rem_euclid(period) } else { x };
        cpu::tensor(values.iter().zip(periods.iter().cycle()).map(wrap).collect(), points.dims())
    })
}

pub(super) fn periods<T: SimdFloat>(space: &Space) -> Vec<T> {
    space.periods.iter().copied().map(T::nearest).collect()
}

pub(super) fn metric<'a, T>(space: &Space, periods: &'a [T]) -> Metric<'a, T> {
    Metric { dim: space.dim, batched: space.batched, periods }
}
