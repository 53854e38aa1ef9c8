//! Kernels for NVIDIA GPUs.

mod gpu;

pub(crate) use gpu::open;
