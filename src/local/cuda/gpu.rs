//! Finds and describes GPUs.

use candle_core::Device;
use candle_core::cuda::cudarc::driver::CudaContext;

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
