//! Arithmetic on dims.

use std::ops::Range;

use candle_core::Tensor;

/// One of so many nearly equal runs of `len` rows.
pub(crate) fn part_of(len: usize, part: usize, parts: usize) -> Range<usize> {
    len * part / parts..len * (part + 1) / parts
}

/// `dims` with another length for one of them.
pub(crate) fn with_len(dims: &[usize], dim: usize, len: usize) -> Vec<usize> {
    let mut dims = dims.to_vec();
    dims[dim] = len;
    dims
}

pub(super) fn row_width(tensor: &Tensor, dim: usize) -> usize {
    tensor.dims()[dim + 1..].iter().product()
}
