//! Points, the space that they lie in, and their index.

use candle_core::{DType, Tensor};

use super::{LEAF, NONE, kernels};
use crate::error::{Error, Result};
use crate::local::host::zeros;
use crate::local::number::widen;
use crate::local::rows::Rows;

/// How distances are measured.
#[derive(Clone, Debug)]
pub(crate) struct Space {
    /// The number of coordinates.
    pub dim: usize,
    /// Whether a last column holds a batch id. Points of different batches are never neighbors.
    pub batched: bool,
    /// The period of each axis, which is infinite if it is open. Empty if all are.
    pub periods: Vec<f64>,
}

impl Space {
    /// Batch ids are below this, so that an f32 holds them exactly.
    pub const BATCHES: usize = 1 << 24;

    pub fn columns(&self) -> usize {
        self.dim + usize::from(self.batched)
    }

    /// `[n, dim]` points as the kernels take them: f32 or f64, within the periods, with their batch.
    pub fn rows(&self, points: &Tensor, batch: Option<&Tensor>) -> Result<Tensor> {
        let mut rows = widen(points)?.contiguous()?;
        if rows.elem_count() == 0 {
            return zeros((0, self.columns()), rows.dtype(), rows.device());
        }
        if !self.periods.is_empty() {
            rows = kernels(rows.device())?.wrap(self, &rows)?;
        }
        if let Some(batch) = batch {
            rows = Tensor::cat(&[&rows, &batch.to_dtype(rows.dtype())?.unsqueeze(1)?], 1)?;
        }
        Ok(rows.contiguous()?)
    }
}

/// The global id of each row. They are distinct and not negative.
#[derive(Clone)]
pub(crate) enum Ids {
    /// Consecutive, from this one.
    From(i64),
    /// An i64 vector.
    List(Tensor),
}

impl Ids {
    /// The ids of some rows, as an i64 vector on the device of `like`.
    pub fn select(&self, rows: &Rows, like: &Tensor) -> Result<Tensor> {
        match (self, rows) {
            (Self::List(ids), _) => rows.select(ids, 0),
            _ if rows.len() == 0 => zeros(0, DType::I64, like.device()),
            (&Self::From(first), Rows::Range(rows)) => Ok(Tensor::arange(
                first + rows.start as i64,
                first + rows.end as i64,
                like.device(),
            )?),
            (&Self::From(first), Rows::List(rows)) => {
                Ok(rows.broadcast_add(&Tensor::new(first, like.device())?)?)
            }
        }
    }
}

/// Points or queries.
#[derive(Clone)]
pub(crate) struct Cloud {
    /// `[n, columns]`, from [`Space::rows`].
    pub rows: Tensor,
    pub ids: Ids,
    /// The rows whose values are all finite, as u32, each once, and with near ones together.
    pub order: Tensor,
}

impl Cloud {
    pub fn new(space: &Space, rows: Tensor, ids: Ids) -> Result<Self> {
        let len = rows.dim(0)?;
        if len >= NONE as usize - LEAF {
            return Err(Error::other(format!(
                "a rank can search at most 2^32 - 34 rows, not {len}: use more ranks"
            )));
        }
        let rows = rows.contiguous()?;
        let order = kernels(rows.device())?.order(space, &rows)?;
        Ok(Self { rows, ids, order })
    }

    pub fn len(&self) -> usize {
        self.rows.dims()[0]
    }

    /// The number of finite rows.
    pub fn usable(&self) -> usize {
        self.order.elem_count()
    }
}

/// A balanced binary tree over the finite rows of a cloud, in the cloud's order.
///
/// Nodes are in preorder. Of the `l` leaves under a node, the left child has `ceil(l / 2)`. Only
/// the last leaf may be short: NaN and the label `u32::MAX` fill it. An empty tree has no node.
#[derive(Clone)]
pub(crate) struct Tree {
    /// `[leaves, columns, LEAF]`.
    pub leaves: Tensor,
    /// `[leaves, LEAF]` u32: names of the points, which order as their ids do.
    pub labels: Tensor,
    /// `[nodes, columns, 2]`: the least and the greatest value under each node.
    pub boxes: Tensor,
    /// `[nodes]` u32: the least label under each node.
    pub lowest: Tensor,
    /// i64: one id, from which the labels count, or else the id of each label.
    pub names: Tensor,
}

impl Tree {
    pub fn new(space: &Space, points: &Cloud) -> Result<Self> {
        kernels(points.rows.device())?.tree(space, points)
    }

    pub fn to_tensors(&self) -> [Tensor; 5] {
        [&self.leaves, &self.labels, &self.boxes, &self.lowest, &self.names].map(Tensor::clone)
    }

    pub fn from_tensors([leaves, labels, boxes, lowest, names]: [Tensor; 5]) -> Self {
        Self { leaves, labels, boxes, lowest, names }
    }
}
