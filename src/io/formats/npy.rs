//! NumPy's `.npy`, versions 1 to 3.

use std::io::{Error, Read, Result};

use candle_core::DType;
use py_literal::Value;

use super::array::Array;
use super::data_array::{DataArray, Encoding};
use super::input::{Source, read_bytes};
use super::records::Records;
use super::scalar::{Order, Scalar};
use super::values::{Values, element_count};
use super::{Contents, fault, left_out, python, quoted, without_z};

/// Reading past fewer values than this is quicker than seeking.
const SHORT_GAP: usize = 1 << 14;

const MAX_HEADER: usize = 1 << 20;

/// What a file says of its array.
pub struct Header {
    entries: Value,
    pub shape: Vec<usize>,
    /// In bytes.
    pub size: u64,
}

pub fn open(source: Source) -> Result<Contents> {
    let header = Header::read(&mut source.at(0)?, source.len)?;
    let offset = header.size;
    if let (Value::List(fields), &[count]) = (entry(&header.entries, "descr")?, &header.shape[..]) {
        return structured(fields, |size| Records::plain(source, offset, count, size));
    }
    let ((scalar, order), count) = (header.scalar()?, element_count(&header.shape)?);
    let stored = DataArray::new(&source, offset, Encoding::Raw(order), scalar, count)?;
    Ok(Contents { points: Some(header.array(stored)?), ..Contents::default() })
}

impl Header {
    /// Reads the start of a file of `len` bytes.
    pub fn read(input: &mut impl Read, len: u64) -> Result<Self> {
        let magic = read_bytes(input)?;
        let (start, length) = match &magic {
            b"\x93NUMPY\x01\0" => (10, u16::from_le_bytes(read_bytes(input)?).into()),
            b"\x93NUMPY\x02\0" | b"\x93NUMPY\x03\0" => {
                (12, u32::from_le_bytes(read_bytes(input)?) as usize)
            }
            _ => refuse!("not a NumPy file of version 1, 2 or 3"),
        };
        let size = (start + length) as u64;
        if size > len {
            refuse!("truncated: the header promises to take {size} bytes, but the file has {len}");
        }
        let mut header = vec![0; length.min(MAX_HEADER)];
        input.read_exact(&mut header)?;
        let entries = parse(&match magic[6] {
            3 => String::from_utf8_lossy(&header).into_owned(),
            _ => header.into_iter().map(char::from).collect(),
        })?;
        let shape = dims(entry(&entries, "shape")?);
        let shape = shape.ok_or_else(|| fault("the header's shape is damaged"))?;
        Ok(Self { entries, shape, size })
    }

    /// The type of an array that is not structured.
    pub fn scalar(&self) -> Result<(Scalar, Order)> {
        match (entry(&self.entries, "descr")?, &self.shape[..]) {
            (Value::String(dtype), _) => parse_dtype(dtype),
            (Value::List(_), [_]) => refuse!("a structured dtype needs a .npy file of its own"),
            (Value::List(_), shape) => refuse!("a structured dtype needs one dim, not {shape:?}"),
            _ => refuse!("the header's descr is damaged"),
        }
    }

    pub fn array(self, stored: DataArray) -> Result<Array> {
        match entry(&self.entries, "fortran_order")? {
            Value::Boolean(true) if self.shape.len() > 1 => Ok(column_major(stored, self.shape)),
            Value::Boolean(_) => stored.into_array(self.shape),
            _ => refuse!("the header's fortran_order is damaged"),
        }
    }
}

fn entry<'a>(header: &'a Value, key: &str) -> Result<&'a Value> {
    let mut entries = header.as_dict().into_iter().flatten();
    let found = entries.find(|(name, _)| name.as_string().is_some_and(|name| name == key));
    found.map(|(_, value)| value).ok_or_else(|| fault(format!("the header has no {key}")))
}

/// The header is a Python literal. This respells what writers other than today's NumPy put in it.
fn parse(header: &str) -> Result<Value> {
    let damaged = || fault("the header is damaged, or longer than 1 MiB");
    let (mut code, mut depth) = (String::new(), 0);
    for (c, is_code) in python::characters(header).skip_while(|(c, _)| *c != '{') {
        match c {
            // In `\N{…}` a quote does not end the string.
            '{' if code.ends_with("\\N") => return Err(damaged()),
            _ if !is_code => code.push(c),
            // Python 2 wrote `3L` and `u'x'`.
            'L' | 'u' if !code.ends_with("Tr") => {}
            ')' if code.ends_with(|c: char| c.is_ascii_digit()) => code.push_str(",)"),
            _ => code.extend((!c.is_whitespace()).then_some(c)),
        }
        depth += i32::from(is_code) * (i32::from("([{".contains(c)) - i32::from(")]}".contains(c)));
        match depth {
            ..=0 => break,
            // The parser's time doubles with each level, and a field's shape is on the fourth.
            5.. => return Err(unsupported()),
            _ => {}
        }
    }
    code.parse().map_err(|_| damaged())
}

