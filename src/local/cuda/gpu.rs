//! Starts kernels on a device's stream.
//!
//! Candle allocates and frees in the order of that stream, so a tensor may be dropped as soon as
//! the last kernel that uses it has been started.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut, without_provenance_mut};
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::result::memcpy_dtoh_async;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaFunction, sys};
use candle_core::{CudaDevice, DType, Device, Shape, Tensor};

use super::address::address;
use super::arguments::{Argument, Grid, THREADS};
use super::driver::identity;
use super::fault::fault;
use super::{gate, modules, nvrtc};
use crate::error::{Error, Result};
use crate::local::host::Buffer;

const MOST_BLOCKS: usize = i32::MAX as usize;
/// The bytes of shared memory that a kernel gets without asking. Every GPU allows 64 KiB.
const DEFAULT_SHARED: usize = 48 << 10;

/// What the CUDA form of a kernel runs on.
pub(crate) struct Gpu<'a> {
    device: &'a Device,
    pub(super) cuda: &'a CudaDevice,
}

impl<'a> Gpu<'a> {
    pub fn of(device: &'a Device) -> Option<Self> {
        match device {
            Device::Cuda(cuda) => Some(Self { device, cuda }),
            _ => None,
        }
    }

    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// A tensor for a kernel to fill.
    pub fn uninit(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        uninit(shape, dtype, self.device)
    }

    pub fn zeros(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        let shape = shape.into();
        match shape.elem_count() {
            0 => self.uninit(shape, dtype),
            _ => Ok(Tensor::zeros(shape, dtype, self.device)?),
        }
    }

    /// A contiguous tensor in host memory. candle would fetch all the storage of which it is a view.
    pub fn download(&self, tensor: &Tensor) -> Result<Tensor> {
        let (mut buffer, stream) =
            (Buffer::new(tensor.shape(), tensor.dtype())?, self.cuda.cuda_stream());
        if tensor.elem_count() > 0 {
            gate::pass(self.cuda)?;
            stream.context().bind_to_thread().map_err(fault)?;
            // SAFETY: both sides have the tensor's size, and the buffer outlives the wait.
            let copied = unsafe {
                memcpy_dtoh_async(buffer.bytes_mut(), address(tensor)?, stream.cu_stream())
            };
            copied.and(stream.synchronize()).map_err(fault)?;
        }
        Ok(buffer.into_tensor())
    }

    /// The GPU's compute capability, which decides what machine code it runs.
    pub fn capability(&self) -> Result<(i32, i32)> {
        self.cuda.cuda_stream().context().compute_capability().map_err(fault)
    }

    /// A name that is the same for all who use this GPU, and its free bytes. It waits for the stream.
    pub fn free_memory(&self) -> Result<(String, usize)> {
        let stream = self.cuda.cuda_stream();
        super::driver::release_pool(&stream)?;
        Ok((identity(self.device)?, stream.context().mem_get_info().map_err(fault)?.0))
    }

    /// Starts a kernel of `kernels/`, unless the grid is empty.
    ///
    /// # Safety
    /// The arguments are the fields of its struct, in order, and with them and this grid it stays
    /// within its tensors. Nobody else has those that it writes. The emulator checks each use.
    pub unsafe fn launch(
        &self,
        kernel: &str,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            self.start(kernel, grid, arguments, &|context| modules::function(context, kernel))
        }
    }

    /// The same for the kernel `entry` of a source text, which is compiled at its first launch.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch). No other text has an entry of this name.
    pub unsafe fn launch_source(
        &self,
        source: &dyn Fn() -> String,
        entry: &str,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            self.start(entry, grid, arguments, &|context| nvrtc::function(context, source, entry))
        }
    }

    unsafe fn start(
        &self,
        kernel: &str,
        grid: Grid,
        arguments: &[&dyn Argument],
        find: &dyn Fn(&Arc<CudaContext>) -> Result<&'static CudaFunction>,
    ) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        if grid.blocks > MOST_BLOCKS {
            return Err(Error::other(format!(
                "{kernel} has too much work for one GPU: use more ranks"
            )));
        }
        let mut words = Vec::new();
        arguments.iter().try_for_each(|argument| argument.write(&mut words))?;
        let stream = self.cuda.cuda_stream();
        let function = find(stream.context())?;
        stream.context().bind_to_thread().map_err(fault)?;
        if grid.shared > DEFAULT_SHARED {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(limit, grid.shared as i32).map_err(fault)?;
        }
        // As one buffer with its size, which a list of pointers would not tell the driver.
        let size = size_of_val(&*words);
        let mut buffer: [*mut c_void; 5] = [
            without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize),
            words.as_mut_ptr().cast(),
            without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize),
            from_ref(&size).cast_mut().cast(),
            without_provenance_mut(sys::CU_LAUNCH_PARAM_END_AS_INT as usize),
        ];
        // SAFETY: the driver copies the buffer before it returns. The rest is the caller's.
        let status = unsafe {
            sys::cuLaunchKernel(
                function.cu_function(),
                grid.blocks as u32,
                1,
                1,
                THREADS as u32,
                1,
                1,
                grid.shared as u32,
                stream.cu_stream(),
                null_mut(),
                buffer.as_mut_ptr(),
            )
        };
        status.result().map_err(|error| Error::other(format!("{kernel}: {}", fault(error))))
    }
}

/// A tensor for a kernel or a transfer to fill.
pub(crate) fn uninit(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    device.as_cuda_device()?;
    // SAFETY: on a GPU, where any bits are a valid number and Rust reads none of them in place.
    Ok(unsafe { Tensor::empty(shape, dtype, device) }?)
}
