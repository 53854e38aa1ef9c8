//! Saves a job's state, and loads it on any ranks and in any sharding.
//!
//! ```
//! use shardtensor::nn::{AdamW, Linear, Weights};
//! use shardtensor::{Launcher, checkpoint};
//!
//! # let folder = tempfile::tempdir()?;
//! for (ranks, expected) in [(3, None), (2, Some(10))] {
//!     Launcher::new().ranks(ranks).run(|world| {
//!         let mut weights = Weights::seeded(0, &world.mesh());
//!         let model = Linear::new(4, 2, &weights)?;
//!         let mut optimizer = AdamW::new(weights.params(), 0.01);
//!         let step = checkpoint::resume(&folder, world, &mut [&mut weights, &mut optimizer])?;
//!         assert_eq!(step, expected);
//!         checkpoint::save(&folder, world, 10, &[&weights, &optimizer])
//!     })?;
//! }
//! # Ok::<(), shardtensor::Error>(())
//! ```
//!
//! Every rank must see the same folder. A fault that any rank finds in it is the same
//! [`Error::File`](crate::Error::File) on all of them, and the program may go on.

mod blocks;
mod chunks;
mod export;
mod folder;
mod load;
mod manifest;
mod part;
mod random;
mod resume;
mod save;
mod state;

pub use load::Checkpoint;
pub use resume::resume;
pub use save::save;
pub use state::State;
pub(crate) use state::{Contents, Loaded, Stored};
