//! Floats as tensors store them, for kernels that widen each as they read it.

use half::{bf16, f16};

use super::number::Number;
use super::real::Real;

pub(crate) trait Stored: Number {
    /// What it is computed in.
    type Wide: Real;
    fn widen(self) -> Self::Wide;
    /// To the nearest, and ties to even.
    fn narrow(wide: Self::Wide) -> Self;
}

macro_rules! stored {
    ($($type:ty: $wide:ty, $widen:expr, $narrow:expr;)+) => {$(
        impl Stored for $type {
            type Wide = $wide;
            #[inline(always)]
            fn widen(self) -> $wide {
                $widen(self)
            }
            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }
        }
    )+};
}

stored! {
    f64: f64, f64::from, f64::from;
    f32: f32, f32::from, f32::from;
    f16: f32, f16::to_f32, f16::from_f32;
    bf16: f32, from_bf16, to_bf16;
}

// Those of `half` have branches, which do not vectorize.
#[inline(always)]
fn from_bf16(x: bf16) -> f32 {
    f32::from_bits(u32::from(x.to_bits()) << 16)
}

#[inline(always)]
fn to_bf16(x: f32) -> bf16 {
    let bits = x.to_bits();
    let rounded = if x.is_nan() { bits | 0x40_0000 } else { bits + 0x7fff + (bits >> 16 & 1) };
    bf16::from_bits((rounded >> 16) as u16)
}

/// Evaluates `$body` with `$S` as the type of a float dtype.
macro_rules! with_stored {
    ($dtype:expr, $S:ident => $body:expr) => {
        $crate::local::host::with_number!(@ $dtype, $S, $body,
            Err($crate::local::number::no_arithmetic($dtype)),
            BF16 half::bf16, F16 half::f16, F32 f32, F64 f64)
    };
}
pub(crate) use with_stored;
