//! Ops on `[batch, channels, spatial dims..]` in which a row depends on its neighbors.

mod conv;
mod norm;
mod pad;
mod pool;
mod resample;
mod sample;
mod upsample;

pub use conv::{Conv, ConvWeightGradient};
pub use norm::{BatchNorm, GroupNorm};
pub use pad::{Pad, Roll};
pub use pool::{AvgPool, MaxPool};
pub use sample::{GridSample, GridSlope, GridSplat};
pub use upsample::{UpsampleLinear, UpsampleNearest};
