//! In place of the crate `candle-nn`. What holds no tensor is candle's own.

pub mod activation;
pub mod batch_norm;
pub mod conv;
pub mod embedding;
pub mod func;
pub mod group_norm;
pub mod kv_cache;
pub mod layer_norm;
pub mod linear;
pub mod loss;
pub mod ops;
pub mod rotary_emb;
pub mod sequential;
pub mod var_builder;

pub use activation::*;
pub use batch_norm::*;
pub use candle_nn::{Init, init};
pub use conv::*;
pub use embedding::*;
pub use func::*;
pub use group_norm::*;
pub use layer_norm::*;
pub use linear::*;
pub use ops::Dropout;
pub use sequential::*;
pub use var_builder::VarBuilder;

pub use super::candle::{Module, ModuleT};
