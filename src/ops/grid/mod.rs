//! Ops on `[batch, channels, spatial dims..]` in which a row depends on its neighbors.

mod boundary;
mod conv;
mod halo;
mod norm;
mod pad;
mod pool;
mod stencil;
mod upsample;
mod window;

pub use boundary::Boundary;
pub use conv::Conv;
pub use halo::Halo;
pub use norm::{BatchNorm, GroupNorm};
pub use pad::{Pad, Roll};
pub use pool::{AvgPool, MaxPool};
pub use upsample::{UpsampleLinear, UpsampleNearest};
