//! Convolutions over any number of dims, between blocks of two grids.
//!
//! A convolution reads the *fine* grid and writes the *coarse* one; its transpose goes the other
//! way. A kernel gets the grid that it reads in pieces, and takes whatever they leave out as zero.
//! So neither padding nor a halo makes a copy of a share.

mod composed;
mod cpu;

use std::ops::Range;

use candle_core::Tensor;

use super::host::zeros;
use super::number::widen;
use super::real::with_real;
use crate::error::Result;

/// A range of every spatial dim.
pub(crate) type Block = Vec<Range<usize>>;

/// The values of a block, as `[batch, channels, ..]`.
#[derive(Clone)]
pub(crate) struct Piece {
    pub block: Block,
    pub values: Tensor,
}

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

    /// Those of some coarse rows whose tap lands in `fine`.
    fn landing(&self, tap: usize, coarse: &Range<usize>, fine: &Range<usize>) -> Range<usize> {
        let first = |fine| self.coarse(fine, tap).clamp(coarse.start, coarse.end);
        first(fine.start)..first(fine.end)
    }
}

/// A convolution whose weight is `[coarse channels, fine channels / groups, taps..]`.
pub(crate) struct Conv {
    pub windows: Vec<Window>,
    pub groups: usize,
}

impl Conv {
    /// A block of the coarse grid, or of the fine one if `transposed`, from pieces of the other.
    pub fn apply(
        &self,
        transposed: bool,
        pieces: &[Piece],
        (weight, bias): (&Tensor, Option<&Tensor>),
        (dims, block): (&[usize], &Block),
    ) -> Result<Tensor> {
        let (dtype, device) = (weight.dtype(), weight.device());
        if dims.contains(&0) {
            return zeros(dims, dtype, device);
        }
        let (pieces, weight) = (packed(pieces)?, widen(weight)?.contiguous()?);
        let bias = bias.map_or_else(|| zeros(dims[1], weight.dtype(), device), widen)?;
        let (weights, target) = ((&weight, &bias.contiguous()?), (dims, block));
        let result = with_real!(dtype, T => match (device.is_cpu(), transposed) {
            (true, false) => cpu::correlate::<T>(self, &pieces, weights, target)?,
            (true, true) => cpu::spread::<T>(self, &pieces, weights, target)?,
            (false, _) => composed::apply(self, transposed, &pieces, weights, target)?,
        });
        Ok(result.to_dtype(dtype)?)
    }

    /// What one coarse piece adds to the gradient of a weight with these dims.
    pub fn weight_gradient(
        &self,
        fine: &[Piece],
        coarse: &Piece,
        dims: &[usize],
    ) -> Result<Tensor> {
        let (dtype, device) = (coarse.values.dtype(), coarse.values.device());
        let (fine, Some(coarse)) = (packed(fine)?, packed(std::slice::from_ref(coarse))?.pop())
        else {
            return zeros(dims, dtype, device);
        };
        let result = match device.is_cpu() {
            true => with_real!(dtype, T => cpu::weight_gradient::<T>(self, &fine, &coarse, dims)?),
            false => composed::weight_gradient(self, &fine, &coarse, dims)?,
        };
        Ok(result.to_dtype(dtype)?)
    }

    fn taps(&self) -> usize {
        self.windows.iter().map(|window| window.kernel).product()
    }
}

/// The pieces that hold anything, contiguous and in the dtype in which they are summed.
fn packed(pieces: &[Piece]) -> Result<Vec<Piece>> {
    let pack = |Piece { block, values }: &Piece| {
        Ok(Piece { block: block.clone(), values: widen(values)?.contiguous()? })
    };
    pieces.iter().filter(|piece| piece.values.elem_count() > 0).map(pack).collect()
}

fn volume(block: &Block) -> usize {
    block.iter().map(Range::len).product()
}

#[cfg(test)]
mod tests {
    use super::{Conv, Piece, Window, composed};
    use crate::local::assert_near;
    use crate::local::generate::sample;

    #[test]
    fn the_forms_for_other_devices_match_the_cpu_kernels() {
        let windows = vec![
            Window { kernel: 3, stride: 2, dilation: 1, padding: 1 },
            Window { kernel: 2, stride: 1, dilation: 3, padding: 2 },
        ];
        let (conv, weight) = (Conv { windows, groups: 2 }, sample(&[6, 2, 3, 2], 1));
        let fine = [
            Piece { block: vec![1..4, 0..6], values: sample(&[2, 4, 3, 6], 2) },
            Piece { block: vec![4..9, 0..6], values: sample(&[2, 4, 5, 6], 3) },
        ];
        let coarse = [Piece { block: vec![1..4, 1..7], values: sample(&[2, 6, 3, 6], 4) }];
        for (transposed, from, to) in [(false, &fine[..], &coarse[0]), (true, &coarse, &fine[1])] {
            let (target, bias) =
                ((to.values.dims(), &to.block), sample(&to.values.dims()[1..2], 5));
            assert_near(
                &composed::apply(&conv, transposed, from, (&weight, &bias), target).unwrap(),
                &conv.apply(transposed, from, (&weight, Some(&bias)), target).unwrap(),
            );
        }
        assert_near(
            &composed::weight_gradient(&conv, &fine, &coarse[0], weight.dims()).unwrap(),
            &conv.weight_gradient(&fine, &coarse[0], weight.dims()).unwrap(),
        );
    }
}
