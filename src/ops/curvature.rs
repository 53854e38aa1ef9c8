//! The second derivatives of functions of one element.

use std::f64::consts::FRAC_2_SQRT_PI;

use crate::error::Result;
use crate::local::unary::{GELU, PEAK, Unary};
use crate::tensor::ShardTensor;

/// The derivative of a function's slope in `at`, which is what that slope
/// [reads](Unary::slope_reads_result). `None` is zero.
pub(super) fn curvature(function: Unary, at: &ShardTensor) -> Result<Option<ShardTensor>> {
    use Unary::*;
    let curvature = match function {
        Abs | Affine(..) | Ceil | Floor | Neg | Over(_) | Powf(0. | 1.) | Relu | Round | Sign => {
            return Ok(None);
        }
        Cos => at.cos()?.neg(),
        Elu(alpha) => at.minimum(0.)?.exp()?.affine(alpha, 0.)?.masked(&at.le(0.)?),
        Erf => at.sqr()?.neg()?.exp()?.mul(at)? * (-2. * FRAC_2_SQRT_PI),
        Exp => at.ones_like(),
        Gelu => of_gate(at, GELU),
        GeluErf => at.sqr()?.affine(-0.5, 0.)?.exp()? * at.sqr()?.affine(-PEAK, 2. * PEAK)?,
        Log => at.recip()?.sqr()?.neg(),
        Powf(power) => at.powf(power - 2.)? * (power * (power - 1.)),
        Recip | Tanh => at * -2.,
        Sigmoid => at.affine(-2., 1.),
        Silu => of_gate(at, [1., 0.]),
        Sin => at.sin()?.neg(),
        Sqr => at.ones_like()? * 2.,
        Sqrt => at.recip()?.sqr()? * -0.5,
    };
    curvature.map(Some)
}

/// The second derivative of `x sigmoid(u)`, where `u = a x + b x³`.
fn of_gate(x: &ShardTensor, [a, b]: [f64; 2]) -> Result<ShardTensor> {
    // Beyond this the result is zero even in f64, and powers of `x` could overflow.
    let x = &x.clamp(-1e3, 1e3)?;
    let squares = x.sqr()?;
    let (u, rise) = (squares.affine(b, a)?.mul(x)?, squares.affine(3. * b, a)?);
    let (open, shut) = (u.sigmoid()?, u.neg()?.sigmoid()?);
    let bend = shut.sub(&open)?.mul(x)?.mul(&rise.sqr()?)?;
    open.mul(&shut)?.mul(&squares.affine(12. * b, 2. * a)?.add(&bend)?)
}
