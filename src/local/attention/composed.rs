//! Attention from other kernels, a band of queries at a time.

use std::ops::Range;

use candle_core::Tensor;
use candle_core::op::CmpOp;

use super::state::{Attention, Running, Upstream, by_row, lowest};
use crate::error::Result;
use crate::local::binary::{Binary, compare, select};
use crate::local::copy::join;
use crate::local::device::zeros;
use crate::local::dims::with_len;
use crate::local::fill::identity;
use crate::local::ids::{id_tensor, sequence};
use crate::local::matmul::{Epilogue, matmul};
use crate::local::reduce::reduce;
use crate::local::unary::Unary;
use crate::sharding::ReduceOp;

/// The queries whose scores are held at once.
const BAND: usize = 512;

fn bands(block: &Attention) -> impl Iterator<Item = Range<usize>> {
    let len = block.seen.len();
    (0..len).step_by(BAND).map(move |start| start..len.min(start + BAND))
}

fn rows(x: &Tensor, band: &Range<usize>) -> Result<Tensor> {
    Ok(x.narrow(2, band.start, band.len())?)
}

/// `a b`, where the heads of a slab may share `b`.
fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    matmul(a, &b.broadcast_as(with_len(b.dims(), 1, a.dims()[1]))?, Epilogue::default())
}

/// The scores of a band, which are minus infinity for hidden keys.
fn scores(block: &Attention, band: &Range<usize>) -> Result<Tensor> {
    let queries = Unary::Affine(block.scale, 0.).apply(&rows(&block.queries, band)?)?;
    let scores = product(&queries, &block.keys.t()?)?;
    let (shape, device, count) = (scores.shape(), scores.device(), block.keys.dims()[2]);
    if block.seen[band.start] == count {
        return Ok(scores);
    }
    let seen = id_tensor(&block.seen[band.clone()], device)?.unsqueeze(1)?.broadcast_as(shape)?;
    let keys = sequence(0, 1, count, device)?.broadcast_as(shape)?;
    let hidden =
        identity(ReduceOp::Max, &().into(), scores.dtype(), device)?.broadcast_as(shape)?;
    select(&compare(&keys, &seen, CmpOp::Lt)?, &scores, &hidden)
}

pub(super) fn forward(block: &Attention) -> Result<Running> {
    let (mut tops, mut totals, mut sums) = (Vec::new(), Vec::new(), Vec::new());
    for band in bands(block) {
        let scores = scores(block, &band)?;
        let top = reduce(&scores, &[3], ReduceOp::Max, 1.)?;
        let top = Binary::Maximum.apply(&top, &lowest(&top)?)?;
        let weights = Unary::Exp.apply(&by_row(Binary::Sub, &scores, &top)?)?;
        tops.push(top);
        totals.push(reduce(&weights, &[3], ReduceOp::Sum, 1.)?);
        sums.push(product(&weights, &block.values)?);
    }
    Ok(Running { top: join(&tops, 2)?, total: join(&totals, 2)?, sum: join(&sums, 2)? })
}

pub(super) fn backward(block: &Attention, upstream: &Upstream) -> Result<[Tensor; 3]> {
    let none = |like: &Tensor| zeros(like.shape(), like.dtype(), like.device());
    let (mut of_q, mut of_k, mut of_v) = (Vec::new(), none(&block.keys)?, none(&block.values)?);
    let add = |total: &Tensor, weights: &Tensor, rows: &Tensor| {
        Binary::Add.apply(total, &reduce(&product(&weights.t()?, rows)?, &[1], ReduceOp::Sum, 1.)?)
    };
    for band in bands(block) {
        let (g, log_total) = (rows(&upstream.gradient, &band)?, rows(&upstream.log_total, &band)?);
        let weights =
            Unary::Exp.apply(&by_row(Binary::Sub, &scores(block, &band)?, &log_total)?)?;
        let slopes = product(&g, &block.values.t()?)?;
        let slopes = by_row(Binary::Sub, &slopes, &rows(&upstream.overlap, &band)?)?;
        let slopes =
            Unary::Affine(block.scale, 0.).apply(&Binary::Mul.apply(&weights, &slopes)?)?;
        of_q.push(product(&slopes, &block.keys)?);
        (of_k, of_v) =
            (add(&of_k, &slopes, &rows(&block.queries, &band)?)?, add(&of_v, &weights, &g)?);
    }
    Ok([join(&of_q, 2)?, of_k, of_v])
}
