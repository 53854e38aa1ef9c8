//! Functions of one element, and their derivatives.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::mem::discriminant;

use candle_core::Tensor;

use super::check::{FLOATS, check, numbers};
use super::cuda::{Gpu, fields, typed};
use super::elementwise::{map, map_floats};
use super::host::with_accumulator;
use super::kernel::{Kernel, movable};
use super::memory::Sink;
use super::number::{Number, no_arithmetic};
use super::real::{Real, vectorized, with_real};
use crate::error::Result;

/// The tanh form of gelu is `x sigmoid(GELU[0] x + GELU[1] x³)`.
pub(crate) const GELU: [f64; 2] =
    [2. * FRAC_2_SQRT_PI * FRAC_1_SQRT_2, 0.044715 * 2. * FRAC_2_SQRT_PI * FRAC_1_SQRT_2];
/// The peak of the normal density.
pub(crate) const PEAK: f64 = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unary {
    Abs,
    Affine(f64, f64),
    Ceil,
    Cos,
    Elu(f64),
    Erf,
    Exp,
    Floor,
    Gelu,
    GeluErf,
    Log,
    Neg,
    /// A division by this.
    Over(f64),
    Powf(f64),
    Recip,
    Relu,
    Round,
    Sigmoid,
    Sign,
    Silu,
    Sin,
    Sqr,
    Sqrt,
    Tanh,
}

impl Unary {
    pub fn takes_integers(self) -> bool {
        matches!(
            self,
            Self::Abs | Self::Affine(..) | Self::Neg | Self::Relu | Self::Sign | Self::Sqr
        )
    }

    /// Whether the derivative is written in the result, and not in the argument.
    pub fn slope_reads_result(self) -> bool {
        matches!(
            self,
            Self::Exp | Self::Recip | Self::Relu | Self::Sigmoid | Self::Sqrt | Self::Tanh
        )
    }

    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        Values { function: self, x: x.clone() }.run(x.device())
    }

    /// The gradient of the argument, from that of the result and what the slope reads.
    pub fn backward(self, gradient: &Tensor, at: &Tensor) -> Result<Tensor> {
        Gradients { function: self, inputs: [gradient.clone(), at.clone()] }.run(at.device())
    }

    /// The function's own numbers.
    fn numbers(self) -> [f64; 2] {
        match self {
            Self::Affine(mul, add) => [mul, add],
            Self::Elu(number) | Self::Over(number) | Self::Powf(number) => [number, 0.],
            _ => [0.; 2],
        }
    }

    /// Its place in [`ALL`].
    fn code(self) -> usize {
        ALL.iter().take_while(|other| discriminant(*other) != discriminant(&self)).count()
    }

    fn on_integers<T: Number>(self, x: &[T], y: &mut Sink<T>) {
        let zero = T::zero();
        y.map(x, |x| match self {
            Self::Affine(mul, add) => x.times(T::from_f64(mul)).plus(T::from_f64(add)),
            Self::Sqr => x.times(x),
            Self::Sign => sign(x),
            Self::Relu => x.greater(zero),
            Self::Abs if x >= zero => x,
            _ => zero.minus(x),
        });
    }

    #[inline(always)]
    fn values<T: Real>(self, x: &[T], y: &mut Sink<T>) {
        let (of, zero) = (T::of, T::of(0.));
        match self {
            Self::Abs => y.map(x, T::abs),
            Self::Affine(mul, add) => y.map(x, |x| x * of(mul) + of(add)),
            Self::Ceil => y.map(x, T::ceil),
            Self::Cos => y.map(x, T::cos),
            Self::Elu(alpha) => y.map(x, |x| if x > zero { x } else { of(alpha) * x.exp_m1() }),
            Self::Erf => y.map(
                x,
                #[inline(always)]
                |x| x.erf(),
            ),
            Self::Exp => y.map(
                x,
                #[inline(always)]
                |x| x.quick_exp(),
            ),
            Self::Floor => y.map(x, T::floor),
            Self::Gelu => y.map(
                x,
                #[inline(always)]
                |x| x * (x * (of(GELU[0]) + of(GELU[1]) * x * x)).sigmoid(),
            ),
            Self::GeluErf => y.map(
                x,
                #[inline(always)]
                |x| x * x.normal().0,
            ),
            Self::Log => y.map(x, T::ln),
            Self::Neg => y.map(x, |x| -x),
            Self::Over(divisor) => y.map(x, |x| x / of(divisor)),
            Self::Powf(power) => y.map(x, |x| x.powf(of(power))),
            Self::Recip => y.map(x, T::recip),
            Self::Relu => y.map(x, |x| if x < zero { zero } else { x }),
            Self::Round => y.map(x, T::round),
            Self::Sigmoid => y.map(
                x,
                #[inline(always)]
                |x| x.sigmoid(),
            ),
            Self::Sign => y.map(x, sign),
            Self::Silu => y.map(
                x,
                #[inline(always)]
                |x| x * x.sigmoid(),
            ),
            Self::Sin => y.map(x, T::sin),
            Self::Sqr => y.map(x, |x| x * x),
            Self::Sqrt => y.map(x, T::sqrt),
            Self::Tanh => y.map(
                x,
                #[inline(always)]
                |x| x.quick_tanh(),
            ),
        };
    }

    #[inline(always)]
    fn gradients<T: Real>(self, g: &[T], at: &[T], output: &mut Sink<T>) {
        let (of, zero, one) = (T::of, T::of(0.), T::of(1.));
        macro_rules! slope {
            ($at:ident => $slope:expr) => {
                output.zip(
                    g,
                    at,
                    #[inline(always)]
                    |g, $at| g * $slope,
                )
            };
        }
        match self {
            Self::Abs => slope!(x => sign(x)),
            Self::Affine(mul, _) => slope!(_x => of(mul)),
            Self::Ceil | Self::Floor | Self::Round | Self::Sign | Self::Powf(0.) => output.zeros(),
            Self::Cos => slope!(x => -x.sin()),
            Self::Elu(alpha) => slope!(x => if x > zero { one } else { of(alpha) * x.quick_exp() }),
            Self::Erf => slope!(x => of(FRAC_2_SQRT_PI) * (-x * x).quick_exp()),
            Self::Exp => slope!(y => y),
            Self::Gelu => slope!(x => {
                let s = (x * (of(GELU[0]) + of(GELU[1]) * x * x)).sigmoid();
                s + s * (one - s) * x * (of(GELU[0]) + of(3. * GELU[1]) * x * x)
            }),
            Self::GeluErf => slope!(x => {
                let (below, bell) = x.normal();
                below + x * of(PEAK) * bell
            }),
            Self::Log => output.zip(g, at, |g, x| g / x),
            Self::Neg => slope!(_x => -one),
            Self::Over(divisor) => output.map(g, |g| g / of(divisor)),
            Self::Powf(power) => slope!(x => of(power) * x.powf(of(power - 1.))),
            Self::Recip => slope!(y => -y * y),
            Self::Relu => output.zip(g, at, |g, y| if y > zero { g } else { zero }),
            Self::Sigmoid => slope!(y => y * (one - y)),
            Self::Silu => slope!(x => {
                let s = x.sigmoid();
                s + s * (one - s) * x
            }),
            Self::Sin => slope!(x => x.cos()),
            Self::Sqr => slope!(x => x + x),
            Self::Sqrt => slope!(y => of(0.5) / y),
            Self::Tanh => slope!(y => one - y * y),
        };
    }
}

