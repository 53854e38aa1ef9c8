//! What stands for `gpu.rs` in a wheel for the CPU, whose jobs are never on a GPU.

use shardtensor::Launcher;
use shardtensor::candle::Error::NotCompiledWithCudaSupport as Absent;
use shardtensor::candle::{CudaStorage, DType, Device, Result, Storage};

use crate::dlpack::View;

pub fn choose(_: Launcher, _: usize) -> shardtensor::Result<Launcher> {
    Err(shardtensor::Error::invalid(
        "arrays",
        "this wheel is for the CPU. For CUDA arrays, build one with the features cuda and nccl: \
         pip install ./python --config-settings build-args='--features cuda,nccl'",
    ))
}

pub fn stream(_: &Device) -> Option<usize> {
    None
}

pub unsafe fn borrow(_: &View, _: &Device) -> Result<Storage> {
    Err(Absent)
}

pub fn take_back(_: &mut CudaStorage) -> Result<()> {
    Err(Absent)
}

pub fn address(_: &Storage, _: DType) -> Result<usize> {
    Err(Absent)
}

pub fn follow(_: &Device, _: Option<isize>) -> Result<()> {
    Err(Absent)
}
