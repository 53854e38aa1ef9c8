//! The faces of polyhedra, which XML files keep apart from the cells.

use std::io::Result;
use std::ops::Range;

use crate::io::formats::data_array::DataArray;

/// Each layout has an end for every cell, in `ends`.
pub enum Faces {
    /// Before VTK 9.4: counts and points in one list. Cells of other kinds end at -1.
    Inline { faces: DataArray, ends: DataArray },
    /// Each cell has the numbers of its faces, which other cells may share.
    Numbered { numbers: DataArray, ends: DataArray, points: DataArray, face_ends: DataArray },
}

impl Faces {
    /// For each cell, the number of its faces, and then each face's number of points and the points.
    pub fn read(&self, cells: Range<usize>) -> Result<Vec<Vec<i64>>> {
        match self {
            Self::Inline { faces, ends } => lists(faces, ends, cells),
            Self::Numbered { numbers, ends, points, face_ends } => {
                let cells = lists(numbers, ends, cells)?;
                let mut used = cells.concat();
                used.sort_unstable();
                used.dedup();
                let faces = numbered(points, face_ends, &used)?;
                let spell = |numbers: Vec<i64>| {
                    let mut cell = vec![numbers.len() as i64];
                    for number in numbers {
                        let face = &faces[used.partition_point(|&other| other < number)];
                        cell.push(face.len() as i64);
                        cell.extend(face);
                    }
                    cell
                };
                Ok(cells.into_iter().map(spell).collect())
            }
        }
    }
}

/// Each cell's stretch of `values`, which is empty if it does not end after those before it.
fn lists(values: &DataArray, ends: &DataArray, cells: Range<usize>) -> Result<Vec<Vec<i64>>> {
    let mut start = last_end(ends, cells.start)?;
    let (mut values, mut ends) = (values.numbers(start)?, ends.numbers(cells.start)?);
    let list = |_| {
        let size = (ends.read()?.int::<i64>()?.max(0) as usize).saturating_sub(start);
        start += size;
        (0..size).map(|_| values.read()?.int()).collect()
    };
    cells.map(list).collect()
}

/// Where the last polyhedron before a cell ends. It looks back ever further.
fn last_end(ends: &DataArray, mut cell: usize) -> Result<usize> {
    let (mut end, mut reach) = (0, 256);
    while end == 0 && cell > 0 {
        let from = cell.saturating_sub(reach);
        let mut numbers = ends.numbers(from)?;
        for _ in from..cell {
            end = end.max(numbers.read()?.int::<i64>()?);
        }
        (cell, reach) = (from, reach * 4);
    }
    Ok(end as usize)
}

/// The points of the faces that have these ascending numbers.
fn numbered(points: &DataArray, ends: &DataArray, used: &[i64]) -> Result<Vec<Vec<i64>>> {
    if let Some(stray) = used.iter().find(|&&face| face < 0 || face as usize >= ends.count) {
        refuse!("there is no face {stray} among the {}, counted from 0", ends.count);
    }
    let first = used.first().map_or(0, |&face| face as usize);
    let mut ends = ends.numbers(first.saturating_sub(1))?;
    let mut start: usize = if first > 0 { ends.read()?.int()? } else { 0 };
    let (mut points, mut faces) = (points.numbers(start)?, Vec::new());
    for face in first..used.last().map_or(0, |&face| face as usize + 1) {
        let Some(size) = ends.read()?.int::<usize>()?.checked_sub(start) else {
            refuse!("the faces' offsets fall at face {face}");
        };
        start += size;
        let corners = (0..size).map(|_| points.read()?.int()).collect::<Result<_>>()?;
        if used[faces.len()] as usize == face {
            faces.push(corners);
        }
    }
    Ok(faces)
}
