//! Joins the pieces of a data set, in the order that VTK gives them.

use std::io::Result;
use std::ops::Range;

use super::cells::{UNREAD, ghost_note};
use super::grid::Extent;
use crate::io::formats::array::Array;
use crate::io::formats::{CellRun, Contents, left_out};
use crate::sharding::overlap;

type Fields = Vec<(String, Array)>;

pub struct Piece {
    pub points: Array,
    pub fields: Fields,
    pub cell_fields: Fields,
    /// The cells of a mesh, each run with the number of its section.
    pub cells: Vec<(usize, CellRun)>,
    /// Of a grid.
    pub extent: Option<Extent>,
    pub unread: Vec<String>,
    /// Cell fields that cannot be read, each with the reason.
    pub refused: Vec<(String, String)>,
}

/// `whole` is the extent of a grid.
pub fn join(mut pieces: Vec<Piece>, whole: Option<Extent>) -> Result<Contents> {
    // Writers leave the arrays out of a piece that is empty.
    match pieces.iter().any(|piece| piece.points.rows() > 0) {
        true => pieces.retain(|piece| piece.points.rows() > 0),
        false => pieces.truncate(1),
    }
    if pieces.is_empty() {
        refuse!("not a complete VTK XML file: it has no Piece tag");
    }
    let points = Vec::from_iter(pieces.iter().map(|piece| piece.points.clone()));
    if !points.iter().all(|array| are_alike(array, &points[0])) {
        refuse!("the pieces' points differ in their type");
    }
    let (mut contents, mut partial) = (Contents::default(), Vec::new());
    let fields = common(pieces.iter().map(|piece| Some(&piece.fields)), &mut partial);
    let has_cells = |piece: &&Piece| piece.extent.is_some() || !piece.cells.is_empty();
    let cell_fields =
        pieces.iter().map(|piece| Some(piece).filter(has_cells).map(|piece| &piece.cell_fields));
    let cell_fields = common(cell_fields, &mut partial);
    let unread = distinct(pieces.iter().flat_map(|piece| piece.unread.clone()));
    contents.notes.extend(left_out(UNREAD, &unread));
    let unlike = "arrays that are not alike in all pieces";
    contents.notes.extend(left_out(unlike, &distinct(partial)));
    contents.leave_out(distinct(pieces.iter().flat_map(|piece| piece.refused.clone())));

    let extents: Option<Vec<_>> = pieces.iter().map(|piece| piece.extent).collect();
    if let (Some(whole), Some(extents)) = (whole, extents) {
        // A file of one piece may give the extent of the grid that it was cut from.
        let whole = if let [only] = extents[..] { only } else { whole };
        let stitch = |arrays: Vec<Option<Array>>, of: fn(Extent) -> Extent| {
            let boxes = extents.iter().map(|&extent| of(extent)).zip(arrays.into_iter().flatten());
            of(whole).stitch(boxes.collect())
        };
        contents.points = Some(stitch(points.into_iter().map(Some).collect(), |points| points)?);
        for (name, arrays) in fields {
            contents.fields.push((name, stitch(arrays, |points| points)?));
        }
        for (name, arrays) in cell_fields {
            contents.cell_fields.push((name, stitch(arrays, Extent::of_cells)?));
        }
        contents.cells.push(whole.cells());
    } else {
        if pieces.len() > 1 {
            let note = "pieces follow each other: a point that two of them share is there twice";
            contents.notes.push(format!("the {} {note}", pieces.len()));
        }
        let all_rows = |array: Array| (0..array.rows(), array);
        contents.points = Some(chain(points.into_iter().map(all_rows).collect()));
        for (name, arrays) in fields {
            contents
                .fields
                .push((name, chain(arrays.into_iter().flatten().map(all_rows).collect())));
        }
        let runs = runs_by_section(pieces);
        for (name, arrays) in cell_fields {
            let parts = runs.iter().filter_map(|run| Some((run.1.clone(), arrays[run.0].clone()?)));
            contents.cell_fields.push((name, chain(parts.collect())));
        }
        contents.cells = runs.into_iter().map(|(_, _, run)| run).collect();
    }
    contents.notes.extend(ghost_note(&contents));
    Ok(contents)
}

/// All pieces' vertices come first, then their lines, and so on. Each run has the number of its
/// piece, and its rows among that piece's cells.
fn runs_by_section(pieces: Vec<Piece>) -> Vec<(usize, Range<usize>, CellRun)> {
    let (mut runs, mut points) = (Vec::new(), 0..0);
    for (at, piece) in pieces.into_iter().enumerate() {
        points = points.end..points.end + piece.points.rows();
        let mut rows = 0..0;
        for (section, run) in piece.cells {
            rows = rows.end..rows.end + run.count;
            runs.push((
                section,
                (at, rows.clone(), CellRun { points: Some(points.clone()), ..run }),
            ));
        }
    }
    runs.sort_by_key(|(section, _)| *section);
    runs.into_iter().map(|(_, run)| run).collect()
}

/// The fields that are alike in all the pieces that count, with each piece's array. The names of
/// the others go to `partial`.
fn common<'a>(
    pieces: impl Iterator<Item = Option<&'a Fields>> + Clone,
    partial: &mut Vec<String>,
) -> Vec<(String, Vec<Option<Array>>)> {
    let mut found = Vec::new();
    for (name, first) in pieces.clone().flatten().next().into_iter().flatten() {
        let find = |fields: Option<&Fields>| match fields {
            None => Some(None),
            Some(fields) => {
                let (_, array) = fields.iter().find(|field| field.0 == *name)?;
                are_alike(array, first).then(|| Some(array.clone()))
            }
        };
        found
            .extend(pieces.clone().map(find).collect::<Option<_>>().map(|all| (name.clone(), all)));
    }
    let names = pieces.flatten().flatten().map(|(name, _)| name);
    partial.extend(names.filter(|&name| found.iter().all(|field| field.0 != *name)).cloned());
    found
}

fn are_alike(a: &Array, b: &Array) -> bool {
    a.dtype == b.dtype && a.shape[1..] == b.shape[1..]
}

fn distinct<T: Clone + Eq + std::hash::Hash>(all: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = std::collections::HashSet::new();
    all.into_iter().filter(|item| seen.insert(item.clone())).collect()
}

/// Ranges of the rows of arrays that are alike, one after the other.
fn chain(parts: Vec<(Range<usize>, Array)>) -> Array {
    let (mut shape, dtype) = (parts[0].1.shape.clone(), parts[0].1.dtype);
    shape[0] = parts.iter().map(|(rows, _)| rows.len()).sum();
    Array::new(shape, dtype, move |rows, values| {
        let mut start = 0;
        parts.iter().try_for_each(|(part, array)| {
            let mine = overlap(&rows, &(start..start + part.len()));
            start += part.len();
            array.append(part.start + mine.start..part.start + mine.end, values)
        })
    })
}
