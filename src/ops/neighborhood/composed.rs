//! The gradient of neighborhood attention in ops, which can be differentiated again.

use candle_core::{D, DType};

use super::plan::{OP, place};
use crate::dispatch::Backward;
use crate::error::Result;
use crate::local::dims::with_len;
use crate::local::ids::into_id_tensor;
use crate::local::neighborhood::Windows;
use crate::local::number::accumulator;
use crate::sharding::{Along, Sharding, Split};
use crate::tensor::{ShardTensor, Spec};

/// It stores the keys and the values of each query's window.
pub(super) fn gradient(
    windows: &[Windows],
    backward: &Backward,
) -> Result<Vec<Option<ShardTensor>>> {
    let sharding = place([backward.spec(0)?, backward.spec(1)?, backward.spec(2)?]);
    let like = backward.spec(0)?.with_sharding(OP, sharding.clone())?;
    let (taps, last) = (like.dims().len() - 1, D::Minus1);
    // As `[batch, heads, spatial dims.., taps, width]`.
    let one_tap = |x: &ShardTensor| {
        x.redistribute(&sharding)?.to_dtype(accumulator(x.dtype()))?.unsqueeze(taps)
    };
    let steps = (2..).zip(windows).map(|(dim, windows)| Step::new(&like, dim, windows));
    let steps = steps.collect::<Result<Vec<_>>>()?;
    let unfold = |x| steps.iter().try_fold(one_tap(x)?, |x, step| step.unfold(&x));
    let fold = |x| steps.iter().rev().try_fold(x, |x, step| step.fold(&x, &sharding));

    let (q, g) = (one_tap(backward.input(0)?)?, one_tap(&backward.grad()?)?);
    let (k, v) = (unfold(backward.input(1)?)?, unfold(backward.input(2)?)?);
    let scale = (q.dim(last)? as f64).sqrt().recip();
    let dots = |a: &ShardTensor, b| a.broadcast_mul(b)?.sum_keepdim(last)?.reduced();
    let (weights, of_weights) = ((dots(&k, &q)? * scale)?.softmax(taps)?, dots(&v, &g)?);
    let mean = of_weights.mul(&weights)?.sum_keepdim(taps)?.reduced()?;
    let of_dots = (of_weights.broadcast_sub(&mean)?.mul(&weights)? * scale)?;
    backward.each(|input| {
        let gradient = match input {
            0 => k.broadcast_mul(&of_dots)?.sum_keepdim(taps)?,
            1 => fold(of_dots.broadcast_mul(&q)?)?,
            _ => fold(weights.broadcast_mul(&g)?)?,
        };
        gradient.squeeze(taps)?.to_dtype(like.dtype())
    })
}

/// Gives each query the taps of its window along one dim.
struct Step {
    dim: usize,
    size: usize,
    /// The keys of one query after another, which lie where it does.
    keys: ShardTensor,
}

impl Step {
    fn new(queries: &Spec, dim: usize, windows: &Windows) -> Result<Self> {
        let &Windows { len, size, dilation } = windows;
        let sharding = queries.sharding().map(|along| {
            let Some((_, split)) = along.sharded().filter(|&(other, _)| other == dim) else {
                return Some(Along::REPLICATE);
            };
            let shares = Vec::from_iter(split.shares().iter().map(|share| share * size));
            Some(Along::shard(0, Split::from_shares(&shares)))
        });
        let spec = Spec::resolve(OP, (len * size).into(), DType::I64, queries.mesh(), sharding)?;
        let of_query = |query| (0..size).map(move |tap| windows.first(query) + tap * dilation);
        let keys = queries.span(dim).flat_map(of_query).collect();
        let keys = into_id_tensor(keys, queries.mesh().world().device())?;
        Ok(Self { dim, size, keys: ShardTensor::from_share(keys, spec)? })
    }

    fn unfold(&self, x: &ShardTensor) -> Result<ShardTensor> {
        let (&Self { dim, size, .. }, taps, mut dims) = (self, x.rank() - 2, x.dims().to_vec());
        dims.insert(dim + 1, size);
        let picked = x.index_select(&self.keys, dim)?.reshape(dims)?;
        move_dim(&picked, dim + 1, taps)?.flatten(taps, taps + 1)
    }

    /// Its transpose.
    fn fold(&self, x: &ShardTensor, sharding: &Sharding) -> Result<ShardTensor> {
        let (&Self { dim, size, .. }, taps) = (self, x.rank() - 2);
        let mut dims = with_len(x.dims(), taps, x.dims()[taps] / size);
        let zeros = ShardTensor::zeros(&dims[..], x.dtype(), x.mesh(), sharding)?;
        dims.insert(taps, size);
        let picked = move_dim(&x.reshape(dims)?, taps, dim + 1)?.flatten(dim, dim + 1)?;
        zeros.index_add(&self.keys, &picked, dim)
    }
}

fn move_dim(x: &ShardTensor, from: usize, to: usize) -> Result<ShardTensor> {
    let mut order = Vec::from_iter((0..x.rank()).filter(|&dim| dim != from));
    order.insert(to, from);
    x.permute(order)
}
