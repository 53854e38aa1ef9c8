//! NumPy's `.npy`, versions 1 to 3.

use std::io::{Read, Result, Seek};

use super::array::{Array, Values, element_count};
use super::block::{Block, Encoding};
use super::input::{MAX_LINE, Source, read_bytes};
use super::scalar::{Order, Scalar};
use super::{Contents, fault, quoted};

/// Reading past fewer values than this is quicker than seeking.
const SHORT_GAP: usize = 1 << 14;

pub fn open(source: Source) -> Result<Contents> {
    let mut input = source.at(0)?;
    let length = match &read_bytes(&mut input)? {
        b"\x93NUMPY\x01\0" => u16::from_le_bytes(read_bytes(&mut input)?).into(),
        b"\x93NUMPY\x02\0" | b"\x93NUMPY\x03\0" => {
            u32::from_le_bytes(read_bytes(&mut input)?) as usize
        }
        _ => refuse!("not a NumPy file of version 1, 2 or 3"),
    };
    let offset = source.end_of(input.stream_position()?, length, 1, "bytes of header")?;
    let mut header = vec![0; length.min(MAX_LINE)];
    input.read_exact(&mut header)?;
    let header = String::from_utf8_lossy(&header).replace('"', "'");

    let (scalar, order) = parse_dtype(entry(&header, "descr")?)?;
    let shape = parse_shape(entry(&header, "shape")?)
        .ok_or_else(|| fault("the header's shape is damaged"))?;
    let block = Block::new(&source, offset, Encoding::Raw(order), scalar, element_count(&shape)?)?;
    let array = match entry(&header, "fortran_order")? {
        text if text.starts_with("True") && shape.len() > 1 => column_major(block, shape),
        text if text.starts_with("True") || text.starts_with("False") => block.into_array(shape)?,
        _ => refuse!("the header's fortran_order is damaged"),
    };
    Ok(Contents { points: Some(array), ..Contents::default() })
}

/// The header from the value of `key` on.
fn entry<'a>(header: &'a str, key: &str) -> Result<&'a str> {
    let after = header.split_once(&format!("'{key}'"));
    let value = after.and_then(|(_, rest)| rest.trim_start().strip_prefix(':'));
    value.map(str::trim_start).ok_or_else(|| fault(format!("the header has no {key}")))
}

fn parse_dtype(text: &str) -> Result<(Scalar, Order)> {
    let Some((name, _)) = text.strip_prefix('\'').and_then(|rest| rest.split_once('\'')) else {
        refuse!("a structured dtype is not supported: save one plain array");
    };
    let order = if name.starts_with('>') { Order::Big } else { Order::Little };
    let scalar = match name.trim_start_matches(['<', '>', '|', '=']) {
        "b1" | "u1" => Scalar::U8,
        "i1" => Scalar::I8,
        "i2" => Scalar::I16,
        "u2" => Scalar::U16,
        "i4" => Scalar::I32,
        "u4" => Scalar::U32,
        "i8" => Scalar::I64,
        "u8" => Scalar::U64,
        "f2" => Scalar::F16,
        "f4" => Scalar::F32,
        "f8" => Scalar::F64,
        other if other.starts_with('c') => {
            refuse!("the complex dtype {} is not supported", quoted(name))
        }
        _ => refuse!("the dtype {} is not supported", quoted(name)),
    };
    Ok((scalar, order))
}

fn parse_shape(text: &str) -> Option<Vec<usize>> {
    let (dims, _) = text.strip_prefix('(')?.split_once(')')?;
    let dims = dims.trim_end().split_terminator(',');
    // Python 2 wrote `3L`.
    dims.map(|dim| dim.trim().trim_end_matches('L').parse().ok()).collect()
}

/// Each column is a run of the file, so a range of rows is a stretch of every run.
fn column_major(block: Block, shape: Vec<usize>) -> Array {
    Array::new(shape.clone(), block.scalar.dtype(), move |rows, values| {
        let (width, size) = (block.count / shape[0], values.dtype.size_in_bytes());
        values.bytes.resize(rows.len() * width * size, 0);
        let (mut numbers, mut run) =
            (block.numbers(rows.start)?, Values::new(values.dtype, rows.len())?);
        let gap = shape[0] - rows.len();
        for column in 0..width {
            if column > 0 && gap < SHORT_GAP {
                numbers.copy(gap, &mut run)?;
            } else if column > 0 {
                numbers = block.numbers(column * shape[0] + rows.start)?;
            }
            run.bytes.clear();
            numbers.copy(rows.len(), &mut run)?;
            let reverse = |(place, rest), dim| (place * dim + rest % dim, rest / dim);
            let (place, _) = shape[1..].iter().fold((0, column), reverse);
            for (row, value) in values.bytes.chunks_mut(width * size).zip(run.bytes.chunks(size)) {
                row[place * size..][..size].copy_from_slice(value);
            }
        }
        Ok(())
    })
}
