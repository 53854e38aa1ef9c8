//! Functions of one element.

use candle_core::{DType, Shape};

use super::curvature::curvature;
use super::operand::check_fits;
use crate::dispatch::{
    Backward, Cast, Handler, Keep, Op, Outputs, call, check_count, check_floats, check_numbers,
    is_overridden,
};
use crate::error::Result;
use crate::local::cast::cast;
use crate::local::number::accumulator;
use crate::local::unary::Unary;
use crate::register;
use crate::rules::{Linearity, broadcast, like, pointwise};
use crate::tensor::{ShardTensor, Spec};

macro_rules! unary_ops {
    ($($(#[$doc:meta])+ $Op:ident $method:ident($($attribute:ident),*) = $kernel:expr;)+) => {$(
        $(#[$doc])+
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $Op {
            $(#[doc = concat!("The method's `", stringify!($attribute), "`.")] pub $attribute: f64,)*
        }

        impl $Op {
            fn kernel(&self) -> Unary {
                let Self { $($attribute),* } = *self;
                $kernel
            }
        }

        impl Op for $Op {
            const NAME: &str = stringify!($method);

            fn check(&self, inputs: &[&Spec]) -> Result<()> {
                check(Self::NAME, self.kernel(), inputs)
            }

            fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
                like(inputs[0])
            }

            fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
                gradient(Self::NAME, self.kernel(), backward)
            }

            fn keep(&self) -> Keep {
                keep(self.kernel())
            }

            fn cast(&self) -> Cast {
                use Unary::{Exp, Log, Powf, Recip, Sqr};
                if matches!(self.kernel(), Exp | Log | Powf(_) | Recip | Sqr) { Cast::Widen } else { Cast::Promote }
            }
        }

        register!(Handler::<$Op>::new("pointwise", |op, inputs| run($Op::NAME, op.kernel(), inputs[0])));

        impl ShardTensor {
            $(#[$doc])+
            /// Communicates only to reduce a `Partial` tensor.
            #[track_caller]
            pub fn $method(&self, $($attribute: f64),*) -> Result<Self> {
                call($Op { $($attribute),* }, &[self])
            }
        }
    )+};
}

unary_ops! {
    /// The absolute value.
    Abs abs() = Unary::Abs;
    /// `x * mul + add`.
    Affine affine(mul, add) = Unary::Affine(mul, add);
    /// Rounds up.
    Ceil ceil() = Unary::Ceil;
    /// The cosine.
    Cos cos() = Unary::Cos;
    /// `x` above 0, and `alpha * (exp(x) - 1)` below.
    Elu elu(alpha) = Unary::Elu(alpha);
    /// The error function.
    Erf erf() = Unary::Erf;
    /// The exponential.
    Exp exp() = Unary::Exp;
    /// Rounds down.
    Floor floor() = Unary::Floor;
    /// GELU in its tanh form.
    Gelu gelu() = Unary::Gelu;
    /// GELU in its exact form, which is PyTorch's default.
    GeluErf gelu_erf() = Unary::GeluErf;
    /// The natural logarithm.
    Log log() = Unary::Log;
    /// `-x`.
    Neg neg() = Unary::Neg;
    /// `x` to a power.
    Powf powf(exponent) = Unary::Powf(exponent);
    /// `1 / x`.
    Recip recip() = Unary::Recip;
    /// `max(x, 0)`.
    Relu relu() = Unary::Relu;
    /// Rounds to the nearest integer, and halves away from zero.
    Round round() = Unary::Round;
    /// `1 / (1 + exp(-x))`.
    Sigmoid sigmoid() = Unary::Sigmoid;
    /// -1, 0 or 1.
    Sign sign() = Unary::Sign;
    /// `x * sigmoid(x)`.
    Silu silu() = Unary::Silu;
    /// The sine.
    Sin sin() = Unary::Sin;
    /// The square.
    Sqr sqr() = Unary::Sqr;
    /// The square root.
    Sqrt sqrt() = Unary::Sqrt;
    /// The hyperbolic tangent.
    Tanh tanh() = Unary::Tanh;
}

fn check(op: &'static str, kernel: Unary, inputs: &[&Spec]) -> Result<()> {
    if kernel.takes_integers() {
        check_numbers(op, inputs, 1)?
    } else {
        check_floats(op, inputs, 1)?
    }
    let Unary::Affine(mul, add) = kernel else { return Ok(()) };
    check_fits(op, mul, inputs[0].dtype()).and_then(|()| check_fits(op, add, inputs[0].dtype()))
}

fn run(op: &'static str, kernel: Unary, x: &ShardTensor) -> Result<Outputs> {
    let linear = match kernel {
        Unary::Affine(mul, add) => mul.is_finite() && add == 0.,
        Unary::Over(divisor) => divisor.recip().is_finite(),
        _ => kernel == Unary::Neg,
    };
    let linearity = if linear { Linearity::Joint } else { Linearity::None };
    Ok(pointwise(op, [x], x.dtype(), linearity, |[x]| kernel.apply(x))?.into())
}

fn keep(kernel: Unary) -> Keep {
    match kernel {
        Unary::Affine(..) | Unary::Neg => Keep::Nothing,
        _ if kernel.slope_reads_result() => Keep::Outputs,
        _ => Keep::Inputs,
    }
}

fn gradient(
    of: &'static str,
    kernel: Unary,
    backward: &Backward,
) -> Result<Vec<Option<ShardTensor>>> {
    let g = backward.grad()?;
    backward.each(|_| match kernel {
        Unary::Affine(1., _) => Ok(g.clone()),
        Unary::Affine(mul, _) => g.affine(mul, 0.),
        Unary::Neg => g.neg(),
        _ if kernel.slope_reads_result() => {
            call(UnaryBackward { of, kernel }, &[&g, backward.output(0)?])
        }
        _ => call(UnaryBackward { of, kernel }, &[&g, backward.input(0)?]),
    })
}

/// Divides by a number. A product with its reciprocal would round twice.
#[derive(Debug)]
#[non_exhaustive]
pub struct DivScalar {
    /// The number.
    pub divisor: f64,
}

impl Op for DivScalar {
    const NAME: &str = "div_scalar";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats("div", inputs, 1)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        like(inputs[0])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward.each(|_| backward.grad()?.over(self.divisor))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

register!(Handler::<DivScalar>::new("pointwise", |op, inputs| run(
    DivScalar::NAME,
    Unary::Over(op.divisor),
    inputs[0]
)));

/// A gradient times the slope of a function, in one pass. The second input is the function's result
/// for `exp`, `recip`, `relu`, `sigmoid`, `sqrt` and `tanh`, and else its argument.
#[derive(Debug)]
#[non_exhaustive]
pub struct UnaryBackward {
    /// The name of the function's op.
    pub of: &'static str,
    kernel: Unary,
}

impl UnaryBackward {
    /// The function's `alpha` or `exponent`, if it has one.
    pub fn attribute(&self) -> Option<f64> {
        match self.kernel {
            Unary::Elu(number) | Unary::Powf(number) => Some(number),
            _ => None,
        }
    }
}

impl Op for UnaryBackward {
    const NAME: &str = "unary_backward";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 2)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        broadcast(inputs, inputs[0].dtype())
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (h, g, at) = (backward.grad()?, backward.input(0)?, backward.input(1)?);
        let of_g = backward.needs(0).then(|| call(Self { ..*self }, &[&h, at])).transpose()?;
        let wide = |x: &ShardTensor| x.to_dtype(accumulator(x.dtype()));
        let curvature = if backward.needs(1) { curvature(self.kernel, &wide(at)?)? } else { None };
        let of_at = curvature
            .map(|curvature| wide(&h)?.mul(&wide(g)?)?.mul(&curvature)?.to_dtype(at.dtype()));
        Ok(vec![of_g, of_at.transpose()?])
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

register!(Handler::<UnaryBackward>::new("pointwise", |op, inputs| {
    let (g, at) = (inputs[0], inputs[1]);
    Ok(pointwise(UnaryBackward::NAME, [g, at], g.dtype(), Linearity::First, |[g, at]| {
        op.kernel.backward(g, at)
    })?
    .into())
}));

/// Converts to another dtype.
#[derive(Debug)]
#[non_exhaustive]
pub struct ToDtype {
    /// The dtype of the result.
    pub dtype: DType,
}

impl Op for ToDtype {
    const NAME: &str = "to_dtype";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(Self::NAME, inputs, 1)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(inputs[0].shape().clone(), self.dtype)])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward.each(|_| backward.grad()?.to_dtype(backward.spec(0)?.dtype()))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

register!(Handler::<ToDtype>::new("pointwise", |op, inputs| {
    // Widening a float is exact, and so commutes with a sum. Rounding does not.
    let from = inputs[0].dtype();
    let exact =
        from.is_float() && op.dtype.is_float() && op.dtype.size_in_bytes() > from.size_in_bytes();
    let linearity = if exact { Linearity::Joint } else { Linearity::None };
    Ok(pointwise(ToDtype::NAME, [inputs[0]], op.dtype, linearity, |[x]| cast(x, op.dtype))?.into())
}));

impl ShardTensor {
    /// Converts to another dtype. Communicates only to reduce a `Partial` tensor.
    #[track_caller]
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() { Ok(self.clone()) } else { call(ToDtype { dtype }, &[self]) }
    }

    /// Rounds to so many decimals. Communicates only to reduce a `Partial` tensor.
    #[track_caller]
    pub fn round_to(&self, decimals: i32) -> Result<Self> {
        let (wide, unit) = (self.to_dtype(accumulator(self.dtype()))?, 10f64.powi(decimals));
        wide.affine(unit, 0.)?.round()?.over(unit)?.to_dtype(self.dtype())
    }

    #[track_caller]
    pub(super) fn over(&self, divisor: f64) -> Result<Self> {
        match is_overridden::<Affine>() {
            true => self.affine(divisor.recip(), 0.),
            false => call(DivScalar { divisor }, &[self]),
        }
    }

    /// This gradient of a ReLU's `result`, as that of its argument.
    pub(crate) fn through_relu(&self, result: &Self) -> Result<Self> {
        call(UnaryBackward { of: Relu::NAME, kernel: Unary::Relu }, &[self, result])
    }
}
