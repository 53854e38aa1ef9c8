//! Exact neighbor search on one device.
//!
//! A [`Cloud`] holds points or queries. A [`Tree`] indexes a cloud as a few flat tensors, which can
//! be sent to another rank and used as they arrive. [`Lists`] hold the nearest points so far, ordered
//! by (squared distance, global id), and each search merges one more tree into them. For kNN every
//! list holds k. A radius search first counts, and then gives each list the capacity it needs.
//!
//! Every device gives the same bits.

mod cells;
mod chunks;
mod cloud;
mod costs;
mod cpu;
mod lists;
mod probe;
mod pulls;
mod regions;
mod space;
#[cfg(test)]
mod tests;
mod tree;

pub(crate) use cells::{Cells, Cut, key};
pub(crate) use cloud::{Cloud, Ids};
pub(crate) use costs::Costs;
pub(crate) use lists::{Capacity, Lists, Packed};
pub(crate) use probe::{DeductSelf, Probe};
pub(crate) use pulls::Pulls;
pub(crate) use regions::Regions;
pub(crate) use space::Space;
pub(crate) use tree::Tree;

/// The points in a leaf of a tree.
pub(crate) const LEAF: usize = 32;
/// The label of no point.
const NONE: u32 = u32::MAX;
/// The dtypes that a search computes in.
const REALS: [candle_core::DType; 2] = [candle_core::DType::F32, candle_core::DType::F64];
