//! Floats for kernels, with f32 functions that have no branches or calls and so vectorize.

use num_traits::Float;

use super::number::Number;

/// Compiles an expression for each vector instruction set, and runs the best that the CPU has.
macro_rules! vectorized {
    ($body:expr) => {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// Evaluates `$body` with `$T` as f64 for that dtype, and else as f32.
macro_rules! with_real {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $dtype == candle_core::DType::F64 {
            type $T = f64;
            $body
        } else {
            type $T = f32;
            $body
        }
    };
}
pub(crate) use with_real;

/// f32 or f64.
pub(crate) trait Real: Number + Float {
    fn of(value: f64) -> Self;
    fn quick_exp(self) -> Self;
    fn quick_tanh(self) -> Self;
    fn erf(self) -> Self;
    /// `1 - erf`, which keeps its digits in the tail.
    fn erfc(self) -> Self;

    #[inline(always)]
    fn sigmoid(self) -> Self {
        Self::one() / (Self::one() + (-self).quick_exp())
    }
}

impl Real for f64 {
    #[inline(always)]
    fn of(value: f64) -> Self {
        value
    }

    fn quick_exp(self) -> Self {
        self.exp()
    }

    fn quick_tanh(self) -> Self {
        self.tanh()
    }

    fn erf(self) -> Self {
        libm::erf(self)
    }

    fn erfc(self) -> Self {
        libm::erfc(self)
    }
}

impl Real for f32 {
    #[inline(always)]
    fn of(value: f64) -> Self {
        value as f32
    }

    /// `2^n e^r` with `|r| <= ln(2) / 2`, where a short Taylor series is exact to rounding.
    #[inline(always)]
    fn quick_exp(self) -> Self {
        // Adding this leaves the nearest integer in the low bits.
        const ROUND: f32 = 12_582_912.;
        const LN_2: [f32; 2] = [355. / 512., (std::f64::consts::LN_2 - 355. / 512.) as f32];
        let x = self.clamp(-104., 89.);
        let shifted = x * std::f32::consts::LOG2_E + ROUND;
        let r = x - (shifted - ROUND) * LN_2[0] - (shifted - ROUND) * LN_2[1];
        let series =
            polynomial(r, [1., 1., 1. / 2., 1. / 6., 1. / 24., 1. / 120., 1. / 720., 1. / 5040.]);
        // In two factors, so that the result may overflow or be subnormal.
        let n = shifted.to_bits().wrapping_sub(ROUND.to_bits()) as i32;
        let power = |n: i32| f32::from_bits((n.wrapping_add(127) as u32) << 23);
        series * power(n >> 1) * power(n.wrapping_sub(n >> 1))
    }

    #[inline(always)]
    fn quick_tanh(self) -> Self {
        let near =
            self * polynomial(self * self, [1., -1. / 3., 2. / 15., -17. / 315., 62. / 2835.]);
        let far = (1. - 2. / ((2. * self.abs()).quick_exp() + 1.)).copysign(self);
        if self.abs() < 0.3 { near } else { far }
    }

    #[inline(always)]
    fn erf(self) -> Self {
        let series =
            polynomial(self * self, [1., -1. / 3., 1. / 10., -1. / 42., 1. / 216., -1. / 1320.]);
        let near = std::f32::consts::FRAC_2_SQRT_PI * self * series;
        if self.abs() < 0.5 { near } else { (1. - Real::erfc(self.abs())).copysign(self) }
    }

    /// Formula 7.1.26 of Abramowitz and Stegun.
    #[inline(always)]
    fn erfc(self) -> Self {
        let t = 1. / (1. + 0.327_591_1 * self.abs());
        let fit =
            polynomial(t, [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4]);
        let tail = t * fit * (-self * self).quick_exp();
        if self < 0. { 2. - tail } else { tail }
    }
}

#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    coefficients[..N - 1]
        .iter()
        .rfold(coefficients[N - 1], |sum, coefficient| sum * x + coefficient)
}

/// Folds `term(a[i], b[i])` in independent lanes, which the compiler turns into vectors.
#[inline(always)]
pub(crate) fn fold_lanes<T: Copy>(
    a: &[T],
    b: &[T],
    start: T,
    term: impl Fn(T, T) -> T,
    fold: impl Fn(T, T) -> T,
) -> T {
    const LANES: usize = 16;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = fold(lanes[lane], term(a[lane], b[lane]));
        }
    }
    // Passing through memory keeps the halving below from splitting the vectors above.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = fold(lanes[lane], lanes[lane + half]);
        }
    }
    a_rest.iter().zip(b_rest).fold(lanes[0], |total, (&a, &b)| fold(total, term(a, b)))
}

#[cfg(test)]
mod tests {
    use super::Real;

    #[test]
    fn f32_functions_are_within_a_few_ulps_of_f64() {
        type Pair = (fn(f32) -> f32, fn(f64) -> f64);
        let pairs: [Pair; 3] =
            [(f32::quick_exp, f64::exp), (f32::quick_tanh, f64::tanh), (Real::erf, libm::erf)];
        let sweep = (-110_000..110_000).map(|step| step as f32 * 1e-3);
        for x in sweep.chain([1e-20, f32::MAX, f32::MIN, f32::INFINITY, f32::NEG_INFINITY]) {
            for (ours, exact) in pairs {
                let (ours, exact) = (ours(x), exact(x.into()) as f32);
                assert!(
                    ours == exact || (ours - exact).abs() <= 6e-7 * exact.abs() + 2e-45,
                    "{x}: {ours} {exact}"
                );
            }
        }
        assert!(pairs.iter().all(|(ours, _)| ours(f32::NAN).is_nan()));
    }
}
