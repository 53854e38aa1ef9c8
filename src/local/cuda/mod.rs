//! Launches the kernels of `kernels/` on NVIDIA GPUs.

pub(super) mod fft;
mod gpu;
mod launch;
pub(super) mod rows;
pub(super) mod segments;
mod sort;

pub(crate) use gpu::{describe, driver, fault, identity, open, stream};
pub(super) use launch::{Argument, Grid, WARPS, launch, typed};
pub(crate) use launch::{address, uninit};
pub(super) use sort::sort_runs;
