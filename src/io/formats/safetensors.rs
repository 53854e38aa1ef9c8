//! Safetensors: named tensors behind a JSON header.

use std::io::{Read, Result};

use candle_core::DType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::array::Array;
use super::data_array::{DataArray, Encoding};
use super::input::{Source, read_bytes};
use super::scalar::{Order, Scalar};
use super::values::element_count;
use super::{Contents, fault};

/// The limit that the format sets.
const MAX_HEADER: u64 = 100_000_000;

/// Where two share a dtype, the first is the one that is written.
const TYPES: [(Dtype, Scalar); 14] = [
    (Dtype::U8, Scalar::U8),
    (Dtype::I16, Scalar::I16),
    (Dtype::I32, Scalar::I32),
    (Dtype::U32, Scalar::U32),
    (Dtype::I64, Scalar::I64),
    (Dtype::F8_E4M3, Scalar::F8E4M3),
    (Dtype::F16, Scalar::F16),
    (Dtype::BF16, Scalar::BF16),
    (Dtype::F32, Scalar::F32),
    (Dtype::F64, Scalar::F64),
    (Dtype::BOOL, Scalar::U8),
    (Dtype::I8, Scalar::I8),
    (Dtype::U16, Scalar::U16),
    (Dtype::U64, Scalar::U64),
];

pub fn safetensors_dtype(dtype: DType) -> Option<Dtype> {
    TYPES.iter().find(|(_, scalar)| scalar.dtype() == dtype).map(|(name, _)| *name)
}

pub fn open(source: Source) -> Result<Contents> {
    let mut input = source.at(0)?;
    let length = u64::from_le_bytes(read_bytes(&mut input)?);
    if length > MAX_HEADER {
        refuse!("not a safetensors file: its header would take {length} bytes");
    }
    let start = source.end_of(8, length as usize, 1, "bytes of header")?;
    let header: Metadata = serde_json::from_reader(input.take(length))
        .map_err(|error| fault(format!("the header is damaged: {error}")))?;
    source.end_of(start, header.data_len(), 1, "bytes of data")?;

    let mut fields = Vec::new();
    for (name, info) in header.tensors() {
        let (shape, dtype) = (info.shape.clone(), info.dtype);
        let (offset, count) = (start + info.data_offsets.0 as u64, element_count(&shape)?);
        let array = match TYPES.iter().find(|(known, _)| *known == dtype) {
            Some(&(_, scalar)) => {
                DataArray::new(&source, offset, Encoding::Raw(Order::Little), scalar, count)?
                    .into_array(shape)?
            }
            // The other tensors stay readable.
            None => Array::new(shape, DType::U8, move |_, _| {
                refuse!("the dtype {dtype} is not supported")
            }),
        };
        fields.push((name, array));
    }
    Ok(Contents::of_named(fields))
}
