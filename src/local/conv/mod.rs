//! Convolutions over any number of dims, between blocks of two grids.
//!
//! A convolution reads the *fine* grid and writes the *coarse* one; its transpose goes the other
//! way. A kernel gets the grid that it reads in pieces, and takes whatever they leave out as zero.
//! So neither padding nor a halo makes a copy of a share.

mod cpu;
mod cuda;
mod geometry;
mod source;

use candle_core::{DType, Tensor};

pub(crate) use self::geometry::{Conv, Piece, Window};
pub(crate) use self::source::Source;
use super::cast::cast;
use super::check::{FLOATS, Trial, check};
use super::copy::contiguous;
use super::cuda::{Choices, Gpu};
use super::device::zeros;
use super::kernel::{Kernel, movable};
use super::number::accumulator;
use crate::error::Result;
use crate::sharding::Block;

impl Conv {
    /// A block of the coarse grid, or of the fine one if `transposed`, from pieces of the other.
    pub fn apply(
        &self,
        transposed: bool,
        source: &Source,
        (weight, bias): (&Tensor, Option<&Tensor>),
        (dims, block): (&[usize], &Block),
    ) -> Result<Tensor> {
        let device = weight.device();
        if dims.contains(&0) {
            return source.all().and_then(|_| zeros(dims, weight.dtype(), device));
        }
        let (source, weight, bias) =
            (source.clone(), contiguous(weight)?, bias.map(contiguous).transpose()?);
        Apply { conv: self, transposed, source, weight, bias, dims, block }.run(device)
    }

    /// What one coarse piece adds to the gradient of a weight with these dims. `dtype` is the piece's, or
    /// its accumulator for a term of a sum.
    pub fn weight_gradient(
        &self,
        fine: &Source,
        coarse: &Piece,
        dims: &[usize],
        dtype: DType,
    ) -> Result<Tensor> {
        let device = coarse.values.device();
        if coarse.is_empty() {
            return fine.all().and_then(|_| zeros(dims, dtype, device));
        }
        let (fine, coarse) = (fine.clone(), coarse.clone().packed()?);
        cast(&WeightGradient { conv: self, fine, coarse, dims, dtype }.run(device)?, dtype)
    }

    fn taps(&self) -> usize {
        self.windows.iter().map(|window| window.kernel).product()
    }
}

struct Apply<'a> {
    conv: &'a Conv,
    transposed: bool,
    source: Source,
    weight: Tensor,
    bias: Option<Tensor>,
    dims: &'a [usize],
    block: &'a Block,
}

movable!(Apply<'_> { source, weight, bias });

impl Kernel for Apply<'_> {
    const NAME: &'static str = "conv";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let (weights, target) = ((&self.weight, self.bias.as_ref()), (self.dims, self.block));
        cpu::apply((self.conv, self.transposed), &self.source.all()?, weights, target)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (weights, target) = ((&self.weight, self.bias.as_ref()), (self.dims, self.block));
        cuda::apply(gpu, self.conv, self.transposed, &self.source, weights, target)
    }
}

struct WeightGradient<'a> {
    conv: &'a Conv,
    fine: Source,
    coarse: Piece,
    dims: &'a [usize],
    /// The least that the result has.
    dtype: DType,
}

movable!(WeightGradient<'_> { fine, coarse });

impl Kernel for WeightGradient<'_> {
    const NAME: &'static str = "conv_weight_gradient";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        cpu::weight_gradient(self.conv, &self.fine.all()?, &self.coarse, self.dims)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let is_term = self.dtype != self.coarse.values.dtype();
        cuda::weight_gradient(gpu, self.conv, &self.fine, &self.coarse, self.dims, is_term)
    }
}

/// For checks: a convolution, and on each of its grids an own piece with its halo.
struct Sample {
    conv: Conv,
    weight: Tensor,
    fine: Source,
    coarse: Source,
}

