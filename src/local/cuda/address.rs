//! Where tensors lie on their GPU.

use candle_core::Tensor;

use crate::error::{Error, Result};

/// Where a contiguous tensor lies on its GPU.
pub(crate) fn address(tensor: &Tensor) -> Result<u64> {
    match tensor.is_contiguous() || tensor.elem_count() == 0 {
        true => origin(tensor),
        false => Err(Error::other("expected a contiguous tensor")),
    }
}

/// Where the first element of a tensor of any strides lies on its GPU.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn origin(tensor: &Tensor) -> Result<u64> {
    #[cfg(feature = "cuda")]
    if let (storage, layout) = tensor.storage_and_layout()
        && let candle_core::Storage::Cuda(storage) = &*storage
    {
        use candle_core::cuda::CudaStorageSlice;
        use candle_core::cuda::cudarc::driver::DevicePtr;

        macro_rules! pointer {
        ($($variant:ident)+) => {
            match &storage.slice {
                $(CudaStorageSlice::$variant(slice) => slice.device_ptr(slice.stream()).0,)+
            }
        };
    }
        let base = pointer!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0);
        return Ok(base + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64);
    }
    Err(Error::other("expected a tensor on a GPU"))
}
