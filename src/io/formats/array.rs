//! A tensor that is still in its file.

use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device, Tensor};

use super::chunks::Chunks;
use super::fault;
use super::values::{Values, element_count};
use crate::Split;
use crate::local::memory::check_allocation;

type ReadRows = dyn Fn(Range<usize>, &mut Values) -> Result<()> + Send + Sync;

/// A tensor that is still in its file, and can be read by ranges of its first dim.
#[derive(Clone)]
pub struct Array {
    pub shape: Vec<usize>,
    pub dtype: DType,
    read: Arc<ReadRows>,
    pub(super) chunks: Option<Chunks>,
    /// Rows that were read ahead.
    held: Arc<OnceLock<(Range<usize>, Tensor)>>,
    /// Chunks that were decoded ahead, with the part and the number of parts.
    dealt: Arc<OnceLock<([usize; 2], Vec<Tensor>)>>,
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
        Self { shape, dtype, read, chunks: None, held: Arc::default(), dealt: Arc::default() }
    }

    /// An array of which `read` appends any block that is not empty. `sides` is the shape of its
    /// chunks, if it has any.
    #[cfg(any(feature = "hdf5", feature = "zarr"))]
    pub(super) fn of_blocks(
        shape: Vec<usize>,
        dtype: DType,
        sides: Option<Vec<usize>>,
        read: impl Fn(&super::chunks::Block, &mut Values) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (read, whole) = (Arc::new(read), Vec::from_iter(shape.iter().map(|&dim| 0..dim)));
        let chunks =
            sides.map(|sides| Chunks { shape: shape.clone(), dtype, sides, read: read.clone() });
        let read_rows = move |rows, values: &mut Values| {
            let mut block = whole.clone();
            if let Some(first) = block.first_mut() {
                *first = rows;
            }
            read(&block, values)
        };
        Self { chunks, ..Self::new(shape, dtype, read_rows) }
    }

    /// The size of the first dim. A scalar is one row.
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// Reads now what one of so many even parts will read later. A fault is left for then.
    pub fn hold(&self, part: usize, parts: usize) {
        if self.is_dealt(parts) {
            if let Ok(parcels) = self.deal(part, parts) {
                self.dealt.get_or_init(|| ([part, parts], parcels));
            }
            return;
        }
        let rows =
            if self.shape.is_empty() { 0..1 } else { Split::even(self.rows(), parts).span(part) };
        if let Ok(tensor) = self.read(rows.clone()) {
            self.held.get_or_init(|| (rows, tensor));
        }
    }

    /// Whether so many even parts should [`deal`](Self::deal) and [`collect`](Self::collect) their
    /// rows, and not each [`read`](Self::read) its own.
    pub fn is_dealt(&self, parts: usize) -> bool {
        self.chunks.as_ref().is_some_and(|chunks| chunks.are_worth_dealing(parts))
    }

    /// Decodes a part's share of the chunks, and gives the bytes to send to each part.
    pub fn deal(&self, part: usize, parts: usize) -> Result<Vec<Tensor>> {
        if let Some((_, parcels)) = self.dealt.get().filter(|(held, _)| *held == [part, parts]) {
            return Ok(parcels.clone());
        }
        let parcels = self.chunks.as_ref().ok_or(ErrorKind::Unsupported)?.deal(part, parts)?;
        parcels.into_iter().map(|bytes| Tensor::new(bytes, &Device::Cpu).map_err(fault)).collect()
    }

    /// A part's rows, from the bytes that each part has sent it.
    pub fn collect(&self, part: usize, parcels: Vec<Vec<u8>>) -> Result<Tensor> {
        let rows = Split::even(self.rows(), parcels.len()).span(part);
        self.tensor(
            rows,
            self.chunks.as_ref().ok_or(ErrorKind::Unsupported)?.collect(part, parcels)?,
        )
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Tensor> {
        if let Some((_, tensor)) = self.held.get().filter(|(held, _)| *held == rows) {
            return Ok(tensor.clone());
        }
        self.tensor(rows.clone(), self.values(rows)?)
    }

    fn tensor(&self, rows: Range<usize>, values: Values) -> Result<Tensor> {
        check_allocation(values.bytes.len()).map_err(fault)?;
        let shape = self.shape_of(&rows);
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
