//! Ids as i64 vectors, to and from the host.

use candle_core::{DType, Device, Tensor};

use super::cast::cast;
use super::check::check;
use super::copy::{contiguous, to_host};
use super::cuda::{Gpu, Grid};
use super::host::{byte_len, view};
use super::kernel::{Kernel, movable};
use super::memory::{check_allocation, with_capacity};
use crate::error::Result;

/// Ids as an i64 vector.
pub(crate) fn id_tensor(ids: &[usize], device: &Device) -> Result<Tensor> {
    into_id_tensor(ids.to_vec(), device)
}

/// The same, in the memory of the list.
pub(crate) fn into_id_tensor(ids: Vec<usize>, device: &Device) -> Result<Tensor> {
    let len = ids.len();
    Ok(Tensor::from_vec(bytemuck::cast_vec::<usize, i64>(ids), len, device)?)
}

/// The elements of an integer tensor as ids. Negative ones wrap, and so are out of any range.
pub(crate) fn tensor_ids(tensor: &Tensor) -> Result<Vec<usize>> {
    let ids = contiguous(&cast(&to_host(tensor)?, DType::I64)?)?;
    check_allocation(byte_len(&ids))?;
    Ok(view::<i64>(&ids)?.iter().map(|&id| id as usize).collect())
}

/// `len` ids from `first`, in steps.
pub(crate) fn sequence(first: i64, step: i64, len: usize, device: &Device) -> Result<Tensor> {
    Sequence { first, step, len }.run(device)
}

struct Sequence {
    first: i64,
    step: i64,
    len: usize,
}
movable!(Sequence {});

impl Kernel for Sequence {
    const NAME: &str = "sequence";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let mut ids = with_capacity(self.len)?;
        ids.extend((0..self.len as i64).map(|at| self.first + at * self.step));
        Ok(Tensor::from_vec(ids, self.len, &Device::Cpu)?)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { first, step, len } = self;
        let ids = gpu.uninit(len, DType::I64)?;
        // SAFETY: the fields of `id_sequence` in `kernels/ids.cu`.
        unsafe { gpu.launch("id_sequence", Grid::threads(len), &[&ids, &len, &first, &step]) }?;
        Ok(ids)
    }
}

check!(Sequence, |trial| {
    for (first, step, len) in [(0, 1, 0), (7, 0, 1), (1 << 40, -3, 131)] {
        trial.exact(format_args!("from {first}"), &sequence(first, step, len, trial.device())?)?;
    }
    Ok(())
});
