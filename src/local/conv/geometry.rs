//! How the grids of a convolution meet.

use std::ops::Range;

use candle_core::Tensor;

use crate::local::kernel::movable;
use crate::sharding::Block;

/// The values of a block, as `[batch, channels, ..]`.
#[derive(Clone)]
pub(crate) struct Piece {
    pub block: Block,
    pub values: Tensor,
}
movable!(Piece { values });

/// How the two grids meet along one dim.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: usize,
}

impl Window {
    /// The fine row that a tap of a coarse row lands on.
    pub fn fine(&self, coarse: usize, tap: usize) -> i64 {
        (coarse * self.stride + tap * self.dilation) as i64 - self.padding as i64
    }

    /// The first coarse row whose tap lands on a fine row or after it.
    pub fn coarse(&self, fine: usize, tap: usize) -> usize {
        (fine + self.padding).saturating_sub(tap * self.dilation).div_ceil(self.stride)
    }

    /// The fine rows that a coarse row reads, or if `transposed` the other way round.
    pub fn reads(&self, transposed: bool, row: usize) -> Range<i64> {
        let last = self.kernel - 1;
        match transposed {
            false => self.fine(row, 0)..self.fine(row, last) + 1,
            true => self.coarse(row, last) as i64..self.coarse(row + 1, 0) as i64,
        }
    }
}

/// A convolution whose weight is `[coarse channels, fine channels / groups, taps..]`.
pub(crate) struct Conv {
    pub windows: Vec<Window>,
    pub groups: usize,
}

pub(super) fn volume(block: &Block) -> usize {
    block.iter().map(Range::len).product()
}
