//! Arrays in chunks that are decoded whole.
//!
//! Where chunks are tall, parts that each read their own rows would decode the same chunks again and
//! again. So the chunks are dealt out evenly, and each part hands on what it has decoded.

use std::cmp::Ordering;
use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::sync::Arc;

use candle_core::DType;

use super::values::{Values, element_count};
use crate::Split;
use crate::sharding::overlap;

/// A range of each dim.
pub type Block = [Range<usize>];

type ReadBlock = dyn Fn(&Block, &mut Values) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub struct Chunks {
    pub shape: Vec<usize>,
    pub dtype: DType,
    /// The shape of a chunk.
    pub sides: Vec<usize>,
    /// Appends the values of a block that is not empty.
    pub read: Arc<ReadBlock>,
}

/// Refuses the shape of a chunk that a decoder could not hold, as it takes the file's word for it.
#[cfg(any(feature = "hdf5", feature = "zarr"))]
pub fn checked_sides(sides: Vec<usize>, scalar: super::scalar::Scalar) -> Result<Vec<usize>> {
    if crate::local::memory::check_allocation(element_count(&sides)? * scalar.size()).is_err() {
        refuse!("a chunk of shape {sides:?} does not fit in memory");
    }
    Ok(sides)
}

impl Chunks {
    /// Whether the chunks over some part's rows hold a quarter more rows than a part's share.
    pub fn are_worth_dealing(&self, parts: usize) -> bool {
        let is_sound = self.sides.len() == self.shape.len() && !self.sides.contains(&0);
        let (Some(&rows), true, false) = (self.shape.first(), is_sound, self.shape.contains(&0))
        else {
            return false;
        };
        let (split, side) = (Split::even(rows, parts), self.sides[0]);
        (0..parts).map(|part| split.span(part)).filter(|span| !span.is_empty()).any(|span| {
            let decoded = span.end.next_multiple_of(side).min(rows) - span.start / side * side;
            4 * decoded > 5 * rows.div_ceil(parts)
        })
    }

    /// Decodes the chunks that a part is dealt, and gives the bytes that each part needs of them.
    pub fn deal(&self, part: usize, parts: usize) -> Result<Vec<Vec<u8>>> {
        let split = Split::even(self.shape[0], parts);
        // Nothing in a file of chunks bounds its shape, so the memory is tried before the work.
        let share = split.span(0).len() * element_count(&self.shape[1..])?;
        drop(Values::new(self.dtype, share)?);
        let mut parcels = vec![Vec::new(); parts];
        for block in self.dealt(part, parts) {
            let count = block.iter().map(Range::len).product();
            let mut values = Values::new(self.dtype, count)?;
            (self.read)(&block, &mut values)?;
            if values.bytes.len() != count * self.dtype.size_in_bytes() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            let row = values.bytes.len() / block[0].len();
            for (owner, parcel) in parcels.iter_mut().enumerate() {
                let rows = overlap(&split.span(owner), &block[0]);
                parcel.extend_from_slice(&values.bytes[rows.start * row..rows.end * row]);
            }
        }
        Ok(parcels)
    }

    /// A part's rows, from the bytes that each part has [dealt](Self::deal) it.
    pub fn collect(&self, part: usize, parcels: Vec<Vec<u8>>) -> Result<Values> {
        let (parts, size) = (parcels.len(), self.dtype.size_in_bytes());
        let mine = Split::even(self.shape[0], parts).span(part);
        let count = mine.len() * element_count(&self.shape[1..])?;
        let mut values = Values::new(self.dtype, count)?;
        values.bytes.resize(count * size, 0);
        for (sender, parcel) in parcels.into_iter().enumerate() {
            let mut rest = &parcel[..];
            for mut block in self.dealt(sender, parts) {
                block[0] = overlap(&block[0], &mine);
                // The last dims, as far as the block has all of them, lie together.
                let cut = (1..block.len()).rfind(|&dim| block[dim].len() < self.shape[dim]);
                let (outer, inner) = block.split_at(cut.unwrap_or(0));
                let stride: usize = self.shape[outer.len() + 1..].iter().product();
                let run = inner[0].len() * stride * size;
                for index in 0..outer.iter().map(Range::len).product() {
                    let (mut left, mut at) = (index, inner[0].start * stride);
                    let mut step = stride * self.shape[outer.len()];
                    for (range, side) in outer.iter().zip(&self.shape).rev() {
                        at += (range.start + left % range.len()) * step;
                        (left, step) = (left / range.len(), step * side);
                    }
                    let bytes = rest.split_off(..run).ok_or(ErrorKind::UnexpectedEof)?;
                    values.bytes[at * size..][..run].copy_from_slice(bytes);
                }
            }
        }
        Ok(values)
    }

    /// A part's even range of all chunks in row-major order, as a few blocks.
    fn dealt(&self, part: usize, parts: usize) -> Vec<Vec<Range<usize>>> {
        let dims = 0..self.shape.len();
        let counts =
            Vec::from_iter(dims.clone().map(|dim| self.shape[dim].div_ceil(self.sides[dim])));
        let stride = |dim: usize| counts[dim + 1..].iter().product::<usize>();
        let (mut left, mut blocks) =
            (Split::even(counts[0] * stride(0), parts).span(part), Vec::new());
        let fits = |dim, left: &Range<usize>| {
            left.start.is_multiple_of(stride(dim)) && stride(dim) <= left.len()
        };
        // Each block has one chunk of the dims before `cut`, and all of those after it.
        while let Some(cut) = dims.clone().find(|&dim| fits(dim, &left)) {
            let place = |dim: usize| left.start / stride(dim) % counts[dim];
            let taken = (left.len() / stride(cut)).min(counts[cut] - place(cut));
            let range = |dim: usize| {
                let count = match dim.cmp(&cut) {
                    Ordering::Less => 1,
                    Ordering::Equal => taken,
                    Ordering::Greater => counts[dim],
                };
                let side = self.sides[dim];
                place(dim) * side..self.shape[dim].min((place(dim) + count) * side)
            };
            blocks.push(dims.clone().map(range).collect());
            left.start += taken * stride(cut);
        }
        blocks
    }
}
