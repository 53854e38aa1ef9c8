//! Walks a tree with a packet of 32 nearby queries, so that one vector test serves them all.

use super::filter::Filter;
use super::metric::Metric;
use super::simd::{Isa, Lanes, Row, SimdFloat, ones};
use super::{LEAF, NONE};

/// The arrays of a tree with at least one point.
#[derive(Clone, Copy)]
pub struct Nodes<'a, T> {
    pub leaves: &'a [Row<T>],
    pub labels: &'a [Row<u32>],
    pub boxes: &'a [[T; 2]],
    pub lowest: &'a [u32],
}

/// For each query, the last (squared distance, label) that is still of use.
pub struct Bounds<T> {
    pub squared: Row<T>,
    pub labels: Row<u32>,
}

/// The points of one leaf that are within the bounds of some queries.
pub struct Hits<T> {
    /// For each query, its squared distance to every point.
    pub squared: [Row<T>; LEAF],
    /// For each query, a bit for every point that is within its bound.
    pub points: Row<u32>,
    /// A bit for every query that has such a point.
    pub queries: u32,
}

/// Receives what a walk finds, and tightens the bounds when it sees fit.
pub trait Collector<T> {
    fn take(&mut self, hits: &Hits<T>, labels: &Row<u32>, bounds: &mut Bounds<T>);

    /// Offers a whole subtree whose points are all within the bounds. False asks for them singly.
    fn take_all(&mut self, _queries: u32, _points: usize, _bounds: &mut Bounds<T>) -> bool {
        false
    }

    /// Tightens the bounds now.
    fn settle(&mut self, _bounds: &mut Bounds<T>) {}
}

/// A subtree that some queries have yet to search.
#[derive(Clone, Copy)]
struct Visit<T> {
    /// The squared distance of each query to its box.
    gaps: Row<T>,
    queries: u32,
    node: u32,
    first_leaf: u32,
    leaves: u32,
}

/// The state of one thread's walks.
pub struct Walker<T> {
    pub bounds: Bounds<T>,
    /// The packet, a query after the other.
    queries: Vec<T>,
    /// The packet, a column after the other.
    columns: Vec<Row<T>>,
    descending: Vec<Visit<T>>,
    deferred: Vec<Visit<T>>,
    hits: Box<Hits<T>>,
    filter: Option<Filter<T>>,
}

impl<T: SimdFloat> Walker<T> {
    pub fn new(metric: Metric<T>) -> Self {
        let zeros = [T::zero(); LEAF];
        Self {
            bounds: Bounds { squared: zeros, labels: [NONE; LEAF] },
            queries: vec![T::zero(); LEAF * metric.columns()],
            columns: vec![zeros; metric.columns()],
            descending: Vec::new(),
            deferred: Vec::new(),
            hits: Box::new(Hits { squared: [zeros; LEAF], points: [0; LEAF], queries: 0 }),
            filter: Filter::new(metric),
        }
    }

    /// Gives `collector` every point within the bounds of the queries in `rows`.
    ///
    /// Each query first searches the subtree around it that holds `wanted` points, for a bound.
    pub fn walk<S: Isa>(
        &mut self,
        isa: S,
        (tree, metric): (Nodes<T>, Metric<T>),
        (queries, rows): (&[T], &[u32]),
        wanted: usize,
        collector: &mut dyn Collector<T>,
    ) {
        let width = metric.columns();
        for (lane, &row) in rows.iter().enumerate() {
            for (axis, &value) in queries[row as usize * width..][..width].iter().enumerate() {
                self.queries[lane * width + axis] = value;
                self.columns[axis][lane] = value;
            }
        }
        if let Some(filter) = &mut self.filter {
            filter.aim(&self.columns, rows.len());
        }
        let live = u32::MAX >> (LEAF - rows.len());
        let home = (2 * wanted.div_ceil(LEAF).max(1) - 1).min(tree.labels.len()) as u32;
        if metric.dim == 3 && !metric.batched && metric.periods.is_empty() {
            isa.enter(
                #[inline(always)]
                || {
                    let metric = Metric { dim: 3, batched: false, periods: &[] };
                    self.search(isa, tree, metric, live, home, collector);
                },
            );
        } else {
            isa.enter(
                #[inline(always)]
                || self.search(isa, tree, metric, live, home, collector),
            );
        }
    }

