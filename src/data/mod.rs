//! Training on many samples. Each [replica](crate::World::replicas) splits its own sample over its
//! ranks, and the same batches give the same losses on any number of replicas and ranks.
//!
//! ```
//! use shardtensor::data::{Dataset, Loader};
//! use shardtensor::nn::{AdamW, Linear, Module, Optimizer, Weights, loss};
//! use shardtensor::{Launcher, Placement::Shard, ShardTensor};
//!
//! Launcher::new().ranks(4).run(|world| {
//!     let mesh = world.replicas(2)?;
//!     let clouds = Dataset::from_fn(10, &mesh, |index, mesh| {
//!         ShardTensor::randn(0f32, 1., (100 + index, 3), mesh, &[Shard(0)])
//!     });
//!     let weights = Weights::seeded(0, &mesh);
//!     let model = Linear::new(3, 3, &weights)?;
//!     let mut optimizer = AdamW::new(weights.params(), 1e-2);
//!     let mut loader = Loader::new(clouds, 4)?;
//!     for _ in 0..5 {
//!         let batch = loader.backward(&weights.params(), |x| loss::mse(&model.forward(&x)?, &x))?;
//!         optimizer.step(&batch.gradients)?;
//!     }
//!     Ok(())
//! })?;
//! # Ok::<(), shardtensor::Error>(())
//! ```

mod dataset;
mod failure;
#[cfg(feature = "formats")]
mod files;
mod loader;
mod order;
mod passes;
mod step;

pub use dataset::{Dataset, Part};
pub use loader::{Batch, Loader};
pub use passes::Statistics;
