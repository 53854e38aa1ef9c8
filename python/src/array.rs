//! A result, for `from_dlpack` to take.

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use shardtensor::Result;
use shardtensor::candle::{DeviceLocation, Storage, Tensor};

use crate::dlpack::{self, View, with_type};
use crate::gpu;
use crate::loan::Loan;

#[pyclass(frozen)]
pub struct Array {
    tensor: Tensor,
    view: View,
}

impl Array {
    /// The consumer may write to a result, so one that lies in an input is copied.
    pub fn new(tensor: &Tensor, loans: &[Loan]) -> Result<Self> {
        let tensor = tensor.contiguous()?;
        let dtype = tensor.dtype();
        let start = match &*tensor.storage_and_layout().0 {
            Storage::Cpu(host) => {
                with_type!(dtype, T => host.as_slice::<T>().map(|all| all.as_ptr() as usize))?
            }
            storage => gpu::address(storage, dtype)?,
        };
        if loans.iter().any(|loan| loan.holds(start)) {
            return Self::new(&tensor.force_contiguous()?, &[]);
        }
        let device = match tensor.device().location() {
            DeviceLocation::Cuda { gpu_id } => [dlpack::CUDA, gpu_id as i32],
            _ => [dlpack::CPU, 0],
        };
        let address = start + tensor.layout().start_offset() * dtype.size_in_bytes();
        Ok(Self { view: View { address, device, dtype, dims: tensor.dims().to_vec() }, tensor })
    }
}

/// A result that a consumer holds, and uses on its own stream.
struct Consumed {
    tensor: Tensor,
    stream: Option<isize>,
}

impl Drop for Consumed {
    fn drop(&mut self) {
        // The memory is freed in the order of our stream.
        if self.tensor.device().is_cuda() && gpu::follow(self.tensor.device(), self.stream).is_err()
        {
            std::mem::forget(self.tensor.clone());
        }
    }
}

#[pymethods]
impl Array {
    /// A call has waited for its kernels, so the consumer's stream need not.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        if copy == Some(true) || dl_device.is_some_and(|other| other != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err("a result is exported where it is, without a copy"));
        }
        let owner = Box::new(Consumed { tensor: self.tensor.clone(), stream });
        dlpack::export(py, &self.view, owner, max_version.is_some_and(|version| version.0 >= 1))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        self.view.device.into()
    }
}
