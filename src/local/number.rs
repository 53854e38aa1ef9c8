//! Arithmetic that means the same for every element type, and never panics.

use std::ops::{Add, Div, Mul, Sub};

use candle_core::{DType, WithDType};
use half::{bf16, f16};

use crate::error::Error;

/// More terms than this, one after another, would lose digits in f32, and so are summed in f64. As in
/// `kernels/number.cuh`.
pub(crate) const LONG_SUM: usize = 128;

/// An element of a tensor.
pub(crate) trait Number: WithDType + bytemuck::Pod {
    const LEAST: Self;
    const GREATEST: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// An integer divisor must not be zero.
    fn over(self, other: Self) -> Self;

    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// The minimum. NaN wins, so that the order of a reduction does not matter.
    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if other < self || other.is_unordered() { other } else { self }
    }

    /// The maximum. NaN wins.
    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if other > self || other.is_unordered() { other } else { self }
    }
}

macro_rules! numbers {
    ($($type:ty),+: $limits:tt $methods:tt) => {$(numbers!(@ $type, $limits $methods);)+};
    (@ $type:ty, [$least:ident, $greatest:ident] {$($name:ident: $method:ident),+}) => {
        impl Number for $type {
            const LEAST: Self = Self::$least;
            const GREATEST: Self = Self::$greatest;

            $(#[inline(always)]
            fn $name(self, other: Self) -> Self {
                self.$method(other)
            })+
        }
    };
}
numbers!(u8, u32, i16, i32, i64: [MIN, MAX] {
    plus: wrapping_add, minus: wrapping_sub, times: wrapping_mul, over: wrapping_div
});
numbers!(bf16, f16, f32, f64: [NEG_INFINITY, INFINITY] { plus: add, minus: sub, times: mul, over: div });

/// The dtype in which values of `dtype` are summed: f32 for narrower floats.
pub(crate) fn accumulator(dtype: DType) -> DType {
    if dtype.is_float() && dtype.size_in_bytes() < 4 { DType::F32 } else { dtype }
}

pub(crate) fn no_arithmetic(dtype: DType) -> Error {
    Error::other(format!("there is no arithmetic on {dtype:?}"))
}
