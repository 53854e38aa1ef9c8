//! The handlers of kNN and radius search: from `ShardTensor`s to an engine's local rows, and back.

use candle_core::{DType, Shape, Tensor};

use super::engine::{Engine, ReadyQueries, Share};
use super::goal::{Goal, Meter, squared_limit, widened};
use super::knn::Knn;
use super::options::Settings;
use super::radius::Radius;
use crate::dispatch::{Handler, Op, Outputs};
use crate::error::{Result, ensure};
use crate::local::binary::Binary;
use crate::local::cast::cast;
use crate::local::copy::reshape;
use crate::local::device::free_memory;
use crate::local::indices::{Indices, offsets_and_sum, with_each};
use crate::local::kernel::Kernel;
use crate::local::number::accumulator;
use crate::local::rows::Rows;
use crate::local::search::{Capacity, DeductSelf, Ids, Regions, Space};
use crate::ops::placement::{evenly, row_comm, row_sharding};
use crate::sharding::{Sharding, Split};
use crate::tensor::{ShardTensor, Spec};

/// The square of a longer distance may overflow f64.
const FARTHEST: f64 = 1e150;

crate::register!(
    Handler::new("local", knn::<false>).when(|op, inputs| op.handler(inputs) == "local"),
    Handler::new("ring", knn::<false>).when(|op, inputs| op.handler(inputs) == "ring"),
    Handler::new("routed", knn::<true>).when(|op, inputs| op.handler(inputs) == "routed"),
);

fn knn<const ROUTED: bool>(op: &Knn, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (Knn { k, settings }, queries) = (op, inputs[1]);
    let call = Call::new(Knn::NAME, settings, inputs);
    let rows = queries.dims()[0];
    let own =
        queries.spec().with_sharding(Knn::NAME, call.working.clone())?.local_shape().dims()[0];
    call.check_memory(
        rows.saturating_mul(*k),
        own.saturating_mul(*k),
        "lower k, or use more machines",
    )?;
    let (engine, ready) = call.start(ROUTED)?;
    op.check_enough(inputs[0].spec(), engine.usable, "finite rows")?;
    let goal = Goal {
        op: Knn::NAME,
        space: &call.space,
        most: *k,
        limit: f64::INFINITY,
        exclude_self: settings.exclude_self,
        meter: Meter::new(settings.watcher.clone(), engine.work(&ready)),
    };
    let (precision, reach) = (engine.dtype, engine.reach);
    let (indices, distances) = engine.search(&goal, ready, Capacity::Every(*k))?;
    let result = |values| call.result(values, (rows, *k), call.working.clone());
    let (indices, distances) = (result(indices)?, result(distances)?);
    call.check_overflow(reach, || {
        let too_far = distances.gt(FARTHEST)?.mul(&indices.ge(0i64)?)?;
        Ok(too_far.to_dtype(DType::I64)?.sum_all()?.to_scalar::<i64>()? > 0)
    })?;
    Ok(Outputs::from([indices, distances]).save(precision))
}

crate::register!(
    Handler::new("local", radius::<false>).when(|op, inputs| op.handler(inputs) == "local"),
    Handler::new("ring", radius::<false>).when(|op, inputs| op.handler(inputs) == "ring"),
    Handler::new("routed", radius::<true>).when(|op, inputs| op.handler(inputs) == "routed"),
);

fn radius<const ROUTED: bool>(op: &Radius, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (settings, queries) = (&op.settings, inputs[1]);
    let mut call = Call::new(Radius::NAME, settings, inputs);
    if let (false, Some(split)) = (op.only_count, call.working.split_of(0).map(Split::as_ranges)) {
        // The entries are in the order of the queries, and it is the queries that are cheap to move.
        call.working = call.working.with_split(0, split);
    }
    let (mut engine, mut ready) = call.start(ROUTED)?;
    call.check_overflow(engine.reach, || Ok(op.radius > FARTHEST))?;
    let goal = Goal {
        op: Radius::NAME,
        space: &call.space,
        most: op.most(),
        limit: squared_limit(widened(op.radius, queries.dtype()), engine.dtype),
        exclude_self: settings.exclude_self,
        meter: Meter::new(
            settings.watcher.clone(),
            engine.work(&ready) * if op.only_count { 1 } else { 2 },
        ),
    };
    let counts = count(&call, &goal, &mut engine, &mut ready)?;
    let rows = queries.dims()[0];
    if op.only_count {
        return Ok(call.result(counts, rows, call.working.clone())?.into());
    }

    let (starts, own) = offsets_and_sum(&counts)?;
    let (part, entries) = match row_comm(queries.spec(), &call.working)? {
        Some(comm) => {
            (comm.rank(), Split::from_shares(&comm.all_gather_object(Radius::NAME, &own)?))
        }
        None => (0, Split::from_shares(&[own])),
    };
    call.check_memory(entries.len(), own, "lower the radius, or set max_neighbors")?;
    let precision = engine.dtype;
    let (indices, distances) =
        engine.search(&goal, ready, Capacity::Offsets(starts.clone(), own))?;

    let held = Rows::Range(0..counts.elem_count() + usize::from(part + 1 == entries.parts()));
    let starts = with_each(&held.select(&starts, 0)?, Binary::Add, entries.span(part).start)?;
    let mut shares = call.working.split_of(0).map_or(vec![rows], Split::shares);
    shares[entries.parts() - 1] += 1;
    let sharded = |split: &Split| -> Sharding {
        let working = call.working.clone();
        if working.axis_of(0).is_some() { working.with_split(0, split.clone()) } else { working }
    };
    let offsets = call.result(starts, rows + 1, sharded(&Split::from_shares(&shares)))?;
    let result = |values| call.result(values, entries.len(), sharded(&entries));
    Ok(Outputs::from([offsets, result(indices)?, result(distances)?]).save(precision))
}

