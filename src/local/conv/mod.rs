//! Convolutions over any number of dims, between blocks of two grids.
//!
//! A convolution reads the *fine* grid and writes the *coarse* one; its transpose goes the other
//! way. A kernel gets the grid that it reads in pieces, and takes whatever they leave out as zero.
//! So neither padding nor a halo makes a copy of a share.

mod composed;
mod cpu;
mod geometry;

use candle_core::{DType, Tensor};

pub(crate) use self::geometry::{Conv, Piece, Window};
use super::cast::{cast, widen};
use super::check::{Trial, check};
use super::copy::contiguous;
use super::cuda::Gpu;
use super::device::zeros;
use super::kernel::{Kernel, movable};
use super::number::accumulator;
use super::real::with_real;
use crate::error::Result;
use crate::sharding::Block;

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
        let bias = bias.map_or_else(|| zeros(dims[1], accumulator(dtype), device), pack)?;
        let (pieces, weight) = (packed(pieces)?, pack(weight)?);
        cast(
            &Apply { conv: self, transposed, pieces, weight, bias, dims, block }.run(device)?,
            dtype,
        )
    }

    /// What one coarse piece adds to the gradient of a weight with these dims, in at least f32.
    pub fn weight_gradient(
        &self,
        fine: &[Piece],
        coarse: &Piece,
        dims: &[usize],
    ) -> Result<Tensor> {
        let (dtype, device) = (accumulator(coarse.values.dtype()), coarse.values.device());
        let (fine, Some(coarse)) = (packed(fine)?, packed(std::slice::from_ref(coarse))?.pop())
        else {
            return zeros(dims, dtype, device);
        };
        WeightGradient { conv: self, fine, coarse, dims }.run(device)
    }

    fn taps(&self) -> usize {
        self.windows.iter().map(|window| window.kernel).product()
    }
}

/// Contiguous, and in the dtype in which it is summed.
fn pack(x: &Tensor) -> Result<Tensor> {
    contiguous(&widen(x)?)
}

/// The pieces that hold anything, packed.
fn packed(pieces: &[Piece]) -> Result<Vec<Piece>> {
    let pack =
        |Piece { block, values }: &Piece| Ok(Piece { block: block.clone(), values: pack(values)? });
    pieces.iter().filter(|piece| piece.values.elem_count() > 0).map(pack).collect()
}

struct Apply<'a> {
    conv: &'a Conv,
    transposed: bool,
    pieces: Vec<Piece>,
    weight: Tensor,
    bias: Tensor,
    dims: &'a [usize],
    block: &'a Block,
}
movable!(Apply<'_> { pieces, weight, bias });

impl Kernel for Apply<'_> {
    const NAME: &'static str = "conv";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let (weights, target) = ((&self.weight, &self.bias), (self.dims, self.block));
        with_real!(self.weight.dtype(), T => match self.transposed {
            false => cpu::correlate::<T>(self.conv, &self.pieces, weights, target),
            true => cpu::transposed::<T>(self.conv, &self.pieces, weights, target),
        })
    }

    fn cuda(self, _: &Gpu) -> Result<Tensor> {
        let (weights, target) = ((&self.weight, &self.bias), (self.dims, self.block));
        composed::apply(self.conv, self.transposed, &self.pieces, weights, target)
    }
}

struct WeightGradient<'a> {
    conv: &'a Conv,
    fine: Vec<Piece>,
    coarse: Piece,
    dims: &'a [usize],
}
movable!(WeightGradient<'_> { fine, coarse });

impl Kernel for WeightGradient<'_> {
    const NAME: &'static str = "conv_weight_gradient";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { conv, fine, coarse, dims } = self;
        with_real!(coarse.values.dtype(), T => cpu::weight_gradient::<T>(conv, &fine, &coarse, dims))
    }

    fn cuda(self, _: &Gpu) -> Result<Tensor> {
        composed::weight_gradient(self.conv, &self.fine, &self.coarse, self.dims)
    }
}

/// For checks: a convolution with every option, two fine pieces and a coarse one.
fn sample(trial: &mut Trial, dtype: DType) -> Result<(Conv, [Piece; 2], Piece)> {
    let windows = vec![
        Window { kernel: 3, stride: 2, dilation: 1, padding: 1 },
        Window { kernel: 2, stride: 1, dilation: 3, padding: 2 },
    ];
    let mut piece = |channels, block: Block| {
        let values = trial.random(&[2, channels, block[0].len(), block[1].len()], dtype)?;
        Result::<_>::Ok(Piece { block, values })
    };
    let fine = [piece(4, vec![1..4, 0..6])?, piece(4, vec![4..9, 0..6])?];
    Ok((Conv { windows, groups: 2 }, fine, piece(6, vec![1..4, 1..7])?))
}

check!(Apply<'_>, |trial| {
    for dtype in [DType::F32, DType::F64] {
        let ((conv, fine, coarse), weight) =
            (sample(trial, dtype)?, trial.random(&[6, 2, 3, 2], dtype)?);
        let coarse = [coarse];
        for (transposed, from, to) in [(false, &fine[..], &coarse[0]), (true, &coarse, &fine[1])] {
            let (dims, bias) = (to.values.dims(), trial.random(&to.values.dims()[1..2], dtype)?);
            let result = conv.apply(transposed, from, (&weight, Some(&bias)), (dims, &to.block))?;
            trial.close(format_args!("transposed: {transposed}"), &result)?;
        }
    }
    Ok(())
});

check!(WeightGradient<'_>, |trial| {
    [DType::F32, DType::F64].into_iter().try_for_each(|dtype| {
        let (conv, fine, coarse) = sample(trial, dtype)?;
        trial.close("in two groups", &conv.weight_gradient(&fine, &coarse, &[6, 2, 3, 2])?)
    })
});
