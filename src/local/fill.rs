//! Tensors of one value.

use candle_core::{DType, Device, Shape, Tensor, WithDType};

use super::cast::cast;
use super::check::check;
use super::copy::{SIZES, compact};
use super::cuda::{Gpu, Grid, sized};
use super::host::{with_bytes, with_number};
use super::kernel::{Kernel, movable};
use super::number::Number;
use crate::error::Result;
use crate::sharding::ReduceOp;

/// A number everywhere, converted to `dtype`.
pub(crate) fn full(
    value: impl WithDType,
    shape: impl Into<Shape>,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    Fill { value: cast(&Tensor::new(value, &Device::Cpu)?, dtype)?, shape: shape.into() }
        .run(device)
}

/// One number in the shape and dtype of a tensor, without memory for each element.
pub(crate) fn repeated(value: impl WithDType, like: &Tensor) -> Result<Tensor> {
    Ok(full(value, (), like.dtype(), like.device())?.broadcast_as(like.shape())?)
}

struct Fill {
    /// A scalar, which stays on the host.
    value: Tensor,
    shape: Shape,
}
movable!(Fill {});

impl Kernel for Fill {
    const NAME: &str = "fill";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        compact(&self.value.broadcast_as(self.shape)?)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (dtype, len, mut word) = (self.value.dtype(), self.shape.elem_count(), [0; 8]);
        with_bytes(&self.value, |bytes| word[..bytes.len()].copy_from_slice(bytes))?;
        let (output, word) = (gpu.uninit(self.shape, dtype)?, u64::from_le_bytes(word));
        // SAFETY: the fields of `fill` in `kernels/copy.cu`.
        unsafe {
            gpu.launch(&sized("fill", dtype), Grid::packets(1, len), &[&output, &len, &word])
        }?;
        Ok(output)
    }
}

check!(Fill, |trial| {
    for (dtype, len) in SIZES.into_iter().flat_map(|dtype| [0, 1, 515].map(|len| (dtype, len))) {
        trial.exact("77", &full(77i64, len, dtype, trial.device())?)?;
    }
    Ok(())
});

/// The value that changes nothing under `op`.
pub(crate) fn neutral<T: Number>(op: ReduceOp) -> T {
    match op {
        ReduceOp::Sum => T::zero(),
        ReduceOp::Product => T::one(),
        ReduceOp::Min => T::GREATEST,
        ReduceOp::Max => T::LEAST,
    }
}

/// A tensor of the neutral value of `op`.
pub(crate) fn identity(
    op: ReduceOp,
    shape: &Shape,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    with_number!(dtype, T => full(neutral::<T>(op), shape, dtype, device),
        else full(neutral::<f32>(op), shape, dtype, device))
}
