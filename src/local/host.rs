//! The memory of CPU tensors, without copies: typed for kernels, raw for transports.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, Range};

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, DType, InplaceOp1, Layout, Shape, Storage, StorageRef, Tensor, WithDType,
};

use super::memory::{with_capacity, zeroed};
use crate::error::{Error, Result};

/// Evaluates `$body` with `$T` as the element type of `$dtype`, or else `$other`.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr, else $other:expr) => {
        $crate::local::host::with_number!(@ $dtype, $T, $body, $other,
            U8 u8, U32 u32, I16 i16, I32 i32, I64 i64, BF16 half::bf16, F16 half::f16, F32 f32, F64 f64)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $other:expr, $($variant:ident $type:ty),+) => {
        match $dtype {
            $(candle_core::DType::$variant => {
                type $T = $type;
                $body
            })+
            _ => $other,
        }
    };
}
pub(crate) use with_number;

/// The same for a dtype in which values are summed, which spares compiling `$body` for 16-bit floats.
macro_rules! with_accumulator {
    ($dtype:expr, $T:ident => $body:expr, else $other:expr) => {
        $crate::local::host::with_number!(@ $dtype, $T, $body, $other,
            U8 u8, U32 u32, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64)
    };
}
pub(crate) use with_accumulator;

/// Evaluates `$body` on the vector in a `CpuStorage`.
macro_rules! with_vector {
    ($storage:expr, $vector:ident => $body:expr) => {
        with_vector!(@ $storage, $vector, $body,
            U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
    (@ $storage:expr, $vector:ident, $body:expr, $($variant:ident)+) => {
        match $storage {
            $(CpuStorage::$variant($vector) => $body,)+
        }
    };
}
pub(super) use with_vector;

/// The elements of a contiguous CPU tensor.
pub(crate) struct View<'a, T> {
    storage: StorageRef<'a>,
    range: Range<usize>,
    element: PhantomData<T>,
}

/// Borrows the elements of a contiguous CPU tensor.
pub(crate) fn view<T: WithDType>(tensor: &Tensor) -> Result<View<'_, T>> {
    let (storage, range) = locate(tensor)?;
    T::cpu_storage_as_slice(on_cpu(&storage))?;
    Ok(View { storage, range, element: PhantomData })
}

/// Lends the elements of a contiguous CPU tensor that nobody else has, to be changed in place.
pub(crate) fn change<T: WithDType, R>(
    tensor: &Tensor,
    change: impl FnOnce(&mut [T]) -> Result<R>,
) -> Result<R> {
    type Borrower<'a> = &'a mut dyn FnMut(&mut dyn Any);
    struct Lend<'a>(RefCell<Borrower<'a>>);

    impl InplaceOp1 for Lend<'_> {
        fn name(&self) -> &'static str {
            "change"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
            with_vector!(storage, vector => self.0.borrow_mut()(vector));
            Ok(())
        }
    }

    let (range, mut change, mut result) = (view::<T>(tensor)?.range, Some(change), None);
    tensor.inplace_op1(&Lend(RefCell::new(&mut |vector| {
        if let Some((change, vector)) = change.take().zip(vector.downcast_mut::<Vec<T>>()) {
            result = Some(change(&mut vector[range.clone()]));
        }
    })))?;
    result.expect("`view` checked the dtype")
}

/// Borrows all the storage behind a CPU tensor of any strides, which its layout indexes.
pub(crate) fn whole_storage<T: WithDType>(tensor: &Tensor) -> Result<View<'_, T>> {
    let (storage, _) = tensor.storage_and_layout();
    let Storage::Cpu(elements) = &*storage else {
        return Err(Error::other("expected a tensor in host memory"));
    };
    let range = 0..T::cpu_storage_as_slice(elements)?.len();
    Ok(View { storage, range, element: PhantomData })
}

impl<T: WithDType> Deref for View<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let all = T::cpu_storage_as_slice(on_cpu(&self.storage));
        &all.expect("`view` checked the dtype")[self.range.clone()]
    }
}

fn locate(tensor: &Tensor) -> Result<(StorageRef<'_>, Range<usize>)> {
    let (storage, layout) = tensor.storage_and_layout();
    match layout.contiguous_offsets() {
        // An empty view may start past the end of its storage.
        _ if tensor.device().is_cpu() && tensor.elem_count() == 0 => Ok((storage, 0..0)),
        Some((start, end)) if tensor.device().is_cpu() => Ok((storage, start..end)),
        _ => Err(Error::other("expected a contiguous tensor in host memory")),
    }
}

fn on_cpu(storage: &Storage) -> &CpuStorage {
    match storage {
        Storage::Cpu(storage) => storage,
        _ => unreachable!("`locate` checked the device"),
    }
}

/// Calls `read` on the bytes of a contiguous CPU tensor. They stay in place while the tensor lives.
pub(crate) fn with_bytes<R>(tensor: &Tensor, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
    let (storage, range) = locate(tensor)?;
    Ok(with_vector!(on_cpu(&storage), vector => {
        let elements = &vector[range];
        // SAFETY: elements are plain numbers without padding, borrowed for the whole call.
        read(unsafe { std::slice::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) })
    }))
}

/// The size of a tensor's elements together.
pub(crate) fn byte_len(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// Zeroed memory that becomes a CPU tensor once it is filled.
pub(crate) struct Buffer {
    storage: CpuStorage,
    shape: Shape,
}

impl Buffer {
    pub fn new(shape: impl Into<Shape>, dtype: DType) -> Result<Self> {
        let shape = shape.into();
        let len = shape.elem_count();
        let storage = with_number!(dtype, T => T::to_cpu_storage_owned(zeroed(len)?), else match dtype {
            DType::F8E4M3 => CpuStorage::F8E4M3(filled_with_zeros(len)?),
            DType::F8E8M0 => CpuStorage::F8E8M0(zeroed(len)?),
            _ => return Err(Error::other(format!("{dtype:?} elements are not whole bytes"))),
        });
        Ok(Self { storage, shape })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        with_vector!(&mut self.storage, vector => {
            let len = size_of_val(vector.as_slice());
            // SAFETY: elements are plain numbers, for which any bytes are valid.
            unsafe { std::slice::from_raw_parts_mut(vector.as_mut_ptr().cast(), len) }
        })
    }

    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(Storage::Cpu(self.storage), self.shape, BackpropOp::none(), false)
    }
}

/// For a type that is not `Zeroable`.
fn filled_with_zeros<T: WithDType>(len: usize) -> Result<Vec<T>> {
    let mut zeros = with_capacity(len)?;
    zeros.resize(len, T::zero());
    Ok(zeros)
}
