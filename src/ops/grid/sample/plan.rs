//! How points and a grid meet. Both stay where they are, and one route over all the mesh axes that split the
//! grid fetches the cells that the points touch, or carries sums back to them.

use candle_core::Tensor;

use crate::error::Result;
use crate::local::binary::Binary;
use crate::local::blend::{blend, spread};
use crate::local::cast::widen;
use crate::local::copy::{contiguous, join, reshape};
use crate::local::corners::{Corners, Padding};
use crate::local::device::zeros;
use crate::local::indices::Indices;
use crate::local::number::accumulator;
use crate::local::reduce::reduce;
use crate::local::rows::Rows;
use crate::rules::boundary::Boundary;
use crate::sharding::{Along, ReduceOp, Sharding, Split};
use crate::tensor::{Route, ShardTensor, Spec};

/// The dims of the values at some points: `[batch, channels, the points' own dims..]`.
pub(super) fn value_dims(grid: &[usize], points: &[usize]) -> Vec<usize> {
    [&grid[..2], &points[1..points.len() - 1]].concat()
}

/// The shardings of the grid and of the points. Points that are not sharded follow `values`.
fn place(grid: &Spec, points: &Spec, values: Option<&Spec>) -> (Sharding, Sharding) {
    let (dims, last) = (points.dims(), points.dims().len() - 1);
    let mut taken = match values.filter(|_| !points.sharding().is_sharded()) {
        Some(values) => values.sharding().map(|along| match along.sharded() {
            Some((0, _)) => None,
            Some((dim @ 2.., split)) => Some(Along::shard(dim - 1, split.clone())),
            _ => Some(Along::REPLICATE),
        }),
        None => points.sharding().reduced(),
    };
    if let Some(axis) = taken.axis_of(last) {
        taken = taken.onto_longest(axis, dims, 0..last);
    }
    let mut held = grid.sharding().reduced().map(|along| {
        let (dim, split) = along.sharded().filter(|&(dim, _)| dim != 1)?;
        Some(Along::shard(dim, split.as_ranges()))
    });
    // Were the channels to stay split there, each of those ranks would need all the points.
    if let Some(axis) = held.axis_of(1).filter(|&axis| taken.axes()[axis] != Along::REPLICATE) {
        held = held.onto_longest(axis, grid.dims(), [0].into_iter().chain(2..grid.dims().len()));
    }
    // Points that every rank has are divided, so that no rank fetches all their cells.
    for (axis, along) in held.axes().iter().enumerate() {
        match along.sharded().filter(|_| taken.axes()[axis] == Along::REPLICATE) {
            None | Some((1, _)) => {}
            Some((0, _)) if taken.axis_of(0).is_none() => taken = taken.with(axis, along.clone()),
            Some(_) => taken = taken.onto_longest(axis, dims, 0..last),
        }
    }
    (held, taken)
}

pub(super) struct Plan {
    op: &'static str,
    grid: Spec,
    points: Spec,
    values: Spec,
    corners: Corners,
    /// The cells that this rank works on: those that the route fetches, or else its share.
    cells: usize,
    /// Each corner's place among them.
    places: Tensor,
    route: Option<Route>,
}

impl Plan {
    /// Communicates the numbers of the cells that each rank wants.
    pub fn new(
        op: &'static str,
        grid: &Spec,
        points: &ShardTensor,
        values: Option<&Spec>,
        (padding, align_corners): (Boundary, bool),
    ) -> Result<Self> {
        let (mesh, (held, taken)) = (grid.mesh(), place(grid, points.spec(), values));
        let grid = grid.with_sharding(op, held)?;
        let ShardTensor { local, spec: points, .. } =
            points.moved(&points.spec.with_sharding(op, taken)?)?;
        let of_values = grid.axes().iter().zip(points.axes()).map(|(held, taken)| {
            match (held.sharded(), taken.sharded()) {
                (Some((1, _)), _) => held.clone(),
                (_, Some((dim @ 1.., split))) => Along::shard(dim + 1, split.clone()),
                _ => taken.clone(),
            }
        });
        let shape = value_dims(grid.dims(), points.dims()).into();
        let values = Spec::resolve(op, shape, grid.dtype(), mesh, Sharding::from_axes(of_values))?;

        let (mut axes, mut cuts, mut samples) = (Vec::new(), Vec::new(), points.rows(0)?);
        for dim in [0].into_iter().chain(2..grid.dims().len()) {
            let sharded = grid.sharding().sharded(dim);
            match sharded.filter(|&(axis, _)| mesh.shape()[axis] > 1) {
                None => cuts.push(vec![0, grid.dims()[dim]]),
                // Each rank has the points of its own samples.
                Some(_) if dim == 0 && sharded == points.sharding().sharded(0) => {
                    cuts.push(vec![0, samples.len()]);
                    samples = Rows::Range(0..samples.len());
                }
                Some((axis, split)) => {
                    axes.push(axis);
                    cuts.push(split.offsets().to_vec());
                }
            }
        }
        let blocks = Split::from_shares(&cuts.iter().fold(vec![1], |sizes, cuts| {
            let of =
                |size: usize| cuts.array_windows().map(move |[start, end]| size * (end - start));
            sizes.into_iter().flat_map(of).collect()
        }));
        let padding = match padding {
            Boundary::Zeros => Padding::Zeros,
            Boundary::Replicate => Padding::Border,
            Boundary::Reflect => Padding::Reflection,
            Boundary::Periodic => Padding::Periodic,
        };
        let corners = Corners::new(&local, cuts, padding, align_corners)?;
        let mut places = corners.cells(&samples.list(local.device())?)?;
        let (mut cells, mut route) = (blocks.len(), None);
        if !axes.is_empty() {
            let all = Indices::new(&places)?;
            let (distinct, among) = all.distinct()?;
            // The number that stands for no cell is the greatest, and is not fetched.
            cells = distinct.elem_count() - usize::from(!all.lie_in(&(0..blocks.len())));
            places = reshape(&among.list(local.device())?, places.dims())?;
            let wanted = Indices::new(&Rows::Range(0..cells).select(&distinct, 0)?)?;
            route = Some(Route::new(&mesh.comm_along(&axes)?, &blocks, &wanted)?);
        }
        Ok(Self { op, grid, points, values, corners, cells, places, route })
    }

