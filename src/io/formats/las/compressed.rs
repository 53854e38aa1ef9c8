//! LAZ is decoded chunk by chunk here, as `las::Reader::seek` lands on the wrong point in chunks of
//! varying size.

use std::io::{Read, Result, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use las::raw::Header;
use laz::laszip::ChunkTable;
use laz::record::{
    LayeredPointRecordDecompressor, RecordDecompressor, SequentialPointRecordDecompressor,
};
use laz::{LazItemType, LazVlr};

use crate::io::formats::fault;
use crate::io::formats::input::{MAX_EXPANSION, Source, read_bytes};
use crate::io::formats::messages;
use crate::io::formats::records::{Records, Take};

/// Records that were compressed together.
struct Chunk {
    rows: Range<usize>,
    bytes: Range<u64>,
}

/// `description` is the record that says how they are compressed.
pub fn records(
    source: Source,
    header: &Header,
    description: &[u8],
    count: usize,
) -> Result<Records> {
    let (vlr, chunks) = guarded(|| find_chunks(&source, header, description, count))?;
    let read = move |rows: Range<usize>, take: Take| {
        let is_needed = |chunk: &&Chunk| chunk.rows.start < rows.end && rows.start < chunk.rows.end;
        let mut needed = chunks.iter().filter(is_needed);
        guarded(|| needed.try_for_each(|chunk| chunk.read(&source, &vlr, &rows, take)))
    };
    Ok(Records { count, read: Arc::new(read) })
}

fn find_chunks(
    source: &Source,
    header: &Header,
    description: &[u8],
    count: usize,
) -> Result<(LazVlr, Vec<Chunk>)> {
    let vlr = LazVlr::from_buffer(description).map_err(fault)?;
    if vlr.items_size() != u64::from(header.point_data_record_length) {
        refuse!("the header and the compression record give different sizes for a point");
    }
    let start = u64::from(header.offset_to_point_data);
    let whole = Chunk { rows: 0..count, bytes: start..source.len };
    // The oldest compressor has no chunks.
    let chunks = if description.starts_with(&[1, 0]) {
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

impl Chunk {
    fn read(&self, source: &Source, vlr: &LazVlr, rows: &Range<usize>, take: Take) -> Result<()> {
        let input = source.at(self.bytes.start)?.take(self.bytes.end - self.bytes.start);
        let mut decoder: Box<dyn RecordDecompressor<_>> = match vlr.items()[0].version() {
            1 | 2 => Box::new(SequentialPointRecordDecompressor::new(input)),
            _ => {
                self.check_layers(source, vlr)?;
                Box::new(LayeredPointRecordDecompressor::new(input))
            }
        };
        decoder.set_fields_from(vlr.items()).map_err(fault)?;
        let mut record = vec![0; vlr.items_size() as usize];
        for row in self.rows.start..self.rows.end.min(rows.end) {
            decoder.decompress_next(&mut record)?;
            if row >= rows.start {
                take(&record)?;
            }
        }
        Ok(())
    }

    /// The sizes of the layers follow the first point and a count, and the decoder allocates them.
    fn check_layers(&self, source: &Source, vlr: &LazVlr) -> Result<()> {
        let layers = vlr.items().iter().map(|item| match item.item_type() {
            LazItemType::Point14 => 9,
            LazItemType::RGBNIR14 => 2,
            LazItemType::Byte14(bytes) => bytes.into(),
            _ => 1usize,
        });
        let mut input = source.at(self.bytes.start + vlr.items_size() + 4)?;
        let sizes = (0..layers.sum()).map(|_| read_bytes(&mut input).map(u32::from_le_bytes));
        let (claimed, held) = (
            sizes.map(|size| size.map(u64::from)).sum::<Result<u64>>()?,
            self.bytes.end - self.bytes.start,
        );
        if claimed > held {
            refuse!("the compressed points are damaged: a chunk of {held} bytes claims {claimed}");
        }
        Ok(())
    }
}

fn guarded<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    messages::guarded("the compressed points are damaged", decode)
}
