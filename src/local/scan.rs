//! Running sums along a dim.

use candle_core::{DType, Device, Tensor};

use super::cast::{cast, widen};
use super::check::{INTEGERS, check};
use super::copy::contiguous;
use super::cuda::{Gpu, Grid, THREADS, typed};
use super::dims::{row_width, with_len};
use super::host::{view, with_accumulator};
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, filled};
use super::number::{Number, no_arithmetic};
use crate::error::Result;

/// The elements of a GPU's thread, as in `kernels/scan.cu`.
const RUN: usize = 16;

/// The running sum along a dim, from its start or from its end.
pub(crate) fn cumsum(x: &Tensor, dim: usize, reverse: bool) -> Result<Tensor> {
    if x.elem_count() == 0 {
        return Ok(x.clone());
    }
    cast(&Cumsum { x: contiguous(&widen(x)?)?, dim, reverse }.run(x.device())?, x.dtype())
}

struct Cumsum {
    x: Tensor,
    dim: usize,
    reverse: bool,
}
movable!(Cumsum { x });

impl Kernel for Cumsum {
    const NAME: &str = "cumsum";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { x, dim, reverse } = self;
        with_accumulator!(x.dtype(), T => scan::<T>(&x, dim, reverse), else Err(no_arithmetic(x.dtype())))
    }

    /// Long lines are cut into chunks, whose totals are scanned first.
    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { x, dim, reverse } = self;
        let (len, width) = (x.dims()[dim], row_width(&x, dim));
        let lines = x.elem_count() / len;
        // Neighboring threads take neighboring columns, as far as a warp goes.
        let most_along = THREADS / width.min(32).next_power_of_two();
        let along = len.div_ceil(RUN).next_power_of_two().min(most_along);
        let chunks = len.div_ceil(along * RUN);
        let grid = Grid::blocks(lines.div_ceil(THREADS / along) * chunks);
        let launch = |totals: Option<&Tensor>, carries: Option<&Tensor>, sums: Option<&Tensor>| {
            // SAFETY: the fields of `scan_chunks` in `kernels/scan.cu`.
            unsafe {
                gpu.launch(
                    &typed("scan_chunks", x.dtype()),
                    grid,
                    &[
                        &x, &totals, &carries, &sums, &lines, &len, &width, &along, &chunks,
                        &reverse,
                    ],
                )
            }
        };
        let mut carries = None;
        if chunks > 1 {
            let dtype = if x.dtype().is_float() { DType::F64 } else { x.dtype() };
            let totals = gpu.uninit(with_len(x.dims(), dim, chunks), dtype)?;
            launch(Some(&totals), None, None)?;
            carries = Some(Self { x: totals, dim, reverse: false }.cuda(gpu)?);
        }
        let sums = gpu.uninit(x.shape(), x.dtype())?;
        launch(None, carries.as_ref(), Some(&sums))?;
        Ok(sums)
    }
}

fn scan<T: Number>(x: &Tensor, dim: usize, reverse: bool) -> Result<Tensor> {
    let (len, width) = (x.dims()[dim], x.dims()[dim + 1..].iter().product::<usize>());
    let input = &*view::<T>(x)?;
    let sums =
        filled(input.len(), GRAIN.next_multiple_of(len * width), &|start, output: &mut [T]| {
            for (input, output) in
                input[start..].chunks(len * width).zip(output.chunks_mut(len * width))
            {
                // Floats run in f64: an f32 sum stops growing at 2^24 times its terms.
                let mut running = vec![(T::zero(), 0f64); width];
                for step in 0..len {
                    let row = if reverse { len - 1 - step } else { step } * width;
                    for ((exact, float), at) in running.iter_mut().zip(row..) {
                        (*exact, *float) = (exact.plus(input[at]), *float + input[at].to_f64());
                        output[at] = if T::DTYPE.is_int() { *exact } else { T::from_f64(*float) };
                    }
                }
            }
        })?;
    Ok(Tensor::from_vec(sums, x.shape(), &Device::Cpu)?)
}

check!(Cumsum, |trial| {
    for dtype in [DType::F32, DType::F64].into_iter().chain(INTEGERS) {
        for dims in [[1, 1, 1], [131, 3, 1], [2, 2049, 1], [3, 530, 3], [1, 65, 37]] {
            for reverse in [false, true] {
                let sums = cumsum(&trial.random(&dims, dtype)?, 1, reverse)?;
                trial.close(format_args!("reverse: {reverse}"), &sums)?;
            }
        }
    }
    let [special, long] = [trial.special(&[40, 5], DType::F32)?, trial.ids(4100 * 17, 9)?];
    trial.close("special values", &cumsum(&special, 1, false)?)?;
    trial.exact("chunks of chunks", &cumsum(&long.reshape((4100, 17))?, 0, true)?)
});