/// Visits samples in 1 to 3 dims with every option, with cuDNN and without.
fn samples(trial: &mut Trial, visit: impl Fn(&mut Trial, &Sample) -> Result<()>) -> Result<()> {
    /// A window's kernel, stride, dilation and padding, and where each grid is cut. The second piece is the own.
    type Dim = ([usize; 4], &'static [usize], &'static [usize]);
    const MANY: &[usize] = &[0, 1, 3, 4, 5, 6, 7];
    let cases: [(&[Dim], [usize; 3]); 5] = [
        (&[([3, 1, 1, 1], &[0, 1, 72, 73], &[0, 1, 72, 73])], [1, 67, 23]),
        (
            &[([3, 2, 1, 1], &[0, 3, 8, 9], &[1, 2, 4, 5]), ([2, 1, 3, 2], &[0, 0, 6], &[1, 1, 7])],
            [2, 3, 2],
        ),
        (
            &[
                ([2, 2, 1, 0], &[0, 0, 4], &[0, 0, 2]),
                ([3, 1, 1, 0], &[0, 2, 5], &[0, 1, 3]),
                ([1, 3, 1, 1], &[0, 0, 5], &[0, 0, 3]),
            ],
            [1, 2, 3],
        ),
        (&[([1, 1, 1, 0], &[0, 0, 600], &[0, 0, 600])], [2, 1, 1]),
        (&[([9, 1, 1, 4], MANY, MANY); 2], [1, 1, 1]),
    ];
    for (dtype, (dims, [groups, outputs, inputs])) in
        FLOATS.into_iter().flat_map(|dtype| cases.map(|case| (dtype, case)))
    {
        let mut source = |cuts: Vec<&[usize]>, channels| {
            let mut blocks = vec![Block::new()];
            for cuts in &cuts {
                let extend = |block: &Block| {
                    Vec::from_iter(cuts.array_windows().map(|&[start, end]| {
                        block.iter().cloned().chain(Some(start..end)).collect::<Block>()
                    }))
                };
                blocks = blocks.iter().flat_map(extend).collect();
            }
            let piece = |block: Block| {
                let dims = Vec::from_iter(
                    [2, groups * channels].into_iter().chain(block.iter().map(|rows| rows.len())),
                );
                Ok(Piece { values: trial.random(&dims, dtype)?, block })
            };
            let pieces = blocks.into_iter().map(piece).collect::<Result<Vec<_>>>()?;
            let is_own = |piece: &&Piece| {
                piece.block.iter().zip(&cuts).all(|(rows, cuts)| *rows == (cuts[1]..cuts[2]))
            };
            Source::new(pieces.iter().find(is_own).expect("one of them").clone(), |_| {
                Ok(|| Ok(pieces))
            })
        };
        let fine = source(dims.iter().map(|dim| dim.1).collect(), inputs)?;
        let coarse = source(dims.iter().map(|dim| dim.2).collect(), outputs)?;
        let window = |&([kernel, stride, dilation, padding], ..): &Dim| Window {
            kernel,
            stride,
            dilation,
            padding,
        };
        let weight = Vec::from_iter(
            [groups * outputs, inputs].into_iter().chain(dims.iter().map(|dim| dim.0[0])),
        );
        let conv = Conv { windows: dims.iter().map(window).collect(), groups };
        let sample = Sample { conv, weight: trial.random(&weight, dtype)?, fine, coarse };
        visit(trial, &sample)?;
        trial.under(|own| Choices { cudnn: false, ..own }, |trial| visit(trial, &sample))?;
    }
    Ok(())
}

check!(Apply<'_>, |trial| samples(trial, |trial, Sample { conv, weight, fine, coarse }| {
    for (transposed, from, Piece { block, values }) in
        [(false, fine, &coarse.own), (true, coarse, &fine.own)]
    {
        let bias = trial.random(&values.dims()[1..2], weight.dtype())?;
        for bias in [None, Some(&bias)] {
            let result = conv.apply(transposed, from, (weight, bias), (values.dims(), block))?;
            trial.close(format_args!("transposed: {transposed}"), &result)?;
        }
    }
    Ok(())
}));

check!(WeightGradient<'_>, |trial| samples(
    trial,
    |trial, Sample { conv, weight, fine, coarse }| {
        [weight.dtype(), accumulator(weight.dtype())].into_iter().try_for_each(|dtype| {
            trial.close_in(
                weight.dtype(),
                "of a weight",
                &conv.weight_gradient(fine, &coarse.own, weight.dims(), dtype)?,
            )
        })
    }
));
