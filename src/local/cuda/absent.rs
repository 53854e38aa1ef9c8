//! Stands in for a GPU in a build without CUDA, so that the file of a kernel needs no `cfg`.

use std::convert::Infallible;

use candle_core::{DType, Device, Shape, Tensor};

use super::{Argument, Choices, Convolution, Gemm, Grid};
use crate::error::{Error, Result};

/// It has no values.
pub(crate) struct Gpu<'a>(&'a Infallible);

macro_rules! methods {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {$(
        pub fn $name(&self, $(_: $argument),*) -> $result {
            match *self.0 {}
        }
    )+};
}

impl<'a> Gpu<'a> {
    pub fn of(_: &'a Device) -> Option<Self> {
        None
    }

    pub unsafe fn launch(&self, _: &str, _: Grid, _: &[&dyn Argument]) -> Result<()> {
        match *self.0 {}
    }

    pub unsafe fn launch_source(
        &self,
        _: &dyn Fn() -> String,
        _: &str,
        _: Grid,
        _: &[&dyn Argument],
    ) -> Result<()> {
        match *self.0 {}
    }

    methods! {
        device() -> &'a Device;
        uninit(impl Into<Shape>, DType) -> Result<Tensor>;
        zeros(impl Into<Shape>, DType) -> Result<Tensor>;
        download(&Tensor) -> Result<Tensor>;
        capability() -> Result<(i32, i32)>;
        free_memory() -> Result<(String, usize)>;
        gemm(&Gemm, bool) -> Result<()>;
        gemm_with_bias(&Gemm, &Tensor) -> Result<bool>;
        fft(&Tensor, bool) -> Result<()>;
        choices() -> Choices;
        choose(Choices) -> ();
        begin(Choices) -> ();
        cudnn() -> Option<usize>;
        convolve(&Convolution, bool) -> Result<bool>;
        table(Vec<i64>) -> Result<Tensor>;
    }
}

pub(crate) fn open(_slot: usize) -> Result<Device> {
    Err(Error::other(
        "this build has no CUDA: build it with `--features cuda,nccl`, or choose the device cpu",
    ))
}
