//! Builds a tree: median splits across the longest side, down to full leaves.

use smallvec::{SmallVec, smallvec};

use super::memory::prefetch;
use super::metric::Metric;
use super::simd::{Row, SimdFloat};
use super::{LEAF, NONE};
use crate::local::memory::prefer_huge_pages;

/// Smaller subtrees are not worth a task.
const PARALLEL: usize = 8192;
/// How many points choose the axis of a split.
const SAMPLE: usize = 64;

/// The rows with only finite values, in the order of the leaves.
pub fn order<T: SimdFloat>(points: &[T], metric: Metric<T>) -> Vec<u32> {
    match metric.columns() {
        2 => order_items::<T, 2>(points, metric),
        3 => order_items::<T, 3>(points, metric),
        _ => order_items::<T, 1>(points, metric),
    }
}

/// A row that is being sorted. If it has few columns it carries them all, as looking them up at
/// every level would miss the cache. Otherwise `N` is 1, and it has the one that is being split.
#[derive(Clone, Copy)]
struct Item<T, const N: usize> {
    values: [T; N],
    row: u32,
}

fn order_items<T: SimdFloat, const N: usize>(points: &[T], metric: Metric<T>) -> Vec<u32> {
    let mut items = Vec::with_capacity(points.len() / metric.columns());
    prefer_huge_pages(items.spare_capacity_mut());
    for (point, row) in points.chunks_exact(if N == 1 { metric.columns() } else { N }).zip(0..) {
        if point.iter().all(|x| x.is_finite()) {
            items.push(Item::<T, N> { values: std::array::from_fn(|axis| point[axis]), row });
        }
    }
    split(points, metric, &mut items);
    items.iter().map(|item| item.row).collect()
}

fn split<T: SimdFloat, const N: usize>(points: &[T], metric: Metric<T>, items: &mut [Item<T, N>]) {
    if items.len() <= LEAF {
        return;
    }
    let columns = if N == 1 { metric.columns() } else { N };
    let value = |item: &Item<T, N>, axis: usize| match N {
        1 => points[item.row as usize * columns + axis],
        _ => item.values[axis],
    };
    // A sample will do: the boxes of the tree are measured afterwards.
    let mut sides: SmallVec<[_; 4]> = smallvec![[T::infinity(), T::neg_infinity()]; columns];
    let measured = &mut sides[..columns];
    for item in items.iter().step_by(items.len().div_ceil(SAMPLE)) {
        for (axis, side) in measured.iter_mut().enumerate() {
            *side = widen(*side, value(item, axis));
        }
    }
    let length = |axis: usize| sides[axis][1] - sides[axis][0];
    let longer = |best, axis| if length(axis) > length(best) { axis } else { best };
    let axis = (1..metric.dim).fold(0, longer);
    if N == 1 {
        items.iter_mut().for_each(|item| item.values[0] = value(item, axis));
    }

    // Ties go by row, so that a search among equal points finds the lowest ids together.
    let key = |item: &Item<T, N>| item.values[axis.min(N - 1)].key(item.row);
    let middle = items.len().div_ceil(LEAF).div_ceil(2) * LEAF;
    if metric.batched && length(metric.dim) > T::zero() {
        items
            .select_nth_unstable_by_key(middle, |item| (value(item, metric.dim).key(0), key(item)));
    } else {
        items.select_nth_unstable_by_key(middle, key);
    }
    let (left, right) = items.split_at_mut(middle);
    let half = |items| split(points, metric, items);
    join(middle, || half(left), || half(right));
}

/// A subtree to fill in. Nodes are in preorder, and a left child has the odd leaf.
pub struct Parts<'a, T> {
    pub leaves: &'a mut [Row<T>],
    pub labels: &'a mut [Row<u32>],
    pub boxes: &'a mut [[T; 2]],
    pub lowest: &'a mut [u32],
}

/// Copies the points into the leaves, and measures the nodes.
pub fn fill<T: SimdFloat>(
    tree: Parts<T>,
    points: &[T],
    columns: usize,
    order: &[u32],
    label: &(impl Fn(u32) -> u32 + Sync),
) {
    let (sides, boxes) = tree.boxes.split_at_mut(columns);
    let (own, lowest) = tree.lowest.split_at_mut(1);
    if let [labels] = tree.labels {
        for (axis, (values, side)) in tree.leaves.iter_mut().zip(sides).enumerate() {
            // NaN is within no bound, so the end of the last leaf is never found.
            *values = [T::nan(); LEAF];
            *side = [T::infinity(), T::neg_infinity()];
            for (value, &row) in values.iter_mut().zip(order) {
                *value = points[row as usize * columns + axis];
                *side = widen(*side, *value);
            }
        }
        *labels = std::array::from_fn(|slot| order.get(slot).map_or(NONE, |&row| label(row)));
        own[0] = labels.iter().fold(NONE, |a, &b| a.min(b));
        return;
    }
    let half = tree.labels.len().div_ceil(2);
    if tree.labels.len() <= 3 {
        order.iter().for_each(|&row| prefetch(&points[row as usize * columns]));
    }
    let nodes = 2 * half - 1;
    let leaves = tree.leaves.split_at_mut(half * columns);
    let labels = tree.labels.split_at_mut(half);
    let (boxes, lowest) = (boxes.split_at_mut(nodes * columns), lowest.split_at_mut(nodes));
    let left = Parts { leaves: leaves.0, labels: labels.0, boxes: boxes.0, lowest: lowest.0 };
    let right = Parts { leaves: leaves.1, labels: labels.1, boxes: boxes.1, lowest: lowest.1 };
    let (first, second) = order.split_at(half * LEAF);
    let child = |parts, order| fill(parts, points, columns, order, label);
    join(first.len(), || child(left, first), || child(right, second));
    for (axis, side) in sides.iter_mut().enumerate() {
        *side = boxes.1[axis].into_iter().fold(boxes.0[axis], widen);
    }
    own[0] = lowest.0[0].min(lowest.1[0]);
}

#[inline(always)]
pub fn widen<T: SimdFloat>([low, high]: [T; 2], value: T) -> [T; 2] {
    // Not `min` and `max`, whose care for NaN makes them several times slower.
    [if value < low { value } else { low }, if value > high { value } else { high }]
}

fn join(points: usize, a: impl FnOnce() + Send, b: impl FnOnce() + Send) {
    if points >= PARALLEL {
        rayon::join(a, b);
    } else {
        a();
        b();
    }
}
