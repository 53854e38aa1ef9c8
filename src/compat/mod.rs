//! candle's API on sharded tensors. After this line, a model file that was written for candle runs
//! on any ranks:
//!
//! ```
//! use shardtensor::compat::{candle, candle_nn};
//! ```
//!
//! Each item has the signature and the meaning of candle's, and forwards to a
//! [`ShardTensor`](crate::ShardTensor) op, so it communicates as that does. A `ShardTensor`, a
//! [`Mesh`](crate::Mesh) and [`Weights`](crate::nn::Weights) convert into [`candle::Tensor`],
//! [`candle::Device`] and [`candle_nn::VarBuilder`] by `into()`, and the tensor converts back.

// candle's documentation is that of these items.
#![allow(missing_docs)]

pub mod candle;
pub mod candle_nn;
