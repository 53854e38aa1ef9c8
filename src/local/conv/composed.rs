//! Convolutions from other kernels: one matrix product for each tap.

use candle_core::Tensor;

use super::geometry::{Conv, Piece};
use crate::error::Result;
use crate::local::add_rows::add_rows;
use crate::local::binary::Binary;
use crate::local::copy::{contiguous, join, reshape};
use crate::local::device::zeros;
use crate::local::dims::with_len;
use crate::local::matmul::{Epilogue, matmul};
use crate::local::reduce::reduce;
use crate::local::rows::Rows;
use crate::sharding::{Block, ReduceOp};

/// For each spatial dim, the rows of the two blocks that a tap joins: `[coarse, fine]`.
fn joined(
    conv: &Conv,
    mut tap: usize,
    [coarse, fine]: [&Block; 2],
    like: &Tensor,
) -> Result<Option<[Vec<Rows>; 2]>> {
    let mut joined = [Vec::new(), Vec::new()];
    for ((window, coarse), fine) in conv.windows.iter().zip(coarse).zip(fine).rev() {
        let here = tap % window.kernel;
        let rows = window.landing(here, coarse, fine);
        if rows.is_empty() {
            return Ok(None);
        }
        let landed: Vec<_> =
            rows.clone().map(|row| window.fine(row, here) as usize - fine.start).collect();
        joined[0].insert(0, Rows::Range(rows.start - coarse.start..rows.end - coarse.start));
        joined[1].insert(0, Rows::new(&landed, like.device())?);
        tap /= window.kernel;
    }
    Ok(Some(joined))
}

/// Some rows of each spatial dim, as `[batch, groups, channels, positions]`.
fn matrices(values: &Tensor, rows: &[Rows], groups: usize) -> Result<Tensor> {
    let picked = (2..).zip(rows).try_fold(values.clone(), |x, (dim, rows)| rows.select(&x, dim))?;
    let positions = rows.iter().map(Rows::len).product();
    reshape(&picked, &[values.dims()[0], groups, values.dims()[1] / groups, positions])
}

pub(super) fn apply(
    conv: &Conv,
    transposed: bool,
    pieces: &[Piece],
    (weight, bias): (&Tensor, &Tensor),
    (dims, block): (&[usize], &Block),
) -> Result<Tensor> {
    let mut total = bias.reshape(with_len(&vec![1; dims.len()], 1, dims[1]))?.broadcast_as(dims)?;
    let weight = weight.reshape((conv.groups, (), weight.dims()[1], conv.taps()))?;
    for tap in 0..conv.taps() {
        let weight = weight.get_on_dim(3, tap)?.broadcast_left(dims[0])?;
        let weight = if transposed { weight.t()? } else { weight };
        for piece in pieces {
            let blocks = if transposed { [&piece.block, block] } else { [block, &piece.block] };
            let Some([coarse, fine]) = joined(conv, tap, blocks, &weight)? else { continue };
            let (from, to) = if transposed { (coarse, fine) } else { (fine, coarse) };
            let term = matrices(&piece.values, &from, conv.groups)?;
            let shape: Vec<_> = dims[..2].iter().copied().chain(to.iter().map(Rows::len)).collect();
            let term = matmul(&weight, &term, Epilogue::default())?.reshape(shape)?;
            let place = |term, (dim, rows)| add_rows(&[(rows, &term)], dim, dims[dim]);
            total = Binary::Add.apply(&total, &(2..).zip(&to).try_fold(term, place)?)?;
        }
    }
    contiguous(&total)
}

pub(super) fn weight_gradient(
    conv: &Conv,
    fine: &[Piece],
    coarse: &Piece,
    dims: &[usize],
) -> Result<Tensor> {
    let like = &coarse.values;
    let of_tap = |tap| {
        let shape = (1, conv.groups, dims[0] / conv.groups, dims[1]);
        let mut total = zeros(shape, like.dtype(), like.device())?;
        for piece in fine {
            if let Some([rows, landed]) = joined(conv, tap, [&coarse.block, &piece.block], like)? {
                let left = matrices(like, &rows, conv.groups)?;
                let right = matrices(&piece.values, &landed, conv.groups)?.t()?;
                let terms = matmul(&left, &right, Epilogue::default())?;
                total = Binary::Add.apply(&total, &reduce(&terms, &[0], ReduceOp::Sum, 1.)?)?;
            }
        }
        Ok(total.unsqueeze(4)?)
    };
    let taps = (0..conv.taps()).map(of_tap).collect::<Result<Vec<_>>>()?;
    reshape(&join(&taps, 4)?, dims)
}
