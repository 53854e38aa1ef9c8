//! NVIDIA GPUs, as kernels see them.

// Without the feature a `Gpu` cannot exist, so nothing reads what would be passed to one.
#![cfg_attr(not(feature = "cuda"), expect(dead_code))]

mod address;
mod arguments;
mod batch;
mod choices;
mod convolution;
mod gemm;
mod map;

pub(crate) use address::{address, origin};
pub(crate) use arguments::{Argument, Grid, THREADS, Team, WARPS, fields, sized, typed};
pub(crate) use batch::Batch;
pub(crate) use choices::Choices;
pub(crate) use convolution::{Convolution, Pass};
pub(crate) use gemm::{Gemm, Matrices};

cfg_select! {
    feature = "cuda" => {
        mod chosen;
        mod cublas;
        mod cudnn;
        mod cufft;
        mod driver;
        mod fault;
        #[cfg_attr(not(feature = "nccl"), expect(dead_code))]
        mod gate;
        mod gpu;
        mod kept;
        mod library;
        mod modules;
        mod nvrtc;

        pub(crate) use driver::{describe, driver, identity, open};
        pub(crate) use fault::fault;
        pub(crate) use gpu::Gpu;
        #[cfg(feature = "nccl")]
        pub(crate) use self::{driver::stream, gate::{Gate, guard_downloads}, gpu::uninit};
    }
    _ => {
        mod absent;

        pub(crate) use absent::{Gpu, open};
    }
}
