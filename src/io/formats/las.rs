//! LAS and LAZ, versions 1.0 to 1.4.
//!
//! LAZ is decoded chunk by chunk here, as `las::Reader::seek` lands on the wrong point in chunks of
//! varying size, and `las::Header` allocates what a damaged file asks for.

use std::io::{Read, Result, Seek, SeekFrom, Take};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use candle_core::DType;
use las::point::Format;
use las::raw::{Header, Vlr};
use laz::LazVlr;
use laz::laszip::ChunkTable;
use laz::record::{
    LayeredPointRecordDecompressor, RecordDecompressor, SequentialPointRecordDecompressor,
};

use super::array::Array;
use super::input::{Input, Source, read_bytes};
use super::scalar::{Number, Order, Scalar};
use super::{Contents, MAX_EXPANSION, fault};

/// The points of a file, each a record of `size` bytes.
struct Records {
    source: Source,
    offset: u64,
    size: usize,
    compressed: Option<(LazVlr, Vec<Chunk>)>,
}

/// Records that were compressed together.
struct Chunk {
    rows: Range<usize>,
    bytes: Range<u64>,
}

pub fn open(source: Source) -> Result<Contents> {
    let mut input = source.at(0)?;
    let header = Header::read_from(&mut input).map_err(las_fault)?;
    let format = Format::new(header.point_data_record_format).map_err(las_fault)?;
    let count = match (header.number_of_point_records, header.large_file) {
        (0, Some(large)) => large.number_of_point_records as usize,
        (count, _) => count as usize,
    };
    let (offset, size) =
        (header.offset_to_point_data.into(), header.point_data_record_length.into());
    if size < format.len().into() {
        refuse!("records of {size} bytes are too short for their point format");
    }
    let compressed = if format.is_compressed && count > 0 {
        Some(guarded(|| find_chunks(&source, &header, &mut input, count))?)
    } else {
        source.end_of(offset, count, size, "points")?;
        None
    };
    let records = Arc::new(Records { source, offset, size, compressed });

    let fields = fields(&format).into_iter().map(|(name, at, scalar, mask)| {
        let records = records.clone();
        let array = Array::new([count], scalar.dtype(), move |rows, values| {
            records.read(rows, |record| match scalar.decode(&record[at..], Order::Little) {
                Number::Int(bits) => values.push(Number::Int(bits & mask)),
                float => values.push(float),
            })
        });
        (name.to_string(), array)
    });
    let fields = fields.collect();
    let scales = [header.x_scale_factor, header.y_scale_factor, header.z_scale_factor];
    let origin = [header.x_offset, header.y_offset, header.z_offset];
    let points = Array::new([count, 3], DType::F64, move |rows, values| {
        records.read(rows, |record| {
            (0..3).try_for_each(|axis| {
                let steps = Scalar::I32.decode(&record[4 * axis..], Order::Little).float();
                values.push(Number::Float(steps * scales[axis] + origin[axis]))
            })
        })
    });
    Ok(Contents { points: Some(points), fields, ..Contents::default() })
}

/// The name, the place in a record, the type and the bits of each field.
fn fields(format: &Format) -> Vec<(&'static str, usize, Scalar, i128)> {
    let (returns, class, class_bits, mut at) = match format.is_extended {
        true => (0x0f, 16, 0xff, 22),
        false => (0x07, 15, 0x1f, 20),
    };
    let mut fields = vec![
        ("intensity", 12, Scalar::U16, !0),
        ("return_number", 14, Scalar::U8, returns),
        ("classification", class, Scalar::U8, class_bits),
    ];
    let optional = [
        ("gps_time", Scalar::F64, format.has_gps_time),
        ("red", Scalar::U16, format.has_color),
        ("green", Scalar::U16, format.has_color),
        ("blue", Scalar::U16, format.has_color),
        ("nir", Scalar::U16, format.has_nir),
    ];
    for (name, scalar, _) in optional.into_iter().filter(|field| field.2) {
        fields.push((name, at, scalar, !0));
        at += scalar.size();
    }
    fields
}

