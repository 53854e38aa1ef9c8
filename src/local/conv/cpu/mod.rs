//! Direct convolutions on the CPU, with vectors along the last dim.
//!
//! A *tile* is a block of a grid whose positions are one run in memory. For a few channels at a
//! time, what a tile reads is copied to a *stage*, on which each tap is a shift. So nothing is
//! unfolded, and a tensor needs no layout but its own.

mod apply;
mod stage;
#[cfg(test)]
mod tests;
mod weight_gradient;

use candle_core::Tensor;

use super::geometry::{Conv, Piece};
use crate::error::Result;
use crate::local::matmul::Engine;
use crate::local::real::with_real;
use crate::local::stored::with_stored;
use crate::sharding::Block;

/// A block of a convolution, or of its transpose. All tensors are contiguous and of one dtype,
/// which the result has too.
pub(super) fn apply(
    conv: (&Conv, bool),
    pieces: &[Piece],
    weights: (&Tensor, Option<&Tensor>),
    target: (&[usize], &Block),
) -> Result<Tensor> {
    let dtype = weights.0.dtype();
    with_stored!(dtype, S => apply::run::<S>(Engine::new(dtype), conv, pieces, weights, target))
}

/// In at least f32.
pub(super) fn weight_gradient(
    conv: &Conv,
    fine: &[Piece],
    coarse: &Piece,
    dims: &[usize],
) -> Result<Tensor> {
    let dtype = coarse.values.dtype();
    with_real!(dtype, T => weight_gradient::run::<T>(Engine::new(dtype), conv, (fine, coarse), dims))
}
