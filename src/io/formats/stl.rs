//! STL, as text or binary. The points are the distinct corners, in the order of their first use.
//!
//! The file does not number its corners, so whoever opens it holds a table of them all.

use std::collections::HashMap;
use std::io::{Read, Result};
use std::sync::Arc;

use candle_core::DType;

use super::array::Array;
use super::input::{Source, read_bytes};
use super::{CellKind, CellRun, Contents, quoted};

const HEADER: u64 = 84;
const TRIANGLE: usize = 50;

/// The bits of three f32 coordinates.
type Corner = [u32; 3];

pub fn open(source: Source) -> Result<Contents> {
    let binary = is_binary(&source)?;
    let (mut ids, mut points, mut count) = (HashMap::new(), Vec::new(), 0);
    for_each_triangle(&source, binary, |corners| {
        count += 1;
        for corner in corners {
            ids.entry(corner).or_insert_with(|| {
                points.push(corner);
                points.len() as i64 - 1
            });
        }
        Ok(())
    })?;

    let ids = Arc::new(ids);
    let points = Array::new([points.len(), 3], DType::F32, move |rows, values| {
        values.bytes.extend(bytemuck::cast_slice::<Corner, u8>(&points[rows]));
        Ok(())
    });
    let cells = CellRun::new(count, move |rows, sink| {
        let mut row = 0;
        for_each_triangle(&source, binary, |corners| {
            if rows.contains(&row) {
                sink(
                    CellKind::polygon(3),
                    &corners.map(|corner| *ids.get(&corner).unwrap_or(&-1)),
                )?;
            }
            row += 1;
            Ok(())
        })
    });
    Ok(Contents { points: Some(points), cells: vec![cells], ..Contents::default() })
}

/// Binary files may start with "solid" too, but text has no zero byte.
fn is_binary(source: &Source) -> Result<bool> {
    let mut start = Vec::new();
    source.at(0)?.take(512).read_to_end(&mut start)?;
    let text = String::from_utf8_lossy(&start).to_ascii_lowercase();
    let utf16 = start.starts_with(b"\xff\xfes\0") || start.starts_with(b"\xfe\xff\0s");
    Ok(!utf16
        && (start.contains(&0)
            || !text.trim_start_matches('\u{feff}').trim_start().starts_with("solid")))
}

fn for_each_triangle(
    source: &Source,
    binary: bool,
    mut take: impl FnMut([Corner; 3]) -> Result<()>,
) -> Result<()> {
    // Adding zero makes -0 the same corner as 0.
    let take =
        |corners: [[f32; 3]; 3]| take(corners.map(|corner| corner.map(|x| (x + 0.).to_bits())));
    if binary { read_binary(source, take) } else { read_text(source, take) }
}

fn read_binary(source: &Source, mut take: impl FnMut([[f32; 3]; 3]) -> Result<()>) -> Result<()> {
    let mut input = source.at(HEADER - 4)?;
    let count = u32::from_le_bytes(read_bytes(&mut input)?) as usize;
    let end = source.end_of(HEADER, count, TRIANGLE, "triangles")?;
    if source.len - end >= TRIANGLE as u64 {
        refuse!("the header promises {count} triangles, but the file holds more");
    }
    (0..count).try_for_each(|_| {
        let triangle: [u8; TRIANGLE] = read_bytes(&mut input)?;
        take(bytemuck::pod_read_unaligned(&triangle[12..48]))
    })
}

fn read_text(source: &Source, mut take: impl FnMut([[f32; 3]; 3]) -> Result<()>) -> Result<()> {
    let (mut lines, mut corners, mut ended) = (source.lines()?, Vec::new(), false);
    while lines.advance_to_text()? {
        lines.line.make_ascii_lowercase();
        let mut words = lines.line.split_whitespace();
        ended = false;
        match words.next().unwrap_or_default() {
            "vertex" if corners.len() < 3 => {
                let mut coordinate = || lines.parse(words.next(), "a number");
                corners.push([coordinate()?, coordinate()?, coordinate()?]);
            }
            "endloop" if corners.len() == 3 => {
                take([corners[0], corners[1], corners[2]])?;
                corners.clear();
            }
            "vertex" | "endloop" => return Err(lines.fault("a facet must have three corners")),
            "solid" | "facet" | "outer" | "endfacet" | "color" => {}
            "endsolid" => ended = corners.is_empty(),
            "end" if words.next() == Some("solid") => ended = corners.is_empty(),
            word => {
                return Err(lines.fault(format!("{} does not belong in an STL file", quoted(word))));
            }
        }
    }
    if !ended {
        refuse!("truncated: the file does not end with \"endsolid\"");
    }
    Ok(())
}
