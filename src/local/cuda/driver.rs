//! Finds, opens and describes GPUs.

use std::sync::Arc;

use candle_core::cuda::cudarc::cublas::sys as blas;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream, sys};
use candle_core::{CudaDevice, Device};

use super::fault::fault;
use super::modules;
use crate::error::{Error, Result};

/// The ranks of a machine get the visible GPUs in turn.
pub(crate) fn open(slot: usize) -> Result<Device> {
    let cause = match CudaContext::device_count() {
        Ok(count @ 1..) => return prepare(slot % count as usize),
        Ok(_) => "the driver lists none".to_owned(),
        Err(error) => format!("{:?}", error.0),
    };
    let visible =
        std::env::var("CUDA_VISIBLE_DEVICES").map_or("unset".into(), |v| format!("{v:?}"));
    Err(Error::other(format!(
        "no GPU can be used ({cause}): check `nvidia-smi` and CUDA_VISIBLE_DEVICES, which is \
         {visible}, or choose the device cpu"
    )))
}

fn prepare(ordinal: usize) -> Result<Device> {
    let (driver, toolkit) = (driver_version()?, sys::CUDA_VERSION);
    if driver / 1000 < toolkit / 1000 {
        return Err(Error::other(modules::old_driver(driver)));
    }
    // candle's default is a stream for each thread, but tensors move between threads.
    let device = Device::new_cuda_with_stream(ordinal)?;
    let (stream, cuda) = (stream(&device)?, device.as_cuda_device()?);
    // SAFETY: cudarc would record events for every buffer, to order the streams that use it.
    // `comm::nccl` orders NCCL's streams itself, and `copy::to_device` waits for other devices'.
    unsafe { cuda.disable_event_tracking() };
    keep_sums_wide(cuda)?;

    // Loading later could wait for a running transfer, which waits for a peer.
    modules::load(stream.context(), driver)?;
    if let Some(pool) = pool(&stream)? {
        // By default every wait gives the freed memory back, and the next step maps it again.
        let (threshold, mut all) =
            (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: the attribute is a 64-bit number.
        let status = unsafe { sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut all).cast()) };
        status.result().map_err(fault)?;
    }
    Ok(device)
}

/// Keeps the partial sums of 16-bit products in f32, also when their inner dim is split.
fn keep_sums_wide(device: &CudaDevice) -> Result<()> {
    let mode = blas::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    // SAFETY: the handle lives as long as the device.
    unsafe { blas::cublasSetMathMode(*device.cublas_handle().handle(), mode) }
        .result()
        .map_err(|error| Error::other(format!("cuBLAS: {:?}", error.0)))
}

/// Where candle allocates, if the GPU has pools.
fn pool(stream: &CudaStream) -> Result<Option<sys::CUmemoryPool>> {
    let (context, mut pool) = (stream.context(), std::ptr::null_mut());
    let supported = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    if context.attribute(supported).map_err(fault)? == 0 {
        return Ok(None);
    }
    // SAFETY: the output is a local.
    unsafe { sys::cuDeviceGetMemPool(&mut pool, context.cu_device()) }.result().map_err(fault)?;
    Ok(Some(pool))
}

/// Waits for the stream, and gives what has been freed back to the driver.
pub(super) fn release_pool(stream: &CudaStream) -> Result<()> {
    stream.synchronize().map_err(fault)?;
    // SAFETY: the pool is the device's own, and memory in use stays.
    let trim = |pool| unsafe { sys::cuMemPoolTrimTo(pool, 0) }.result().map_err(fault);
    pool(stream)?.map_or(Ok(()), trim)
}

/// The stream on which a device allocates, computes and frees.
pub(crate) fn stream(device: &Device) -> Result<Arc<CudaStream>> {
    Ok(device.as_cuda_device()?.cuda_stream())
}

/// The same for all who use one GPU, whatever number it has for them.
pub(crate) fn identity(device: &Device) -> Result<String> {
    let uuid = stream(device)?.context().uuid().map_err(fault)?;
    Ok(uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

pub(crate) fn describe(device: &Device) -> Result<String> {
    let context = stream(device)?.context().clone();
    let (name, bytes) = (context.name().map_err(fault)?, context.total_mem().map_err(fault)?);
    Ok(format!("cuda:{} ({name}, {} GiB)", context.ordinal(), bytes >> 30))
}

/// The version of CUDA that the driver supports.
pub(crate) fn driver() -> Result<String> {
    Ok(modules::cuda_name(driver_version()?))
}

fn driver_version() -> Result<u32> {
    let mut version = 0;
    // SAFETY: the output is a local.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(fault)?;
    Ok(version as u32)
}
