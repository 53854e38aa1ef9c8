//! Neighbor search: its ops, and the ring and routed methods that run them.

mod engine;
mod exchange;
mod goal;
mod gradient;
mod handlers;
mod index;
mod interpolate;
mod knn;
mod method;
mod options;
mod radius;
mod ring;
mod routed;

pub use index::SearchIndex;
pub use interpolate::KnnInterpolate;
pub use knn::{Knn, Neighbors};
pub use method::Method;
pub use options::SearchOptions;
pub use radius::{Radius, RaggedNeighbors};
