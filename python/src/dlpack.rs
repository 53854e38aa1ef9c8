//! DLPack's structs, and the capsules that carry them.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use shardtensor::candle::DType;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;

/// Each dtype with its code. The number of bits tells the rest.
const CODES: [(DType, u8); 9] = [
    (DType::I16, 0),
    (DType::I32, 0),
    (DType::I64, 0),
    (DType::U8, 1),
    (DType::U32, 1),
    (DType::F16, 2),
    (DType::F32, 2),
    (DType::F64, 2),
    (DType::BF16, 4),
];

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// An array in row-major order, without gaps.
#[derive(Clone)]
pub struct View {
    pub address: usize,
    /// Its kind and its ordinal.
    pub device: [i32; 2],
    pub dtype: DType,
    pub dims: Vec<usize>,
}

impl View {
    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    fn strides(&self) -> Vec<i64> {
        let after = |dim: usize| self.dims[dim + 1..].iter().product::<usize>() as i64;
        (0..self.dims.len()).map(after).collect()
    }

    /// # Safety
    /// The shape and any strides of `tensor` must have `ndim` elements.
    unsafe fn of(tensor: &DlTensor) -> PyResult<Self> {
        let is_it = |&(dtype, code): &(DType, u8)| {
            (code, dtype.size_in_bytes() * 8, 1) == (tensor.code, tensor.bits.into(), tensor.lanes)
        };
        let (dtype, _) = CODES.into_iter().find(is_it).ok_or_else(|| {
            PyTypeError::new_err(
                "an array's dtype must be float16, bfloat16, float32, float64, int16, int32, int64, uint8 or uint32",
            )
        })?;
        // SAFETY: the caller promises these elements.
        let at = |list: *const i64, dim: usize| unsafe { *list.add(dim) };
        let view = Self {
            address: tensor.data as usize + tensor.byte_offset as usize,
            device: tensor.device,
            dtype,
            dims: (0..tensor.ndim as usize).map(|dim| at(tensor.shape, dim) as usize).collect(),
        };
        let is_dense = tensor.strides.is_null()
            || (view.strides().into_iter().enumerate())
                .all(|(dim, stride)| view.dims[dim] == 1 || at(tensor.strides, dim) == stride);
        if view.len() > 0 && !(is_dense && view.address.is_multiple_of(dtype.size_in_bytes())) {
            return Err(PyBufferError::new_err(
                "an array of this kind must be made contiguous first",
            ));
        }
        Ok(view)
    }
}

type Deleter<M> = Option<unsafe extern "C" fn(*mut M)>;

/// `DLManagedTensor`, which producers and consumers before version 1 know.
#[repr(C)]
pub struct Legacy {
    tensor: DlTensor,
    context: *mut c_void,
    deleter: Deleter<Self>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    tensor: DlTensor,
}

/// The name that a consumer looks for in a capsule.
const LEGACY: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

/// The array in a capsule. The capsule is not consumed, so the array lives for as long as it does.
pub fn view(capsule: &Bound<'_, PyCapsule>) -> PyResult<View> {
    // SAFETY: the protocol gives each name its struct, and version 1 this layout.
    unsafe {
        let Ok(pointer) = capsule.pointer_checked(Some(VERSIONED)) else {
            return View::of(
                &capsule.pointer_checked(Some(LEGACY))?.cast::<Legacy>().as_ref().tensor,
            );
        };
        match *pointer.cast::<u32>().as_ref() {
            1 => View::of(&pointer.cast::<Versioned>().as_ref().tensor),
            major => Err(PyBufferError::new_err(format!("DLPack {major} is not supported"))),
        }
    }
}

/// A struct for a consumer, which gives it back to the deleter, followed by what it points to.
#[repr(C)]
struct Export<M> {
    managed: M,
    _lists: [Vec<i64>; 2],
    _owner: Box<dyn Send>,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a boxed `Export`, and the protocol deletes it once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

/// A consumer renames the capsule, and then calls the deleter itself.
unsafe extern "C" fn delete_unconsumed(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, whose name tells its struct.
    unsafe {
        let named = |name: &CStr| {
            let is_it = ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 1;
            is_it.then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()))
        };
        named(LEGACY).inspect(|pointer| delete::<Legacy>(pointer.cast()));
        named(VERSIONED).inspect(|pointer| delete::<Versioned>(pointer.cast()));
    }
}

/// A capsule of `view`, whose memory `owner` keeps alive.
pub fn export<'py>(
    py: Python<'py>,
    view: &View,
    owner: Box<dyn Send>,
    is_versioned: bool,
) -> PyResult<Bound<'py, PyCapsule>> {
    let (_, code) = (CODES.into_iter().find(|known| known.0 == view.dtype))
        .ok_or_else(|| PyBufferError::new_err(format!("cannot export {:?}", view.dtype)))?;
    let lists = [view.dims.iter().map(|&len| len as i64).collect(), view.strides()];
    let tensor = DlTensor {
        data: view.address as _,
        device: view.device,
        ndim: view.dims.len() as i32,
        code,
        bits: view.dtype.size_in_bytes() as u8 * 8,
        lanes: 1,
        shape: lists[0].as_ptr(),
        strides: lists[1].as_ptr(),
        byte_offset: 0,
    };
    fn leak<M>(managed: M, _lists: [Vec<i64>; 2], _owner: Box<dyn Send>) -> NonNull<c_void> {
        NonNull::from(Box::leak(Box::new(Export { managed, _lists, _owner }))).cast()
    }
    let context = null_mut();
    let (pointer, name) = if is_versioned {
        let managed =
            Versioned { version: [1, 0], context, deleter: Some(delete), flags: 0, tensor };
        (leak(managed, lists, owner), VERSIONED)
    } else {
        (leak(Legacy { tensor, context, deleter: Some(delete) }, lists, owner), LEGACY)
    };
    // SAFETY: the struct lives until its deleter is called, by a consumer or else by the destructor.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, pointer, name, Some(delete_unconsumed))
    }
}

/// Evaluates `$body` with `$T` as the Rust type of a dtype that DLPack carries.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::dlpack::with_type!($dtype, $T => $body;
            I16 i16, I32 i32, I64 i64, U8 u8, U32 u32, F16 half::f16, F32 f32, F64 f64, BF16 half::bf16)
    };
    ($dtype:expr, $T:ident => $body:expr; $($name:ident $type:ty),*) => {
        match $dtype {
            $(shardtensor::candle::DType::$name => { type $T = $type; $body })*
            other => Err(shardtensor::candle::Error::UnsupportedDTypeForOp(other, "DLPack")),
        }
    };
}
pub(crate) use with_type;
