//! In high dimensions, rules leaves out by a matrix product, at a third of the cost of distances.
//!
//! With `a` a query and `b` a point, both measured from the packet's center, `S = |a|² + |b|²`, `d`
//! coordinates and the unit roundoff `u`, these differences bound the estimate `S − 2a·b`:
//!
//! | between | at most, to first order |
//! |---|---|
//! | `|a − b|²` and the true squared distance, from rounding `a` and `b` | `4uS` |
//! | the true and the computed squared distance, which is below `2S` | `2(d + 2)uS` |
//! | `|a − b|²` and the estimate: `d + 2` roundings of each norm, and `d + 2` of sums below `2S` | `3(d + 2)uS` |
//!
//! The sum is `(5d + 14)uS`. The filter subtracts `8(d + 4)uS`, which also covers the higher orders
//! while it is below `S / 8`, and `4d` of the least normal number for underflow. So the estimate is
//! never above the computed distance. Where a norm could overflow, everything passes.

use bytemuck::cast_slice;

use super::LEAF;
use super::memory::prefetch;
use super::metric::Metric;
use super::simd::{Isa, Lanes, Row, SimdFloat};

/// In fewer dimensions, boxes prune well and distances are cheap.
const DIMENSIONS: usize = 12;
/// A tile is so many queries by two vectors of points, which fits 16 registers.
const TILE: usize = 4;

pub struct Filter<T> {
    /// What remains of a norm without its error.
    shrink: T,
    center: Vec<T>,
    /// `−2a`, by axis.
    queries: Vec<Row<T>>,
    /// `|a|²`, less the errors.
    norms: Row<T>,
    /// `b`, by axis.
    points: Vec<Row<T>>,
}

impl<T: SimdFloat> Filter<T> {
    /// A filter, if it is valid for the metric and worth its cost.
    pub fn new(metric: Metric<T>) -> Option<Self> {
        let slack = T::epsilon().into() * (4 * (metric.dim + 4)) as f64;
        let rows = || vec![[T::zero(); LEAF]; metric.dim];
        (metric.dim >= DIMENSIONS && metric.periods.is_empty() && slack < 0.125).then(|| Self {
            shrink: T::nearest(1. - slack),
            center: vec![T::zero(); metric.dim],
            queries: rows(),
            norms: [T::zero(); LEAF],
            points: rows(),
        })
    }

    /// Prepares for a packet of `len` queries.
    pub fn aim(&mut self, columns: &[Row<T>], len: usize) {
        self.norms = [T::zero(); LEAF];
        let share = T::nearest(1. / len as f64);
        for ((column, center), scaled) in
            columns.iter().zip(&mut self.center).zip(&mut self.queries)
        {
            *center = column[..len].iter().fold(T::zero(), |sum, &x| sum + x * share);
            for lane in 0..LEAF {
                let a = if lane < len { column[lane] - *center } else { T::zero() };
                self.norms[lane] = self.norms[lane] + a * a;
                scaled[lane] = -(a + a);
            }
        }
        let underflow = T::min_positive_value() * T::nearest(4. * self.center.len() as f64);
        self.norms = self.norms.map(|norm| norm * self.shrink - underflow);
    }

    /// Those of `queries`, or more, that may have a point of `leaf` within their bounds.
    #[inline(always)]
    pub fn pass<S: Isa>(&mut self, isa: S, leaf: &[Row<T>], queries: u32, bounds: &Row<T>) -> u32 {
        let mut norms = Lanes::splat(isa, T::zero());
        for ((column, &center), centered) in leaf.iter().zip(&self.center).zip(&mut self.points) {
            let b = Lanes::load(isa, column) - Lanes::splat(isa, center);
            norms = norms + b * b;
            *centered = b.row;
        }
        let safe = Lanes::splat(isa, T::max_value() / T::nearest(16.));
        if safe.at_most(norms) != 0 || Lanes::load(isa, &self.norms).at_most(safe) != u32::MAX {
            return queries;
        }
        let norms = norms * Lanes::splat(isa, self.shrink);

        let mut passed = 0;
        for tile in (0..LEAF).step_by(TILE).filter(|tile| queries >> tile & ((1 << TILE) - 1) != 0)
        {
            // A part of the next leaf arrives during each tile.
            let lines = size_of_val(leaf) / 64 * TILE / LEAF;
            for line in tile / TILE * lines..(tile / TILE + 1) * lines {
                prefetch(leaf.as_ptr_range().end.wrapping_byte_add(64 * line));
            }
            for pair in (0..Lanes::<T, S>::VECTORS).step_by(2) {
                let mut sums = [[norms.vector(pair), norms.vector(pair + 1)]; TILE];
                for (a, b) in self.queries.iter().zip(&self.points) {
                    let b: &[T::Vector<S>] = cast_slice(b);
                    for (i, sums) in sums.iter_mut().enumerate() {
                        let a = T::splat(isa, a[tile + i]);
                        sums[0] = T::fused(isa, [a, b[pair], sums[0]]);
                        sums[1] = T::fused(isa, [a, b[pair + 1], sums[1]]);
                    }
                }
                for (lane, sums) in (tile..).zip(sums) {
                    let (norm, bound) =
                        (T::splat(isa, self.norms[lane]), T::splat(isa, bounds[lane]));
                    for sum in sums {
                        passed |=
                            u32::from(T::at_most(isa, T::plus(isa, sum, norm), bound) != 0) << lane;
                    }
                }
            }
        }
        passed
    }
}
