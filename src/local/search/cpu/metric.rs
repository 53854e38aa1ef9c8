//! Squared distances to points and to boxes.
//!
//! A distance sums its axes in order, and rounds after every operation. Rounding is monotonic, so
//! the same operations on the nearest corner of a box give a lower bound that is exact to the bit.

use super::simd::{Isa, Lanes, Row, SimdFloat};

/// How the columns of a point are compared.
#[derive(Clone, Copy)]
pub struct Metric<'a, T> {
    /// The number of coordinates.
    pub dim: usize,
    /// Whether one more column holds the batch id.
    pub batched: bool,
    /// The period of each axis, which may be infinite, or none at all.
    pub periods: &'a [T],
}

impl<T: SimdFloat> Metric<'_, T> {
    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.dim + usize::from(self.batched)
    }

    /// From one query to the points of a leaf, and which of those are in its batch.
    #[inline(always)]
    pub fn to_points<S: Isa>(self, isa: S, query: &[T], leaf: &[Row<T>]) -> (Lanes<T, S>, u32) {
        let mut sum = Lanes::splat(isa, T::zero());
        for axis in 0..self.dim {
            let (a, b) = (Lanes::splat(isa, query[axis]), Lanes::load(isa, &leaf[axis]));
            let mut gap = a - b;
            if let Some(&period) = self.periods.get(axis) {
                gap = gap.max(b - a);
                gap = (Lanes::splat(isa, period) - gap).min(gap);
            }
            sum = if axis == 0 { gap * gap } else { sum + gap * gap };
        }
        if !self.batched {
            return (sum, u32::MAX);
        }
        let (a, b) = (Lanes::splat(isa, query[self.dim]), Lanes::load(isa, &leaf[self.dim]));
        (sum, a.at_most(b) & b.at_most(a))
    }

    /// Between two rows. It is NaN if their batches differ.
    pub fn between(self, a: &[T], b: &[T]) -> T {
        let add = |sum: T, axis: usize| {
            let gap = (a[axis] - b[axis]).abs();
            let gap = self.periods.get(axis).map_or(gap, |&period| gap.min(period - gap));
            sum + gap * gap
        };
        if a[self.dim..] == b[self.dim..] { (0..self.dim).fold(T::zero(), add) } else { T::nan() }
    }

    /// Writes the vector of a given length that points from one row to the nearest image of
    /// another, or zeros if they coincide.
    #[inline]
    pub fn pull(self, from: &[T], to: &[T], length: T, pull: &mut [T]) {
        let mut squared = T::zero();
        for (axis, gap) in pull.iter_mut().enumerate() {
            *gap = to[axis] - from[axis];
            if let Some(&period) = self.periods.get(axis).filter(|period| period.is_finite()) {
                *gap = *gap - (*gap / period).round() * period;
            }
            squared = squared + *gap * *gap;
        }
        let scale = length / squared.sqrt();
        pull.iter_mut()
            .for_each(|gap| *gap = if squared > T::zero() { *gap * scale } else { T::zero() });
    }

    /// From the queries of a packet to a box, and which of them have their batch in its range.
    #[inline(always)]
    pub fn to_box<S: Isa>(
        self,
        isa: S,
        queries: &[Row<T>],
        sides: &[[T; 2]],
    ) -> (Lanes<T, S>, u32) {
        let zero = Lanes::splat(isa, T::zero());
        let mut sum = zero;
        for axis in 0..self.dim {
            let (low, at, high) = along(isa, axis, queries, sides);
            let mut gap = (low - at).max(at - high).max(zero);
            if let Some(&period) = self.periods.get(axis) {
                gap = (Lanes::splat(isa, period) - (at - low).max(high - at)).min(gap);
            }
            sum = if axis == 0 { gap * gap } else { sum + gap * gap };
        }
        if !self.batched {
            return (sum, u32::MAX);
        }
        let (low, at, high) = along(isa, self.dim, queries, sides);
        (sum, low.at_most(at) & at.at_most(high))
    }

    /// The queries that have every point of a box within `bounds`, given that they can reach it.
    #[inline(always)]
    pub fn cover<S: Isa>(
        self,
        isa: S,
        queries: &[Row<T>],
        sides: &[[T; 2]],
        bounds: &Row<T>,
    ) -> u32 {
        if self.batched && sides[self.dim][0] != sides[self.dim][1] {
            return 0;
        }
        let mut sum = Lanes::splat(isa, T::zero());
        for axis in 0..self.dim {
            let (low, at, high) = along(isa, axis, queries, sides);
            let gap = (at - low).max(high - at);
            sum = sum + gap * gap;
        }
        sum.at_most(Lanes::load(isa, bounds))
    }
}

#[inline(always)]
fn along<T: SimdFloat, S: Isa>(
    isa: S,
    axis: usize,
    queries: &[Row<T>],
    sides: &[[T; 2]],
) -> (Lanes<T, S>, Lanes<T, S>, Lanes<T, S>) {
    let [low, high] = sides[axis];
    (Lanes::splat(isa, low), Lanes::load(isa, &queries[axis]), Lanes::splat(isa, high))
}
