//! What a kernel is, and the one place that chooses a device.

use std::sync::LazyLock;

use candle_core::{Device, Tensor};

use super::cuda::Gpu;
use super::device::zeros;
use crate::error::Result;

/// Names the kernels that run on the host whatever the device, with commas between them, or `all`.
pub(crate) const HOST_KERNELS: &str = "SHARDTENSOR_HOST_KERNELS";

/// A computation on plain tensors of one device. The value holds its arguments.
///
/// The CPU's form is the reference, and a [`check!`](super::check::check) compares the two.
pub(crate) trait Kernel: Movable + Sized {
    /// What `doctor` and [`HOST_KERNELS`] call it.
    const NAME: &str;
    type Output: Movable;

    fn cpu(self) -> Result<Self::Output>;

    /// Enqueues the work on the GPU's stream.
    fn cuda(self, gpu: &Gpu) -> Result<Self::Output>;

    /// `device` holds the arguments, and gets the output.
    fn run(mut self, device: &Device) -> Result<Self::Output> {
        match Gpu::of(device) {
            None => self.cpu(),
            Some(_) if runs_on_host(Self::NAME) => {
                self.move_to(&Device::Cpu)?;
                let mut output = self.cpu()?;
                output.move_to(device)?;
                Ok(output)
            }
            Some(gpu) => self.cuda(&gpu),
        }
    }
}

pub(crate) fn runs_on_host(kernel: &str) -> bool {
    host_kernels().iter().any(|name| name == kernel || name == "all")
}

/// The names in [`HOST_KERNELS`].
pub(crate) fn host_kernels() -> &'static [String] {
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
        let text = std::env::var_os(HOST_KERNELS).unwrap_or_default();
        let text = text.to_string_lossy().to_ascii_lowercase();
        text.replace(',', " ").split_whitespace().map(str::to_owned).collect()
    });
    &NAMES
}

/// Something that holds tensors.
pub(crate) trait Movable {
    /// Replaces each by a copy on `device`. It runs no kernel.
    fn move_to(&mut self, device: &Device) -> Result<()>;
}

/// Implements [`Movable`], given the fields that hold tensors.
macro_rules! movable {
    ($type:ty { $($field:tt),* }) => {
        impl $crate::local::kernel::Movable for $type {
            fn move_to(&mut self, _device: &candle_core::Device) -> $crate::Result<()> {
                $($crate::local::kernel::Movable::move_to(&mut self.$field, _device)?;)*
                Ok(())
            }
        }
    };
}
pub(crate) use movable;

movable!(() {});
movable!(usize {});
movable!(u64 {});
movable!(f64 {});

impl Movable for Tensor {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        *self = match self.elem_count() {
            0 => zeros(self.shape(), self.dtype(), device)?,
            _ => self.to_device(device)?,
        };
        Ok(())
    }
}

impl<T: Movable> Movable for &mut T {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        T::move_to(self, device)
    }
}

impl<T: Movable> Movable for Option<T> {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        self.iter_mut().try_for_each(|item| item.move_to(device))
    }
}

impl<T: Movable> Movable for Vec<T> {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        self.iter_mut().try_for_each(|item| item.move_to(device))
    }
}

impl<T: Movable, const N: usize> Movable for [T; N] {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        self.iter_mut().try_for_each(|item| item.move_to(device))
    }
}

impl<A: Movable, B: Movable> Movable for (A, B) {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        self.0.move_to(device)?;
        self.1.move_to(device)
    }
}
