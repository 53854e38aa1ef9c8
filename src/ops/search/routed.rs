//! Routed search: each rank keeps the points of one region of space, and a query visits only the
//! ranks whose regions its ball touches.

use candle_core::{DType, Tensor};

use super::exchange::{Exchange, LEAST_ROUND};
use super::goal::Goal;
use crate::comm::Communicator;
use crate::error::Result;
use crate::local::binary::Binary;
use crate::local::copy::{join, to_host};
use crate::local::device::zeros;
use crate::local::ids::sequence;
use crate::local::indices::{offsets_and_sum, vector, with_each};
use crate::local::rows::Rows;
use crate::local::search::{Capacity, Cloud, Costs, Ids, Lists, Regions, Space, Tree};
use crate::local::sort::{Groups, locate};
use crate::partition::bisection;

/// Rows stay where they are if at most one in so many is in the wrong place.
const STRAYS: usize = 16;
/// Queries also stay if a rank would get so many times what any has.
const CROWD: usize = 3;
/// How many of its points a rank tests against the regions of the others.
const SAMPLE: usize = 1024;
/// A rank hands over the neighbors that it finds for other ranks in chunks of at least so many.
const LEAST_CHUNK: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Routed {
    comm: Communicator,
    tree: Tree,
    regions: Regions,
}

/// Queries on the rank that searches for them first.
#[derive(Clone)]
pub(super) struct Placed {
    pub cloud: Cloud,
    /// How they came here, if they moved.
    pub journey: Option<Exchange>,
}

impl Routed {
    /// Indexes the points, after a bisection unless they are divided in space already. Also gives
    /// them as queries.
    pub fn new(
        comm: &Communicator,
        space: &Space,
        rows: Tensor,
        ids: Ids,
    ) -> Result<(Self, Placed)> {
        let mut regions = survey(comm, space, &rows)?;
        let points = if is_partitioned(comm, &regions, &rows)? {
            Placed { cloud: Cloud::new(space, rows, ids)?, journey: None }
        } else {
            let owners =
                bisection::owners(comm, &rows.narrow(1, 0, space.dim)?, &ids, comm.size())?;
            let journey = Exchange::new(comm, &rows, Groups::new(&owners, comm.size())?.rows()?)?;
            let cloud = journey.send_cloud(space, &rows, Some(&ids))?;
            regions = survey(comm, space, &cloud.rows)?;
            Placed { cloud, journey: Some(journey) }
        };
        Ok((Self { comm: comm.clone(), tree: Tree::new(&points.cloud)?, regions }, points))
    }

    /// Brings each query to the rank of the nearest region, unless nearly all are there already, or
    /// they would crowd one.
    pub fn place(&self, op: &'static str, rows: Tensor, ids: Option<Ids>) -> Result<Placed> {
        let (comm, space) = (&self.comm, &self.regions.space);
        let homes = self.regions.nearest(&rows)?;
        let usable: usize = homes.iter().map(Rows::len).sum();
        let settled = (usable - homes[comm.rank()].len()) * STRAYS <= usable;
        if !comm.all_gather_object(op, &settled)?.into_iter().all(|settled| settled) {
            let journey = Exchange::new(comm, &rows, homes)?;
            let [moved, held] = journey.load()?;
            if moved <= CROWD * held.max(LEAST_ROUND) {
                let cloud = journey.send_cloud(space, &rows, ids.as_ref())?;
                return Ok(Placed { cloud, journey: Some(journey) });
            }
        }
        Ok(Placed { cloud: Cloud::new(space, rows, ids.unwrap_or(Ids::From(0)))?, journey: None })
    }

    /// Takes each query to the other regions within its bound.
    fn visits(
        &self,
        queries: &Cloud,
        bounds: &Tensor,
    ) -> Result<impl Iterator<Item = Result<Exchange>> + use<>> {
        let reached = self.regions.reached(&queries.rows, bounds)?;
        Exchange::new(&self.comm, &queries.rows, reached)?.in_rounds()
    }

