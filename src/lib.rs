//! Tensors too big for one device.
//!
//! A [`ShardTensor`] is one global tensor whose elements are spread over the ranks of a [`Mesh`].
//! Programs treat it as if it were whole, and get the one-device answer on any number of ranks and
//! any split, or a clear error. [`launch`] runs the ranks as threads, or as the processes of
//! `mpirun`.

mod autograd;
pub mod checkpoint;
pub mod comm;
pub mod compat;
pub mod data;
mod disk;
pub mod dispatch;
mod error;
mod fingerprint;
pub mod graph;
#[cfg(feature = "formats")]
pub mod io;
pub mod kernel;
mod local;
pub mod nn;
pub mod ops;
pub mod partition;
pub mod rules;
mod sharding;
mod tensor;
pub mod testing;
pub mod trace;
mod world;

pub use autograd::{Gradients, grad, local_map, no_grad, recompute};
pub use candle_core as candle;
pub use candle_nn;
pub use dispatch::autocast::{Precision, autocast};
pub use error::{Error, Result};
#[doc(hidden)]
pub use inventory as __inventory;
pub use local::device::DeviceKind;
pub use rules::boundary::Boundary;
pub use rules::halo::Halo;
pub use sharding::{Placement, ReduceOp, Sharding, Split};
pub use tensor::{PendingRows, Route, RowStore, ShardTensor, Spec};
pub use world::{Job, Launcher, Mesh, World, exit_code, launch};

pub mod geometry {
    //! Signed distance to a surface, and samples of clouds and surfaces. Results have the same bits on any ranks.

    pub use crate::ops::geometry::{
        Distances, FarthestOptions, FarthestPoints, SignedDistance, Surface, SurfacePoints,
        VoxelPoints, farthest_points, signed_distance, surface_points, voxel_points,
    };
}

pub mod search {
    //! Exact neighbor search: [`ShardTensor::knn`](crate::ShardTensor::knn),
    //! [`ShardTensor::radius`](crate::ShardTensor::radius), and a [`SearchIndex`] for many calls.
    //!
    //! Neighbors are ordered by (squared distance, index), and every method, split and device gives
    //! the same bits.

    pub use crate::ops::search::{
        Knn, KnnInterpolate, Method, Neighbors, Radius, RaggedNeighbors, SearchIndex, SearchOptions,
    };
}

/// The pages whose code `cargo test` compiles and runs.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/candle-models.md")]
#[doc = include_str!("../docs/checkpoints.md")]
#[doc = include_str!("../docs/concepts.md")]
#[doc = include_str!("../docs/datasets.md")]
#[doc = include_str!("../docs/embedding.md")]
#[doc = include_str!("../docs/formats.md")]
#[doc = include_str!("../docs/geometry.md")]
#[doc = include_str!("../docs/gradients.md")]
#[doc = include_str!("../docs/grids.md")]
#[doc = include_str!("../docs/handlers.md")]
#[doc = include_str!("../docs/pipelines.md")]
#[doc = include_str!("../docs/search.md")]
#[doc = include_str!("../docs/training.md")]
#[doc = include_str!("../docs/windows.md")]
struct Manual;
