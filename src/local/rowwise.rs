//! What the kernels share that work along the last dim, in one pass over memory.

use candle_core::Tensor;

use super::copy::contiguous;
use super::floats::{FloatView, rounded};
use super::memory::{GRAIN, Scratch, Sink};
use super::real::{Real, fold_lanes};
use crate::error::Result;

/// Rows and widths for checks: every size of team, and a row that takes a whole block.
pub(super) const SHAPES: [[usize; 2]; 6] = [[0, 3], [1, 1], [37, 6], [19, 32], [5, 133], [2, 1030]];

/// Runs `function` on runs of whole rows, widened. It gets the index of the run, and its inputs.
pub(super) fn by_rows<T: Real, const N: usize>(
    inputs: [&Tensor; N],
    function: impl Fn(usize, [&[T]; N], &mut Sink<T>) + Sync,
) -> Result<Tensor> {
    let packed = inputs.iter().map(|input| contiguous(input)).collect::<Result<Vec<_>>>()?;
    let stored = packed.iter().map(FloatView::new).collect::<Result<Vec<_>>>()?;
    let floats: [_; N] = std::array::from_fn(|index| stored[index].floats());
    let piece = piece(inputs[0]);
    rounded((inputs[0].shape(), inputs[0].dtype()), piece, &|start, output| {
        let (mut copies, len) = ([(); N].map(|()| Scratch::new()), output.len());
        let mut copies = copies.iter_mut();
        let runs = floats.map(|all| all.run(start, len, copies.next().expect("each has one")));
        function(start / piece, runs, output);
    })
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
    // The wide copies of 16-bit floats must stay in cache too.
    let grains = if x.dtype().size_in_bytes() < 4 { 1 } else { 4 };
    (grains * GRAIN).next_multiple_of(width(x).max(1))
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
