//! The built-in ops. Programs call them as methods of [`ShardTensor`](crate::ShardTensor); the
//! types here are for [registering](crate::register) handlers of your own for them.

mod arrange;
mod assign;
mod attention;
mod binary;
mod compare;
mod cross;
mod cumsum;
mod curvature;
mod dropout;
mod einsum;
mod fft;
mod generate;
pub(crate) mod geometry;
mod grid;
mod index;
pub(crate) mod indexer;
mod lines;
mod mask;
mod matmul;
mod neighborhood;
mod norm;
pub(crate) mod operand;
mod operators;
pub(crate) mod optimizer;
mod overrides;
mod placement;
mod reduce;
mod reshape;
pub(crate) mod search;
mod slice;
mod softmax;
mod sort;
mod standardize;
mod unary;
mod view;

pub use arrange::Flip;
pub use assign::SliceAssign;
pub use attention::{Attention, AttentionOptions, MaskedAttention};
pub use binary::*;
pub use compare::{Cmp, WhereCond};
pub use cross::Cross;
pub use cumsum::Cumsum;
pub use dropout::DropElements;
pub use einsum::Contract;
pub use fft::Fft;
pub use generate::Generate;
pub use grid::{
    AvgPool, BatchNorm, Conv, ConvWeightGradient, GridSample, GridSlope, GridSplat, GroupNorm,
    MaxPool, Pad, Roll, UpsampleLinear, UpsampleNearest,
};
pub use index::*;
pub use indexer::Indexer;
pub use mask::Nonzero;
pub use matmul::{Linear, Matmul, WeightGradient};
pub use neighborhood::NeighborhoodAttention;
pub use norm::{LayerNorm, LayerNormAdd, LayerNormBackward};
pub use operand::Operand;
pub use optimizer::{OptimizerStep, Scale, SumOfSquares};
pub use reduce::{ArgExtreme, Extreme, Over, Sum};
pub use reshape::Reshape;
pub use slice::{Cat, Narrow};
pub use softmax::{Softmax, SoftmaxBackward};
pub use sort::Sort;
pub use unary::*;
pub use view::{BroadcastAs, Permute};
