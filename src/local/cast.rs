//! Changes the dtype of a tensor.

use candle_core::{DType, Tensor};
use half::{bf16, f16};

use super::check::{check, numbers};
use super::cuda::{Gpu, typed};
use super::device::zeros;
use super::elementwise::map;
use super::floats::{Floats, append};
use super::kernel::{Kernel, movable};
use super::memory::check_allocation;
use super::number::accumulator;
use super::real::vectorized;
use super::stored::Stored;
use crate::error::Result;

/// candle's `to_dtype`, with the CPU's result on any device.
pub(crate) fn cast(tensor: &Tensor, to: DType) -> Result<Tensor> {
    match tensor.elem_count() {
        _ if tensor.dtype() == to => Ok(tensor.clone()),
        0 => zeros(tensor.shape(), to, tensor.device()),
        _ => Cast { x: tensor.clone(), to }.run(tensor.device()),
    }
}

/// A tensor in the dtype in which it is summed.
pub(crate) fn widen(tensor: &Tensor) -> Result<Tensor> {
    cast(tensor, accumulator(tensor.dtype()))
}

struct Cast {
    x: Tensor,
    to: DType,
}
movable!(Cast { x });

impl Kernel for Cast {
    const NAME: &str = "cast";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let x = [&self.x];
        match (self.x.dtype(), self.to) {
            (DType::F32, DType::BF16) => map(x, &|[x], y| append::<bf16>(x, y)),
            (DType::F32, DType::F16) => map(x, &|[x], y| append::<f16>(x, y)),
            (DType::BF16, DType::F32) => map(x, &|[x], y| _ = vectorized!(y.map(x, bf16::widen))),
            (DType::F16, DType::F32) => {
                map::<_, f32, 1>(x, &|[x], y| Floats::F16(x).read(0, 1, y.zeros()))
            }
            (from, to) => {
                check_allocation(self.x.elem_count().saturating_mul(to.size_in_bytes()))?;
                let through =
                    if (from, to) == (DType::F8E4M3, DType::F64) { DType::F32 } else { to };
                Ok(self.x.to_dtype(through)?.to_dtype(to)?)
            }
        }
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        // SAFETY: the fields of `convert` in `kernels/cast.cu`.
        unsafe {
            gpu.map(&typed(&typed("convert", self.x.dtype()), self.to), &[], [&self.x], self.to)
        }
    }
}

check!(Cast, |trial| {
    let dtypes = numbers().chain([DType::F8E4M3]);
    for from in dtypes.clone() {
        let inputs = [trial.special(&[131], from)?, trial.random(&[7, 5], from)?.t()?];
        for (to, x) in dtypes.clone().flat_map(|to| inputs.iter().map(move |x| (to, x))) {
            trial.exact(format_args!("from {}", from.as_str()), &cast(x, to)?)?;
        }
    }
    Ok(())
});
