//! The gradient of distances: a unit vector for each pair, and zero where the two coincide.

use candle_core::Tensor;

use super::call::row_sharding;
use super::options::Settings;
use crate::dispatch::Backward;
use crate::error::Result;
use crate::local::number::widen;
use crate::local::rows::{Rows, add_rows, tensor_ids};
use crate::sharding::{Along, Sharding};
use crate::tensor::{Route, ShardTensor};

/// The gradients of the inputs. Under `sharding`, this rank's queries have `lens` entries in the
/// outputs `indices` and `distances`.
pub(super) fn of_distances(
    backward: &Backward,
    settings: &Settings,
    sharding: &Sharding,
    lens: impl Iterator<Item = usize>,
    [indices, distances]: [usize; 2],
) -> Result<Vec<Option<ShardTensor>>> {
    let (points, indices) = (backward.input(0)?, backward.output(indices)?);
    let points = points.redistribute(row_sharding(points.spec()))?;
    let queries = backward.input(1)?.redistribute(sharding)?;
    let weights = backward.grad_of(distances)?.redistribute(indices.sharding())?;

    // The index -1 is out of any range.
    let (mut entries, mut askers, mut found) = (Vec::new(), Vec::new(), Vec::new());
    let rows = lens.enumerate().flat_map(|(row, len)| std::iter::repeat_n(row, len));
    for (entry, (row, id)) in rows.zip(tensor_ids(&indices.local)?).enumerate() {
        if id < points.dims()[0] {
            entries.push(entry);
            askers.push(row);
            found.push(id);
        }
    }
    let (entries, askers) =
        (Rows::new(&entries, points.device())?, Rows::new(&askers, points.device())?);
    let (own_axis, askers_axis) = (points.sharding().axis_of(0), sharding.axis_of(0));
    let route = own_axis.map(|_| Route::to_rows_of(points.spec(), 0, &found)).transpose()?;
    let found = Rows::new(&found, points.device())?;
    let mut pulls = widen(&match &route {
        Some(route) => route.forward(&points, 0)?,
        None => found.select(&points.local, 0)?,
    })?;
    if found.len() > 0 {
        let gaps = nearest_image((widen(&askers.select(&queries.local, 0)?)? - pulls)?, settings)?;
        let lengths = gaps.sqr()?.sum_keepdim(1)?.sqrt()?;
        let weights = widen(&entries.select(&weights.local.flatten_all()?, 0)?)?.unsqueeze(1)?;
        let scales = lengths.gt(0.)?.where_cond(&(weights / &lengths)?, &lengths.zeros_like()?)?;
        pulls = gaps.broadcast_mul(&scales)?;
    }

    backward.each(|input| {
        if input == 1 {
            let sums = add_rows(&[(&askers, &pulls)], 0, queries.local.dim(0)?)?;
            return ShardTensor::from_share(
                sums.to_dtype(queries.dtype())?,
                queries.spec().clone(),
            );
        }
        // Along the axis of the points the route sums, so replicas of the queries must count once.
        let repeats =
            own_axis.is_some_and(|axis| Some(axis) != askers_axis && points.spec().part(axis) > 0);
        let pushes = if repeats { pulls.zeros_like()? } else { pulls.neg()? };
        let sharding = match askers_axis.filter(|&axis| Some(axis) != own_axis) {
            Some(axis) => points.sharding().with(axis, Along::SUM),
            None => points.sharding().clone(),
        };
        let sums = match &route {
            Some(route) => route.reverse(&pushes, 0)?,
            None => add_rows(&[(&found, &pushes)], 0, points.dims()[0])?,
        };
        ShardTensor::from_share(
            sums.to_dtype(points.dtype())?,
            points.spec().with_sharding("the gradient of distances", sharding)?,
        )
    })
}

fn nearest_image(gaps: Tensor, settings: &Settings) -> Result<Tensor> {
    let Some(periods) = &settings.periods else { return Ok(gaps) };
    let row = |value: fn(f64) -> f64| {
        let values: Vec<f64> = periods
            .iter()
            .map(|&period| if period.is_finite() { value(period) } else { 0. })
            .collect();
        Tensor::new(values, gaps.device())?.to_dtype(gaps.dtype())
    };
    let turns = gaps.broadcast_mul(&row(f64::recip)?)?.round()?;
    Ok((&gaps - turns.broadcast_mul(&row(|period| period)?)?)?)
}
