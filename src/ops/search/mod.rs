//! Exact neighbor search: [`ShardTensor::knn`](crate::ShardTensor::knn),
//! [`ShardTensor::radius`](crate::ShardTensor::radius), and a [`SearchIndex`] for many calls.
//!
//! Neighbors are ordered by (squared distance, index), and every method, split and device gives
//! the same bits.

mod call;
mod engine;
mod exchange;
mod goal;
mod gradient;
mod index;
mod knn;
mod method;
mod options;
mod radius;
mod ring;
mod routed;

pub use index::SearchIndex;
pub use knn::{Knn, Neighbors};
pub use method::Method;
pub use options::SearchOptions;
pub use radius::{Radius, RaggedNeighbors};
