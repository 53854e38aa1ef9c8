//! Arithmetic between two tensors, which broadcast.

use candle_core::{DType, Shape};

use super::operand::{Beside, Operand};
use crate::dispatch::{Backward, Cast, Handler, Keep, Op, call, check_floats, check_numbers};
use crate::error::Result;
use crate::local::binary::Binary;
use crate::register;
use crate::rules::{Linearity, broadcast, pointwise};
use crate::tensor::{ShardTensor, Spec, tape};

macro_rules! binary_ops {
    ($(
        #[$doc:meta] $Op:ident $method:ident($Rhs:ty) $broadcast:ident: $linearity:expr, $keep:ident,
        |$g:ident, $backward:ident, $side:ident| $gradient:expr;
    )+) => {$(
        #[$doc]
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $Op;

        impl Op for $Op {
            const NAME: &str = stringify!($method);

            fn check(&self, inputs: &[&Spec]) -> Result<()> {
                check_numbers(Self::NAME, inputs, 2)
            }

            fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
                broadcast(inputs, inputs[0].dtype())
            }

            fn gradient(&self, $backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
                let $g = $backward.grad()?;
                $backward.each(|$side| $gradient.sum_to($backward.spec($side)?.dims()))
            }

            fn keep(&self) -> Keep {
                Keep::$keep
            }
        }

        register!(Handler::<$Op>::new("pointwise", |_, inputs| {
            let (a, b) = (inputs[0], inputs[1]);
            Ok(pointwise($Op::NAME, [a, b], a.dtype(), $linearity, |[a, b]| Binary::$Op.apply(a, b))?.into())
        }));

        impl ShardTensor {
            #[$doc]
            /// The shapes must be equal. Communicates if the shardings differ.
            #[allow(clippy::should_implement_trait)]
            #[track_caller]
            pub fn $method(&self, rhs: $Rhs) -> Result<Self> {
                call($Op, &[self, &rhs.beside($Op::NAME, self)?])
            }

            #[$doc]
            /// The shapes broadcast. Communicates if the shardings do not fit.
            #[track_caller]
            pub fn $broadcast(&self, rhs: &Self) -> Result<Self> {
                call($Op, &[self, rhs])
            }
        }
    )+};
}

binary_ops! {
    /// The elementwise sum.
    Add add(&Self) broadcast_add: Linearity::Joint, Nothing, |g, backward, side| g;
    /// The elementwise difference.
    Sub sub(&Self) broadcast_sub: Linearity::Joint, Nothing, |g, backward, side| if side == 0 { g.clone() } else { g.neg()? };
    /// The elementwise product.
    Mul mul(&Self) broadcast_mul: Linearity::None, Inputs, |g, backward, side| g.broadcast_mul(backward.input(1 - side)?)?;
    /// The elementwise quotient.
    Div div(&Self) broadcast_div: Linearity::None, Inputs, |g, backward, side| quotient_gradient(&g, backward, side)?;
    /// The elementwise minimum, or NaN if there is one.
    Minimum minimum(impl Operand) broadcast_minimum: Linearity::None, All, |g, backward, side| winners_gradient(&g, backward, side)?;
    /// The elementwise maximum, or NaN if there is one.
    Maximum maximum(impl Operand) broadcast_maximum: Linearity::None, All, |g, backward, side| winners_gradient(&g, backward, side)?;
}

fn quotient_gradient(g: &ShardTensor, backward: &Backward, side: usize) -> Result<ShardTensor> {
    let (a, b) = (backward.input(0)?, backward.input(1)?);
    let of_a = g.broadcast_div(b)?;
    if side == 0 { Ok(of_a) } else { of_a.mul(&a.broadcast_div(b)?)?.neg() }
}

/// The side that equals the result gets the gradient, and in a tie each gets half.
fn winners_gradient(g: &ShardTensor, backward: &Backward, side: usize) -> Result<ShardTensor> {
    let wins = |side| backward.output(0)?.broadcast_eq(backward.input(side)?);
    wins(1 - side)?.where_cond(&g.affine(0.5, 0.)?, g)?.masked(&wins(side)?)
}

/// The first input to the power of the second.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pow;

impl Op for Pow {
    const NAME: &str = "pow";

    fn cast(&self) -> Cast {
        Cast::Widen
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats("pow", inputs, 2)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        broadcast(inputs, inputs[0].dtype())
    }

    /// The masks are for `0⁰`, and for the logarithm of zero.
    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (g, base, exponent) = (backward.grad()?, backward.input(0)?, backward.input(1)?);
        backward.each(|side| {
            let mut counts = match side {
                0 => exponent.ne(0.)?,
                _ => base.ne(0.)?.broadcast_maximum(&exponent.lt(0.)?)?,
            };
            let mut base = base.clone();
            if backward.is_recorded() {
                // At an exponent of 0 the slope is zero, but its own slope is not.
                if side == 0 {
                    let ratio = tape::off(|| g.broadcast_div(&base)?.abs())?;
                    counts = ratio.lt(f64::INFINITY)?.broadcast_maximum(&counts)?;
                }
                // What is masked must have finite slopes too.
                base = counts.where_cond(&base, &1f64.beside(Self::NAME, &base)?)?;
            }
            let slope = match side {
                0 => base.broadcast_pow(&(exponent - 1.)?)?.broadcast_mul(exponent)?,
                _ => backward.output(0)?.broadcast_mul(&base.log()?)?,
            };
            g.mul(&slope)?.masked(&counts)?.sum_to(backward.spec(side)?.dims())
        })
    }
}

register!(Handler::<Pow>::new("pointwise", |_, inputs| {
    let (a, b) = (inputs[0], inputs[1]);
    Ok(pointwise(Pow::NAME, [a, b], a.dtype(), Linearity::None, |[a, b]| Binary::Pow.apply(a, b))?
        .into())
}));

impl ShardTensor {
    /// Limits each element to a range. Communicates if the shardings differ.
    #[track_caller]
    pub fn clamp(&self, min: impl Operand, max: impl Operand) -> Result<Self> {
        self.maximum(min)?.minimum(max)
    }

    /// Each element to the power of the other's. Communicates if the shardings differ.
    #[track_caller]
    pub fn pow(&self, rhs: &Self) -> Result<Self> {
        self.broadcast_pow(&rhs.beside("pow", self)?)
    }

    /// [`pow`](Self::pow) with broadcasting.
    #[track_caller]
    pub fn broadcast_pow(&self, rhs: &Self) -> Result<Self> {
        call(Pow, &[self, rhs])
    }
}
