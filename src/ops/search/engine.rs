//! Indexed points, behind one interface for both methods.

use candle_core::{DType, Tensor};

use super::goal::Goal;
use super::ring::Ring;
use super::routed::{Placed, Routed};
use crate::comm::Communicator;
use crate::error::Result;
use crate::local::cast::cast;
use crate::local::search::{Capacity, Cloud, Ids, Lists, Space, Tree};

/// A rank's points or queries, as [`Space::rows`] gives them.
pub(super) struct Share {
    pub rows: Tensor,
    pub ids: Ids,
}

impl Share {
    pub fn cast(self, dtype: DType) -> Result<Self> {
        Ok(Self { rows: cast(&self.rows, dtype)?, ..self })
    }
}

#[derive(Clone)]
pub(super) struct Engine {
    kind: Kind,
    /// The finite points of all ranks.
    pub usable: usize,
    /// Their dtype, and the largest magnitude among their coordinates and those of any queries.
    pub dtype: DType,
    pub reach: f64,
}

#[derive(Clone)]
enum Kind {
    Ring(Ring),
    Routed(Routed),
}

/// Queries that are ready to be searched for.
pub(super) struct ReadyQueries {
    /// The caller's rows, whose order the results have.
    rows: Tensor,
    placed: Placed,
    /// The counts of queries that moved here, once they are known.
    counts: Option<Tensor>,
}

impl Engine {
    /// Indexes points that are divided among the ranks of `comm`, and also gives them as queries.
    pub fn new(
        op: &'static str,
        comm: Option<&Communicator>,
        routed: bool,
        space: &Space,
        (points, reach): (Share, f64),
    ) -> Result<(Self, ReadyQueries)> {
        let (rows, dtype) = (points.rows.clone(), points.rows.dtype());
        let (kind, placed) = match comm {
            Some(comm) if routed => {
                let (routed, placed) = Routed::new(comm, space, points.rows, points.ids)?;
                (Kind::Routed(routed), placed)
            }
            _ => {
                let cloud = Cloud::new(space, points.rows, points.ids)?;
                (
                    Kind::Ring(Ring { comm: comm.cloned(), tree: Tree::new(&cloud)? }),
                    Placed { cloud, journey: None },
                )
            }
        };
        let usable = match comm {
            Some(comm) => comm.all_gather_object(op, &placed.cloud.usable())?.into_iter().sum(),
            None => placed.cloud.usable(),
        };
        Ok((Self { kind, usable, dtype, reach }, ReadyQueries { rows, placed, counts: None }))
    }

    pub fn prepare(
        &self,
        op: &'static str,
        space: &Space,
        queries: Share,
        needs_ids: bool,
    ) -> Result<ReadyQueries> {
        let Share { rows, ids } = queries;
        let placed = match &self.kind {
            Kind::Ring(_) => Placed { cloud: Cloud::new(space, rows.clone(), ids)?, journey: None },
            Kind::Routed(routed) => routed.place(op, rows.clone(), needs_ids.then_some(ids))?,
        };
        Ok(ReadyQueries { rows, placed, counts: None })
    }

    /// The queries that one count or search reports as done.
    pub fn work(&self, ready: &ReadyQueries) -> usize {
        let steps = if let Kind::Ring(ring) = &self.kind { ring.steps() } else { 1 };
        steps * ready.placed.cloud.usable()
    }

    /// For each query, the points within the limit, itself included. It may stop at [`Goal::most_counted`].
    pub fn count(&mut self, goal: &Goal, ready: &mut ReadyQueries) -> Result<Tensor> {
        let Placed { cloud, journey } = &ready.placed;
        let counts = match &mut self.kind {
            Kind::Ring(ring) => ring.count(goal, cloud)?,
            Kind::Routed(routed) => routed.count(goal, cloud)?,
        };
        let Some(journey) = journey else { return Ok(counts) };
        journey.return_counts(ready.counts.insert(counts))
    }

    /// The ids and the distances of the neighbors, as vectors.
    pub fn search(
        self,
        goal: &Goal,
        ready: ReadyQueries,
        capacity: Capacity,
    ) -> Result<(Tensor, Tensor)> {
        let Placed { cloud, journey } = &ready.placed;
        let lists = match (self.kind, journey) {
            (Kind::Ring(mut ring), _) => ring.search(goal, cloud, capacity)?,
            (Kind::Routed(routed), None) => routed.search(goal, cloud, capacity)?,
            (Kind::Routed(routed), Some(journey)) => {
                let mut lists = Lists::new(&ready.rows, capacity)?;
                routed.search_moved(goal, (cloud, journey), ready.counts.as_ref(), &mut lists)?;
                lists
            }
        };
        lists.finish()
    }
}
