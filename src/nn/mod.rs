//! Layers, losses and optimizers, under PyTorch's names and with its weight layouts.
//!
//! ```
//! use shardtensor::nn::{AdamW, Mlp, Module, Optimizer, Weights, loss};
//! use shardtensor::{Launcher, Placement::Shard, ShardTensor};
//!
//! Launcher::new().ranks(3).run(|world| {
//!     let mesh = world.mesh();
//!     let x = ShardTensor::rand(-1f32, 1., (100, 2), &mesh, &[Shard(0)])?;
//!     let y = x.sqr()?.sum_keepdim(1)?;
//!     let weights = Weights::seeded(7, &mesh);
//!     let model = Mlp::new(&[2, 32, 1], &weights)?;
//!     let mut optimizer = AdamW::new(weights.params(), 0.02);
//!     for _ in 0..100 {
//!         optimizer.backward_step(&loss::mse(&model.forward(&x)?, &y)?)?;
//!     }
//!     assert!(loss::mse(&model.forward(&x)?, &y)?.to_scalar::<f32>()? < 0.01);
//!     Ok(())
//! })?;
//! # Ok::<(), shardtensor::Error>(())
//! ```

mod activation;
mod attention;
mod batches;
mod bridge;
mod clip;
mod conv;
mod functional;
mod gradients;
mod graph_layers;
mod grid_norm;
mod layers;
pub mod loss;
mod loss_scaler;
mod matching;
mod mesh_graph_net;
mod module;
mod optimizer;
mod param;
mod schedule;
mod sharded_state;
mod slot;
mod spectral;
mod weights;

pub use activation::Activation;
pub use attention::SelfAttention;
pub use bridge::CandleOptimizer;
pub use clip::{clip_grad_norm, clip_grad_norm_across};
pub use conv::{Conv, Conv1d, Conv2d, Conv3d, ConvOptions};
pub(crate) use functional::Pairs;
pub use graph_layers::{GatConv, GcnConv, SageConv};
pub(crate) use grid_norm::Running;
pub use grid_norm::{BatchNorm, GroupNorm};
pub use layers::{Dropout, Embedding, LayerNorm, Linear, Mlp, RmsNorm};
pub use loss_scaler::LossScaler;
pub use matching::Matches;
pub use mesh_graph_net::{MeshGraphBlock, MeshGraphNet};
pub use module::{Module, Sequential};
pub use optimizer::{AdamW, Optimizer, Sgd};
pub use param::Param;
pub(crate) use param::{Blend, distinct};
pub use schedule::Schedule;
pub use spectral::SpectralConv;
pub use weights::{Init, Weights};
