//! Arithmetic, comparison and selection between tensors of one shape.

use candle_core::op::CmpOp;
use candle_core::{DType, Tensor};

use super::combine::{no_arithmetic, on_device};
use super::detour::{lacks_kernels, via_host};
use super::elementwise::map;
use super::host::{self, with_number};
use super::memory::Sink;
use super::number::Number;
use crate::error::{Error, Result};
use crate::sharding::ReduceOp;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Minimum,
    Maximum,
}

impl Binary {
    pub fn apply(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        if self == Self::Div && a.dtype().is_int() && has_zero(b)? {
            return Err(Error::data("div", "an integer was divided by zero"));
        }
        if lacks_kernels(a) {
            return via_host(&[a, b], |sides| self.apply(&sides[0], &sides[1]));
        }
        if !a.device().is_cpu() {
            return self.composed(a, b);
        }
        with_number!(a.dtype(), T => map::<T, T, 2>([a, b], &|[a, b], output| self.run(a, b, output)),
            else Err(no_arithmetic(a.dtype())))
    }

    fn run<T: Number>(self, a: &[T], b: &[T], output: &mut Sink<T>) {
        match self {
            Self::Add => output.zip(a, b, T::plus),
            Self::Sub => output.zip(a, b, T::minus),
            Self::Mul => output.zip(a, b, T::times),
            Self::Div => output.zip(a, b, T::over),
            Self::Minimum => output.zip(a, b, T::lesser),
            Self::Maximum => output.zip(a, b, T::greater),
        };
    }

    /// In candle's ops, for any device.
    pub(super) fn composed(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Add => a.add(b)?,
            Self::Sub => a.sub(b)?,
            Self::Mul => a.mul(b)?,
            Self::Div => a.div(b)?,
            Self::Minimum => on_device(a, b, ReduceOp::Min)?,
            Self::Maximum => on_device(a, b, ReduceOp::Max)?,
        })
    }
}

fn has_zero(tensor: &Tensor) -> Result<bool> {
    Ok(super::rows::tensor_ids(tensor)?.contains(&0))
}

/// 1 where the comparison holds and 0 elsewhere, as u8.
pub(crate) fn compare(a: &Tensor, b: &Tensor, op: CmpOp) -> Result<Tensor> {
    fn run<T: Number>(op: CmpOp, a: &[T], b: &[T], output: &mut Sink<u8>) {
        match op {
            CmpOp::Eq => output.zip(a, b, |a, b| u8::from(a == b)),
            CmpOp::Ne => output.zip(a, b, |a, b| u8::from(a != b)),
            CmpOp::Lt => output.zip(a, b, |a, b| u8::from(a < b)),
            CmpOp::Le => output.zip(a, b, |a, b| u8::from(a <= b)),
            CmpOp::Gt => output.zip(a, b, |a, b| u8::from(a > b)),
            CmpOp::Ge => output.zip(a, b, |a, b| u8::from(a >= b)),
        };
    }

    if lacks_kernels(a) {
        return via_host(&[a, b], |sides| compare(&sides[0], &sides[1], op));
    }
    if !a.device().is_cpu() {
        return Ok(a.cmp(b, op)?);
    }
    with_number!(a.dtype(), T => map::<T, u8, 2>([a, b], &|[a, b], output| run(op, a, b, output)),
        else Err(no_arithmetic(a.dtype())))
}

/// `on_true` where the mask is not 0, and `on_false` elsewhere.
pub(crate) fn select(mask: &Tensor, on_true: &Tensor, on_false: &Tensor) -> Result<Tensor> {
    let mask = match mask.dtype() {
        DType::U8 => mask.clone(),
        dtype => compare(
            mask,
            &host::zeros((), dtype, mask.device())?.broadcast_as(mask.shape())?,
            CmpOp::Ne,
        )?,
    };
    if lacks_kernels(on_true) {
        return via_host(&[&mask, on_true, on_false], |all| select(&all[0], &all[1], &all[2]));
    }
    Ok(mask.where_cond(on_true, on_false)?)
}
