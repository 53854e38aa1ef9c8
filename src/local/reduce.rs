//! Reductions and running sums along dims.

use candle_core::{Device, Tensor};

use super::binary::Binary;
use super::combine::{identity, neutral, no_arithmetic};
use super::detour::cast;
use super::host::{self, view, with_number};
use super::memory::{GRAIN, filled};
use super::number::{Number, widen};
use super::real::fold_lanes;
use super::rows::{Rows, compact, join, with_len};
use super::unary::Unary;
use crate::error::Result;
use crate::sharding::ReduceOp;

/// Reduces some dims to length 1, and multiplies by `scale` before any rounding to 16 bits.
pub(crate) fn reduce(x: &Tensor, dims: &[usize], op: ReduceOp, scale: f64) -> Result<Tensor> {
    let shape = dims.iter().fold(x.dims().to_vec(), |shape, &dim| with_len(&shape, dim, 1));
    let mut total = widen(x)?;
    if x.elem_count() == 0 {
        total = identity(op, &shape.into(), total.dtype(), x.device())?;
    } else {
        let mut dims = dims.to_vec();
        dims.sort_unstable();
        for run in dims.chunk_by(|a, b| a + 1 == *b) {
            let packed = if total.is_contiguous() { total } else { compact(&total)? };
            total = match x.device() {
                #[cfg(feature = "cuda")]
                Device::Cuda(_) => super::cuda::rows::reduce(&packed, run, op)?,
                _ => with_number!(packed.dtype(), T => on_host::<T>(&packed, run, op)?,
                    else return Err(no_arithmetic(x.dtype()))),
            };
        }
    }
    if scale != 1. {
        total = Unary::Affine(scale, 0.).apply(&total)?;
    }
    cast(&total, x.dtype())
}

/// Reduces adjacent dims block by block, and then the blocks' results. Rounding errors so grow
/// with the logarithm of the length, and do not depend on the number of threads.
fn on_host<T: Number>(x: &Tensor, run: &[usize], op: ReduceOp) -> Result<Tensor> {
    let (first, last) = (run[0], run[run.len() - 1]);
    let mut len: usize = x.dims()[first..=last].iter().product();
    let width: usize = x.dims()[last + 1..].iter().product();
    let block = if width == 1 { 2048 } else { 128 };
    let pass = |input: &[T], len: usize| {
        let blocks = len.div_ceil(block);
        let piece = GRAIN.div_ceil(len.min(block) * width) * width;
        filled(input.len() / len * blocks, piece, &|start, output: &mut [T]| {
            for (index, total) in (start / width..).zip(output.chunks_exact_mut(width)) {
                let (slab, from) = (index / blocks, index % blocks * block);
                let rows = &input
                    [(slab * len + from) * width..(slab * len + len.min(from + block)) * width];
                match op {
                    ReduceOp::Sum => fold_rows(rows, total, neutral(op), T::plus),
                    ReduceOp::Product => fold_rows(rows, total, neutral(op), T::times),
                    ReduceOp::Min => fold_rows(rows, total, neutral(op), T::lesser),
                    ReduceOp::Max => fold_rows(rows, total, neutral(op), T::greater),
                }
            }
        })
    };
    let mut total = pass(&view::<T>(x)?, len);
    while len > block {
        len = len.div_ceil(block);
        total = pass(&total, len);
    }
    let shape = run.iter().fold(x.dims().to_vec(), |shape, &dim| with_len(&shape, dim, 1));
    Ok(Tensor::from_vec(total, shape, &Device::Cpu)?)
}

fn fold_rows<T: Copy>(rows: &[T], total: &mut [T], start: T, fold: impl Fn(T, T) -> T) {
    if let [total] = total {
        *total = fold_lanes(rows, rows, start, |value, _| value, fold);
        return;
    }
    total.fill(start);
    for row in rows.chunks_exact(total.len()) {
        total.iter_mut().zip(row).for_each(|(total, &value)| *total = fold(*total, value));
    }
}

/// The running sum along a dim, from its start or from its end.
pub(crate) fn cumsum(x: &Tensor, dim: usize, reverse: bool) -> Result<Tensor> {
    let wide = widen(x)?.contiguous()?;
    let sums = match x.device() {
        _ if x.elem_count() == 0 => return Ok(x.clone()),
        Device::Cpu => {
            with_number!(wide.dtype(), T => scan::<T>(&wide, dim, reverse)?, else return Err(no_arithmetic(x.dtype())))
        }
        _ => doubling(wide, dim, reverse)?,
    };
    Ok(sums.to_dtype(x.dtype())?)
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
        });
    Ok(Tensor::from_vec(sums, x.shape(), &Device::Cpu)?)
}

/// A scan in candle's ops, for any device: each round adds the sums that are twice as far away.
fn doubling(mut sums: Tensor, dim: usize, reverse: bool) -> Result<Tensor> {
    let (len, mut reach) = (sums.dims()[dim], 1);
    while reach < len {
        let gap = host::zeros(with_len(sums.dims(), dim, reach), sums.dtype(), sums.device())?;
        let shifted = match reverse {
            false => [gap, Rows::Range(0..len - reach).select(&sums, dim)?],
            true => [Rows::Range(reach..len).select(&sums, dim)?, gap],
        };
        sums = Binary::Add.composed(&sums, &join(&shifted, dim)?)?;
        reach *= 2;
    }
    Ok(sums)
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Tensor};

    use super::{cumsum, doubling};

    #[test]
    fn the_forms_for_other_devices_match_the_cpu_kernels() {
        let values = (0..60).map(|at| if at == 7 { f64::NAN } else { f64::from(at * 7 % 11) });
        let x = Tensor::from_iter(values, &Device::Cpu).unwrap().reshape((3, 5, 4)).unwrap();
        let text = |x: Tensor| format!("{:?}", x.to_vec3::<f64>().unwrap());
        for reverse in [false, true] {
            assert_eq!(
                text(doubling(x.clone(), 1, reverse).unwrap()),
                text(cumsum(&x, 1, reverse).unwrap())
            );
        }
    }
}
