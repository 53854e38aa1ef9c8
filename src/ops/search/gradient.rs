//! The gradient of distances.

use candle_core::op::CmpOp;
use candle_core::{DType, Device, Tensor};

use super::options::Settings;
use crate::dispatch::Backward;
use crate::error::Result;
use crate::local::add_rows::add_rows;
use crate::local::binary::{Binary, compare, select};
use crate::local::cast::cast;
use crate::local::copy::{contiguous, flatten};
use crate::local::device::zeros;
use crate::local::ids::sequence;
use crate::local::indices::{Indices, with_each};
use crate::local::kernel::Kernel;
use crate::local::number::accumulator;
use crate::local::rows::Rows;
use crate::local::search::{Capacity, Ids, Pulls};
use crate::ops::placement::row_sharding;
use crate::sharding::{Along, Sharding};
use crate::tensor::{Route, ShardTensor, tape};

pub(super) const OP: &str = "the gradient of distances";

/// The gradients of the inputs. Under `sharding`, `capacity` says which entries of the outputs `indices`
/// and `distances` this rank's queries have.
pub(super) fn of_distances(
    backward: &Backward,
    settings: &Settings,
    sharding: &Sharding,
    capacity: Capacity,
    [indices, distances]: [usize; 2],
) -> Result<Vec<Option<ShardTensor>>> {
    let (points, indices) = (backward.input(0)?, backward.output(indices)?);
    let points = points.redistribute(row_sharding(points.spec()))?;
    let queries = backward.input(1)?.redistribute(sharding)?;
    let weights = backward.grad_of(distances)?.redistribute(indices.sharding())?;

    let mut found = Indices::new(&indices.local)?;
    let ids = found.list.clone();
    if !found.lie_in(&(0..points.dims()[0])) {
        found = Indices::new(&with_stand_ins(&ids, points.spec().rows(0)?)?)?;
    }
    // The outputs may be those of a user's handler.
    let lens = [capacity.entries(queries.local.dim(0)?), weights.local.elem_count()];
    if lens != [found.len(); 2] || !found.lie_in(&(0..points.dims()[0])) {
        let reason = "the indices do not fit the points and the queries".to_owned();
        return Err(points.mesh().comm()?.fail(OP, reason));
    }
    let (own_axis, askers_axis) = (points.sharding().axis_of(0), sharding.axis_of(0));
    let route = own_axis.map(|_| Route::to_indices(points.spec(), 0, &found)).transpose()?;
    let found = found.rows_from(0)?;
    let neighbors = match &route {
        Some(route) => route.forward(&points, 0)?,
        None => found.select(&points.local, 0)?,
    };
    let precision = backward.saved().copied().unwrap_or(accumulator(points.dtype()));
    let widen = |x: &Tensor| cast(x, precision);
    let pulls = Pulls {
        space: &settings.space(points.dims()[1], false),
        capacity,
        queries: contiguous(&widen(&queries.local)?)?,
        neighbors: contiguous(&widen(&neighbors)?)?,
        ids,
        weights: flatten(&widen(&weights.local)?)?,
    };
    let [of_neighbors, of_queries] = pulls.run(points.device())?;

    backward.each(|input| {
        if input == 1 {
            return ShardTensor::from_sums(&of_queries, queries.spec().clone());
        }
        // Along the axis of the points the route sums, so replicas of the queries must count once.
        let repeats =
            own_axis.is_some_and(|axis| Some(axis) != askers_axis && points.spec().part(axis) > 0);
        let pulls = match repeats {
            true => zeros(of_neighbors.shape(), of_neighbors.dtype(), points.device())?,
            false => of_neighbors.clone(),
        };
        let sharding = match askers_axis.filter(|&axis| Some(axis) != own_axis) {
            Some(axis) => points.sharding().with(axis, Along::SUM),
            None => points.sharding().clone(),
        };
        let sums = match &route {
            Some(route) => route.reverse(&pulls, 0)?,
            None => add_rows(&[(&found, &pulls)], 0, points.dims()[0])?,
        };
        ShardTensor::from_sums(&sums, points.spec().with_sharding(OP, sharding)?)
    })
}

/// [`of_distances`] in ops. `owners` has the query of each entry of the outputs.
pub(super) fn composed(
    backward: &Backward,
    settings: &Settings,
    owners: &ShardTensor,
    [indices, distances]: [usize; 2],
) -> Result<Vec<Option<ShardTensor>>> {
    let dtype = backward.spec(0)?.dtype();
    // It depends on the coordinates only as a step does.
    let precision = tape::off(|| backward.saved().copied()).unwrap_or(accumulator(dtype));
    let (found, owners) = (backward.output(indices)?.flatten_all()?, owners.flatten_all()?);
    let ids = [found.relu()?, owners];
    let ends = |input| backward.input(input)?.to_dtype(precision)?.index_select(&ids[input], 0);
    let mut gaps = ends(0)?.sub(&ends(1)?)?.masked(&found.ge(0.)?.unsqueeze(1)?)?;
    if let Some(periods) = &settings.periods {
        // A gap is never half of the largest float, so that stands for an infinite period.
        let largest = if precision == DType::F64 { f64::MAX } else { f32::MAX.into() };
        let periods = periods.iter().map(|period| period.min(largest));
        let periods = cast(&Tensor::from_iter(periods, &Device::Cpu)?, precision)?;
        let periods = ShardTensor::from_full(&periods, gaps.mesh(), gaps.mesh().replicated())?;
        let turns = gaps.with_edge(None).broadcast_div(&periods)?.round()?;
        gaps = gaps.sub(&turns.broadcast_mul(&periods)?)?;
    }
    let squares = gaps.sqr()?.sum_keepdim(1)?.reduced()?;
    let is_apart = squares.gt(0.)?;
    let weights = backward.grad_of(distances)?.to_dtype(precision)?.reshape(squares.shape())?;
    let pulls =
        gaps.broadcast_mul(&weights.masked(&is_apart)?.div(&squares.root_where(&is_apart)?)?)?;
    backward.each(|input| {
        let zeros = backward.spec(input)?.zeros()?.to_dtype(precision)?;
        let pulls = if input == 0 { pulls.clone() } else { pulls.neg()? };
        zeros.index_add(&ids[input], &pulls, 0)?.to_dtype(dtype)
    })
}

/// Indices with some of a rank's `own` rows in place of -1. Those are not pulled. Were they all one
/// row, one thread would add up their zeros.
fn with_stand_ins(ids: &Tensor, own: Rows) -> Result<Tensor> {
    let (len, device) = (ids.elem_count(), ids.device());
    let none = zeros(len, DType::I64, device)?;
    let stand_ins = match own.len() {
        0 => none.clone(),
        rows => {
            let turns = with_each(&sequence(0, 1, len, device)?, Binary::Div, len.div_ceil(rows))?;
            Ids::from(own).select(&Rows::List(turns), device)?
        }
    };
    select(&compare(ids, &none, CmpOp::Lt)?, &stand_ins, ids)
}
