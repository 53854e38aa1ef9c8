//! All neighbors within a distance.
//!
//! A search runs twice. The first time it only counts, which tells how large the result is before
//! any of it is allocated. The second is a kNN in which each query has its own k.

use candle_core::{DType, Tensor};

use super::call::{Call, row_comm};
use super::engine::{Asked, Engine};
use super::goal::{Goal, Meter, offsets, room_for, squared_limit};
use super::gradient;
use super::options::{SearchOptions, Settings};
use crate::dispatch::{self, Backward, Handler, Op, Outputs};
use crate::error::{Error, Result, ensure};
use crate::local::rows::{id_tensor, tensor_ids};
use crate::local::search::Space;
use crate::sharding::{Sharding, Split};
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
    radius: f64,
    only_count: bool,
    settings: Settings,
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

    fn handler(&self, inputs: &[&Spec]) -> &'static str {
        self.settings.method.handler(inputs[0], inputs[1], self.most().min(Self::TYPICAL))
    }

    fn most(&self) -> usize {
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
        // The last rank holds the end of all entries. The others' end is where their own entries do.
        let (offsets, indices) = (backward.output(0)?, backward.output(1)?);
        let mut starts = tensor_ids(&offsets.local)?;
        let mut sharding = offsets.sharding().clone();
        if let (Some(axis), Some(split)) = (sharding.axis_of(0), sharding.split_of(0)) {
            let mut shares = split.shares();
            let last = shares.len() - 1;
            shares[last] -= 1;
            if offsets.spec().part(axis) != last {
                starts.push(starts.first().unwrap_or(&0) + indices.local.elem_count());
            }
            sharding = sharding.with_split(0, Split::from_shares(&shares));
        }
        let lens = starts.windows(2).map(|span| span[1] - span[0]);
        gradient::of_distances(backward, &self.settings, &sharding, lens, [1, 2])
    }
}

crate::register!(
    Handler::new("local", run::<false>).when(|op, inputs| op.handler(inputs) == "local"),
    Handler::new("ring", run::<false>).when(|op, inputs| op.handler(inputs) == "ring"),
    Handler::new("routed", run::<true>).when(|op, inputs| op.handler(inputs) == "routed"),
);

fn run<const ROUTED: bool>(op: &Radius, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (settings, queries) = (&op.settings, inputs[1]);
    let mut call = Call::new(Radius::NAME, settings, inputs);
    if let (false, Some(split)) = (op.only_count, call.working.split_of(0).map(Split::as_ranges)) {
        // The entries are in the order of the queries, and it is the queries that are cheap to move.
        call.working = call.working.with_split(0, split);
    }
    let (mut engine, mut asked) = call.start(ROUTED)?;
    let goal = Goal {
        op: Radius::NAME,
        space: &call.space,
        most: op.most(),
        limit: squared_limit(op.radius, queries.dtype()),
        exclude_self: settings.exclude_self,
        meter: Meter::new(
            settings.watcher.clone(),
            engine.work(&asked) * if op.only_count { 1 } else { 2 },
        ),
    };
    let counts = count(&call, &goal, &mut engine, &mut asked)?;
    let (rows, device) = (queries.dims()[0], queries.device());
    if op.only_count {
        return Ok(call.result(id_tensor(&counts, device)?, rows, call.working.clone())?.into());
    }

    let own: usize = counts.iter().sum();
    let (part, entries) = match row_comm(queries.spec(), &call.working)? {
        Some(comm) => (comm.rank(), Split::from_shares(&comm.share(Radius::NAME, &own)?)),
        None => (0, Split::from_shares(&[own])),
    };
    call.check_memory(entries.len(), own, "lower the radius, or set max_neighbors")?;
    let (indices, distances) =
        engine.search(&goal, asked, room_for(counts.iter().copied(), &queries.local)?)?;

    let mut starts = offsets(entries.span(part).start, counts);
    starts.truncate(starts.len() - usize::from(part + 1 < entries.parts()));
    let mut shares = call.working.split_of(0).map_or(vec![rows], Split::shares);
    shares[entries.parts() - 1] += 1;
    let sharded = |split: &Split| -> Sharding {
        let working = call.working.clone();
        if working.axis_of(0).is_some() { working.with_split(0, split.clone()) } else { working }
    };
    let offsets =
        call.result(id_tensor(&starts, device)?, rows + 1, sharded(&Split::from_shares(&shares)))?;
    let result = |values| call.result(values, entries.len(), sharded(&entries));
    Ok([offsets, result(indices)?, result(distances)?].into())
}

/// The number of neighbors that each of this rank's queries gets.
fn count(call: &Call, goal: &Goal, engine: &mut Engine, asked: &mut Asked) -> Result<Vec<usize>> {
    let mut counts = engine.count(goal, asked)?;
    if goal.exclude_self {
        // Counting takes whole subtrees without looking at ids, so the point itself is taken off here.
        let [points, queries] =
            [call.share(0, &call.working)?.rows, call.share(1, &call.working)?.rows];
        let counted = are_neighbors(goal.space, &points, &queries, goal.limit)?;
        counts.iter_mut().zip(counted).for_each(|(count, counted)| *count -= counted);
    }
    counts.iter_mut().for_each(|count| *count = goal.most.min(*count));
    Ok(counts)
}

/// 1 for each pair of rows within the limit, and otherwise 0. It rounds as the kernels do.
fn are_neighbors(space: &Space, a: &Tensor, b: &Tensor, limit: f64) -> Result<Vec<usize>> {
    if a.elem_count() == 0 {
        return Ok(Vec::new());
    }
    let gaps = (a - b)?.abs()?;
    let mut squared = Tensor::zeros((a.dim(0)?, 1), a.dtype(), a.device())?;
    for axis in 0..space.dim {
        let mut gap = gaps.narrow(1, axis, 1)?;
        if let Some(&period) = space.periods.get(axis) {
            gap = gap.affine(-1., period)?.minimum(&gap)?;
        }
        squared = (squared + gap.sqr()?)?;
    }
    let mut within = squared.le(limit)?;
    if space.batched {
        within = (within * gaps.narrow(1, space.dim, 1)?.eq(0.)?)?;
    }
    tensor_ids(&within.to_dtype(DType::I64)?)
}
