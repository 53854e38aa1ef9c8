//! Memory for a foreign library to fill. Zeroing it first would cost half as much as the copy.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Shape, Storage, Tensor, WithDType};

use super::host::{with_number, with_vector};
use super::memory::with_capacity;
use crate::error::{Error, Result};

/// Space for the elements of a CPU tensor, not yet initialized.
pub(crate) struct Uninit {
    /// An empty vector with the capacity for them.
    storage: CpuStorage,
    shape: Shape,
}

impl Uninit {
    pub fn new(shape: impl Into<Shape>, dtype: DType) -> Result<Self> {
        let shape = shape.into();
        let len = shape.elem_count();
        let storage = with_number!(dtype, T => T::to_cpu_storage_owned(with_capacity(len)?), else match dtype {
            DType::F8E4M3 => CpuStorage::F8E4M3(with_capacity(len)?),
            DType::F8E8M0 => CpuStorage::F8E8M0(with_capacity(len)?),
            _ => return Err(Error::other(format!("{dtype:?} elements are not whole bytes"))),
        });
        Ok(Self { storage, shape })
    }

    /// Space for a library's copy of `source`. Zen 3 copies several times slower to an address just
    /// past the source's within a page, which is where malloc puts the next block of the same size.
    pub fn for_copy_of(source: *const [u8], shape: &Shape, dtype: DType) -> Result<Self> {
        let mut first = Self::new(shape, dtype)?;
        let distance = first.bytes().addr().wrapping_sub(source.addr()) % 4096;
        if (1..32).contains(&distance) { Self::new(shape, dtype) } else { Ok(first) }
    }

    /// Where to write. It stays valid when `self` is moved.
    pub fn bytes(&mut self) -> *mut [u8] {
        let len = self.shape.elem_count();
        with_vector!(&mut self.storage, vector => {
            let bytes = size_of_val(&vector.spare_capacity_mut()[..len]);
            std::ptr::slice_from_raw_parts_mut(vector.as_mut_ptr().cast(), bytes)
        })
    }

    /// # Safety
    /// Every one of [`bytes`](Self::bytes) has been written.
    pub unsafe fn into_tensor(mut self) -> Tensor {
        // SAFETY: the caller's, and any bytes are valid elements.
        with_vector!(&mut self.storage, vector => unsafe { vector.set_len(self.shape.elem_count()) });
        Tensor::from_storage(Storage::Cpu(self.storage), self.shape, BackpropOp::none(), false)
    }
}