    #[inline(always)]
    fn search<S: Isa>(
        &mut self,
        isa: S,
        tree: Nodes<T>,
        metric: Metric<T>,
        live: u32,
        home: u32,
        collector: &mut dyn Collector<T>,
    ) {
        // Where boxes cost as much as leaves and seldom prune, the last levels are not tested.
        let bottom = if self.filter.is_some() { 8 } else { 1 };
        let root = self.visit(isa, tree, metric, live, [0, 0, tree.labels.len() as u32]);
        self.descending.push(root);
        let mut homeward = true;
        loop {
            if homeward && self.descending.is_empty() {
                homeward = false;
                collector.settle(&mut self.bounds);
                std::mem::swap(&mut self.descending, &mut self.deferred);
            }
            let Some(visit) = self.descending.pop() else { return };
            let Visit { node, first_leaf, leaves, .. } = visit;
            let mut queries = self.reach(isa, tree, &visit);
            if leaves >= 8 && queries != 0 && !homeward {
                queries &= !self.take_all(isa, tree, metric, &visit, queries, collector);
            }
            if queries == 0 {
                continue;
            }
            if leaves <= bottom {
                for leaf in first_leaf..first_leaf + leaves {
                    self.scan(isa, tree, metric, leaf as usize, queries, collector);
                }
                continue;
            }
            let half = leaves.div_ceil(2);
            let left = [node + 1, first_leaf, half];
            let right = [node + 2 * half, first_leaf + half, leaves - half];
            let left = self.visit(isa, tree, metric, queries, left);
            let right = self.visit(isa, tree, metric, queries, right);
            let (to_left, to_right) = (Lanes::load(isa, &left.gaps), Lanes::load(isa, &right.gaps));
            let nearer = if tree.lowest[left.node as usize] < tree.lowest[right.node as usize] {
                to_left.at_most(to_right)
            } else {
                !to_right.at_most(to_left)
            };
            let leftward = left.queries & (nearer | !right.queries);
            let rightward = right.queries & !leftward;
            if homeward && leaves > home {
                push(&mut self.deferred, &left, left.queries & !leftward);
                push(&mut self.deferred, &right, right.queries & !rightward);
                push(&mut self.descending, &right, rightward);
                push(&mut self.descending, &left, leftward);
            } else {
                let left_first = leftward.count_ones() >= rightward.count_ones();
                let (first, second) = if left_first { (&left, &right) } else { (&right, &left) };
                push(&mut self.descending, second, second.queries);
                push(&mut self.descending, first, first.queries);
            }
        }
    }

    #[inline(always)]
    fn visit<S: Isa>(
        &self,
        isa: S,
        tree: Nodes<T>,
        metric: Metric<T>,
        queries: u32,
        [node, first_leaf, leaves]: [u32; 3],
    ) -> Visit<T> {
        let width = metric.columns();
        let sides = &tree.boxes[node as usize * width..][..width];
        let (gaps, in_batch) = metric.to_box(isa, &self.columns[..width], sides);
        let queries = queries & in_batch & gaps.at_most(Lanes::load(isa, &self.bounds.squared));
        Visit { gaps: gaps.row, queries, node, first_leaf, leaves }
    }

    /// The queries for which a subtree may still hold something.
    #[inline(always)]
    fn reach<S: Isa>(&self, isa: S, tree: Nodes<T>, visit: &Visit<T>) -> u32 {
        let (gaps, bounds) =
            (Lanes::load(isa, &visit.gaps), Lanes::load(isa, &self.bounds.squared));
        let mut queries = visit.queries & gaps.at_most(bounds);
        // Without this, a search among equal points would visit them all.
        for tied in ones(queries & bounds.at_most(gaps)) {
            queries ^=
                u32::from(tree.lowest[visit.node as usize] > self.bounds.labels[tied]) << tied;
        }
        queries
    }

    /// Offers a subtree to the queries that cover it, and returns those that took it.
    #[inline(always)]
    fn take_all<S: Isa>(
        &mut self,
        isa: S,
        tree: Nodes<T>,
        metric: Metric<T>,
        visit: &Visit<T>,
        queries: u32,
        collector: &mut dyn Collector<T>,
    ) -> u32 {
        let sides = &tree.boxes[visit.node as usize * metric.columns()..];
        let covering = queries & metric.cover(isa, &self.columns, sides, &self.bounds.squared);
        if covering == 0 {
            return 0;
        }
        let last = &tree.labels[(visit.first_leaf + visit.leaves - 1) as usize];
        let padding = last.iter().filter(|&&label| label == NONE).count();
        let points = visit.leaves as usize * LEAF - padding;
        if collector.take_all(covering, points, &mut self.bounds) { covering } else { 0 }
    }

    #[inline(always)]
    fn scan<S: Isa>(
        &mut self,
        isa: S,
        tree: Nodes<T>,
        metric: Metric<T>,
        leaf: usize,
        mut queries: u32,
        collector: &mut dyn Collector<T>,
    ) {
        let width = metric.columns();
        let points = &tree.leaves[leaf * width..][..width];
        if let Some(filter) = &mut self.filter {
            queries &= filter.pass(isa, points, queries, &self.bounds.squared);
        }
        let hits = &mut *self.hits;
        let mut found = 0;
        for lane in ones(queries) {
            let (squared, in_batch) =
                metric.to_points(isa, &self.queries[lane * width..][..width], points);
            let within = in_batch & squared.at_most(Lanes::splat(isa, self.bounds.squared[lane]));
            (hits.squared[lane], hits.points[lane]) = (squared.row, within);
            found |= u32::from(within != 0) << lane;
        }
        if found != 0 {
            hits.queries = found;
            collector.take(hits, &tree.labels[leaf], &mut self.bounds);
        }
    }
}

#[inline(always)]
fn push<T: Copy>(stack: &mut Vec<Visit<T>>, visit: &Visit<T>, queries: u32) {
    if queries != 0 {
        stack.push(Visit { queries, ..*visit });
    }
}
