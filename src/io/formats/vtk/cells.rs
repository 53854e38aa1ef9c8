//! What both forms share: cells, and arrays of tuples.

use std::io::Result;

use crate::io::formats::array::Array;
use crate::io::formats::data_array::DataArray;
use crate::io::formats::{CellKind, CellRun, Contents};

pub const UNREAD: &str = "arrays that are not numbers for each point or cell";

/// The note for a file that marks points or cells as hidden, or as copies from another piece.
pub fn ghost_note(contents: &Contents) -> Option<String> {
    const MARKS: &str = "vtkGhostType";
    let marks = contents.field(MARKS).or(contents.cell_field(MARKS));
    marks.map(|_| format!("points and cells that {MARKS:?} marks as copies or as hidden are kept"))
}

/// Where the kinds of a run of cells come from.
pub enum Kinds {
    Listed(DataArray),
    /// From the number of points, in polygonal data.
    BySize(fn(usize) -> CellKind),
}

/// How a list of points is cut into cells.
pub enum Cuts {
    /// Each cell starts with its number of points.
    Inline,
    /// Where each cell ends, after `skipped` other values.
    Ends { stored: DataArray, skipped: usize },
}

pub fn cell_run(
    count: usize,
    connectivity: DataArray,
    cuts: Cuts,
    kinds: Kinds,
) -> Result<CellRun> {
    if matches!(&kinds, Kinds::Listed(types) if types.count != count) {
        refuse!("the {count} cells do not have one type each");
    }
    Ok(CellRun::new(count, move |rows, sink| {
        // Inline cuts are found only by reading from the first cell on.
        let (mut first, mut start, mut ends) = (0, 0usize, None);
        if let Cuts::Ends { stored, skipped } = &cuts {
            first = rows.start;
            let numbers = ends.insert(stored.numbers(skipped + first - first.min(1))?);
            start = if first > 0 { numbers.read()?.int()? } else { 0 };
        }
        let mut points = connectivity.numbers(start)?;
        let mut kind: Box<dyn FnMut(usize) -> Result<CellKind>> = match &kinds {
            Kinds::Listed(types) => {
                let mut types = types.numbers(rows.start)?;
                Box::new(move |_| types.read()?.int().map(CellKind))
            }
            Kinds::BySize(kind) => Box::new(|size| Ok(kind(size))),
        };
        let mut cell = Vec::new();
        for row in first..rows.end {
            let size = match &mut ends {
                None => points.read()?.int()?,
                Some(ends) => match ends.read()?.int::<usize>()?.checked_sub(start) {
                    Some(size) => size,
                    None => refuse!("the cells' offsets fall at cell {row}"),
                },
            };
            cell.clear();
            for _ in 0..size {
                cell.push(points.read()?.int()?);
            }
            start += size;
            if row >= rows.start {
                sink(kind(size)?, &cell)?;
            }
        }
        Ok(())
    }))
}

/// One component is a vector, and more are a matrix.
pub fn tuples(stored: DataArray, rows: usize, components: usize) -> Result<Array> {
    if components == 0 {
        refuse!("an array has no components");
    }
    stored.into_array(if components == 1 { vec![rows] } else { vec![rows, components] })
}
