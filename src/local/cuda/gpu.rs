//! Finds and describes GPUs.

use std::sync::Arc;

use candle_core::Device;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream, DriverError, sys};

use crate::error::{Error, Result};

/// The visible GPUs are dealt to the ranks of a machine in turn.
pub(crate) fn open(slot: usize) -> Result<Device> {
    let cause = match CudaContext::device_count() {
        // candle's default is a stream for each thread, but tensors move between threads.
        Ok(count @ 1..) => return Ok(Device::new_cuda_with_stream(slot % count as usize)?),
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
    let mut version = 0;
    // SAFETY: the output is a local.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(fault)?;
    Ok(format!("CUDA {}.{}", version / 1000, version % 1000 / 10))
}

pub(crate) fn fault(error: DriverError) -> Error {
    Error::other(format!("CUDA: {:?}", error.0))
}
