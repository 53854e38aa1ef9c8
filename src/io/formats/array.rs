//! A tensor that is still in its file.

use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};

use super::fault;
use super::scalar::Number;
use crate::local::memory::check_allocation;

type ReadRows = dyn Fn(Range<usize>, &mut Values) -> Result<()> + Send + Sync;

/// A tensor that is still in its file, and can be read by ranges of its first dim.
#[derive(Clone)]
pub struct Array {
    pub shape: Vec<usize>,
    pub dtype: DType,
    read: Arc<ReadRows>,
    /// Rows that were read ahead.
    held: Arc<OnceLock<(Range<usize>, Tensor)>>,
}

impl Array {
    /// `read` appends the values of a range of rows that is not empty. The caller has checked that
    /// the file is long enough for `shape`.
    pub(super) fn new(
        shape: impl Into<Vec<usize>>,
        dtype: DType,
        read: impl Fn(Range<usize>, &mut Values) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (shape, read) = (shape.into(), Arc::new(read));
        Self { shape, dtype, read, held: Arc::default() }
    }

    /// The size of the first dim. A scalar is one row.
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// Reads rows now, for a later [`read`](Self::read) of the same ones, which also reports any fault.
    pub fn hold(&self, rows: Range<usize>) {
        if let Ok(tensor) = self.read(rows.clone()) {
            self.held.get_or_init(|| (rows, tensor));
        }
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Tensor> {
        if let Some((_, tensor)) = self.held.get().filter(|(held, _)| *held == rows) {
            return Ok(tensor.clone());
        }
        let (shape, values) = (self.shape_of(&rows), self.values(rows)?);
        check_allocation(values.bytes.len()).map_err(fault)?;
        Tensor::from_raw_buffer(&values.bytes, self.dtype, &shape, &Device::Cpu).map_err(fault)
    }

    pub(super) fn values(&self, rows: Range<usize>) -> Result<Values> {
        let mut values = Values::new(self.dtype, element_count(&self.shape_of(&rows))?)?;
        self.append(rows, &mut values)?;
        Ok(values)
    }

    /// Adds rows to values of the same dtype.
    pub(super) fn append(&self, rows: Range<usize>, values: &mut Values) -> Result<()> {
        let size = element_count(&self.shape_of(&rows))? * self.dtype.size_in_bytes();
        let end = values.bytes.len() + size;
        if size > 0 {
            (self.read)(rows, values)?;
        }
        if values.bytes.len() != end {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }

    fn shape_of(&self, rows: &Range<usize>) -> Vec<usize> {
        let mut shape = self.shape.clone();
        if let Some(first) = shape.first_mut() {
            *first = rows.len();
        }
        shape
    }
}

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