fn dims(shape: &Value) -> Option<Vec<usize>> {
    shape.as_tuple()?.iter().map(|dim| dim.as_integer()?.try_into().ok()).collect()
}

fn unsupported() -> Error {
    fault("this structured dtype is not supported: save one plain array")
}

/// An array of records, from its list of `('name', 'dtype')` and `('name', 'dtype', shape)`.
fn structured(list: &[Value], records: impl FnOnce(usize) -> Result<Records>) -> Result<Contents> {
    let (mut members, mut texts, mut size) = (Vec::new(), Vec::new(), 0usize);
    for field in list {
        let Some([Value::String(name), Value::String(dtype), shape @ ..]) =
            field.as_tuple().map(Vec::as_slice)
        else {
            return Err(unsupported());
        };
        let (name, dims) =
            (name.as_str(), shape.first().map_or(Some(Vec::new()), dims).ok_or_else(unsupported)?);
        let width = element_count(&dims)?;
        let text = |kind| dtype.get(1..)?.strip_prefix(kind)?.parse::<u32>().ok();
        let time = matches!(dtype.get(1..3), Some("M8" | "m8")).then_some(8);
        let bytes =
            match text('V').or(text('S')).or(text('U').map(|len| len.saturating_mul(4))).or(time) {
                Some(bytes) => {
                    // Padding has no name.
                    texts.extend((!name.is_empty()).then(|| name.to_owned()));
                    bytes as usize
                }
                None => {
                    let (scalar, order) = parse_dtype(dtype)?;
                    members.push((name, width, (size, scalar, order)));
                    scalar.size()
                }
            };
        size = size.saturating_add(width.saturating_mul(bytes));
    }
    if size == 0 {
        return Err(unsupported());
    }
    let records = records(size)?;
    let mut take = |axis: &str| {
        let at = members
            .iter()
            .position(|(name, width, _)| name.eq_ignore_ascii_case(axis) && *width == 1)?;
        Some(members.remove(at).2)
    };
    let axes = Vec::from_iter(["x", "y", "z"].into_iter().map_while(&mut take));
    if axes.len() < 2 {
        refuse!("a structured dtype needs the fields x and y, and perhaps z");
    }
    let flat = without_z(axes.len(), members.len());
    let alike = axes.iter().all(|axis| axis.1 == axes[0].1);
    let points = records.field(
        axes.len(),
        if alike { axes[0].1.dtype() } else { DType::F64 },
        move |record, axis| {
            let (at, scalar, order) = axes[axis];
            scalar.decode(&record[at..], order)
        },
    );
    let field = |(name, width, (at, scalar, order)): (&str, usize, (usize, Scalar, Order))| {
        let value =
            move |record: &[u8], index| scalar.decode(&record[at + index * scalar.size()..], order);
        (name.to_owned(), records.field(width, scalar.dtype(), value))
    };
    let notes = flat.into_iter().chain(left_out("fields of text or times", &texts)).collect();
    let fields = members.into_iter().map(field).collect();
    Ok(Contents { points: Some(points), fields, notes, ..Contents::default() })
}

fn parse_dtype(name: &str) -> Result<(Scalar, Order)> {
    let order = if name.starts_with('>') { Order::Big } else { Order::Little };
    let code = name.trim_start_matches(['<', '>', '|', '=']);
    match Scalar::from_code(code) {
        Some(scalar) => Ok((scalar, order)),
        None if code.starts_with('c') => {
            refuse!("the complex dtype {} is not supported", quoted(name))
        }
        None => refuse!("the dtype {} is not supported", quoted(name)),
    }
}

/// Each column is a run of the file, so a range of rows is a stretch of every run.
fn column_major(stored: DataArray, shape: Vec<usize>) -> Array {
    Array::new(shape.clone(), stored.scalar.dtype(), move |rows, values| {
        let (width, size) = (stored.count / shape[0], values.dtype.size_in_bytes());
        values.bytes.resize(rows.len() * width * size, 0);
        let (mut numbers, mut run) =
            (stored.numbers(rows.start)?, Values::new(values.dtype, rows.len())?);
        let gap = shape[0] - rows.len();
        for column in 0..width {
            if column > 0 && (gap < SHORT_GAP || !stored.can_seek) {
                numbers.skip(gap)?;
            } else if column > 0 {
                numbers = stored.numbers(column * shape[0] + rows.start)?;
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