    pub fn count(&self, goal: &Goal, queries: &Cloud) -> Result<Tensor> {
        let (limits, most) = (goal.limits(queries)?, goal.most_counted());
        let mut counts = goal.with_probe(queries, |probe| probe.count(&self.tree, most))?;
        for visits in self.visits(queries, &limits)? {
            let visits = visits?;
            let visitors = visits.send_cloud(goal.space, &queries.rows, None)?;
            let there = goal.probe(&visitors, &limits).count(&self.tree, most)?;
            counts = Binary::Add.apply(&counts, &visits.return_counts(&there)?)?;
        }
        Ok(counts)
    }

    /// Searches here, and then wherever a nearer point could be.
    pub fn search(&self, goal: &Goal, queries: &Cloud, capacity: Capacity) -> Result<Lists> {
        let mut lists = Lists::new(&queries.rows, capacity)?;
        goal.with_probe(queries, |probe| probe.search(&self.tree, &mut lists))?;

        let (bounds, ids) = (lists.bounds(goal.limit)?, goal.exclude_self.then_some(&queries.ids));
        // Between threads the others read these in place. They are freed here, once they have.
        let mut sent = None;
        for visits in self.visits(queries, &bounds)? {
            let visits = visits?;
            let visitors = visits.send_cloud(goal.space, &queries.rows, ids)?;
            let probe = goal.probe(&visitors, &visits.send(&bounds)?);
            drop(sent.take());
            let capacity = Capacity::for_lens(&probe.count(&self.tree, goal.most)?)?;
            let mut answers = Lists::new(&visitors.rows, capacity)?;
            probe.search(&self.tree, &mut answers)?;
            visits.return_lists(sent.insert(answers.pack()?), &mut lists)?;
        }
        Ok(lists)
    }

    /// Searches for queries that have moved, and returns the results to `lists` in chunks, so that
    /// no rank holds a second copy. `counts` bounds the neighbors of each, if `goal.most` does not.
    pub fn search_moved(
        &self,
        goal: &Goal,
        (queries, journey): (&Cloud, &Exchange),
        counts: Option<&Tensor>,
        lists: &mut Lists,
    ) -> Result<()> {
        let device = queries.rows.device();
        let lens =
            counts.map(|counts| with_each(counts, Binary::Minimum, goal.most)).transpose()?;
        let mut chunks = queries.chunks(&cuts(queries, lens.as_ref(), goal.most)?)?.into_iter();
        let most = self.comm.all_gather_object(goal.op, &chunks.len())?.into_iter().max();
        for _ in 0..most.unwrap_or_default() {
            let [rows, order] = match chunks.next() {
                Some(chunk) => chunk,
                None => [zeros(0, DType::I64, device)?, zeros(0, DType::U32, device)?],
            };
            let picked = Rows::List(rows.clone());
            let capacity = match &lens {
                Some(lens) => Capacity::for_lens(&picked.select(lens, 0)?)?,
                None => Capacity::Every(goal.most),
            };
            let ids = match goal.exclude_self {
                true => Ids::List(queries.ids.select(&picked, device)?),
                false => Ids::From(0),
            };
            let chunk = Cloud { rows: picked.select(&queries.rows, 0)?, ids, order };
            journey.return_some(&rows, &self.search(goal, &chunk, capacity)?.pack()?, lists)?;
        }
        Ok(())
    }
}

/// Where to cut the order of some queries into chunks. Each has `lens` neighbors, or else `k`.
fn cuts(queries: &Cloud, lens: Option<&Tensor>, k: usize) -> Result<Vec<usize>> {
    let chunks = Costs::of(queries.rows.device()).chunks;
    let (usable, size) = (queries.usable(), |total: usize| (total / chunks).max(LEAST_CHUNK));
    let mut cuts = match lens {
        None => Vec::from_iter((0..usable).step_by(size(usable * k).div_ceil(k))),
        Some(lens) => {
            let lens = Rows::List(vector(&queries.order)?).select(lens, 0)?;
            let (starts, total) = offsets_and_sum(&with_each(&lens, Binary::Maximum, 1)?)?;
            locate(&starts, &Vec::from_iter((0..total).step_by(size(total))))?
        }
    };
    cuts.push(usable);
    cuts.dedup();
    Ok(cuts)
}

