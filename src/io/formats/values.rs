//! Values in memory, as they are read.

use std::io::Result;

use candle_core::DType;
use half::{bf16, f16};

use super::scalar::Number;
use crate::local::memory::check_allocation;

/// How many values a shape has, if its bytes and strides can be counted.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    let mut dims = shape.iter();
    match dims.try_fold(16usize, |span, &dim| span.checked_mul(dim.max(1))) {
        Some(_) => Ok(shape.iter().product()),
        None => refuse!("the shape {shape:?} is too large for any file"),
    }
}

/// Values of one dtype, as they are read.
pub struct Values {
    pub dtype: DType,
    pub bytes: Vec<u8>,
}

impl Values {
    pub fn new(dtype: DType, capacity: usize) -> Result<Self> {
        let (mut bytes, size) = (Vec::new(), capacity * dtype.size_in_bytes());
        if check_allocation(size).is_err() || bytes.try_reserve_exact(size).is_err() {
            refuse!("this rank's rows take {size} bytes, which do not fit in memory");
        }
        Ok(Self { dtype, bytes })
    }

    /// Adds the values that some bytes hold. Their type must be the one that the dtype holds.
    #[cfg(any(feature = "hdf5", feature = "zarr"))]
    pub fn extend(
        &mut self,
        bytes: &[u8],
        scalar: super::scalar::Scalar,
        order: super::scalar::Order,
    ) -> Result<()> {
        if scalar.is_native(order) {
            self.bytes.extend_from_slice(bytes);
            return Ok(());
        }
        bytes.chunks_exact(scalar.size()).try_for_each(|one| self.push(scalar.decode(one, order)))
    }

    #[inline]
    pub fn push(&mut self, x: Number) -> Result<()> {
        let out = &mut self.bytes;
        match self.dtype {
            DType::F64 => out.extend(x.float().to_ne_bytes()),
            DType::F32 => out.extend((x.float() as f32).to_ne_bytes()),
            DType::F16 => out.extend(f16::from_f64(x.float()).to_ne_bytes()),
            DType::BF16 => out.extend(bf16::from_f64(x.float()).to_ne_bytes()),
            DType::I64 => out.extend(x.int::<i64>()?.to_ne_bytes()),
            DType::I32 => out.extend(x.int::<i32>()?.to_ne_bytes()),
            DType::U32 => out.extend(x.int::<u32>()?.to_ne_bytes()),
            DType::I16 => out.extend(x.int::<i16>()?.to_ne_bytes()),
            _ => out.push(x.int()?),
        }
        Ok(())
    }
}
