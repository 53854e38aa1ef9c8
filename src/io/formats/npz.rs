//! NumPy's `.npz`: a zip archive of `.npy` files, which may be compressed.

use std::io::{BufRead, BufReader, Read, Result};

use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use zip::{CompressionMethod, ZipArchive};

use super::array::Array;
use super::data_array::{DataArray, Encoding};
use super::input::{MAX_EXPANSION, Source, discard};
use super::npy::Header;
use super::values::element_count;
use super::{Contents, fault};

/// A file in the archive.
#[derive(Clone)]
struct Member {
    source: Source,
    start: u64,
    /// Its bytes in the archive, and once they are decompressed.
    stored: u64,
    plain: u64,
    /// Of the plain bytes, if they are compressed.
    checksum: Option<u32>,
}

pub fn open(source: Source) -> Result<Contents> {
    let damaged = |error| fault(format!("not a zip archive, or a truncated one: {error}"));
    let mut archive = ZipArchive::new(source.briefly_at(0)?).map_err(damaged)?;
    let mut arrays = Vec::new();
    for at in 0..archive.len() {
        let file = archive.by_index_raw(at).map_err(damaged)?;
        if file.is_dir() {
            continue;
        }
        let (method, name) = (file.compression(), file.name().map_err(damaged)?);
        let member = Member {
            source: source.clone(),
            start: file.data_start().unwrap_or(source.len),
            stored: file.compressed_size(),
            plain: file.size(),
            checksum: (method == CompressionMethod::DEFLATE).then(|| file.crc32()),
        };
        let is_known = member.checksum.is_some() || method == CompressionMethod::STORE;
        let array = match is_known && !file.encrypted() {
            true => member.array(),
            false => Err(fault("it is encrypted, or compressed otherwise than by deflate")),
        };
        arrays.push((name.strip_suffix(".npy").unwrap_or(&name).to_owned(), array));
    }
    Contents::of_tensors(arrays)
}

impl Member {
    fn array(self) -> Result<Array> {
        let (stored, plain) = (self.stored, self.plain);
        self.source.end_of(self.start, stored as usize, 1, "bytes of an array")?;
        if plain > stored * if self.checksum.is_some() { MAX_EXPANSION } else { 1 } {
            refuse!("the header promises {plain} bytes from {stored}");
        }
        let header = Header::read(&mut self.bytes(0)?, plain)?;
        let ((scalar, order), count) = (header.scalar()?, element_count(&header.shape)?);
        let (offset, size) = (header.size, scalar.size() as u64);
        if offset + count as u64 * size > plain {
            let held = (plain - offset) / size;
            refuse!("truncated: the header promises {count} values, but the array holds {held}");
        }
        header.array(match self.checksum {
            None => {
                let (start, encoding) = (self.start + offset, Encoding::Raw(order));
                DataArray::new(&self.source, start, encoding, scalar, count)?
            }
            Some(_) => DataArray::streamed(scalar, order, count, move |skipped| {
                self.bytes(offset + skipped)
            }),
        })
    }

    /// The plain bytes, after the first `skipped`.
    fn bytes(&self, skipped: u64) -> Result<Box<dyn BufRead>> {
        let stored = self.source.briefly_at(self.start)?.take(self.stored);
        let mut input: Box<dyn BufRead> = match self.checksum {
            None => Box::new(stored),
            Some(checksum) => {
                let plain = CrcReader::new(DeflateDecoder::new(stored).take(self.plain));
                Box::new(BufReader::new(Checked { plain, left: self.plain, checksum }))
            }
        };
        discard(&mut input, skipped)?;
        Ok(input)
    }
}

/// Fails with the last bytes if the checksum is wrong. So the rank with the last row checks for all.
struct Checked<R> {
    plain: CrcReader<R>,
    left: u64,
    checksum: u32,
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        let read = self.plain.read(out).ok();
        self.left -= read.unwrap_or(0) as u64;
        match read {
            Some(count) if self.left > 0 || self.plain.crc().sum() == self.checksum => Ok(count),
            _ => refuse!("the compressed data is damaged"),
        }
    }
}
