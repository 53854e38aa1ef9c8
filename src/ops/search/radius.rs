//! All neighbors within a distance.
//!
//! A search runs twice. The first time it only counts, which tells how large the result is before
//! any of it is allocated. The second is a kNN in which each query has its own k.

use super::gradient;
use super::options::{SearchOptions, Settings};
use crate::dispatch::{self, Backward, Op};
use crate::error::{Error, Result, ensure};
use crate::local::binary::Binary;
use crate::local::copy::join;
use crate::local::ids::sequence;
use crate::local::indices::{Indices, vector};
use crate::local::rows::{Rows, read_at};
use crate::local::search::Capacity;
use crate::sharding::Split;
use crate::tensor::{ShardTensor, Spec};

/// The result of [`ShardTensor::radius`]. The neighbors of query `i` are the entries from
/// `offsets[i]` up to `offsets[i + 1]`, from the nearest, with ties by index.
///
/// If the queries are sharded, each rank has a range of them, with their offsets and entries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RaggedNeighbors {
    /// `[queries + 1]` i64.
    pub offsets: ShardTensor,
    /// `[entries]` i64: global rows of the points.
    pub indices: ShardTensor,
    /// `[entries]`: Euclidean distances in the points' dtype, differentiable in both inputs.
    pub distances: ShardTensor,

    /// The handler that ran: `local`, `ring` or `routed`.
    pub method: &'static str,
}

impl ShardTensor {
    /// For each row of `queries`, the rows of this `[points, dim]` tensor at a distance of at most
    /// `radius`. Communicates.
    ///
    /// A row with a coordinate that is not finite has no neighbors and is nobody's. A result that
    /// would not fit in memory is refused before it is allocated.
    ///
    /// ```
    /// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::Tensor};
    /// Launcher::new().ranks(2).run(|world| {
    ///     let line = Tensor::new(&[[0f32], [1.], [3.], [7.]], world.device())?;
    ///     let points = ShardTensor::from_full(&line, &world.mesh(), &[Shard(0)])?;
    ///     let near = points.radius(&points, 2.)?;
    ///     assert_eq!(near.offsets.full_tensor()?.to_vec1::<i64>()?, [0, 2, 5, 7, 8]);
    ///     assert_eq!(near.indices.full_tensor()?.to_vec1::<i64>()?, [0, 1, 1, 0, 2, 2, 1, 3]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn radius(&self, queries: &Self, radius: f64) -> Result<RaggedNeighbors> {
        self.radius_with(queries, radius, &SearchOptions::new())
    }

    /// [`radius`](Self::radius) with options. Communicates.
    #[track_caller]
    pub fn radius_with(
        &self,
        queries: &Self,
        radius: f64,
        options: &SearchOptions,
    ) -> Result<RaggedNeighbors> {
        let (op, inputs) = (Radius::new(radius, options), options.inputs(self, queries));
        let method = dispatch::handler_for(&op, &inputs)?;
        let outputs = dispatch::call_many(op, &inputs)?.try_into();
        let [offsets, indices, distances] = outputs
            .map_err(|_| Error::invalid(Radius::NAME, "a handler must give three tensors"))?;
        Ok(RaggedNeighbors { offsets, indices, distances, method })
    }

    /// How many neighbors [`radius_with`](Self::radius_with) would give each query, as an i64
    /// vector that is sharded like their rows. Communicates.
    #[track_caller]
    pub fn radius_count(
        &self,
        queries: &Self,
        radius: f64,
        options: &SearchOptions,
    ) -> Result<Self> {
        dispatch::call(
            Radius { only_count: true, ..Radius::new(radius, options) },
            &options.inputs(self, queries),
        )
    }
}

/// The op of [`ShardTensor::radius`]. Its inputs are the points, the queries, and maybe the batch
/// ids of both. Its outputs are the offsets, the indices and the distances, or only the counts.
#[derive(Debug)]
pub struct Radius {
    pub(super) radius: f64,
    pub(super) only_count: bool,
    pub(super) settings: Settings,
}

