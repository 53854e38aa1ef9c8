//! The k nearest neighbors.

use super::gradient;
use super::options::{SearchOptions, Settings};
use crate::dispatch::{self, Backward, Op};
use crate::error::{Error, Result, ensure};
use crate::local::search::Capacity;
use crate::tensor::{ShardTensor, Spec};

/// The result of [`ShardTensor::knn`]. Its rows are sharded like those of the queries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Neighbors {
    /// `[queries, k]` i64: global rows of the points, from the nearest, with ties by index.
    pub indices: ShardTensor,
    /// `[queries, k]`: Euclidean distances in the points' dtype, differentiable in both inputs.
    pub distances: ShardTensor,
    /// The handler that ran: `local`, `ring` or `routed`.
    pub method: &'static str,
}

impl ShardTensor {
    /// For each row of `queries`, the `k` nearest rows of this `[points, dim]` tensor, exactly.
    /// Communicates.
    ///
    /// A point with a coordinate that is not finite is nobody's neighbor. Such a query gets the
    /// index -1 and an infinite distance.
    ///
    /// ```
    /// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::Tensor};
    /// Launcher::new().ranks(2).run(|world| {
    ///     let line = Tensor::new(&[[0f32], [1.], [3.], [7.]], world.device())?;
    ///     let points = ShardTensor::from_full(&line, &world.mesh(), &[Shard(0)])?;
    ///     let near = points.knn(&points, 2)?;
    ///     assert_eq!(near.indices.full_tensor()?.to_vec2::<i64>()?, [[0, 1], [1, 0], [2, 1], [3, 2]]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn knn(&self, queries: &Self, k: usize) -> Result<Neighbors> {
        self.knn_with(queries, k, &SearchOptions::new())
    }

    /// [`knn`](Self::knn) with options. Communicates.
    ///
    /// Where a batch has fewer than `k` points, its rows end with -1 and infinity.
    #[track_caller]
    pub fn knn_with(&self, queries: &Self, k: usize, options: &SearchOptions) -> Result<Neighbors> {
        let (op, inputs) = (Knn::new(k, options), options.inputs(self, queries));
        let method = dispatch::handler_for(&op, &inputs)?;
        let outputs = dispatch::call_many(op, &inputs)?.try_into();
        let [indices, distances] =
            outputs.map_err(|_| Error::invalid(Knn::NAME, "a handler must give two tensors"))?;
        Ok(Neighbors { indices, distances, method })
    }
}

/// The op of [`ShardTensor::knn`]. Its inputs are the points, the queries, and maybe the batch ids
/// of both. Its outputs are the indices and the distances.
#[derive(Debug)]
pub struct Knn {
    pub(super) k: usize,
    pub(super) settings: Settings,
}

impl Knn {
    /// The op for a call with these arguments. Does not communicate.
    pub fn new(k: usize, options: &SearchOptions) -> Self {
        Self { k, settings: options.settings.clone() }
    }

    /// The number of neighbors. Does not communicate.
    pub fn k(&self) -> usize {
        self.k
    }

    /// Whether query `i` leaves out point `i`. Does not communicate.
    pub fn excludes_self(&self) -> bool {
        self.settings.exclude_self
    }

    /// The period of each axis, if space is periodic. Does not communicate.
    pub fn periods(&self) -> Option<&[f64]> {
        self.settings.periods.as_deref()
    }

    pub(super) fn check_enough(&self, points: &Spec, usable: usize, kind: &str) -> Result<()> {
        let shares =
            points.sharding().split_of(0).map(|split| format!(", shares {:?}", split.shares()));
        ensure!(
            self.k <= usable.saturating_sub(usize::from(self.settings.exclude_self)),
            Self::NAME,
            "k = {}, but points has only {usable} {kind}{} (shape {:?}{})",
            self.k,
            if self.settings.exclude_self { ", and each query leaves one out" } else { "" },
            points.dims(),
            shares.unwrap_or_default()
        );
        Ok(())
    }

    pub(super) fn handler(&self, inputs: &[&Spec]) -> &'static str {
        self.settings.method.handler(inputs[0], inputs[1], self.k)
    }
}

impl Op for Knn {
    const NAME: &'static str = "knn";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        self.settings.check(Self::NAME, inputs)?;
        ensure!(self.k > 0, Self::NAME, "k must be at least 1");
        self.check_enough(inputs[0], inputs[0].dims()[0], "rows")
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let indices = backward.output(0)?.spec();
        if backward.is_recorded() {
            let owners = indices.positions_along(0, indices.dtype())?.broadcast_into(indices)?;
            return gradient::composed(backward, &self.settings, &owners, [0, 1]);
        }
        let sharding = indices.sharding().clone();
        gradient::of_distances(backward, &self.settings, &sharding, Capacity::Every(self.k), [0, 1])
    }
}
