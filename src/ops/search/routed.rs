//! Routed search: each rank keeps the points of one region of space, and a query visits only the
//! ranks whose regions its ball touches.

use candle_core::Tensor;

use super::exchange::Exchange;
use super::goal::{Goal, room};
use crate::comm::Communicator;
use crate::error::Result;
use crate::local::rows::{Rows, id_tensor, tensor_ids};
use crate::local::search::{Cloud, Ids, Lists, Regions, Room, Space, Tree};
use crate::partition::bisection;

/// Rows stay where they are if at most one in so many is in the wrong place.
const STRAYS: usize = 16;
/// How many of its points a rank tests against the regions of the others.
const SAMPLE: usize = 1024;
/// How many neighbors a rank finds for other ranks before it hands them over.
const CHUNK: usize = 1 << 20;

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
            let parts = bisection::parts(comm, &rows.narrow(1, 0, space.dim)?, &ids, comm.size())?;
            let journey = Exchange::new(comm, &rows, parts)?;
            let cloud = journey.send_cloud(space, &rows, Some(&ids))?;
            regions = survey(comm, space, &cloud.rows)?;
            Placed { cloud, journey: Some(journey) }
        };
        Ok((Self { comm: comm.clone(), tree: Tree::new(space, &points.cloud)?, regions }, points))
    }

    /// Brings each query to the rank of the nearest region, unless nearly all are there already.
    pub fn place(&self, op: &'static str, rows: Tensor, ids: Option<Ids>) -> Result<Placed> {
        let (comm, space) = (&self.comm, &self.regions.space);
        let homes = self.regions.nearest(&rows)?;
        let usable: usize = homes.iter().map(Vec::len).sum();
        let settled = (usable - homes[comm.rank()].len()) * STRAYS <= usable;
        if comm.share(op, &settled)?.into_iter().all(|settled| settled) {
            return Ok(Placed {
                cloud: Cloud::new(space, rows, ids.unwrap_or(Ids::From(0)))?,
                journey: None,
            });
        }
        let journey = Exchange::new(comm, &rows, homes)?;
        Ok(Placed {
            cloud: journey.send_cloud(space, &rows, ids.as_ref())?,
            journey: Some(journey),
        })
    }

    pub fn count(&self, goal: &Goal, queries: &Cloud) -> Result<Tensor> {
        let (limits, most) = (goal.limits(queries)?, goal.most_counted());
        let here = goal.with_probe(queries, |probe| probe.count(&self.tree, most))?;
        let visits = Exchange::new(
            &self.comm,
            &queries.rows,
            self.regions.reached(&queries.rows, &limits)?,
        )?;
        let visitors = visits.send_cloud(goal.space, &queries.rows, None)?;
        Ok((here
            + visits.return_counts(&goal.probe(&visitors, &limits).count(&self.tree, most)?)?)?)
    }

    /// Searches here, and then wherever a nearer point could be.
    pub fn search(&self, goal: &Goal, queries: &Cloud, space_for: Room) -> Result<Lists> {
        let mut lists = Lists::new(&queries.rows, space_for)?;
        goal.with_probe(queries, |probe| probe.search(&self.tree, &mut lists))?;

        let bounds = lists.bounds(goal.limit)?;
        let visits = Exchange::new(
            &self.comm,
            &queries.rows,
            self.regions.reached(&queries.rows, &bounds)?,
        )?;
        let visitors = visits.send_cloud(
            goal.space,
            &queries.rows,
            goal.exclude_self.then_some(&queries.ids),
        )?;
        let limits = visits.send(&bounds)?;
        let probe = goal.probe(&visitors, &limits);
        let counts = tensor_ids(&probe.count(&self.tree, goal.most)?)?;
        let mut answers = Lists::new(&visitors.rows, room(counts, &limits)?)?;
        probe.search(&self.tree, &mut answers)?;
        visits.return_lists(answers.pack()?, &mut lists)?;
        Ok(lists)
    }

    /// Searches for queries that have moved, and returns the results to `lists` in chunks, so that
    /// no rank holds a second copy. `counts` bounds the neighbors of each, if `goal.most` does not.
    pub fn search_moved(
        &self,
        goal: &Goal,
        (queries, journey): (&Cloud, &Exchange),
        counts: Option<&[usize]>,
        lists: &mut Lists,
    ) -> Result<()> {
        let (order, device) = (tensor_ids(&queries.order)?, queries.rows.device());
        let wanted = |row: usize| counts.map_or(goal.most, |counts| counts[row].min(goal.most));
        let mut rest = &order[..];
        while self.comm.share(goal.op, &rest.is_empty())?.contains(&false) {
            // A run of the order is a compact piece of space, which the kernels like.
            let mut total = 0;
            let full = |&row: &usize| {
                total += wanted(row).max(1);
                total >= CHUNK
            };
            let chunk;
            (chunk, rest) =
                rest.split_at(rest.iter().position(full).map_or(rest.len(), |last| last + 1));

            let (places, rows, order) = by_sender(chunk, &journey.starts);
            let space_for = room(rows.iter().map(|&row| wanted(row)), &queries.rows)?;
            let rows = Rows::List(id_tensor(&rows, device)?);
            let chunk = Cloud {
                rows: rows.select(&queries.rows, 0)?,
                ids: if goal.exclude_self {
                    Ids::List(queries.ids.select(&rows, &queries.rows)?)
                } else {
                    Ids::From(0)
                },
                order: Tensor::new(order, device)?,
            };
            journey.return_some(&places, self.search(goal, &chunk, space_for)?.pack()?, lists)?;
        }
        Ok(())
    }
}

