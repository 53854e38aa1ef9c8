//! Exact neighbor search on one device.
//!
//! A [`Cloud`] holds points or queries. A [`Tree`] indexes a cloud as a few flat tensors, which can
//! be sent to another rank and used as they arrive. [`Lists`] hold the nearest points so far, ordered
//! by (squared distance, global id), and each search merges one more tree into them. For kNN every
//! list has room for k. A radius search first counts, and then gives each list the room it needs.
//!
//! [`Kernels`] is the seam between devices. All of them must give the same bits.

mod cloud;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod lists;
mod regions;

use candle_core::{Device, Tensor};

pub(crate) use cloud::{Cloud, Ids, Space, Tree};
pub(crate) use lists::{Lists, Packed, Room};
pub(crate) use regions::{Region, Regions};

use crate::error::{Error, Result};

/// The points in a leaf of a tree.
pub(crate) const LEAF: usize = 32;
/// The label of no point.
const NONE: u32 = u32::MAX;

/// Queries, and what they look for.
#[derive(Clone, Copy)]
pub(crate) struct Probe<'a> {
    pub space: &'a Space,
    pub queries: &'a Cloud,
    /// The greatest squared distance of a neighbor, inclusive: `[1]` for all queries, or one each.
    pub limits: &'a Tensor,
    /// Whether a search leaves out the point that has the query's id. A count never does.
    pub exclude_self: bool,
    /// Told how many more queries are done, from any thread.
    pub progress: &'a (dyn Fn(usize) + Sync),
}

impl Probe<'_> {
    /// For each query, the number of points of `tree` within its limit, up to `most`, as i64.
    pub fn count(self, tree: &Tree, most: usize) -> Result<Tensor> {
        kernels(self.limits.device())?.count(self, tree, most)
    }

    /// Merges the nearest points of `tree` into the list of each query.
    pub fn search(self, tree: &Tree, lists: &mut Lists) -> Result<()> {
        kernels(self.limits.device())?.search(self, tree, lists)
    }
}

/// A name for the memory of a device, which ranks that share it have in common, and how many of its
/// bytes are free. `None` if the system does not tell.
pub(crate) fn free_memory(device: &Device) -> Result<Option<(String, usize)>> {
    Ok(kernels(device)?.free_memory(device))
}

/// What a device implements. Tensors are contiguous and may be empty; floats are all f32 or all f64.
trait Kernels {
    /// Brings the periodic coordinates of `[n, dim]` points into `0..=period`, as `rem_euclid` does.
    fn wrap(&self, space: &Space, points: &Tensor) -> Result<Tensor>;
    /// See [`Cloud::order`].
    fn order(&self, space: &Space, rows: &Tensor) -> Result<Tensor>;
    fn tree(&self, space: &Space, points: &Cloud) -> Result<Tree>;
    fn count(&self, probe: Probe, tree: &Tree, most: usize) -> Result<Tensor>;
    fn search(&self, probe: Probe, tree: &Tree, lists: &mut Lists) -> Result<()>;

    fn free_memory(&self, device: &Device) -> Option<(String, usize)>;
    /// Empty lists.
    fn lists(&self, queries: &Tensor, room: Room) -> Result<Lists>;
    /// See [`Lists::bounds`].
    fn bounds(&self, lists: &Lists, limit: f64) -> Result<Tensor>;
    fn pack(&self, lists: Lists) -> Result<Packed>;
    fn merge(&self, lists: &mut Lists, rows: &Tensor, other: &Packed) -> Result<()>;
    /// Fills the unused room with -1 and infinity, and takes the root of every squared distance.
    fn finish(&self, lists: &mut Lists) -> Result<()>;
}

fn kernels(device: &Device) -> Result<&'static dyn Kernels> {
    match device {
        Device::Cpu => Ok(&cpu::Cpu),
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => Ok(&cuda::Cuda),
        _ => {
            Err(Error::other(format!("neighbor search has no kernels for {:?}", device.location())))
        }
    }
}
