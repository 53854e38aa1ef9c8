//! Dropout, whose choices follow from each element's global position.

use candle_core::{DType, Shape};

use super::binary::Mul;
use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call, check_floats, is_overridden};
use crate::error::{Result, ensure};
use crate::local::dropout::dropout;
use crate::local::fill::full;
use crate::local::generate::Stream;
use crate::register;
use crate::rules::like;
use crate::tensor::{ShardTensor, Spec};

/// Zeroes elements at random, and scales the others. It is its own gradient.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "dropout")]
#[non_exhaustive]
pub struct DropElements {
    stream: Stream,
    /// The probability of a zero.
    pub p: f64,
}

impl Op for DropElements {
    const NAME: &str = "dropout";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        let p = self.p;
        ensure!(
            (0. ..1.).contains(&p),
            "dropout",
            "the probability must be from 0 to below 1, but is {p}"
        );
        check_floats("dropout", inputs, 1)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        like(inputs[0])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward.each(|_| call(*self, &[&backward.grad()?]))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

fn fused(op: &DropElements, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let x = inputs[0].reduced()?;
    let y = dropout(&x.local, x.spec.positions()?, op.stream, op.p)?;
    Ok(ShardTensor::from_share(y, x.spec)?.into())
}

fn composed(op: &DropElements, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let x = inputs[0].reduced()?;
    let ones = full(1f64, x.local.shape(), x.dtype(), x.device())?;
    let mask = dropout(&ones, x.spec.positions()?, op.stream, op.p)?;
    Ok(x.mul(&ShardTensor::from_share(mask, x.spec.clone())?)?.into())
}

register!(
    Handler::new("by_position", fused).when(|_, _| !is_overridden::<Mul>()),
    Handler::new("composed", composed).priority(-1),
);

impl ShardTensor {
    /// Zeroes each element with probability `p`, and scales the rest to keep the mean. The choice
    /// is the same on any ranks as [`rand`](Self::rand)'s is. Does not communicate.
    #[track_caller]
    pub fn dropout(&self, p: f64) -> Result<Self> {
        self.dropout_by(self.mesh().next_stream(), p)
    }

    #[track_caller]
    pub(crate) fn dropout_by(&self, stream: Stream, p: f64) -> Result<Self> {
        call(DropElements { stream, p }, &[self])
    }
}
