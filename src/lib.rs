//! Tensors too big for one device.
//!
//! A [`ShardTensor`] is one global tensor whose elements are spread over the ranks of a [`Mesh`].
//! Programs treat it as if it were whole, and get the one-device answer on any number of ranks and
//! any split, or a clear error. [`launch`] runs the ranks as threads, or as the processes of
//! `mpirun`.

pub mod comm;
pub mod dispatch;
mod error;
mod fingerprint;
#[cfg(feature = "formats")]
pub mod io;
mod local;
mod ops;
pub mod partition;
mod sharding;
mod tensor;
mod world;

pub use candle_core as candle;
pub use error::{Error, Result};
#[doc(hidden)]
pub use inventory as __inventory;
pub use local::device::DeviceKind;
pub use ops::search;
pub use sharding::{Placement, ReduceOp, Sharding, Split};
pub use tensor::{Route, ShardTensor, Spec};
pub use world::{Launcher, Mesh, World, exit_code, launch};