/// The box around each rank's points.
fn survey(comm: &Communicator, space: &Space, rows: &Tensor) -> Result<Regions> {
    let own = Tensor::new(Regions::around(rows)?.into_flattened(), comm.device())?;
    let all = comm.all_gather(&own)?;
    let sides = to_host(&join(&all, 0)?)?.to_vec1::<f64>()?;
    let mut sides = sides.as_chunks().0.iter().copied();
    let boxes = all.iter().map(|one| sides.by_ref().take(one.elem_count() / 2).collect()).collect();
    Ok(Regions { space: space.clone(), boxes, own: comm.rank() })
}

/// Whether the regions barely overlap, and no rank has twice its share.
fn is_partitioned(comm: &Communicator, regions: &Regions, rows: &Tensor) -> Result<bool> {
    let len = rows.dim(0)?;
    let step = len.div_ceil(SAMPLE).max(1);
    let sample = Rows::List(sequence(0, step as i64, len.div_ceil(step), rows.device())?);
    let rows = sample.select(rows, 0)?;
    // On a grid, a whole layer of points may lie on the plane between two regions.
    let mut inner = regions.clone();
    for side in inner.boxes.iter_mut().flat_map(|sides| sides.iter_mut().take(regions.space.dim)) {
        let margin = (side[1] - side[0]) * 1e-4;
        *side = [side[0] + margin, side[1] - margin];
    }
    let touching = zeros(1, rows.dtype(), rows.device())?;
    let strays: usize = inner.reached(&rows, &touching)?.iter().map(Rows::len).sum();
    let all =
        comm.all_gather_object("neighbor search", &(len, strays * len / sample.len().max(1)))?;
    let (total, strays) = all.iter().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    Ok(strays * STRAYS <= total && all.iter().all(|&(len, _)| len * all.len() < 2 * total))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::super::goal::Meter;
    use super::*;
    use crate::Launcher;

    /// For each of 8 ranks, its share of the points, and how many of those must visit another rank.
    fn shares_and_visitors(
        rows: usize,
        point: impl Fn(&mut StdRng) -> [f32; 3] + Sync,
    ) -> Vec<[usize; 2]> {
        let job = Launcher::new().threads().ranks(8).run(|world| {
            let rng = &mut StdRng::seed_from_u64(world.rank() as u64);
            let own = Tensor::from_iter((0..rows).flat_map(|_| point(rng)), world.device())?
                .reshape((rows, 3))?;
            let space = &Space { dim: 3, batched: false, periods: Vec::new() };
            let ids = Ids::From(world.rank() * rows);
            let (routed, Placed { cloud, .. }) = Routed::new(world.comm(), space, own, ids)?;

            let meter = Meter::new(None, 0);
            let goal = Goal {
                op: "knn",
                space,
                most: 16,
                limit: f64::INFINITY,
                exclude_self: false,
                meter,
            };
            let mut lists = Lists::new(&cloud.rows, Capacity::Every(goal.most))?;
            goal.with_probe(&cloud, |probe| probe.search(&routed.tree, &mut lists))?;
            let mut leaving = Vec::new();
            for rows in routed.regions.reached(&cloud.rows, &lists.bounds(goal.limit)?)? {
                leaving.extend(rows.list(world.device())?.to_vec1::<i64>()?);
            }
            leaving.sort_unstable();
            leaving.dedup();
            Ok([cloud.len(), leaving.len()])
        });
        job.unwrap()
    }

    #[test]
    fn few_queries_of_a_uniform_cloud_leave_their_rank() {
        let leaving: usize =
            shares_and_visitors(125_000, |rng| rng.random()).iter().map(|rank| rank[1]).sum();
        assert!(leaving < 120_000, "{leaving} of a million");
    }

    #[test]
    fn clusters_and_far_outliers_get_even_shares() {
        let point = |rng: &mut StdRng| {
            let (center, size) = match rng.random_range(0..1000) {
                0 => (0., 1e12),
                1..800 => (5., 1e-3),
                _ => (-3., 1.),
            };
            rng.random::<[f32; 3]>().map(|x| center + size * (x - 0.5))
        };
        assert!(shares_and_visitors(3000, point).iter().all(|rank| rank[0] == 3000));
    }
}
