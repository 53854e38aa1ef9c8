//! The core of every norm, composed of ops.

use crate::error::Result;
use crate::local::number::accumulator;
use crate::tensor::ShardTensor;

/// A tensor with a mean square of 1 along some dims, in the dtype in which it is summed.
pub(super) struct Standardized {
    pub values: ShardTensor,
    scale: ShardTensor,
    dims: Vec<usize>,
    /// Whether the mean was removed.
    center: bool,
}

fn mean(x: &ShardTensor, dims: &[usize]) -> Result<ShardTensor> {
    x.mean_keepdim(dims)?.reduced()
}

impl Standardized {
    pub fn new(x: &ShardTensor, dims: Vec<usize>, center: bool, eps: f64) -> Result<Self> {
        let x = x.to_dtype(accumulator(x.dtype()))?;
        let deviations = if center { x.centered(&dims)? } else { x };
        let scale = (mean(&deviations.sqr()?, &dims)? + eps)?.sqrt()?.recip()?;
        Ok(Self { values: deviations.broadcast_mul(&scale)?, scale, dims, center })
    }

    /// The gradient of the tensor, from that of the values.
    pub fn gradient(&self, g: &ShardTensor) -> Result<ShardTensor> {
        let Self { values, scale, dims, center } = self;
        let across = g.sub(&values.broadcast_mul(&mean(&g.mul(values)?, dims)?)?)?;
        if *center { across.broadcast_sub(&mean(g, dims)?)? } else { across }.broadcast_mul(scale)
    }
}
