//! Comparisons, and choosing by their result.

use std::fmt;

use candle_core::op::CmpOp;
use candle_core::{DType, Shape};

use super::operand::{Beside, Operand};
use crate::dispatch::{Backward, Handler, Keep, Op, call, check_count, check_numbers};
use crate::error::{Result, ensure};
use crate::local::binary::{compare, select};
use crate::register;
use crate::rules::{Linearity, broadcast, pointwise};
use crate::tensor::{ShardTensor, Spec};

/// Compares two tensors that broadcast, and gives 1 or 0 as u8.
#[non_exhaustive]
pub struct Cmp {
    /// Which comparison.
    pub op: CmpOp,
}

impl fmt::Debug for Cmp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cmp({})", self.op as u8)
    }
}

impl Op for Cmp {
    const NAME: &str = "cmp";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_numbers(Self::NAME, inputs, 2)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        broadcast(inputs, DType::U8)
    }
}

register!(Handler::<Cmp>::new("pointwise", |cmp, inputs| {
    Ok(pointwise(Cmp::NAME, [inputs[0], inputs[1]], DType::U8, Linearity::None, |[a, b]| {
        compare(a, b, cmp.op)
    })?
    .into())
}));

macro_rules! comparisons {
    ($($op:ident $sign:literal $method:ident $broadcast:ident),+) => {
        impl ShardTensor {$(
            #[doc = concat!("1 where `self ", $sign, " rhs` and 0 elsewhere, as u8. Communicates if the shardings differ.")]
            #[track_caller]
            pub fn $method(&self, rhs: impl Operand) -> Result<Self> {
                let (op, rhs) = rhs.compared(stringify!($method), CmpOp::$op, self)?;
                call(Cmp { op }, &[self, &rhs])
            }

            #[doc = concat!("[`", stringify!($method), "`](Self::", stringify!($method), ") with broadcasting.")]
            #[track_caller]
            pub fn $broadcast(&self, rhs: &Self) -> Result<Self> {
                call(Cmp { op: CmpOp::$op }, &[self, rhs])
            }
        )+}
    };
}
comparisons!(Eq "==" eq broadcast_eq, Ne "!=" ne broadcast_ne, Lt "<" lt broadcast_lt, Le "<=" le broadcast_le, Gt ">" gt broadcast_gt, Ge ">=" ge broadcast_ge);

/// Takes from its second input where its first is not 0, and from its third elsewhere.
#[derive(Debug)]
#[non_exhaustive]
pub struct WhereCond;

impl Op for WhereCond {
    const NAME: &str = "where_cond";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(Self::NAME, inputs, 3)?;
        ensure!(
            inputs[0].dtype().is_int(),
            Self::NAME,
            "the condition must be of integers, but is {:?}",
            inputs[0].dtype()
        );
        check_numbers(Self::NAME, &inputs[1..], 2)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        broadcast(inputs, inputs[1].dtype())
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (g, condition) = (backward.grad()?, backward.input(0)?);
        let zero = 0f64.beside(Self::NAME, &g)?;
        backward.each(|side| {
            let sides = if side == 1 { [condition, &g, &zero] } else { [condition, &zero, &g] };
            call(Self, &sides)?.sum_to(backward.spec(side)?.dims())
        })
    }

    fn keep(&self) -> Keep {
        Keep::Input(0)
    }
}

register!(Handler::<WhereCond>::new("pointwise", |_, inputs| {
    let inputs = [inputs[0], inputs[1], inputs[2]];
    Ok(pointwise(WhereCond::NAME, inputs, inputs[1].dtype(), Linearity::None, |[mask, a, b]| {
        select(mask, a, b)
    })?
    .into())
}));

impl ShardTensor {
    /// Compares with a tensor or a number, and gives 1 or 0 as u8. Communicates if the shardings differ.
    #[track_caller]
    pub fn cmp(&self, rhs: impl Operand, op: CmpOp) -> Result<Self> {
        let (op, rhs) = rhs.compared(Cmp::NAME, op, self)?;
        call(Cmp { op }, &[self, &rhs])
    }

    /// `on_true` where this integer tensor is not 0, and `on_false` elsewhere. The three broadcast.
    /// Communicates if the shardings do not fit.
    #[track_caller]
    pub fn where_cond(&self, on_true: &Self, on_false: &Self) -> Result<Self> {
        call(WhereCond, &[self, on_true, on_false])
    }

    /// Zero where the mask is. A product with it would make NaN of infinity.
    pub(crate) fn masked(&self, mask: &Self) -> Result<Self> {
        mask.where_cond(self, &0f64.beside(WhereCond::NAME, self)?)
    }

    /// Where this is the extreme that was found of it, which is NaN if it has any.
    pub(crate) fn attains(&self, extreme: &Self) -> Result<Self> {
        self.broadcast_eq(extreme)?.maximum(&self.ne(self)?)
    }
}
