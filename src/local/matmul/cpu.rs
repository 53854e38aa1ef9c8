//! Divides a batch of matrix products among the threads of the CPU.

use candle_core::{DType, Device, Tensor};

use super::engine::Engine;
use super::epilogue::Epilogue;
use super::matrix::Matrix;
use super::product::Product;
use crate::error::Result;
use crate::local::cast::cast;
use crate::local::floats::{FloatView, Floats, rounded};
use crate::local::host::view;
use crate::local::memory::{Sink, written};
use crate::local::real::Real;
use crate::local::reduce::reduce;
use crate::sharding::ReduceOp;

/// Multiply-adds that are worth a task of their own.
const WORK: usize = 1 << 23;
/// The rows of a task, which has its own copy of the right side.
const ROWS: usize = 1728;
/// The sums that wait in cache to be rounded to 16 bits.
const WAITING: usize = 1 << 17;
/// The terms that one task adds, unless the result is large. More would lose digits.
const DEEPEST: usize = 1 << 12;

/// One matrix of a batch.
fn matrix<'a, T: Real>(floats: Floats<'a, T>, x: &Tensor, batch: usize) -> Matrix<'a, T> {
    let (strides, last) = x.stride().split_at(x.rank() - 2);
    let place = |(rest, offset), (len, stride): (&usize, &usize)| {
        (rest / len, offset + rest % len * stride)
    };
    let (_, offset) = x.dims().iter().zip(strides).rfold((batch, 0), place);
    Matrix::new(floats.from(offset), [last[0], last[1]])
}

/// The bias is in `T`.
pub(super) fn multiply_all<T: Real>(
    engine: Engine<T>,
    [a, b]: [&Tensor; 2],
    (dims, dtype): (Vec<usize>, DType),
    epilogue: Epilogue,
) -> Result<Tensor> {
    let (m, k, n) = (dims[dims.len() - 2], a.dims()[a.rank() - 1], dims[dims.len() - 1]);
    let (left, right, len) =
        (FloatView::new(a)?, FloatView::new(b)?, dims.iter().product::<usize>());
    let (left, right) = (left.floats(), right.floats());
    let operands = |batch| (matrix(left, a, batch), matrix(right, b, batch));
    let depth = DEEPEST.max(8 * m.max(n));
    let depth = if len == m * n { depth.min((WORK / len).max(32 * m.max(n))) } else { depth };
    if k > depth {
        // A weight's gradient is small and sums over many rows, so those are what threads divide.
        let depth = k.div_ceil(k.div_ceil(depth).next_power_of_two()).next_multiple_of(64);
        let terms = written(k.div_ceil(depth) * len, m * n, &|start, output: &mut Sink<T>| {
            let (from, (a, b)) = (start / len * depth, operands(start % len / (m * n)));
            let (a, b, sizes) = (a.from(0, from), b.from(from, 0), [m, depth.min(k - from), n]);
            Product { engine, a, b, sizes }.append(None, false, output);
        })?;
        let terms = Tensor::from_vec(terms, (k.div_ceil(depth), len), &Device::Cpu)?;
        let total = reduce(&terms, &[0], ReduceOp::Sum, 1.)?.reshape(dims)?;
        return cast(&epilogue.apply(total)?, dtype);
    }
    let bias = epilogue.bias.map(view::<T>).transpose()?;
    let (bias, threads) = (bias.as_deref(), rayon::current_num_threads());
    let most = if dtype == T::DTYPE { ROWS } else { (WAITING / n).clamp(ROWS / 4, ROWS) };
    let tasks = (len / n).div_ceil(most).next_multiple_of(threads);
    let rows = (WORK / (k.max(64) * n)).max((len / n).div_ceil(tasks)).next_multiple_of(6);
    rounded((&dims.into(), dtype), rows * n, &|start, output| {
        let mut row = start / n;
        while output.len() > 0 {
            let ((a, b), rows) = (operands(row / m), (m - row % m).min(output.len() / n));
            let product = Product { engine, a: a.from(row % m, 0), b, sizes: [rows, k, n] };
            product.append(bias, epilogue.relu, output);
            row += rows;
        }
    })
}
