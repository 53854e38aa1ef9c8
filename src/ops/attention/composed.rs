//! The gradient of attention in ops, which can be differentiated again.

use candle_core::DType;

use super::ring::{of_mask, place};
use super::settings::Settings;
use crate::dispatch::Backward;
use crate::error::Result;
use crate::local::attention::MaskKind;
use crate::local::number::accumulator;
use crate::sharding::Sharding;
use crate::tensor::ShardTensor;

impl Settings {
    /// It stores the scores of this rank's queries.
    pub fn composed_gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (of_queries, of_keys) = place(backward.spec(0)?, backward.spec(1)?, self);
        let heads = backward.spec(1)?.dims()[1];
        // As `[batch, heads of keys, heads that share them, tokens, width]`.
        let grouped = |x: &ShardTensor, sharding: &Sharding| {
            let (batch, all, tokens, width) = x.dims4()?;
            let x = x.redistribute(sharding)?.to_dtype(accumulator(x.dtype()))?;
            x.reshape((batch, heads, all / heads, tokens, width))
        };
        let (q, g) =
            (grouped(backward.input(0)?, &of_queries)?, grouped(&backward.grad()?, &of_queries)?);
        let (k, v) =
            (grouped(backward.input(1)?, &of_keys)?, grouped(backward.input(2)?, &of_keys)?);
        let mut scores = (q.broadcast_matmul(&k.t()?)? * self.scale)?.reduced()?;
        if self.causal {
            let [query, key] = [3, 4].map(|dim| scores.spec().positions_along(dim, DType::I64));
            scores = scores.masked_fill(&key?.broadcast_gt(&query?)?, f64::NEG_INFINITY)?;
        }
        let in_groups = |dims: &[usize]| {
            let (of_keys, group) = if dims[1] == 1 { (1, 1) } else { (heads, dims[1] / heads) };
            [dims[0], of_keys, group, dims[2], dims[3]]
        };
        for (input, kind) in (3..).zip(&self.masks) {
            let mask = backward.input(input)?;
            let mask = mask
                .redistribute(of_mask(&of_queries, mask.dims()))?
                .reshape(&in_groups(mask.dims()))?;
            scores = match kind {
                MaskKind::Add => scores.broadcast_add(&mask.to_dtype(scores.dtype())?)?,
                MaskKind::Keep => scores.masked_fill(&mask.eq(0)?, f64::NEG_INFINITY)?,
                MaskKind::Hide => scores.masked_fill(&mask, f64::NEG_INFINITY)?,
            };
        }
        let weights = if self.masks.is_empty() {
            scores.softmax(4)?
        } else {
            let is_blind = scores.with_edge(None).max_keepdim(4)?.eq(f64::NEG_INFINITY)?;
            scores.masked_fill(&is_blind, 0)?.softmax(4)?.masked_fill(&is_blind, 0)?
        };
        let dropped = |x: &ShardTensor| {
            self.dropout.map_or(Ok(x.clone()), |(stream, p)| x.dropout_by(stream, p))
        };
        let of_weights = dropped(&g.broadcast_matmul(&v.t()?)?.reduced()?)?;
        let mean = of_weights.mul(&weights)?.sum_keepdim(4)?.reduced()?;
        let of_scores = of_weights.broadcast_sub(&mean)?.mul(&weights)?;
        backward.each(|input| {
            let x = backward.spec(input)?;
            let gradient = match input {
                0 => (of_scores.broadcast_matmul(&k)? * self.scale)?,
                1 => (of_scores.t()?.matmul(&q)?.sum(2)? * self.scale)?,
                2 => dropped(&weights)?.t()?.matmul(&g)?.sum(2)?,
                _ => of_scores.sum_to(&in_groups(x.dims()))?,
            };
            gradient.reshape(x.shape())?.to_dtype(x.dtype())
        })
    }
}
