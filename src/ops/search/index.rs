//! Points that are indexed once, for many batches of queries.

use super::handlers::Call;
use super::knn::Neighbors;
use super::method::Method;
use super::options::SearchOptions;
use super::radius::{Radius, RaggedNeighbors};
use crate::comm::Scope;
use crate::error::{Error, Result, ensure};
use crate::tensor::tape::Recording;
use crate::tensor::{ShardTensor, Spec};

const OP: &str = "search_index";

/// Points with their trees, and their division in space if the method is routed. Cloning is cheap.
///
/// ```
/// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::Tensor};
/// # use shardtensor::search::{SearchIndex, SearchOptions};
/// Launcher::new().ranks(2).run(|world| {
///     let sharded = |rows: &[[f32; 1]; 2]| ShardTensor::from_full(&Tensor::new(rows, world.device())?, &world.mesh(), &[Shard(0)]);
///     let index = SearchIndex::new(&sharded(&[[0.], [10.]])?, &SearchOptions::new())?;
///     for (queries, nearest) in [([[9.], [1.]], [[1], [0]]), ([[6.], [7.]], [[1], [1]])] {
///         assert_eq!(index.knn(&sharded(&queries)?, 1)?.indices.full_tensor()?.to_vec2::<i64>()?, nearest);
///     }
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SearchIndex {
    points: ShardTensor,
    options: SearchOptions,
}

impl SearchIndex {
    /// Indexes `[points, dim]` points. The options hold for every search. Communicates.
    #[track_caller]
    pub fn new(points: &ShardTensor, options: &SearchOptions) -> Result<Self> {
        let mut options = options.clone();
        let batch = options.batches.as_ref().map(|[of_points, _]| of_points);
        let inputs: Vec<&ShardTensor> =
            [points, points].into_iter().chain(batch).chain(batch).collect();
        let specs: Vec<&Spec> = inputs.iter().map(|input| input.spec()).collect();
        ensure!(
            specs.iter().all(|spec| spec.mesh() == points.mesh()),
            OP,
            "the points and their batch ids are on different meshes"
        );
        options.settings.check(OP, &specs)?;

        let routed =
            options.settings.method.handler(specs[0], specs[0], Radius::TYPICAL) == "routed";
        options.settings.method = if routed { Method::Routed } else { Method::Ring };
        let lineages: Vec<u64> = inputs.iter().map(|input| input.lineage).collect();
        let lineage =
            crate::fingerprint::fingerprint((lineages, format!("{:?}", options.settings)));
        let (_scope, _untaped) = (Scope::enter(OP, lineage), Recording::set(false));
        let indexed =
            Call::new(OP, &options.settings, &inputs).index(routed).inspect_err(|error| {
                if !matches!(error, Error::Invalid { .. }) {
                    points.mesh().world().comm().endpoint().poison(error);
                }
            });
        options.settings.engine = Some(indexed?.0);
        Ok(Self { points: points.clone(), options })
    }

    /// The same index, for queries with other batch ids. Does not communicate.
    pub fn with_query_batch(&self, of_queries: &ShardTensor) -> Result<Self> {
        let mut index = self.clone();
        let batches = index.options.batches.as_mut();
        batches.ok_or_else(|| Error::invalid(OP, "the points were indexed without batch ids"))?
            [1] = of_queries.clone();
        Ok(index)
    }

    /// See [`ShardTensor::knn`]. Communicates.
    #[track_caller]
    pub fn knn(&self, queries: &ShardTensor, k: usize) -> Result<Neighbors> {
        self.points.knn_with(queries, k, &self.options)
    }

    /// See [`ShardTensor::radius`]. Communicates.
    #[track_caller]
    pub fn radius(&self, queries: &ShardTensor, radius: f64) -> Result<RaggedNeighbors> {
        self.points.radius_with(queries, radius, &self.options)
    }

    /// See [`ShardTensor::radius_count`]. Communicates.
    #[track_caller]
    pub fn radius_count(&self, queries: &ShardTensor, radius: f64) -> Result<ShardTensor> {
        self.points.radius_count(queries, radius, &self.options)
    }
}
