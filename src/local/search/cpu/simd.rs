//! Rows of 32 numbers, on the widest vector instructions that the processor has.
//!
//! Whatever touches a vector is `#[inline(always)]`, closures included: only code that is inlined
//! into [`Isa::enter`] is compiled for the instructions chosen at run time.

use std::ops::{Add, Mul, Sub};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use pulp::{Arch, Simd};

use super::LEAF;

/// One number for each point of a leaf, or for each query of a packet.
pub type Row<T> = [T; LEAF];

/// An instruction set, with the one operation that pulp lacks: a comparison as bits.
pub trait Isa: Simd {
    #[inline(always)]
    fn bits_f32(self, mask: Self::m32s) -> u32 {
        let ones = self.select_u32s(mask, self.splat_u32s(1), self.splat_u32s(0));
        (cast_slice::<_, u32>(&[ones]).iter().rev()).fold(0, |bits, one| bits << 1 | one)
    }

    #[inline(always)]
    fn bits_f64(self, mask: Self::m64s) -> u32 {
        let ones = self.select_u64s(mask, self.splat_u64s(1), self.splat_u64s(0));
        (cast_slice::<_, u64>(&[ones]).iter().rev()).fold(0, |bits, &one| bits << 1 | one as u32)
    }

    /// Runs `work` with these instructions enabled.
    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        Simd::vectorize(self, work)
    }
}

impl Isa for pulp::Scalar {}

#[cfg(target_arch = "aarch64")]
impl Isa for pulp::aarch64::Neon {}

#[cfg(target_arch = "x86_64")]
impl Isa for pulp::x86::V3 {
    #[inline(always)]
    fn bits_f32(self, mask: Self::m32s) -> u32 {
        self.avx._mm256_movemask_ps(bytemuck::cast(mask)) as u32
    }

    #[inline(always)]
    fn bits_f64(self, mask: Self::m64s) -> u32 {
        self.avx._mm256_movemask_pd(bytemuck::cast(mask)) as u32
    }
}

#[cfg(target_arch = "x86_64")]
impl Isa for pulp::x86::V4 {
    #[inline(always)]
    fn bits_f32(self, mask: Self::m32s) -> u32 {
        mask.0.into()
    }

    #[inline(always)]
    fn bits_f64(self, mask: Self::m64s) -> u32 {
        mask.0.into()
    }
}

/// Work that is written once for all instruction sets.
pub trait Task: Sized {
    fn run<S: Isa>(self, isa: S);

    fn run_on(self, arch: Arch) {
        match arch {
            #[cfg(target_arch = "x86_64")]
            Arch::V4(isa) => self.run(isa),
            #[cfg(target_arch = "x86_64")]
            Arch::V3(isa) => self.run(isa),
            #[cfg(target_arch = "aarch64")]
            Arch::Neon(isa) => self.run(isa),
            _ => self.run(pulp::Scalar),
        }
    }
}

/// `f32` or `f64`, with its vectors.
pub trait SimdFloat: num_traits::Float + Pod + Send + Sync + Into<f64> {
    type Vector<S: Isa>: Pod;
    type Key: Ord;

