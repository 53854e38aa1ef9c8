//! Graphs whose nodes and edges are spread over ranks, and message passing on them.
//!
//! Features are ordinary [`ShardTensor`](crate::ShardTensor)s with a row for each node or edge, in
//! the user's own numbering.
//!
//! ```
//! use shardtensor::graph::{Aggregation, Graph};
//! use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::Tensor};
//!
//! Launcher::new().ranks(2).run(|world| {
//!     let mesh = world.mesh();
//!     let ids = |ids: &[i64]| ShardTensor::from_full(&Tensor::new(ids, world.device())?, &mesh, &[Shard(0)]);
//!     let graph = Graph::from_edges(&ids(&[0, 1, 3])?, &ids(&[2, 2, 0])?, 4)?;
//!     let x = ShardTensor::arange(1f32, 5., &mesh, graph.sources())?;
//!     let sums = graph.propagate(&x, &x, Aggregation::Sum, |source, destination| source * destination)?;
//!     assert_eq!(sums.full_tensor()?.to_vec1::<f32>()?, [4., 0., 9., 0.]);
//!     Ok(())
//! })?;
//! # Ok::<(), shardtensor::Error>(())
//! ```

mod aggregate;
mod build;
mod gather;
mod halo;
mod softmax;
mod structure;
mod weighted;

pub use aggregate::{Aggregate, Aggregation};
pub use build::Nodes;
pub use gather::{GatherDestinations, GatherSources, JoinEnds};
pub use halo::WithHalo;
pub use softmax::EdgeSoftmax;
pub use structure::{Graph, LocalGraph};
pub use weighted::SumSources;
