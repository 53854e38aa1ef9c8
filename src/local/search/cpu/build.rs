//! Builds a tree: median splits across the longest side, down to full leaves.

use smallvec::{SmallVec, smallvec};

use super::memory::prefetch;
use super::metric::Metric;
use super::simd::{Real, Row};
use super::{LEAF, NONE};

/// Smaller subtrees are not worth a task.
const PARALLEL: usize = 8192;
/// How many points choose the axis of a split.
const SAMPLE: usize = 64;

/// The rows with only finite values, in the order of the leaves.
///
/// Splits only need to be good, not exact: the boxes are measured afterwards.
pub fn order<T: Real>(points: &[T], metric: Metric<T>) -> Vec<u32> {
    // The low half of a key is a row. The high half is its place along the current axis, so ties
    // go by row, and a search among equal points finds the lowest ids together.
    let rows = points.chunks_exact(metric.columns()).zip(0..);
    let mut keys = Vec::with_capacity(points.len() / metric.columns());
    keys.extend(rows.filter(|(point, _)| point.iter().all(|x| x.is_finite())).map(|(_, row)| row));
    match metric.columns() {
        3 => split::<T, 3>(points, metric, &mut keys),
        _ => split::<T, 0>(points, metric, &mut keys),
    }
    keys.iter().map(|&key| key as u32).collect()
}

/// `COLUMNS` is the number of columns if that is worth knowing at compile time, and otherwise 0.
fn split<T: Real, const COLUMNS: usize>(points: &[T], metric: Metric<T>, keys: &mut [u64]) {
    if keys.len() <= LEAF {
        return;
    }
    let columns = if COLUMNS == 0 { metric.columns() } else { COLUMNS };
    let value = |key: u64, axis: usize| points[key as u32 as usize * columns + axis];
    let step = keys.len().div_ceil(SAMPLE);
    let mut sides: SmallVec<[_; 4]> = smallvec![[T::infinity(), T::neg_infinity()]; columns];
    for &key in keys.iter().step_by(step) {
        let point = &points[key as u32 as usize * columns..][..columns];
        for (side, &x) in sides[..columns].iter_mut().zip(point) {
            *side = widen(*side, x);
        }
    }
    let batches = sides.get(metric.dim).copied();
    let sides = sides[..metric.dim].iter().copied().enumerate();
    let length = |(_, [low, high]): (usize, [T; 2])| high - low;
    let longest = sides.reduce(|a, b| if length(b) > length(a) { b } else { a });
    let (axis, [low, high]) = longest.expect("a point has a coordinate");

    // An f64 is measured from within the node, as it may not have the digits to spare.
    let origin = if size_of::<T>() == 4 { T::zero() } else { T::zero().max(low).min(high) };
    for key in keys.iter_mut() {
        let bits = ((value(*key, axis) - origin).into() as f32).to_bits();
        let ordered = bits ^ ((bits as i32 >> 31) as u32 | 1 << 31);
        *key = u64::from(ordered) << 32 | u64::from(*key as u32);
    }
    let middle = keys.len().div_ceil(LEAF).div_ceil(2) * LEAF;
    if batches.is_some_and(|[first, last]| first < last) {
        keys.select_nth_unstable_by_key(middle, |&key| (value(key, metric.dim).into() as u32, key));
    } else {
        keys.select_nth_unstable(middle);
    }
    let (left, right) = keys.split_at_mut(middle);
    let half = |keys| split::<T, COLUMNS>(points, metric, keys);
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
pub fn fill<T: Real>(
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
pub fn widen<T: Real>([low, high]: [T; 2], value: T) -> [T; 2] {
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
