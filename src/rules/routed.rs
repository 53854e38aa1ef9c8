//! The rule of ops that pick from a *table* by index, or add into one.
//!
//! The table stays where it is. Each rank takes some of the indices, and a route fetches what
//! they pick, or carries it back.

use candle_core::{Shape, Tensor};

use super::inputs::check_inputs;
use crate::dispatch::check_meshes;
use crate::error::{Result, ensure};
use crate::local::add_rows::add_rows;
use crate::local::binary::Binary;
use crate::local::cast::widen;
use crate::local::copy::reshape;
use crate::local::dims::with_len;
use crate::local::ids::sequence;
use crate::local::indices::{Indices, with_each};
use crate::local::rows::Rows;
use crate::sharding::{Along, Placement, Sharding, Split};
use crate::tensor::{Route, ShardTensor, Spec};

/// What one index picks along the dim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pick {
    /// A whole slice. The indices are a vector.
    Row,
    /// One element. The indices have the shape of the result.
    Element,
}

impl Pick {
    /// Checks a table and its indices, and gives the shape of the picks.
    pub fn shape(
        self,
        op: &'static str,
        table: &Spec,
        dim: usize,
        indices: &Spec,
    ) -> Result<Shape> {
        ensure!(dim < table.dims().len(), op, "shape {:?} has no dim {dim}", table.dims());
        ensure!(
            indices.dtype().is_int(),
            op,
            "indices must be integers, but are {:?}",
            indices.dtype()
        );
        let len = indices
            .dims()
            .get(if self == Self::Row { 0 } else { dim })
            .copied()
            .unwrap_or_default();
        let picked = with_len(table.dims(), dim, len);
        let wanted = if self == Self::Row { vec![len] } else { picked.clone() };
        ensure!(
            indices.dims() == wanted,
            op,
            "indices along dim {dim} of {:?} must be shaped like {wanted:?}, not {:?}",
            table.dims(),
            indices.dims()
        );
        Ok(picked.into())
    }
}

/// The rule of ops that pick from a *table* by index, or add into one.
///
/// The table stays where it is, and only what is picked moves, once to each rank that wants it.
/// [`take`](Self::take) and [`add`](Self::add) are each other's gradient, so a handler
/// [saves](crate::dispatch::Outputs::save) this for backward.
///
/// ```
/// # use shardtensor::rules::{Pick, Picks};
/// # use shardtensor::{Result, ShardTensor};
/// fn add_each_to_its_own(table: &ShardTensor, ids: &ShardTensor) -> Result<ShardTensor> {
///     let picks = Picks::new("echo", Pick::Row, table.spec(), 0, ids, None)?;
///     picks.add(&picks.take(table)?)
/// }
/// ```
pub struct Picks {
    op: &'static str,
    pick: Pick,
    dim: usize,
    table: Spec,
    picked: Spec,
    way: Way,
}

enum Way {
    Local(Rows),
    Route(Route),
}

impl Picks {
    /// Plans the picks at global `indices` along a dim of tables with this spec. They are sharded like
    /// `values` where the table leaves a choice, or else like the indices. An index out of range
    /// fails the job.
    pub fn new(
        op: &'static str,
        pick: Pick,
        table: &Spec,
        dim: usize,
        indices: &ShardTensor,
        values: Option<&Spec>,
    ) -> Result<Self> {
        check_meshes(op, &Vec::from_iter([table, indices.spec()].into_iter().chain(values)))?;
        let shape = pick.shape(op, table, dim, indices.spec())?;
        let dims = values.map_or(shape.dims(), Spec::dims);
        ensure!(
            dims == shape.dims(),
            op,
            "the values must have shape {shape:?}, but have {dims:?}"
        );
        let as_picked =
            |along: &Along| along.sharded().map(|(_, split)| Along::shard(dim, split.clone()));
        let own = match pick {
            Pick::Row => indices.sharding().map(as_picked),
            Pick::Element => indices.sharding().clone(),
        };
        let lead = values.map(Spec::sharding).filter(|lead| lead.is_sharded());
        let (held, taken) = place(&table.sharding().reduced(), dim, lead.unwrap_or(&own));
        let (table, mesh) = (table.with_sharding(op, held)?, table.mesh());
        let picked = Spec::resolve(op, shape, table.dtype(), mesh, taken)?;

        let as_vector = |along: &Along| match along.sharded() {
            Some((sharded, split)) if sharded == dim => Some(Along::shard(0, split.clone())),
            _ => Some(Along::REPLICATE),
        };
        let sharding = if pick == Pick::Row {
            picked.sharding().map(as_vector)
        } else {
            picked.sharding().clone()
        };
        let indices = indices.redistribute(sharding)?.local;
        let mut ids =
            Indices::new(&if pick == Pick::Row { indices } else { indices.transpose(0, dim)? })?;
        let len = table.dims()[dim];
        if let Some((_, id)) = ids.first_beyond(len)? {
            let reason = format!("index {id} is out of range for dim {dim} of {:?}", table.dims());
            return Err(mesh.comm()?.fail(op, reason));
        }
        // An element is a row of the flattened share, with the dim in front.
        let width = if pick == Pick::Row {
            1
        } else {
            with_len(table.local_shape().dims(), dim, 1).iter().product()
        };
        if width > 1 && ids.len() > 0 {
            let firsts = with_each(&ids.list, Binary::Mul, width)?.reshape(((), width))?;
            let columns = sequence(0, 1, width, firsts.device())?.broadcast_as(firsts.shape())?;
            ids = Indices::new(&Binary::Add.apply(&firsts, &columns)?)?;
        }
        let way = match table.sharding().sharded(dim) {
            Some((axis, split)) => {
                let split =
                    split.resized(len * width).unwrap_or_else(|| Split::even(0, split.parts()));
                Way::Route(Route::new(mesh.axis_comm(axis)?, &split, &ids)?)
            }
            None => Way::Local(ids.rows_from(0)?),
        };
        Ok(Self { op, pick, dim, table, picked, way })
    }