impl Radius {
    /// The neighbors of a query, for the choice of a method: the specs do not tell.
    pub(super) const TYPICAL: usize = 32;

    /// The op for a call with these arguments. Does not communicate.
    pub fn new(radius: f64, options: &SearchOptions) -> Self {
        Self { radius, only_count: false, settings: options.settings.clone() }
    }

    /// The greatest distance of a neighbor. Does not communicate.
    pub fn radius(&self) -> f64 {
        self.radius
    }

    /// How many of the nearest are kept, if not all. Does not communicate.
    pub fn max_neighbors(&self) -> Option<usize> {
        self.settings.max_neighbors
    }

    /// Whether the only output is the counts. Does not communicate.
    pub fn only_counts(&self) -> bool {
        self.only_count
    }

    /// Whether query `i` leaves out point `i`. Does not communicate.
    pub fn excludes_self(&self) -> bool {
        self.settings.exclude_self
    }

    /// The period of each axis, if space is periodic. Does not communicate.
    pub fn periods(&self) -> Option<&[f64]> {
        self.settings.periods.as_deref()
    }

    pub(super) fn handler(&self, inputs: &[&Spec]) -> &'static str {
        self.settings.method.handler(inputs[0], inputs[1], self.most().min(Self::TYPICAL))
    }

    pub(super) fn most(&self) -> usize {
        self.settings.max_neighbors.unwrap_or(usize::MAX)
    }
}

impl Op for Radius {
    const NAME: &'static str = "radius";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        self.settings.check(Self::NAME, inputs)?;
        let radius = self.radius;
        ensure!(
            radius.is_finite() && radius >= 0.,
            Self::NAME,
            "the radius must be finite and at least 0, not {radius}"
        );
        ensure!(self.most() > 0, Self::NAME, "max_neighbors must be at least 1");
        Ok(())
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (offsets, indices) = (backward.output(0)?, backward.output(1)?);
        if backward.is_recorded() {
            // The query of an entry is the number of queries whose entries end before it.
            let ends = offsets.narrow(0, 1, offsets.elem_count() - 1)?;
            let ended = indices.zeros_like()?.pad_with_zeros(0, 0, 1)?;
            let ended = ended.index_add(&ends, &ends.ones_like()?, 0)?;
            let owners = ended.cumsum(0)?.narrow(0, 0, indices.elem_count())?;
            return gradient::composed(backward, &self.settings, &owners, [1, 2]);
        }
        // The last rank holds the end of all entries. The others' end is where their own entries do.
        let mut starts = vector(&offsets.local)?;
        let mut sharding = offsets.sharding().clone();
        if let (Some(axis), Some(split)) = (sharding.axis_of(0), sharding.split_of(0)) {
            let mut shares = split.shares();
            let last = shares.len() - 1;
            shares[last] -= 1;
            if offsets.spec().part(axis) != last {
                let first = if starts.elem_count() > 0 { read_at(&starts, &[0])?[0] } else { 0 };
                let end = first.wrapping_add(indices.local.elem_count()) as i64;
                starts = join(&[starts, sequence(end, 0, 1, offsets.device())?], 0)?;
            }
            sharding = sharding.with_split(0, Split::from_shares(&shares));
        }
        let rows = starts.elem_count().saturating_sub(1);
        let [starts, ends] =
            [0, 1].map(|first| Rows::Range(first..first + rows).select(&starts, 0));
        let lens = Indices::new(&Binary::Sub.apply(&ends?, &starts?)?)?;
        let queries = backward.input(1)?.spec().with_sharding(Self::NAME, sharding.clone())?;
        // The outputs may be those of a user's handler.
        if rows != queries.local_shape().dims()[0]
            || !lens.lie_in(&(0..indices.local.elem_count() + 1))
        {
            let reason = "the offsets do not fit the queries and the indices".to_owned();
            return Err(offsets.mesh().comm()?.fail(gradient::OP, reason));
        }
        gradient::of_distances(
            backward,
            &self.settings,
            &sharding,
            Capacity::for_lens(&lens.list)?,
            [1, 2],
        )
    }
}
