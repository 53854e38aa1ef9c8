//! A convolution as cuDNN sees it.

use candle_core::Tensor;

/// Which tensor is worked out from the other two.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    Fine,
    Weight,
    Coarse,
}

/// The fine grid is padded alike at both ends of a dim, and the coarse one has a row for each window
/// that then fits.
pub(crate) struct Convolution<'a> {
    pub pass: Pass,
    /// Contiguous, and in the order of [`Pass`].
    pub tensors: [&'a Tensor; 3],
    /// The padding, stride and dilation of each spatial dim.
    pub windows: Vec<[usize; 3]>,
    pub groups: usize,
}
