//! The memory and the streams of a GPU that other libraries use too.

use shardtensor::Launcher;
use shardtensor::candle::cuda_backend::cudarc::driver::{DevicePtr, result};
use shardtensor::candle::cuda_backend::{CudaDType, CudaStorageSlice, WrapErr};
use shardtensor::candle::{CudaStorage, DType, Device, Error, Result, Storage};

use crate::dlpack::{View, with_type};

/// CUDA's handle of the legacy default stream.
const LEGACY_STREAM: isize = 1;

pub fn choose(launcher: Launcher, ordinal: usize) -> shardtensor::Result<Launcher> {
    Ok(launcher.gpu(ordinal))
}

/// The stream that a producer must make wait for its array.
pub fn stream(device: &Device) -> Option<usize> {
    Some(device.as_cuda_device().ok()?.cuda_stream().cu_stream() as usize)
}

/// # Safety
/// The array must be on `device`, and live until the storage has been through [`take_back`].
pub unsafe fn borrow(view: &View, device: &Device) -> Result<Storage> {
    let device = device.as_cuda_device()?;
    with_type!(view.dtype, T => {
        // SAFETY: the caller promises it.
        let slice = unsafe { device.cuda_stream().upgrade_device_ptr(view.address as _, view.len()) };
        Ok(Storage::Cuda(T::wrap_cuda_slice(slice, device.clone())))
    })
}

pub fn take_back(storage: &mut CudaStorage) -> Result<()> {
    let stream = storage.device.cuda_stream();
    let nothing = CudaStorageSlice::U8(stream.null().w()?);
    macro_rules! leak {
        ($($name:ident)*) => {
            match std::mem::replace(&mut storage.slice, nothing) {
                $(CudaStorageSlice::$name(slice) => _ = slice.leak(),)*
                other => std::mem::forget(other),
            }
        };
    }
    leak!(I16 I32 I64 U8 U32 F16 F32 F64 BF16);
    Ok(())
}

pub fn address(storage: &Storage, dtype: DType) -> Result<usize> {
    let Storage::Cuda(storage) = storage else { return Err(Error::msg("not on a GPU")) };
    with_type!(dtype, T => {
        let slice = storage.as_cuda_slice::<T>()?;
        Ok(slice.device_ptr(slice.stream()).0 as usize)
    })
}

/// Makes our stream wait for all that is on a consumer's. DLPack's -1 asks for no waiting.
pub fn follow(device: &Device, theirs: Option<isize>) -> Result<()> {
    let theirs = theirs.unwrap_or(LEGACY_STREAM);
    if theirs == -1 {
        return Ok(());
    }
    let ours = device.as_cuda_device()?.cuda_stream();
    let event = ours.context().new_event(None).w()?;
    // SAFETY: the event is alive, and a consumer keeps the stream on which it holds an array.
    unsafe { result::event::record(event.cu_event(), theirs as _) }.w()?;
    ours.wait(&event).w()
}
