//! Softmax and its logarithm.

use candle_core::shape::Dim;
use candle_core::{DType, Shape};

use super::overrides::is_arithmetic_overridden;
use crate::dispatch::{Backward, Cast, Handler, Keep, Op, Outputs, call, check_floats};
use crate::error::{Result, ensure};
use crate::local::number::accumulator;
use crate::local::softmax::{softmax, softmax_backward};
use crate::register;
use crate::rules::like;
use crate::tensor::{ShardTensor, Spec};

/// The softmax along a dim, or its logarithm.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Softmax {
    /// The dim.
    pub dim: usize,
    /// Whether the result is the logarithm.
    pub log: bool,
}

impl Op for Softmax {
    const NAME: &str = "softmax";

    fn cast(&self) -> Cast {
        if self.log { Cast::Widen } else { Cast::Promote }
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 1)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        like(inputs[0])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (g, y) = (backward.grad()?.reduced()?, backward.output(0)?);
        backward.each(|_| {
            if has_whole_rows(y.spec(), self.dim) && !backward.is_recorded() {
                return call(SoftmaxBackward { log: self.log }, &[&g, y]);
            }
            let dtype = y.dtype();
            let (g, y) = (g.to_dtype(accumulator(dtype))?, y.to_dtype(accumulator(dtype))?);
            let wide = if self.log {
                g.sub(&y.exp()?.broadcast_mul(&g.sum_keepdim(self.dim)?.reduced()?)?)
            } else {
                y.mul(&g.broadcast_sub(&g.mul(&y)?.sum_keepdim(self.dim)?.reduced()?)?)
            };
            wide?.to_dtype(dtype)
        })
    }

    fn keep(&self) -> Keep {
        Keep::Outputs
    }
}

/// Whether a fused kernel can work along `dim` of each share. In 16 bits, programs count on their
/// overrides to run inside.
pub(super) fn has_whole_rows(x: &Spec, dim: usize) -> bool {
    let is_composed = x.dtype().size_in_bytes() < 4 && is_arithmetic_overridden();
    dim + 1 == x.dims().len() && x.sharding().axis_of(dim).is_none() && !is_composed
}

/// Checks so many inputs of one shape, the last of which has whole rows of values.
pub(super) fn check_rows(op: &'static str, inputs: &[&Spec], count: usize) -> Result<()> {
    check_floats(op, inputs, count)?;
    let (dims, sharding) = (inputs[count - 1].dims(), inputs[count - 1].sharding());
    let has_rows =
        !dims.is_empty() && sharding.axis_of(dims.len() - 1).is_none() && !sharding.is_partial();
    let fits = has_rows && inputs.iter().all(|input| input.dims() == dims);
    ensure!(fits, op, "needs whole rows of one shape, but got {inputs:?}");
    Ok(())
}

fn on_rows(op: &Softmax, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let x = inputs[0].reduced()?;
    Ok(ShardTensor::from_share(softmax(&x.local, op.log)?, x.spec)?.into())
}

fn by_reductions(&Softmax { dim, log }: &Softmax, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let x = inputs[0].reduced()?;
    if x.dims()[dim] == 0 {
        return Ok(x.into());
    }
    let wide = x.to_dtype(accumulator(x.dtype()))?;
    let shifted = wide.broadcast_sub(&wide.max_keepdim(dim)?.reduced()?)?;
    let powers = shifted.exp()?;
    let total = powers.sum_keepdim(dim)?.reduced()?;
    let y =
        if log { shifted.broadcast_sub(&total.log()?)? } else { powers.broadcast_div(&total)? };
    Ok(y.to_dtype(x.dtype())?.into())
}

register!(
    Handler::new("rows", on_rows).when(|op, specs| has_whole_rows(specs[0], op.dim)).priority(-1),
    Handler::new("reductions", by_reductions).priority(-2),
);

/// From the gradient of a softmax and its result, which has whole rows, to that of its argument.
#[derive(Debug)]
#[non_exhaustive]
pub struct SoftmaxBackward {
    /// Whether the result is the logarithm.
    pub log: bool,
}

impl Op for SoftmaxBackward {
    const NAME: &str = "softmax_backward";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_rows(Self::NAME, inputs, 2)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        like(inputs[0])
    }
}

register!(Handler::<SoftmaxBackward>::new("rows", |op, inputs| {
    let (g, y) = (inputs[0].redistribute(inputs[1].sharding())?, inputs[1]);
    Ok(ShardTensor::from_share(softmax_backward(&g.local, &y.local, op.log)?, g.spec)?.into())
}));

impl ShardTensor {
    /// The softmax along a dim. If the dim is sharded, communicates two numbers for each row.
    #[track_caller]
    pub fn softmax(&self, dim: impl Dim) -> Result<Self> {
        call(Softmax { dim: self.dim_index("softmax", dim)?, log: false }, &[self])
    }

    /// The logarithm of the [`softmax`](Self::softmax), without its underflow.
    #[track_caller]
    pub fn log_softmax(&self, dim: impl Dim) -> Result<Self> {
        call(Softmax { dim: self.dim_index("log_softmax", dim)?, log: true }, &[self])
    }
}