    /// The picks from a table.
    pub fn take(&self, table: &ShardTensor) -> Result<ShardTensor> {
        self.check(table, &self.table)?;
        let (rows, dim) = self.as_rows(&table.redistribute(self.table.sharding())?.local)?;
        let picked = match &self.way {
            Way::Local(picks) => picks.select(&rows, dim)?,
            Way::Route(route) => route.gather(&rows, dim)?,
        };
        ShardTensor::from_share(self.as_share(picked, &self.picked)?, self.picked.clone())
    }

    /// A table of zeros, with each of `values` added where it would be picked.
    pub fn add(&self, values: &ShardTensor) -> Result<ShardTensor> {
        self.check(values, &self.picked)?;
        let (mut taken, mut sums) = (self.picked.sharding().clone(), self.table.sharding().clone());
        let (route_axis, index_axis) = (sums.axis_of(self.dim), taken.axis_of(self.dim));
        if let Some(axis) = index_axis.filter(|_| index_axis != route_axis) {
            sums = sums.with(axis, Along::SUM);
        }
        // Ranks that share a route and hold the same values must add them once.
        if let Some(axis) = route_axis.filter(|_| index_axis != route_axis) {
            taken = taken.with(axis, Along::SUM);
        }
        let (mut share, spec) =
            (values.redistribute(taken)?.local, self.table.with_sharding(self.op, sums)?);
        if spec.local_dtype() != spec.dtype() {
            share = widen(&share)?;
        }
        let (rows, dim) = self.as_rows(&share)?;
        let total = match &self.way {
            Way::Local(picks) => add_rows(&[(picks, &rows)], dim, self.rows_of(&self.table))?,
            Way::Route(route) => route.reverse(&rows, dim)?,
        };
        ShardTensor::from_sums(&self.as_share(total, &self.table)?, spec)
    }

    fn check(&self, tensor: &ShardTensor, spec: &Spec) -> Result<()> {
        check_inputs(self.op, &[tensor])?;
        check_meshes(self.op, &[tensor.spec(), spec])?;
        let (dims, dtype) = (spec.dims(), spec.dtype());
        let fits = (tensor.dims(), tensor.dtype()) == (dims, dtype);
        ensure!(fits, self.op, "expected {} {dims:?}, but got {tensor}", dtype.as_str());
        Ok(())
    }

    fn rows_of(&self, spec: &Spec) -> usize {
        match self.pick {
            Pick::Row => spec.local_shape().dims()[self.dim],
            Pick::Element => spec.local_shape().elem_count(),
        }
    }

    fn as_rows(&self, share: &Tensor) -> Result<(Tensor, usize)> {
        Ok(match self.pick {
            Pick::Row => (share.clone(), self.dim),
            Pick::Element => (reshape(&share.transpose(0, self.dim)?, &[share.elem_count()])?, 0),
        })
    }

    fn as_share(&self, rows: Tensor, spec: &Spec) -> Result<Tensor> {
        if self.pick == Pick::Row {
            return Ok(rows);
        }
        let mut dims = spec.local_shape().dims().to_vec();
        dims.swap(0, self.dim);
        Ok(rows.reshape(dims)?.transpose(0, self.dim)?)
    }
}

/// The shardings of the table and of its picks.
fn place(table: &Sharding, dim: usize, lead: &Sharding) -> (Sharding, Sharding) {
    let (mut held, mut taken) = (table.clone(), Sharding::replicated(table.axes().len()));
    for (axis, (along, wish)) in table.axes().iter().zip(lead.axes()).enumerate() {
        match (along.sharded(), wish.sharded()) {
            (Some((other, _)), _) if other != dim => taken = taken.with(axis, along.clone()),
            (_, Some((wished, _))) if wished == dim => taken = taken.with(axis, wish.clone()),
            (None, Some((other, _))) if table.axis_of(other).is_none() => {
                (held, taken) = (held.with(axis, wish.clone()), taken.with(axis, wish.clone()));
            }
            _ => {}
        }
    }
    // Indices that every rank has are divided, so that no rank gets all the picks.
    if let (Some(axis), None) = (table.axis_of(dim), taken.axis_of(dim)) {
        taken = taken.with(axis, Along::bare(Placement::Shard(dim)));
    }
    (held, taken)
}
