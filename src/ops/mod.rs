//! The built-in ops. Programs call them as methods of [`ShardTensor`](crate::ShardTensor); the
//! types here are for [registering](crate::register) handlers of your own for them.

mod attention;
mod binary;
mod compare;
mod cumsum;
mod fft;
mod generate;
pub(crate) mod grid;
mod index;
mod matmul;
mod norm;
mod operators;
pub(crate) mod pointwise;
mod reduce;
mod reshape;
pub(crate) mod rules;
pub mod search;
mod slice;
mod softmax;
mod unary;
mod view;

pub use attention::Attention;
pub use binary::*;
pub use compare::{Cmp, WhereCond};
pub use cumsum::Cumsum;
pub use fft::Fft;
pub use grid::{
    AvgPool, BatchNorm, Conv, GroupNorm, MaxPool, Pad, Roll, UpsampleLinear, UpsampleNearest,
};
pub use index::*;
pub use matmul::{Linear, Matmul};
pub use norm::LayerNorm;
pub use pointwise::Operand;
pub use reduce::{ArgExtreme, Extreme, Over, Sum};
pub use reshape::Reshape;
pub use slice::{Cat, Narrow};
pub use softmax::Softmax;
pub use unary::*;
pub use view::{BroadcastAs, Permute};
