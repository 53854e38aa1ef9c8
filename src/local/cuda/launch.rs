//! Starts a kernel on a device's stream.
//!
//! Candle allocates and frees in the order of that stream, so a tensor may be dropped as soon as
//! the last kernel that uses it has been started.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut, without_provenance_mut};

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{DevicePtr, sys};
use candle_core::{DType, Device, Shape, Storage, Tensor};

use super::gpu::{fault, stream};
use crate::error::{Error, Result};
use crate::sharding::ReduceOp;

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));

/// The warps of every block, as in `kernels/common.cuh`.
pub(crate) const WARPS: usize = 4;
const THREADS: usize = 32 * WARPS;
const MOST_BLOCKS: usize = i32::MAX as usize;

/// How much of a GPU a kernel gets. Kernels check for the surplus of the last block.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: usize,
    /// The bytes of `extern __shared__` memory.
    pub shared: usize,
}

impl Grid {
    pub fn threads(threads: usize) -> Self {
        Self { blocks: threads.div_ceil(THREADS), shared: 0 }
    }

    pub fn warps(warps: usize) -> Self {
        Self { blocks: warps.div_ceil(WARPS), shared: 0 }
    }
}

/// One or more fields of a kernel's struct.
pub(crate) trait Argument {
    fn push(&self, words: &mut Vec<u64>) -> Result<()>;
}

macro_rules! words {
    ($($type:ty: $word:expr),+ $(,)?) => {$(
        impl Argument for $type {
            fn push(&self, words: &mut Vec<u64>) -> Result<()> {
                let word: fn(&Self) -> Result<u64> = $word;
                words.push(word(self)?);
                Ok(())
            }
        }
    )+};
}
words! {
    usize: |&value| Ok(value as u64),
    i64: |&value| Ok(value as u64),
    bool: |&value| Ok(value.into()),
    f64: |value| Ok(value.to_bits()),
    ReduceOp: |op| Ok(match op {
        ReduceOp::Sum => 0,
        ReduceOp::Product => 1,
        ReduceOp::Min => 2,
        ReduceOp::Max => 3,
    }),
    Storage: base,
    Tensor: address,
    Option<&Tensor>: |tensor| tensor.map_or(Ok(0), address),
}

impl<const N: usize> Argument for [&dyn Argument; N] {
    fn push(&self, words: &mut Vec<u64>) -> Result<()> {
        self.iter().try_for_each(|field| field.push(words))
    }
}

/// The name of a kernel's instance for a dtype.
pub(crate) fn typed(kernel: &str, dtype: DType) -> String {
    format!("{kernel}_{}", dtype.as_str())
}

/// Starts a kernel, unless the grid is empty. The arguments are the fields of its struct, in order.
pub(crate) fn launch(
    device: &Device,
    kernel: &str,
    grid: Grid,
    arguments: &[&dyn Argument],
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
    arguments.iter().try_for_each(|argument| argument.push(&mut words))?;
    let stream = stream(device)?;
    stream.context().bind_to_thread().map_err(fault)?;
    let function = device.as_cuda_device()?.get_or_load_custom_func(kernel, "shardtensor", PTX)?;
    // As one buffer with its size, which a list of pointers would not tell the driver.
    let size = size_of_val(&*words);
    let mut buffer: [*mut c_void; 5] = [
        without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize),
        words.as_mut_ptr().cast(),
        without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize),
        from_ref(&size).cast_mut().cast(),
        without_provenance_mut(sys::CU_LAUNCH_PARAM_END_AS_INT as usize),
    ];
    // SAFETY: the driver copies the buffer before it returns. That the kernel stays within its
    // arguments is up to its caller in `local`, and the emulator checks it for each.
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

/// A tensor for a kernel or a transfer to fill.
pub(crate) fn uninit(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    device.as_cuda_device()?;
    // SAFETY: on a GPU, where any bits are a valid number and Rust reads none of them in place.
    Ok(unsafe { Tensor::empty(shape, dtype, device) }?)
}

/// Where the first element of a contiguous tensor lies on its GPU.
pub(crate) fn address(tensor: &Tensor) -> Result<u64> {
    let (storage, layout) = tensor.storage_and_layout();
    if !layout.is_contiguous() && tensor.elem_count() > 0 {
        return Err(Error::other("expected a contiguous tensor"));
    }
    Ok(base(&storage)? + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

fn base(storage: &Storage) -> Result<u64> {
    let Storage::Cuda(storage) = storage else {
        return Err(Error::other("expected a tensor on a GPU"));
    };
    macro_rules! pointer {
        ($($variant:ident)+) => {
            match &storage.slice {
                $(CudaStorageSlice::$variant(slice) => slice.device_ptr(slice.stream()).0,)+
            }
        };
    }
    Ok(pointer!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0))
}
