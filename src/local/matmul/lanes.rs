//! The few vector instructions that a product needs, for each instruction set.
//!
//! All are `#[inline(always)]`: only code that is inlined into [`Lanes::enter`] may use them.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::local::real::Real;

/// An instruction set for one type of float. A value shows that the processor has it.
pub(super) trait Lanes: Copy {
    type Float: Real;
    type Vector: Pod;
    /// The vectors in a row of a tile, which six rows must leave some registers beside.
    const VECTORS: usize;
    /// Whether each factor holds two bf16, whose two products are both added.
    const PAIRS: bool = false;

    fn detect() -> Option<Self>;
    fn enter(self, work: impl FnOnce());
    fn splat(self, value: Self::Float) -> Self::Vector;
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// NaN stays NaN.
    fn relu(self, a: Self::Vector) -> Self::Vector;
}

/// Arrays of `N`, for any processor.
#[derive(Clone, Copy)]
pub(super) struct Portable<T, const N: usize, const VECTORS: usize, const PAIRS: bool>(
    PhantomData<T>,
);

impl<T: Real, const N: usize, const VECTORS: usize, const PAIRS: bool> Lanes
    for Portable<T, N, VECTORS, PAIRS>
where
    [T; N]: Pod,
{
    type Float = T;
    type Vector = [T; N];
    const VECTORS: usize = VECTORS;
    const PAIRS: bool = PAIRS;

    fn detect() -> Option<Self> {
        Some(Self(PhantomData))
    }

    #[inline(always)]
    fn enter(self, work: impl FnOnce()) {
        work();
    }

    #[inline(always)]
    fn splat(self, value: T) -> [T; N] {
        [value; N]
    }

    #[inline(always)]
    fn mul_add(self, a: [T; N], b: [T; N], mut sum: [T; N]) -> [T; N] {
        let half =
            |x: T, shift: u32| -> T { bytemuck::cast(bytemuck::cast::<T, u32>(x) >> shift << 16) };
        for lane in 0..N {
            let (a, b) = (a[lane], b[lane]);
            sum[lane] = match PAIRS {
                true => sum[lane] + half(a, 16) * half(b, 16) + half(a, 0) * half(b, 0),
                false => sum[lane] + a * b,
            };
        }
        sum
    }

    #[inline(always)]
    fn add(self, a: [T; N], b: [T; N]) -> [T; N] {
        std::array::from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    fn relu(self, a: [T; N]) -> [T; N] {
        a.map(|a| if a < T::of(0.) { T::of(0.) } else { a })
    }
}

/// One of pulp's instruction sets.
#[derive(Clone, Copy)]
pub(super) struct Native<S, T>(S, PhantomData<T>);

macro_rules! native {
    ($set:ty, $vectors:literal) => {
        native!(@ $set, $vectors, f32 f32s splat_f32s mul_add_f32s add_f32s less_than_f32s select_f32s);
        native!(@ $set, $vectors, f64 f64s splat_f64s mul_add_f64s add_f64s less_than_f64s select_f64s);
    };
    (@ $set:ty, $vectors:literal, $float:ident $vector:ident $splat:ident $mul_add:ident $add:ident $less:ident $select:ident) => {
        impl Lanes for Native<$set, $float> {
            type Float = $float;
            type Vector = <$set as pulp::Simd>::$vector;
            const VECTORS: usize = $vectors;

            #[inline(always)]
            fn detect() -> Option<Self> {
                <$set>::try_new().map(|set| Self(set, PhantomData))
            }

            #[inline(always)]
            fn enter(self, work: impl FnOnce()) {
                pulp::Simd::vectorize(self.0, work);
            }

            #[inline(always)]
            fn splat(self, value: $float) -> Self::Vector {
                pulp::Simd::$splat(self.0, value)
            }

            #[inline(always)]
            fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
                pulp::Simd::$mul_add(self.0, a, b, sum)
            }

            #[inline(always)]
            fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
                pulp::Simd::$add(self.0, a, b)
            }

            #[inline(always)]
            fn relu(self, a: Self::Vector) -> Self::Vector {
                let zero = self.splat(0.);
                pulp::Simd::$select(self.0, pulp::Simd::$less(self.0, a, zero), zero, a)
            }
        }
    };
}
#[cfg(target_arch = "x86_64")]
native!(pulp::x86::V3, 2);
#[cfg(target_arch = "x86_64")]
native!(pulp::x86::V4, 4);
#[cfg(target_arch = "aarch64")]
native!(pulp::aarch64::Neon, 4);

/// AVX-512 with `vdpbf16ps`, which takes subnormal factors and sums as zero.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Dot(Native<pulp::x86::V4, f32>);

#[cfg(target_arch = "x86_64")]
impl Lanes for Dot {
    type Float = f32;
    type Vector = pulp::f32x16;
    const VECTORS: usize = 4;
    const PAIRS: bool = true;

    #[inline(always)]
    fn detect() -> Option<Self> {
        Native::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }

    #[inline(always)]
    fn enter(self, work: impl FnOnce()) {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn enabled(work: impl FnOnce()) {
            work();
        }
        // SAFETY: `detect` found them.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        self.0.splat(value)
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        use std::arch::x86_64::{__m512bh, _mm512_dpbf16_ps};
        let pairs = std::mem::transmute::<Self::Vector, __m512bh>;
        // SAFETY: `detect` found the instruction, and any bits are bf16.
        bytemuck::cast(unsafe { _mm512_dpbf16_ps(bytemuck::cast(sum), pairs(a), pairs(b)) })
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.0.add(a, b)
    }

    #[inline(always)]
    fn relu(self, a: Self::Vector) -> Self::Vector {
        self.0.relu(a)
    }
}
