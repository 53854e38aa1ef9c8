//! Ways to give rows to ranks.
//!
//! Each makes a [`Split`](crate::Split) for the mesh axis that shards its input's rows, or else for
//! the first. The `_owners` forms give each row's part as a tensor, for any number of parts.

pub(crate) mod bisection;
mod boxes;
#[cfg(feature = "metis")]
mod metis;
mod owners;
mod quality;
mod ranges;

pub use bisection::{bisect, bisect_owners};
pub use boxes::{Bounds, boxes};
#[cfg(feature = "metis")]
pub use metis::{metis, metis_owners};
pub use owners::by_owner;
pub(crate) use owners::{check_edges, shard_rows};
pub use quality::{Quality, quality};
pub use ranges::{boundaries, ranges};