    /// An integer that orders as this number and then `tie` do.
    fn key(self, tie: u32) -> Self::Key;
    /// The nearest number of this type.
    fn nearest(value: f64) -> Self;
    fn splat<S: Isa>(isa: S, value: Self) -> Self::Vector<S>;
    fn plus<S: Isa>(isa: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn minus<S: Isa>(isa: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn times<S: Isa>(isa: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn least<S: Isa>(isa: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn most<S: Isa>(isa: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    /// `a * b + c`, fused where that is faster. Never for a distance, whose rounding is fixed.
    fn fused<S: Isa>(isa: S, abc: [Self::Vector<S>; 3]) -> Self::Vector<S>;
    /// Bit `i` is set if `a[i] <= b[i]`.
    fn at_most<S: Isa>(isa: S, a: Self::Vector<S>, b: Self::Vector<S>) -> u32;
}

macro_rules! real {
    ($float:ty, $signed:ty, $key:ty, $vector:ident, $splat:ident, $fused:ident, $at_most:ident, $bits:ident,
     $($name:ident = $op:ident),+) => {
        impl SimdFloat for $float {
            type Vector<S: Isa> = S::$vector;
            type Key = $key;

            #[inline(always)]
            fn key(self, tie: u32) -> $key {
                let bits = self.to_bits() as $signed;
                let ordered = if bits < 0 { bits ^ <$signed>::MAX } else { bits };
                <$key>::from(ordered) << 32 | <$key>::from(tie)
            }

            #[inline(always)]
            fn nearest(value: f64) -> Self {
                value as $float
            }

            #[inline(always)]
            fn splat<S: Isa>(isa: S, value: Self) -> S::$vector {
                isa.$splat(value)
            }

            #[inline(always)]
            fn fused<S: Isa>(isa: S, [a, b, c]: [S::$vector; 3]) -> S::$vector {
                isa.$fused(a, b, c)
            }

            #[inline(always)]
            fn at_most<S: Isa>(isa: S, a: S::$vector, b: S::$vector) -> u32 {
                isa.$bits(isa.$at_most(a, b))
            }

            $(#[inline(always)]
            fn $name<S: Isa>(isa: S, a: S::$vector, b: S::$vector) -> S::$vector {
                isa.$op(a, b)
            })+
        }
    };
}

real! { f32, i32, i64, f32s, splat_f32s, mul_add_e_f32s, less_than_or_equal_f32s, bits_f32,
plus = add_f32s, minus = sub_f32s, times = mul_f32s, least = min_f32s, most = max_f32s }
real! { f64, i64, i128, f64s, splat_f64s, mul_add_e_f64s, less_than_or_equal_f64s, bits_f64,
plus = add_f64s, minus = sub_f64s, times = mul_f64s, least = min_f64s, most = max_f64s }

/// A [`Row`] with arithmetic, lane by lane.
#[derive(Clone, Copy)]
pub struct Lanes<T, S> {
    isa: S,
    pub row: Row<T>,
}

impl<T: SimdFloat, S: Isa> Lanes<T, S> {
    /// The lanes of one vector.
    const WIDTH: usize = size_of::<T::Vector<S>>() / size_of::<T>();
    /// The vectors of one row.
    pub const VECTORS: usize = LEAF / Self::WIDTH;

    #[inline(always)]
    pub fn load(isa: S, row: &Row<T>) -> Self {
        Self { isa, row: *row }
    }

    #[inline(always)]
    pub fn splat(isa: S, value: T) -> Self {
        let mut row = [T::zero(); LEAF];
        let vectors: &mut [T::Vector<S>] = cast_slice_mut(&mut row);
        for vector in vectors {
            *vector = T::splat(isa, value);
        }
        Self { isa, row }
    }

    #[inline(always)]
    pub fn vector(&self, i: usize) -> T::Vector<S> {
        cast_slice(&self.row)[i]
    }

    /// Bit `i` is set if lane `i` is at most that of `other`, and neither is NaN.
    #[inline(always)]
    pub fn at_most(self, other: Self) -> u32 {
        let mut bits = 0;
        for i in 0..Self::VECTORS {
            bits |= T::at_most(self.isa, self.vector(i), other.vector(i)) << (i * Self::WIDTH);
        }
        bits
    }
}

macro_rules! lanewise {
    ($($visibility:vis fn $name:ident = $op:ident;)+) => {$(
        #[inline(always)]
        $visibility fn $name(mut self, other: Self) -> Self {
            let vectors: &mut [T::Vector<S>] = cast_slice_mut(&mut self.row);
            for i in 0..Self::VECTORS {
                vectors[i] = T::$op(self.isa, vectors[i], other.vector(i));
            }
            self
        }
    )+};
}

impl<T: SimdFloat, S: Isa> Lanes<T, S> {
    lanewise! { pub fn min = least; pub fn max = most; }
}

impl<T: SimdFloat, S: Isa> Add for Lanes<T, S> {
    type Output = Self;
    lanewise! { fn add = plus; }
}

impl<T: SimdFloat, S: Isa> Sub for Lanes<T, S> {
    type Output = Self;
    lanewise! { fn sub = minus; }
}

impl<T: SimdFloat, S: Isa> Mul for Lanes<T, S> {
    type Output = Self;
    lanewise! { fn mul = times; }
}

/// The positions of the set bits, from the lowest.
#[inline(always)]
pub fn ones(bits: u32) -> Ones {
    Ones(bits)
}

pub struct Ones(u32);

impl Iterator for Ones {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        if self.0 == 0 {
            return None;
        }
        let position = self.0.trailing_zeros() as usize;
        self.0 &= self.0 - 1;
        Some(position)
    }
}
