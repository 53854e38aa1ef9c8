//! Neighbors, signed distance and sampling.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use shardtensor::candle::Tensor;
use shardtensor::geometry::{self, FarthestOptions};
use shardtensor::search::{self as native, Neighbors, RaggedNeighbors, SearchOptions};
use shardtensor::{Error, ReduceOp, Result, ShardTensor};

use crate::call::{Arguments, Call, Outputs};
use crate::job::Interrupt;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
    exclude_self: bool,
    max_neighbors: Option<usize>,
    periodic: Option<Vec<f64>>,
    method: String,
}

impl Options {
    fn resolve(self) -> Result<SearchOptions> {
        let options = SearchOptions::new().exclude_self(self.exclude_self);
        let options = options.max_neighbors(self.max_neighbors).method(self.method.parse()?);
        Ok(self.periodic.iter().fold(options, |options, periods| options.periodic(periods)))
    }
}

/// Either so many neighbors, or those within a distance.
#[derive(Clone, Copy, FromPyObject)]
pub enum Goal {
    Nearest(usize),
    Within(f64),
}

fn give_nearest(call: &mut Call, found: &Neighbors) -> Result<()> {
    call.give(&found.indices)?;
    call.give(&found.distances)
}

/// The offsets count from this rank's first entry, and end with its last.
fn give_within(call: &mut Call, found: &RaggedNeighbors, queries: &ShardTensor) -> Result<()> {
    let (rows, entries) = (queries.to_local()?.dim(0)?, found.indices.to_local()?.dim(0)?);
    let mut offsets = Tensor::new(&[entries as i64], queries.device())?;
    if rows > 0 {
        let starts = found.offsets.to_local()?.narrow(0, 0, rows)?;
        offsets = Tensor::cat(&[starts.broadcast_sub(&starts.get(0)?)?, offsets], 0)?;
    }
    call.give_local(offsets);
    call.give(&found.indices)?;
    call.give(&found.distances)
}

/// The inputs are points, queries, and maybe the batch ids of both. `is_self` if the first two are one object.
#[pyfunction]
pub fn search(
    arguments: Arguments,
    goal: Goal,
    options: Options,
    is_self: bool,
) -> PyResult<Outputs> {
    arguments.call(move |call| {
        let interrupt = call.interrupt.clone();
        let mut options = options.resolve()?.on_progress(move |_| interrupt.unwind());
        let vote = Tensor::new(i64::from(is_self), call.world.device())?;
        let is_self = call.world.comm().all_reduce(&vote, ReduceOp::Min)?.to_scalar::<i64>()? == 1;
        let points = call.rows(0)?;
        let queries = if is_self { points.clone() } else { call.rows(1)? };
        if call.has(2) {
            options = options.batches(&call.rows(2)?, &call.rows(3)?);
        }
        match goal {
            Goal::Nearest(k) => give_nearest(call, &points.knn_with(&queries, k, &options)?),
            Goal::Within(r) => {
                give_within(call, &points.radius_with(&queries, r, &options)?, &queries)
            }
        }
    })
}

#[pyclass(frozen)]
#[derive(Clone)]
pub struct SearchIndex {
    index: native::SearchIndex,
    points: ShardTensor,
    is_batched: bool,
    /// That of the latest search.
    interrupt: Arc<Mutex<Interrupt>>,
}

#[pymethods]
impl SearchIndex {
    /// The inputs are points, and maybe their batch ids.
    #[new]
    fn new(arguments: Arguments, options: Options) -> PyResult<Self> {
        let made = arguments.call_for(|call| {
            let interrupt = Arc::new(Mutex::new(call.interrupt.clone()));
            let watched = interrupt.clone();
            let mut options = options.resolve()?.on_progress(move |_| watched.lock().unwind());
            let (points, is_batched) = (call.kept_rows(0)?, call.has(1));
            if is_batched {
                let ids = call.kept_rows(1)?;
                options = options.batches(&ids, &ids);
            }
            Ok(Self {
                index: native::SearchIndex::new(&points, &options)?,
                points,
                is_batched,
                interrupt,
            })
        });
        Ok(made?.1)
    }

    /// The inputs are queries, and maybe their batch ids.
    fn search(&self, arguments: Arguments, goal: Goal) -> PyResult<Outputs> {
        let Self { mut index, points, is_batched, interrupt } = self.clone();
        arguments.call(move |call| {
            *interrupt.lock() = call.interrupt.clone();
            call.add_leaf(&points);
            let queries = call.rows(0)?;
            if call.has(1) {
                index = index.with_query_batch(&call.rows(1)?)?;
            } else if is_batched {
                return Err(Error::invalid(
                    "search_index",
                    "the points have batch ids, so the queries need them",
                ));
            }
            match goal {
                Goal::Nearest(k) => give_nearest(call, &index.knn(&queries, k)?),
                Goal::Within(r) => give_within(call, &index.radius(&queries, r)?, &queries),
            }
        })
    }
}

/// The inputs are points, vertices and faces.
#[pyfunction]
pub fn signed_distance(arguments: Arguments) -> PyResult<Outputs> {
    arguments.call(|call| {
        let found = geometry::signed_distance(&call.rows(0)?, &call.rows(1)?, &call.rows(2)?)?;
        [found.distance, found.closest, found.face].iter().try_for_each(|output| call.give(output))
    })
}

/// The inputs are points, and maybe their batch ids.
#[pyfunction]
pub fn farthest_points(
    arguments: Arguments,
    count: usize,
    first: Option<usize>,
) -> PyResult<Outputs> {
    arguments.call(move |call| {
        let mut options = first.into_iter().fold(FarthestOptions::new(), FarthestOptions::first);
        if call.has(1) {
            options = options.batch(&call.rows(1)?);
        }
        let chosen = geometry::farthest_points(&call.rows(0)?, count, &options)?;
        call.give(&chosen)
    })
}
