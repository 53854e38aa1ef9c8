//! What the kernels share that work along the last dim, in one pass over memory.

use candle_core::{Device, Tensor};

use super::cast::{cast, widen};
use super::copy::contiguous;
use super::host::view;
use super::memory::{GRAIN, Sink, written};
use super::real::{Real, fold_lanes};
use crate::error::Result;

/// Rows and widths for checks: every size of team, and a row that takes a whole block.
pub(super) const SHAPES: [[usize; 2]; 6] = [[0, 3], [1, 1], [37, 6], [19, 32], [5, 133], [2, 1030]];

/// Runs `function` on runs of whole rows, widened. It gets the index of the run, and its inputs.
pub(super) fn by_rows<T: Real, const N: usize>(
    inputs: [&Tensor; N],
    function: impl Fn(usize, [&[T]; N], &mut Sink<T>) + Sync,
) -> Result<Tensor> {
    let packed =
        inputs.iter().map(|input| contiguous(&widen(input)?)).collect::<Result<Vec<_>>>()?;
    let views = packed.iter().map(view::<T>).collect::<Result<Vec<_>>>()?;
    let slices: [&[T]; N] = std::array::from_fn(|index| &*views[index]);
    let piece = piece(inputs[0]);
    let output = written(slices[0].len(), piece, &|start, output| {
        function(start / piece, slices.map(|slice| &slice[start..][..output.len()]), output)
    })?;
    cast(&Tensor::from_vec(output, inputs[0].shape(), &Device::Cpu)?, inputs[0].dtype())
}

pub(super) fn width(x: &Tensor) -> usize {
    x.dims()[x.rank() - 1]
}

/// The number of rows that hold anything.
pub(super) fn height(x: &Tensor) -> usize {
    x.elem_count() / width(x).max(1)
}

/// The elements of a run.
pub(super) fn piece(x: &Tensor) -> usize {
    (4 * GRAIN).next_multiple_of(width(x).max(1))
}

/// Sums blocks, and their sums in f64.
#[inline(always)]
pub(super) fn sum<E: Copy, T: Real>(a: &[E], b: &[E], term: impl Fn(E, E) -> T) -> T {
    const BLOCK: usize = 2048;
    if a.len() <= BLOCK {
        return fold_lanes(a, b, T::of(0.), term, T::plus);
    }
    let mut total = 0.;
    for (a, b) in a.chunks(BLOCK).zip(b.chunks(BLOCK)) {
        total += fold_lanes(a, b, T::of(0.), &term, T::plus).to_f64();
    }
    T::of(total)
}
