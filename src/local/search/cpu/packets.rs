//! Runs the packets of a search on the threads of the current pool.

use rayon::prelude::*;

use super::collect::{Counter, Heaps};
use super::lists::{Slices, bound};
use super::memory::{Packet, packets};
use super::metric::Metric;
use super::names::{Names, RowIds};
use super::network::Network;
use super::simd::{Isa, SimdFloat, Task};
use super::walk::{Nodes, Walker};
use super::{LEAF, NONE};

/// What both counting and searching look at.
#[derive(Clone, Copy)]
pub struct Job<'a, T> {
    pub tree: Nodes<'a, T>,
    pub metric: Metric<'a, T>,
    pub queries: &'a [T],
    /// The rows to search for, with near ones together.
    pub order: &'a [u32],
    /// The greatest squared distance of each query, or one for all.
    pub limits: &'a [T],
    /// Told how many more queries are done.
    pub progress: &'a (dyn Fn(usize) + Sync),
}

impl<T: SimdFloat> Job<'_, T> {
    #[inline(always)]
    fn limit(&self, row: u32) -> T {
        if let [limit] = self.limits { *limit } else { self.limits[row as usize] }
    }
}

/// Counts the points within the limit of each query, up to `most`, by row.
pub struct Count<'a, T> {
    pub job: Job<'a, T>,
    pub most: usize,
    pub counts: &'a mut [i64],
}

impl<T: SimdFloat> Task for Count<'_, T> {
    fn run<S: Isa>(self, isa: S) {
        let Self { job, most, counts } = self;
        let mut in_order = vec![0; job.order.len()];
        let packets = job.order.par_chunks(LEAF).zip(in_order.par_chunks_mut(LEAF));
        packets.for_each_init(
            || Walker::new(job.metric),
            |walker, (rows, counts)| {
                for (bound, &row) in walker.bounds.squared.iter_mut().zip(rows) {
                    *bound = job.limit(row);
                }
                let mut counter = Counter { counts: [0; LEAF], most };
                walker.walk(isa, (job.tree, job.metric), (job.queries, rows), 0, &mut counter);
                counts.iter_mut().zip(counter.counts).for_each(|(to, count)| *to = count as u32);
                (job.progress)(rows.len());
            },
        );
        for (&row, count) in job.order.iter().zip(in_order) {
            counts[row as usize] = count.into();
        }
    }
}

/// Merges the nearest points of a tree into the lists.
pub struct Search<'a, T> {
    pub job: Job<'a, T>,
    pub names: Names<'a>,
    /// The id that each query leaves out.
    pub excluded: Option<RowIds<'a>>,
    pub lists: Slices<'a, T>,
}

impl<T: SimdFloat> Task for Search<'_, T> {
    fn run<S: Isa>(self, isa: S) {
        let Self { job, names, excluded, lists } = self;
        packets(lists, job.order).for_each_init(
            || (Walker::new(job.metric), Network::new(isa), Vec::new()),
            |(walker, network, scratch), mut packet| {
                let rows = packet.rows();
                let wanted = prepare(&job, &mut packet, walker);
                let mut skip = [NONE; LEAF];
                if let Some(ids) = excluded {
                    skip.iter_mut()
                        .zip(rows)
                        .for_each(|(label, &row)| *label = names.label(ids.get(row as usize)));
                }
                let most = wanted.iter().fold(0, |a, &b| a.max(b));
                let (tree, queries) = ((job.tree, job.metric), (job.queries, rows));
                let name = |(squared, label)| (squared, names.id(label));
                if most <= Network::<T, S>::MOST {
                    network.start(&wanted, &skip);
                    walker.walk(isa, tree, queries, most as usize, network);
                    network.finish(&mut walker.bounds);
                    for lane in 0..rows.len() {
                        packet.list(lane).merge(network.nearest(lane).map(name), scratch);
                    }
                } else {
                    let mut heaps = Heaps::new(wanted, skip);
                    walker.walk(isa, tree, queries, most as usize, &mut heaps);
                    for lane in 0..rows.len() {
                        packet.list(lane).merge(heaps.nearest(lane).map(name), scratch);
                    }
                }
                (job.progress)(rows.len());
            },
        );
    }
}

/// Sets the bounds from what the lists hold already, and returns how many neighbors each can take.
fn prepare<T: SimdFloat>(
    job: &Job<T>,
    packet: &mut Packet<T>,
    walker: &mut Walker<T>,
) -> [u32; LEAF] {
    let points = job.tree.labels.len() * LEAF;
    let mut wanted = [0; LEAF];
    walker.bounds.labels = [NONE; LEAF];
    packet.prefetch_next(job.queries, job.metric.columns());
    for (lane, &row) in packet.rows().iter().enumerate() {
        let list = packet.list(lane);
        // The lists are far apart in memory. By the end of the walk they have arrived.
        list.prefetch();
        walker.bounds.squared[lane] = bound(*list.len, list.squared).min(job.limit(row));
        wanted[lane] = list.ids.len().min(points) as u32;
    }
    wanted
}