/// Groups rows by the rank that sent them. Gives their places among its rows, the rows in that
/// grouping, and for each of `chunk` where it now is.
fn by_sender(chunk: &[usize], starts: &[usize]) -> (Vec<Vec<u32>>, Vec<usize>, Vec<u32>) {
    let mut places = vec![Vec::new(); starts.len() - 1];
    let file = |&row: &usize| {
        let sender = starts.partition_point(|&start| start <= row) - 1;
        places[sender].push((row - starts[sender]) as u32);
        (sender, places[sender].len() - 1)
    };
    let filed: Vec<(usize, usize)> = chunk.iter().map(file).collect();
    let firsts = super::goal::offsets(0, places.iter().map(Vec::len));
    let rows = places
        .iter()
        .zip(starts)
        .flat_map(|(places, start)| places.iter().map(move |&place| start + place as usize));
    let rows = rows.collect();
    (places, rows, filed.into_iter().map(|(sender, i)| (firsts[sender] + i) as u32).collect())
}

/// The box around each rank's points.
fn survey(comm: &Communicator, space: &Space, rows: &Tensor) -> Result<Regions> {
    let own = Regions::around(rows)?;
    let own = Tensor::from_slice(own.as_flattened(), 2 * own.len(), comm.device())?;
    let sides = |region: Tensor| Ok(region.to_vec1::<f64>()?.as_chunks().0.to_vec());
    let boxes = comm.all_gather(&own)?.into_iter().map(sides).collect::<Result<_>>()?;
    Ok(Regions { space: space.clone(), boxes, own: comm.rank() })
}

/// Whether the regions barely overlap, and no rank has twice its share.
fn is_partitioned(comm: &Communicator, regions: &Regions, rows: &Tensor) -> Result<bool> {
    let len = rows.dim(0)?;
    let sample: Vec<usize> = (0..len).step_by(len.div_ceil(SAMPLE).max(1)).collect();
    let rows = Rows::new(&sample, rows.device())?.select(rows, 0)?;
    // On a grid, a whole layer of points may lie on the plane between two regions.
    let mut inner = regions.clone();
    for side in inner.boxes.iter_mut().flat_map(|sides| sides.iter_mut().take(regions.space.dim)) {
        let margin = (side[1] - side[0]) * 1e-4;
        *side = [side[0] + margin, side[1] - margin];
    }
    let touching = Tensor::zeros(1, rows.dtype(), rows.device())?;
    let strays: usize = inner.reached(&rows, &touching)?.iter().map(Vec::len).sum();
    let all = comm.share("neighbor search", &(len, strays * len / sample.len().max(1)))?;
    let (total, strays) = all.iter().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    Ok(strays * STRAYS <= total && all.iter().all(|&(len, _)| len * all.len() < 2 * total))
}
