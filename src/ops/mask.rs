//! Filling and selecting by a mask.

use candle_core::{DType, Device, Shape, Tensor};

use super::operand::Operand;
use crate::dispatch::{Handler, Op, Outputs, call, check_numbers};
use crate::error::{Result, ensure};
use crate::local::binary::Binary;
use crate::local::indices::{vector, with_each};
use crate::local::rows::{Rows, read_at};
use crate::local::sort::Groups;
use crate::register;
use crate::sharding::Split;
use crate::tensor::{ShardTensor, Spec};

/// The indices at which a vector is not zero, ascending, as i64. Each stays on its rank.
#[derive(Debug)]
#[non_exhaustive]
pub struct Nonzero;

impl Op for Nonzero {
    const NAME: &str = "nonzero";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_numbers(Self::NAME, inputs, 1)
    }
}

fn compress(_: &Nonzero, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let is_set = inputs[0].ne(0)?.in_order(0)?;
    let groups = Groups::new(&with_each(&vector(&is_set.local)?, Binary::Sub, 1)?, 1)?;
    let own = Rows::Range(0..read_at(&groups.starts, &[1])?[0]).select(&groups.members, 0)?;
    let own = with_each(&own, Binary::Add, is_set.spec.span(0).start)?;
    let (mut sharding, mut len) = (is_set.sharding().clone(), own.elem_count());
    if let Some(axis) = sharding.axis_of(0) {
        let counts = is_set.mesh().axis_comm(axis)?.all_gather_object(Nonzero::NAME, &len)?;
        (sharding, len) =
            (sharding.with_split(0, Split::from_shares(&counts)), counts.iter().sum());
    }
    Ok(ShardTensor::from_share(own, Spec::new(len, DType::I64, is_set.mesh(), sharding)?)?.into())
}

register!(Handler::new("compress", compress));

/// The shape to which a tensor and its mask broadcast.
fn joint_shape(op: &'static str, x: &ShardTensor, mask: &ShardTensor) -> Result<Shape> {
    ensure!(mask.dtype().is_int(), op, "the mask must be of integers, but is {:?}", mask.dtype());
    let shape = x.shape().broadcast_shape_binary_op(mask.shape(), op);
    ensure!(shape.is_ok(), op, "the mask {:?} does not broadcast with {:?}", mask.dims(), x.dims());
    Ok(shape?)
}

impl ShardTensor {
    /// This tensor with `value` where an integer mask, which broadcasts to it, is not 0.
    /// Communicates if the shardings do not fit.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Self, value: impl Operand) -> Result<Self> {
        const OP: &str = "masked_fill";
        let fits = joint_shape(OP, self, mask)? == *self.shape();
        ensure!(fits, OP, "the mask {:?} does not broadcast to {:?}", mask.dims(), self.dims());
        mask.where_cond(&value.beside(OP, self)?, self)
    }

    /// The elements where an integer mask is not 0, as a vector in row-major order. The two
    /// broadcast. Communicates as [`flatten_all`](Self::flatten_all), and a count from each rank.
    /// The elements stay on their ranks, so the result may be uneven.
    #[track_caller]
    pub fn masked_select(&self, mask: &Self) -> Result<Self> {
        let shape = joint_shape("masked_select", self, mask)?;
        // Choosing between equals aligns the two, and never gives a rank the whole of a broadcast.
        let x = if shape == *self.shape() { self.reduced()? } else { mask.where_cond(self, self)? };
        let mask = mask.broadcast_into(x.spec())?.reduced()?.flatten_all()?;
        x.flatten_all()?.index_select(&call(Nonzero, &[&mask])?, 0)
    }

    /// The indices of the elements that are not 0, as i64 `[count, dims]` in row-major order.
    /// Communicates as [`masked_select`](Self::masked_select).
    #[track_caller]
    pub fn nonzero(&self) -> Result<Self> {
        let flat = call(Nonzero, &[&self.flatten_all()?])?.unsqueeze(1)?;
        let list = |numbers: &[usize]| {
            let numbers = numbers.iter().map(|&number| number.max(1) as i64);
            Self::from_full(
                &Tensor::from_iter(numbers, &Device::Cpu)?,
                self.mesh(),
                self.mesh().replicated(),
            )
        };
        let strides =
            Vec::from_iter((1..=self.rank()).map(|dim| self.dims()[dim..].iter().product()));
        let (steps, dims) = (flat.broadcast_div(&list(&strides)?)?, list(self.dims())?);
        steps.sub(&steps.broadcast_div(&dims)?.broadcast_mul(&dims)?)
    }
}
