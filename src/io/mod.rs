//! Files as sharded tensors: each rank reads and writes only its rows.
//!
//! ```
//! # use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::Tensor, io};
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("scan.safetensors");
//! Launcher::new().ranks(3).run(|world| {
//!     let mesh = world.mesh();
//!     let mine = Tensor::rand(0f32, 1., (100, 3), world.device())?;
//!     let scan = ShardTensor::from_local(mine, &mesh, &[Shard(0)])?;
//!     io::write_safetensors(&path, &[("points", &scan)])?;
//!
//!     let points = io::DataFile::open(&path, &mesh)?.points()?;
//!     assert_eq!(points.dims(), [300, 3]);
//!     Ok(())
//! })?;
//! # Ok::<(), shardtensor::Error>(())
//! ```
//!
//! Every rank must see the same files under the same paths. A fault that any rank finds in a file
//! is the same [`Error::File`](crate::Error::File) on all of them, and the program may go on.

mod cell_kind;
mod cells;
mod data_file;
mod edges;
mod formats;
mod options;
mod output;
mod read_ahead;
mod team;
mod triangles;
mod write;

pub use cells::Cells;
pub use data_file::DataFile;
pub use edges::Edges;
pub use options::{DecimalMark, ReadOptions};

pub(crate) use read_ahead::{ReadAhead, Requests};
pub use triangles::Triangles;
pub use write::{write_safetensors, write_vtu};
