//! A caller's array as a tensor, without a copy.

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use shardtensor::Error;
use shardtensor::candle::op::BackpropOp;
use shardtensor::candle::{
    CpuStorage, CudaStorage, Device, InplaceOp1, Layout, Result, Storage, Tensor, WithDType,
};

use crate::dlpack::{self, View, with_type};
use crate::gpu;

/// An array that lives for as long as this does.
pub struct Input {
    view: View,
    _capsule: Py<PyCapsule>,
}

impl FromPyObject<'_, '_> for Input {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let capsule = object.cast::<PyCapsule>()?.to_owned();
        Ok(Self { view: dlpack::view(&capsule)?, _capsule: capsule.unbind() })
    }
}

/// candle's storage can only own its memory. So a loan gives it the caller's, which the library never
/// writes to, and on drop takes that out again, of every clone of the tensor.
pub struct Loan {
    pub tensor: Tensor,
    input: Input,
}

impl Loan {
    pub fn new(input: Input, device: &Device) -> shardtensor::Result<Self> {
        let view = &input.view;
        if (view.device[0] == dlpack::CUDA) != device.is_cuda() {
            return Err(Error::invalid("arrays", "those of one call must be on one device"));
        }
        let (address, len) = (view.address, view.len());
        let tensor = if len == 0 {
            Tensor::zeros(&view.dims[..], view.dtype, device)?
        } else {
            // SAFETY: `input` keeps these aligned elements alive, and the storage never grows or frees them.
            let storage = unsafe {
                match device {
                    Device::Cpu => with_type!(view.dtype, T => {
                        let elements = Vec::from_raw_parts(address as *mut T, len, len);
                        Ok(Storage::Cpu(T::to_cpu_storage_owned(elements)))
                    })?,
                    _ => gpu::borrow(view, device)?,
                }
            };
            Tensor::from_storage(storage, &view.dims[..], BackpropOp::none(), false)
        };
        Ok(Self { tensor, input })
    }

    /// Whether the memory at `address` is lent.
    pub fn holds(&self, address: usize) -> bool {
        let view = &self.input.view;
        (view.address..view.address + view.len() * view.dtype.size_in_bytes()).contains(&address)
    }
}

struct TakeBack;

impl InplaceOp1 for TakeBack {
    fn name(&self) -> &'static str {
        "take back"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        std::mem::forget(std::mem::replace(storage, CpuStorage::U8(Vec::new())));
        Ok(())
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        gpu::take_back(storage)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.input.view.len() > 0 && self.tensor.inplace_op1(&TakeBack).is_err() {
            // It must not free what it does not own.
            std::mem::forget(self.tensor.clone());
        }
    }
}
