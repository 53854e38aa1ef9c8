//! The running result of a search.

use candle_core::op::BackpropOp;
use candle_core::{Device, Storage, Tensor};

use super::kernels;
use crate::error::Result;

/// How many neighbors each list can hold.
#[derive(Clone)]
pub(crate) enum Room {
    Every(usize),
    /// An i64 vector: where each list starts, from 0, and then where the last one ends.
    Offsets(Tensor),
}

/// For each query, the nearest points so far, sorted by (squared distance, id).
///
/// Kernels change the lists in place, so these are storages, which nothing else can alias.
pub(crate) struct Lists {
    pub(super) room: Room,
    /// The room of all lists together.
    pub(super) entries: usize,
    /// u32: how much of its room each list uses.
    pub(super) lens: Storage,
    pub(super) squared: Storage,
    pub(super) ids: Storage,
}

/// Lists without their unused room, end to end.
pub(crate) struct Packed {
    /// u32.
    pub lens: Tensor,
    pub squared: Tensor,
    pub ids: Tensor,
}

impl Lists {
    /// An empty list for each row of `queries`, in its dtype and on its device.
    pub fn new(queries: &Tensor, room: Room) -> Result<Self> {
        kernels(queries.device())?.lists(queries, room)
    }

    /// For each query, the squared distance beyond which nothing can enter its list: that of its
    /// last entry if it is full, minus infinity if it has no room, and otherwise `limit`.
    pub fn bounds(&self, limit: f64) -> Result<Tensor> {
        kernels(&self.device())?.bounds(self, limit)
    }

    pub fn pack(self) -> Result<Packed> {
        kernels(&self.device())?.pack(self)
    }

    /// Merges the lists of `other` into those of `rows`, a u32 vector of distinct rows.
    pub fn merge(&mut self, rows: &Tensor, other: &Packed) -> Result<()> {
        kernels(&self.device())?.merge(self, rows, other)
    }

    /// The ids and the distances, as vectors. Unused room holds -1 and infinity.
    pub fn finish(mut self) -> Result<(Tensor, Tensor)> {
        kernels(&self.device())?.finish(&mut self)?;
        let tensor =
            |storage| Tensor::from_storage(storage, self.entries, BackpropOp::none(), false);
        Ok((tensor(self.ids), tensor(self.squared)))
    }

    fn device(&self) -> Device {
        self.ids.device()
    }
}
