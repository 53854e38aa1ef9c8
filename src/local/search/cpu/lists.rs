//! The neighbors found so far, as one sorted list a query.

use std::ops::Range;

use super::simd::SimdFloat;

/// Where the list of each query lies.
#[derive(Clone, Copy)]
pub enum Layout<'a> {
    Every(usize),
    Offsets(&'a [i64]),
}

impl Layout<'_> {
    #[inline(always)]
    pub fn range(&self, row: usize) -> Range<usize> {
        match *self {
            Self::Every(k) => row * k..(row + 1) * k,
            Self::Offsets(offsets) => offsets[row] as usize..offsets[row + 1] as usize,
        }
    }
}

/// The lists of all queries.
pub struct Slices<'a, T> {
    pub layout: Layout<'a>,
    pub lens: &'a mut [u32],
    pub squared: &'a mut [T],
    pub ids: &'a mut [i64],
}

/// The list of one query, of which `len` entries are in use.
pub struct List<'a, T> {
    pub len: &'a mut u32,
    pub squared: &'a mut [T],
    pub ids: &'a mut [i64],
}

/// The squared distance beyond which nothing can enter a list that uses `len` of `squared`.
#[inline(always)]
pub fn bound<T: SimdFloat>(len: u32, squared: &[T]) -> T {
    if (len as usize) < squared.len() {
        return T::infinity();
    }
    squared.last().copied().unwrap_or(T::neg_infinity())
}
