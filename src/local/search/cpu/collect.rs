//! Collectors for the rarer jobs: counting neighbors, and keeping thousands of them.

use std::collections::BinaryHeap;

use super::LEAF;
use super::simd::{Row, SimdFloat, ones};
use super::walk::{Bounds, Collector, Hits};

/// Counts the points within the bounds, up to `most`.
pub struct Counter {
    pub counts: Row<usize>,
    pub most: usize,
}

impl Counter {
    fn add<T: SimdFloat>(&mut self, lane: usize, points: usize, bounds: &mut Bounds<T>) {
        self.counts[lane] = (self.counts[lane] + points).min(self.most);
        if self.counts[lane] == self.most {
            bounds.squared[lane] = T::neg_infinity();
        }
    }
}

impl<T: SimdFloat> Collector<T> for Counter {
    fn take(&mut self, hits: &Hits<T>, _: &Row<u32>, bounds: &mut Bounds<T>) {
        for lane in ones(hits.queries) {
            self.add(lane, hits.points[lane].count_ones() as usize, bounds);
        }
    }

    fn take_all(&mut self, queries: u32, points: usize, bounds: &mut Bounds<T>) -> bool {
        ones(queries).for_each(|lane| self.add(lane, points, bounds));
        true
    }
}

/// Keeps the nearest points of each query in a heap.
pub struct Heaps {
    /// A squared distance is never negative, so it orders as its bits do.
    heaps: [BinaryHeap<(u64, u32)>; LEAF],
    wanted: Row<u32>,
    excluded: Row<u32>,
}

impl Heaps {
    pub fn new(wanted: Row<u32>, excluded: Row<u32>) -> Self {
        Self { heaps: Default::default(), wanted, excluded }
    }

    /// The neighbors of a query, from the nearest.
    pub fn nearest<T: SimdFloat>(
        &mut self,
        lane: usize,
    ) -> impl ExactSizeIterator<Item = (T, u32)> {
        let mut keys = std::mem::take(&mut self.heaps[lane]).into_vec();
        keys.sort_unstable();
        keys.into_iter().map(|(bits, label)| (T::nearest(f64::from_bits(bits)), label))
    }
}

impl<T: SimdFloat> Collector<T> for Heaps {
    fn take(&mut self, hits: &Hits<T>, labels: &Row<u32>, bounds: &mut Bounds<T>) {
        for lane in ones(hits.queries) {
            let (heap, wanted) = (&mut self.heaps[lane], self.wanted[lane] as usize);
            for point in
                ones(hits.points[lane]).filter(|&point| labels[point] != self.excluded[lane])
            {
                let key = (hits.squared[lane][point].into().to_bits(), labels[point]);
                if heap.len() < wanted {
                    heap.push(key);
                } else if let Some(mut last) = heap.peek_mut().filter(|last| key < **last) {
                    *last = key;
                }
            }
            if let Some(&(bits, label)) = heap.peek().filter(|_| heap.len() == wanted) {
                (bounds.squared[lane], bounds.labels[lane]) =
                    (T::nearest(f64::from_bits(bits)), label);
            }
        }
    }
}
