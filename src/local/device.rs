//! The kinds of device, and which one a rank gets.

use std::fmt;
use std::str::FromStr;

use candle_core::{DType, Device, Shape, Tensor};
use serde::{Deserialize, Serialize};

use super::cuda::{Choices, Gpu};
use super::host::Buffer;
use super::memory::host_memory;
use crate::error::{Error, Result};

/// What the ranks of a job compute on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The cores of each rank's machine.
    #[default]
    Cpu,
    /// NVIDIA GPUs. It needs the `cuda` feature.
    Cuda,
}

impl DeviceKind {
    /// The device of the rank that is number `slot` on its machine.
    pub(crate) fn open(self, slot: usize, choices: Choices) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::Cpu),
            Self::Cuda => super::cuda::open(slot)
                .inspect(|device| Gpu::of(device).iter().for_each(|gpu| gpu.begin(choices))),
        }
    }
}

impl FromStr for DeviceKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda),
            _ => Err(Error::other(format!(
                "a device is cpu or cuda, not {name:?} (CUDA_VISIBLE_DEVICES chooses among GPUs)"
            ))),
        }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        })
    }
}

/// Zeros of any dtype that holds whole bytes.
pub(crate) fn zeros(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    match Gpu::of(device) {
        None => Ok(Buffer::new(shape, dtype)?.into_tensor()),
        Some(gpu) => gpu.zeros(shape, dtype),
    }
}

/// Fails if candle's own kernels cannot take a tensor. On a GPU they count its elements, rounded up
/// to whole blocks, in 32 bits, and would loop for ever.
pub(crate) fn check_for_candle(op: &'static str, tensor: &Tensor) -> Result<()> {
    let fits = u32::try_from(tensor.elem_count().next_multiple_of(1024)).is_ok();
    if fits || Gpu::of(tensor.device()).is_none() {
        return Ok(());
    }
    let dims = tensor.dims();
    Err(Error::data(op, format!("candle's GPU kernels take under 2^32 elements, not {dims:?}")))
}

/// A name for the memory of a device, which ranks that share it have in common, and how many of its
/// bytes are free. `None` if the system does not tell.
pub(crate) fn free_memory(device: &Device) -> Result<Option<(String, usize)>> {
    match Gpu::of(device) {
        None => Ok(free_host_memory()),
        Some(gpu) => gpu.free_memory().map(Some),
    }
}

/// A name for this machine, and the bytes that Linux could still give.
fn free_host_memory() -> Option<(String, usize)> {
    let name = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some((name, host_memory(&["MemAvailable:"])?))
}