/// The number of neighbors that each of this rank's queries gets.
fn count(
    call: &Call,
    goal: &Goal,
    engine: &mut Engine,
    ready: &mut ReadyQueries,
) -> Result<Tensor> {
    let mut counts = engine.count(goal, ready)?;
    if goal.exclude_self {
        let rows =
            |input| Result::<_>::Ok(call.share(input, &call.working)?.cast(engine.dtype)?.rows);
        let (points, queries) = (rows(0)?, rows(1)?);
        let device = points.device().clone();
        counts = DeductSelf { space: goal.space, points, queries, counts, limit: goal.limit }
            .run(&device)?;
    }
    with_each(&counts, Binary::Minimum, goal.most)
}

/// One call of a handler.
pub(super) struct Call<'a> {
    op: &'static str,
    settings: &'a Settings,
    /// Points, queries, and maybe the batch ids of both.
    inputs: &'a [&'a ShardTensor],
    space: Space,
    /// How the queries are sharded during the search.
    working: Sharding,
}

impl<'a> Call<'a> {
    pub fn new(op: &'static str, settings: &'a Settings, inputs: &'a [&'a ShardTensor]) -> Self {
        let (points, queries) = (inputs[0], inputs[1]);
        let mut working = row_sharding(queries.spec());
        // Replicated queries are divided among the ranks that divide the points, or each would do all the work.
        if let (None, Some(axis)) = (working.axis_of(0), row_sharding(points.spec()).axis_of(0)) {
            working = evenly(queries.spec(), axis);
        }
        Self {
            op,
            settings,
            inputs,
            space: settings.space(points.dims()[1], inputs.len() == 4),
            working,
        }
    }

    /// Indexes the points.
    pub fn index(&self, routed: bool) -> Result<(Engine, ReadyQueries)> {
        self.index_for(routed, self.points()?, 0.)
    }

    fn points(&self) -> Result<Share> {
        self.share(0, &row_sharding(self.inputs[0].spec()))
    }

    /// `of_queries` is the largest magnitude among their coordinates.
    fn index_for(
        &self,
        routed: bool,
        points: Share,
        of_queries: f64,
    ) -> Result<(Engine, ReadyQueries)> {
        let (spec, reach) = (self.inputs[0].spec(), self.reach(&points)?);
        let points = points.cast(self.precision(reach.max(of_queries))?)?;
        Engine::new(
            self.op,
            row_comm(spec, &row_sharding(spec))?,
            routed,
            &self.space,
            (points, reach),
        )
    }

    /// Indexes the points, unless they are, and brings the queries to where their search starts.
    fn start(&self, routed: bool) -> Result<(Engine, ReadyQueries)> {
        let points = match self.settings.engine {
            Some(_) => None,
            None if self.is_self_search()? => return self.index(routed),
            None => Some(self.points()?),
        };
        let queries = self.share(1, &self.working)?;
        let reach = self.reach(&queries)?;
        let mut engine = match &self.settings.engine {
            Some(engine) if engine.dtype == self.precision(engine.reach.max(reach))? => {
                engine.clone()
            }
            _ => self.index_for(routed, points.map_or_else(|| self.points(), Ok)?, reach)?.0,
        };
        engine.reach = engine.reach.max(reach);
        let queries = queries.cast(engine.dtype)?;
        let ready = engine.prepare(self.op, &self.space, queries, self.settings.exclude_self)?;
        Ok((engine, ready))
    }

    /// The largest magnitude among the coordinates of all ranks' finite rows.
    fn reach(&self, share: &Share) -> Result<f64> {
        let sides = Regions::around(&share.rows)?.into_iter().take(self.space.dim);
        let mine = sides.flatten().map(f64::abs).fold(0., f64::max);
        Ok(self.inputs[0]
            .mesh()
            .comm()?
            .all_gather_object(self.op, &mine)?
            .into_iter()
            .fold(0., f64::max))
    }

    /// The dtype in which squared distances among such coordinates neither overflow nor vanish.
    fn precision(&self, reach: f64) -> Result<DType> {
        let within = |low: f64, high: f64| reach == 0. || (low..=high).contains(&reach);
        ensure!(
            within(1e-135, f64::MAX),
            self.op,
            "the largest coordinate is {reach:e}, but squared distances need one of at least 1e-135: scale the points"
        );
        Ok(if within(1e-10, 1e16) { accumulator(self.inputs[0].dtype()) } else { DType::F64 })
    }

    /// Refuses a search whose result may have been decided by squares that overflowed. Far points
    /// that are nobody's neighbors do no harm.
    fn check_overflow(&self, reach: f64, matters: impl FnOnce() -> Result<bool>) -> Result<()> {
        ensure!(
            reach <= FARTHEST || !matters()?,
            self.op,
            "the largest coordinate is {reach:e}, and the squares of distances beyond {FARTHEST:e} overflow: scale the points"
        );
        Ok(())
    }

    /// Whether the queries are the very points, so that they need be sorted and moved only once.
    fn is_self_search(&self) -> Result<bool> {
        let points = self.inputs[0];
        if points.spec() != self.inputs[1].spec() || row_sharding(points.spec()) != self.working {
            return Ok(false);
        }
        let here = self.inputs.chunks(2).all(|pair| pair[0].local.id() == pair[1].local.id());
        Ok(!points.mesh().comm()?.all_gather_object(self.op, &here)?.contains(&false))
    }

    /// This rank's rows of the points (0) or the queries (1), under a sharding by rows.
    fn share(&self, input: usize, sharding: &Sharding) -> Result<Share> {
        let tensor = self.inputs[input].redistribute(sharding)?;
        let batch =
            self.inputs.get(2 + input).map(|batch| batch.redistribute(sharding)).transpose()?;
        if let Some(batch) = &batch {
            self.check_batch(batch, ["points", "queries"][input])?;
        }
        let ids = Ids::from(tensor.spec().rows(0)?);
        Ok(Share {
            rows: self.space.rows(&tensor.local, batch.as_ref().map(|batch| &batch.local))?,
            ids,
        })
    }

    fn check_batch(&self, batch: &ShardTensor, name: &str) -> Result<()> {
        let complaint =
            Indices::new(&batch.local)?.first_beyond(Space::BATCHES)?.map(|(row, id)| {
                let row = batch.spec().global_ids(0)[row];
                format!(
                    "row {row} of the {name} has the batch id {id}, which is not in 0..{}",
                    Space::BATCHES
                )
            });
        batch.mesh().comm()?.settle(self.op, complaint)
    }

    /// Refuses, on every rank, a result of `total` neighbors if the ranks' `own` parts do not fit.
    fn check_memory(&self, total: usize, own: usize, advice: &str) -> Result<()> {
        let points = self.inputs[0];
        let bytes = |neighbors: usize| {
            neighbors as f64 * (8 + accumulator(points.dtype()).size_in_bytes()) as f64
        };
        let gib = |bytes: f64| bytes / f64::from(1 << 30);
        if gib(bytes(total)) < 0.25 {
            return Ok(());
        }
        let own = if self.inputs[1].sharding().is_replicated() { total } else { own };
        let ranks = points
            .mesh()
            .comm()?
            .all_gather_object(self.op, &(free_memory(points.device())?, bytes(own)))?;
        let known = ranks
            .iter()
            .enumerate()
            .filter_map(|(rank, (memory, _))| Some((rank, memory.as_ref()?)));
        for (rank, (pool, free)) in known {
            let sharers = ranks
                .iter()
                .filter(|(memory, _)| memory.as_ref().is_some_and(|(other, _)| other == pool));
            let needed: f64 = sharers.map(|(_, bytes)| bytes).sum();
            ensure!(
                needed <= *free as f64,
                self.op,
                "the result has {total} neighbors, which take {:.1} GiB in the memory of rank {rank}, where {:.1} GiB are free; {advice}",
                gib(needed),
                gib(*free as f64)
            );
        }
        Ok(())
    }

    /// Wraps this rank's part of a result. It is replicated again if the queries were.
    fn result(
        &self,
        values: Tensor,
        shape: impl Into<Shape>,
        sharding: Sharding,
    ) -> Result<ShardTensor> {
        let queries = self.inputs[1];
        let dtype = if values.dtype().is_float() { queries.dtype() } else { values.dtype() };
        let spec = Spec::resolve(self.op, shape.into(), dtype, queries.mesh(), sharding)?;
        let share =
            reshape(&cast(&cast(&values, accumulator(dtype))?, dtype)?, spec.local_shape().dims())?;
        let result = ShardTensor::from_share(share, spec)?;
        match queries.sharding().is_replicated() {
            true => result.redistribute(queries.sharding()),
            false => Ok(result),
        }
    }
}