fn find_chunks(
    source: &Source,
    header: &Header,
    input: &mut Input,
    count: usize,
) -> Result<(LazVlr, Vec<Chunk>)> {
    let description = (0..header.number_of_variable_length_records)
        .map(|_| Vlr::read_from(&mut *input, false).map(las::Vlr::new))
        .find(|record| record.as_ref().map_or(true, las::laz::is_laszip_vlr))
        .ok_or_else(|| fault("the points are compressed, but no record says how"))?
        .map_err(las_fault)?;
    let vlr = LazVlr::from_buffer(&description.data).map_err(fault)?;
    if vlr.items_size() != u64::from(header.point_data_record_length) {
        refuse!("the header and the compression record give different sizes for a point");
    }
    let start = u64::from(header.offset_to_point_data);
    let whole = Chunk { rows: 0..count, bytes: start..source.len };
    // The oldest compressor has no chunks.
    let chunks = if description.data.starts_with(&[1, 0]) {
        vec![whole]
    } else {
        read_chunk_table(source, &vlr, start, count)?
    };
    let holds = |chunk: &Chunk| {
        let bytes = chunk.bytes.end.saturating_sub(chunk.bytes.start);
        chunk.bytes.end <= source.len && chunk.rows.len() as u64 <= bytes * MAX_EXPANSION
    };
    if !chunks.iter().all(holds) || chunks.last().is_none_or(|last| last.rows.end < count) {
        refuse!("truncated: the header promises {count} points, more than the file holds");
    }
    Ok((vlr, chunks))
}

fn read_chunk_table(source: &Source, vlr: &LazVlr, start: u64, count: usize) -> Result<Vec<Chunk>> {
    let address = |at| read_bytes(&mut source.at(at)?).map(i64::from_le_bytes);
    let table = match address(start)? {
        // A writer that could not seek back put the address last.
        -1 => address(source.len - 8)?,
        table => table,
    };
    if table <= start as i64 || table as u64 + 8 > source.len {
        refuse!("truncated: the table of compressed chunks is missing");
    }
    let mut input = source.at(table as u64 + 4)?;
    let entries = u32::from_le_bytes(read_bytes(&mut input)?) as usize;
    // Each chunk starts with one whole record of at least 20 bytes.
    source.end_of(0, entries, 20, "chunks")?;
    input.seek(SeekFrom::Start(table as u64))?;
    let table = ChunkTable::read(&mut input, vlr.uses_variable_size_chunks())?;

    let (mut row, mut byte) = (0usize, start + 8);
    let chunks = table.as_ref().iter().map(|entry| {
        let points = if vlr.uses_variable_size_chunks() {
            entry.point_count
        } else {
            vlr.chunk_size().into()
        };
        let rows = row..row.saturating_add(points as usize).min(count);
        let bytes = byte..byte.saturating_add(entry.byte_count);
        (row, byte) = (rows.end, bytes.end);
        Chunk { rows, bytes }
    });
    Ok(chunks.collect())
}

impl Records {
    fn read(&self, rows: Range<usize>, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut record = vec![0; self.size];
        let Some((vlr, chunks)) = &self.compressed else {
            let mut input = self.source.at(self.offset + (rows.start * self.size) as u64)?;
            return rows.into_iter().try_for_each(|_| {
                input.read_exact(&mut record)?;
                take(&record)
            });
        };
        let mut needed = chunks
            .iter()
            .filter(|chunk| chunk.rows.start < rows.end && rows.start < chunk.rows.end);
        guarded(|| {
            needed.try_for_each(|chunk| {
                let input =
                    self.source.at(chunk.bytes.start)?.take(chunk.bytes.end - chunk.bytes.start);
                let mut decoder: Box<dyn RecordDecompressor<Take<Input>>> =
                    match vlr.items()[0].version() {
                        1 | 2 => Box::new(SequentialPointRecordDecompressor::new(input)),
                        _ => Box::new(LayeredPointRecordDecompressor::new(input)),
                    };
                decoder.set_fields_from(vlr.items()).map_err(fault)?;
                for row in chunk.rows.start..chunk.rows.end.min(rows.end) {
                    decoder.decompress_next(&mut record)?;
                    if row >= rows.start {
                        take(&record)?;
                    }
                }
                Ok(())
            })
        })
    }
}

/// The decompressor trusts its input, and can panic on damaged data.
fn guarded<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(decode))
        .unwrap_or_else(|_| refuse!("the compressed points are damaged"))
}

fn las_fault(error: las::Error) -> std::io::Error {
    match error {
        las::Error::Io(error) => error,
        las::Error::InvalidFileSignature(_) => {
            fault("not a LAS file: it does not start with \"LASF\"")
        }
        error => fault(error),
    }
}
