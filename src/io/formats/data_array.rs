//! Numbers of one type that follow each other in a file, however they are encoded.

use std::io::{BufRead, ErrorKind, Read, Result};
use std::sync::Arc;

use super::array::Array;
use super::input::{Source, discard, read_to, skip_to};
use super::scalar::{Number, Order, Scalar};
use super::values::{Values, element_count};
use super::vtk::Packing;

#[derive(Clone, Copy)]
pub enum Encoding {
    /// Words between white space. In XML, a tag ends them.
    Text,
    Raw(Order),
    /// As in VTK's XML files.
    Packed(Packing),
}

/// Gives the bytes of an array, after so many.
type Open = dyn Fn(u64) -> Result<Box<dyn BufRead>> + Send + Sync;

#[derive(Clone)]
pub struct DataArray {
    open: Arc<Open>,
    /// `None` for text.
    order: Option<Order>,
    /// Whether a number is reached without reading those before it.
    pub can_seek: bool,
    pub scalar: Scalar,
    pub count: usize,
}

impl DataArray {
    /// Refuses a `count` that the file cannot hold.
    pub fn new(
        source: &Source,
        offset: u64,
        encoding: Encoding,
        scalar: Scalar,
        count: usize,
    ) -> Result<Self> {
        match encoding {
            Encoding::Text => drop(source.end_of(offset, count, 1, "values")?),
            Encoding::Raw(_) => drop(source.end_of(offset, count, scalar.size(), "values")?),
            Encoding::Packed(packing) => packing.check(source, offset, count, scalar.size())?,
        }
        let source = source.clone();
        let open = move |skipped| -> Result<Box<dyn BufRead>> {
            match encoding {
                Encoding::Text | Encoding::Raw(_) => Ok(Box::new(source.at(offset + skipped)?)),
                Encoding::Packed(packing) => packing.unpack(&source, offset, skipped),
            }
        };
        let order = match encoding {
            Encoding::Text => None,
            Encoding::Raw(order) | Encoding::Packed(Packing { order, .. }) => Some(order),
        };
        Ok(Self { open: Arc::new(open), order, can_seek: order.is_some(), scalar, count })
    }

    /// Numbers in a stream, which `open` gives after so many bytes. The caller has checked `count`.
    pub fn streamed(
        scalar: Scalar,
        order: Order,
        count: usize,
        open: impl Fn(u64) -> Result<Box<dyn BufRead>> + Send + Sync + 'static,
    ) -> Self {
        Self { open: Arc::new(open), order: Some(order), can_seek: false, scalar, count }
    }

    /// The numbers from the one at `first` on.
    pub fn numbers(&self, first: usize) -> Result<Numbers> {
        let (first, order) = (first.min(self.count), self.order);
        let mut input = (self.open)(order.map_or(0, |_| (first * self.scalar.size()) as u64))?;
        if order.is_none() {
            skip_words(&mut input, first)?;
        }
        let (scalar, left, word) = (self.scalar, self.count - first, Vec::new());
        Ok(Numbers { input, order, scalar, left, word })
    }

    /// The numbers as an array in row-major order. `shape` has `count` values.
    pub fn into_array(self, shape: Vec<usize>) -> Result<Array> {
        let width = element_count(shape.get(1..).unwrap_or_default())?;
        Ok(Array::new(shape, self.scalar.dtype(), move |rows, values| {
            self.numbers(rows.start * width)?.copy(rows.len() * width, values)
        }))
    }
}

pub struct Numbers {
    input: Box<dyn BufRead>,
    /// `None` for text.
    order: Option<Order>,
    scalar: Scalar,
    left: usize,
    word: Vec<u8>,
}

impl Numbers {
    pub fn read(&mut self) -> Result<Number> {
        let Some(left) = self.left.checked_sub(1) else {
            refuse!("an array has fewer values than the cells need");
        };
        self.left = left;
        let Some(order) = self.order else {
            find_word(&mut self.input)?;
            read_to(&mut self.input, ends_word, &mut self.word)?;
            return self.scalar.parse(&String::from_utf8_lossy(&self.word));
        };
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..self.scalar.size()])?;
        Ok(self.scalar.decode(&bytes, order))
    }

    /// Passes binary numbers.
    pub fn skip(&mut self, count: usize) -> Result<()> {
        self.left -= count;
        discard(&mut self.input, (count * self.scalar.size()) as u64)
    }

    pub fn copy(&mut self, count: usize, values: &mut Values) -> Result<()> {
        if !self.order.is_some_and(|order| self.scalar.is_native(order)) {
            return (0..count).try_for_each(|_| values.push(self.read()?));
        }
        self.left -= count;
        let size = count * self.scalar.size();
        if self.input.by_ref().take(size as u64).read_to_end(&mut values.bytes)? < size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }
}

pub fn skip_words(input: &mut impl BufRead, count: usize) -> Result<()> {
    for _ in 0..count {
        find_word(input)?;
        skip_to(input, ends_word)?;
    }
    Ok(())
}

fn find_word(input: &mut impl BufRead) -> Result<()> {
    match skip_to(input, |byte| !byte.is_ascii_whitespace())? {
        None | Some(b'<') => {
            refuse!("truncated: an array has fewer values than its header promises")
        }
        Some(_) => Ok(()),
    }
}

fn ends_word(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == b'<'
}