#[inline(always)]
fn sign<T: Number>(x: T) -> T {
    let step = |on: bool| if on { T::one() } else { T::zero() };
    step(x > T::zero()).minus(step(x < T::zero()))
}

/// In the order of `kernels/unary.cu`.
#[rustfmt::skip]
const ALL: [Unary; 24] = {
    use Unary::*;
    [
        Abs, Affine(3., -2.5), Ceil, Cos, Elu(0.5), Erf, Exp, Floor, Gelu, GeluErf, Log, Neg,
        Over(41.), Powf(3.), Recip, Relu, Round, Sigmoid, Sign, Silu, Sin, Sqr, Sqrt, Tanh,
    ]
};
fields!(Unary: |function| [&function.code(), &function.numbers()[0], &function.numbers()[1]]);

struct Values {
    function: Unary,
    x: Tensor,
}
movable!(Values { x });

impl Kernel for Values {
    const NAME: &str = "unary";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let (Self { function, x }, dtype) = (&self, self.x.dtype());
        if dtype.is_int() {
            return with_accumulator!(dtype, T => map::<T, T, 1>([x], &|[x], y| function.on_integers(x, y)),
                else Err(no_arithmetic(dtype)));
        }
        with_real!(dtype, T => map_floats::<T, 1>([x], &|[x], y| vectorized!(function.values(x, y))))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        // SAFETY: the fields of `unary` in `kernels/unary.cu`.
        unsafe {
            gpu.map(&typed("unary", self.x.dtype()), &[&self.function], [&self.x], self.x.dtype())
        }
    }
}

check!(Values, |trial| {
    for dtype in numbers() {
        let inputs = [trial.special(&[133], dtype)?, trial.random(&[5, 7], dtype)?.t()?];
        for function in ALL.into_iter().filter(|f| dtype.is_float() || f.takes_integers()) {
            for x in &inputs {
                trial.close(format_args!("{function:?}"), &function.apply(x)?)?;
            }
        }
    }
    Ok(())
});

struct Gradients {
    function: Unary,
    inputs: [Tensor; 2],
}
movable!(Gradients { inputs });

impl Kernel for Gradients {
    const NAME: &str = "unary_backward";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { function, inputs: [g, at] } = &self;
        with_real!(g.dtype(), T => map_floats::<T, 2>([g, at],
            &|[g, at], output| vectorized!(function.gradients(g, at, output))))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let dtype = self.inputs[0].dtype();
        // SAFETY: the fields of `unary_backward` in `kernels/unary.cu`.
        unsafe {
            gpu.map(
                &typed("unary_backward", dtype),
                &[&self.function],
                self.inputs.each_ref(),
                dtype,
            )
        }
    }
}

check!(Gradients, |trial| {
    for dtype in FLOATS {
        let (g, at) = (trial.random(&[19, 7], dtype)?.t()?, trial.special(&[7, 19], dtype)?);
        for function in ALL.into_iter().chain([Unary::Powf(0.)]) {
            trial.close(format_args!("{function:?}"), &function.backward(&g, &at)?)?;
        }
    }
    Ok(())
});