    /// The cells that this rank works on, as `[channels, cells]`.
    pub fn fetch(&self, grid: &ShardTensor) -> Result<Tensor> {
        let share = by_channel(&grid.moved(&self.grid)?.local)?;
        self.route.as_ref().map_or(Ok(share.clone()), |route| route.gather(&share, 1))
    }

    /// The values at the points, from [fetched](Self::fetch) cells. `slopes` has a bit for each coordinate
    /// in which they are differentiated.
    pub fn sample(&self, cells: &Tensor, slopes: usize) -> Result<ShardTensor> {
        as_share(&blend(cells, &self.places, &self.weights(slopes)?)?, self.values.clone())
    }

    /// The transpose of fetching and sampling. Copies of the grid are left with terms of a sum.
    pub fn splat(&self, values: &ShardTensor, slopes: usize) -> Result<ShardTensor> {
        let (mut sums, mut taken) = (self.grid.sharding().clone(), self.values.sharding().clone());
        for (axis, (held, own)) in self.grid.axes().iter().zip(self.values.axes()).enumerate() {
            match (held.sharded(), own.sharded()) {
                (None, Some(_)) => sums = sums.with(axis, Along::SUM),
                // Ranks that share the route and hold the same values must add them once.
                (Some(_), None) => taken = taken.with(axis, Along::SUM),
                _ => {}
            }
        }
        let values = values.moved(&self.values)?;
        let values = by_channel(&values.moved(&values.spec.with_sharding(self.op, taken)?)?.local)?;
        let mut total = spread(&values, &self.places, &self.weights(slopes)?, self.cells)?;
        if let Some(route) = &self.route {
            total = route.reverse(&total, 1)?;
        }
        as_share(&total, self.grid.with_sharding(self.op, sums)?)
    }

    /// The gradient in the points of the sum of `values` times the [`sample`](Self::sample).
    pub fn pulls(
        &self,
        cells: &Tensor,
        values: &ShardTensor,
        slopes: usize,
    ) -> Result<ShardTensor> {
        let values = widen(&by_channel(&values.moved(&self.values)?.local)?)?;
        let pull = |coordinate: usize| {
            let dims = [values.dims()[1], 1];
            // The weights are linear in each coordinate.
            if slopes >> coordinate & 1 == 1 || values.elem_count() == 0 {
                return zeros(&dims, values.dtype(), values.device());
            }
            let slope = blend(cells, &self.places, &self.weights(slopes | 1 << coordinate)?)?;
            reshape(&reduce(&Binary::Mul.apply(&slope, &values)?, &[0], ReduceOp::Sum, 1.)?, &dims)
        };
        let pulls = (0..self.grid.dims().len() - 2).map(pull).collect::<Result<Vec<_>>>()?;
        let mut sharding = self.points.sharding().clone();
        if let Some(axis) = self.grid.sharding().axis_of(1) {
            sharding = sharding.with(axis, Along::SUM);
        }
        let share = reshape(&join(&pulls, 1)?, self.points.local_shape().dims())?;
        ShardTensor::from_sums(&share, self.points.with_sharding(self.op, sharding)?)
    }

    fn weights(&self, slopes: usize) -> Result<Tensor> {
        self.corners.weights(slopes, accumulator(self.grid.dtype()))
    }
}

/// A share of `[batch, channels, ..]` as a contiguous matrix with a row for each channel.
fn by_channel(share: &Tensor) -> Result<Tensor> {
    let dims = share.dims();
    let columns = dims[0] * dims[2..].iter().product::<usize>();
    contiguous(&reshape(&share.transpose(0, 1)?, &[dims[1], columns])?)
}

/// The reverse, from sums.
fn as_share(sums: &Tensor, spec: Spec) -> Result<ShardTensor> {
    let mut dims = spec.local_shape().dims().to_vec();
    dims.swap(0, 1);
    ShardTensor::from_sums(&reshape(sums, &dims)?.transpose(0, 1)?, spec)
}
