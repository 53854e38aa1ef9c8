//! Image, rectilinear and structured grids, whose cells follow from their extent.

use std::io::Result;
use std::ops::Range;
use std::str::FromStr;

use candle_core::DType;

use crate::io::formats::array::Array;
use crate::io::formats::data_array::DataArray;
use crate::io::formats::scalar::Number;
use crate::io::formats::values::element_count;
use crate::io::formats::{CellKind, CellRun, fault, quoted};
use crate::local::memory::check_allocation;

/// A box of indices, which are numbered with x fastest.
#[derive(Clone, Copy, PartialEq)]
pub struct Extent {
    first: [i64; 3],
    sides: [usize; 3],
}

/// Where the points of an image are.
#[derive(Clone, Copy)]
pub struct Frame {
    pub origin: [f64; 3],
    pub spacing: [f64; 3],
    /// A matrix, by rows.
    pub direction: [f64; 9],
}

/// The N numbers of a text.
pub fn numbers<T: FromStr, const N: usize>(text: &str) -> Result<[T; N]> {
    let all: Option<Vec<T>> = text.split_whitespace().map(|word| word.parse().ok()).collect();
    all.and_then(|all| all.try_into().ok())
        .ok_or_else(|| fault(format!("{} is not {N} numbers in range", quoted(text))))
}

impl Extent {
    /// From the first and the last index along each axis.
    pub fn new(bounds: [i32; 6]) -> Result<Self> {
        let first = [0, 2, 4].map(|at| i64::from(bounds[at]));
        let side = |axis: usize| (i64::from(bounds[2 * axis + 1]) + 1 - first[axis]).max(0);
        let sides = [0, 1, 2].map(|axis| side(axis) as usize);
        element_count(&[sides[0], sides[1], sides[2], 8])?;
        Ok(Self { first, sides })
    }

    pub fn count(self) -> usize {
        self.sides.iter().product()
    }

    /// The box of the cells between these points. An axis of one point has one layer of cells.
    pub fn of_cells(self) -> Self {
        Self { sides: self.sides.map(|side| side - usize::from(side > 1)), ..self }
    }

    fn place(self, row: usize) -> [usize; 3] {
        let [x, y, _] = self.sides;
        [row % x, row / x % y, row / x / y]
    }

    fn row(self, [x, y, z]: [usize; 3]) -> usize {
        x + self.sides[0] * (y + self.sides[1] * z)
    }

    /// Hexahedra, or with fewer axes quadrilaterals, lines or a vertex. VTK's voxels and pixels
    /// would be wrong in a grid that is bent or turned.
    pub fn cells(self) -> CellRun {
        const CORNERS: [usize; 8] = [0b000, 0b001, 0b011, 0b010, 0b100, 0b101, 0b111, 0b110];
        let strides = [1, self.sides[0], self.sides[0] * self.sides[1]];
        let steps = Vec::from_iter((0..3).filter(|&at| self.sides[at] > 1).map(|at| strides[at]));
        let kind = CellKind([1, 3, 9, 12][steps.len()]);
        let offset = |bits: &usize| -> usize {
            steps.iter().enumerate().map(|(bit, step)| (bits >> bit & 1) * step).sum()
        };
        let offsets = Vec::from_iter(CORNERS[..1 << steps.len()].iter().map(offset));
        CellRun::new(self.of_cells().count(), move |rows, sink| {
            // No length of a file bounds these.
            check_allocation(rows.len() * (offsets.len() + 2) * 8).map_err(fault)?;
            let mut cell = Vec::new();
            rows.into_iter().try_for_each(|row| {
                let first = self.row(self.of_cells().place(row));
                cell.clear();
                cell.extend(offsets.iter().map(|offset| (first + offset) as i64));
                sink(kind, &cell)
            })
        })
    }

    pub fn image(self, frame: Frame) -> Array {
        Array::new([self.count(), 3], DType::F64, move |rows, values| {
            for place in rows.map(|row| self.place(row)) {
                let index = [0, 1, 2].map(|axis| (self.first[axis] + place[axis] as i64) as f64);
                for (direction, origin) in frame.direction.chunks(3).zip(frame.origin) {
                    let step = |axis: usize| direction[axis] * frame.spacing[axis] * index[axis];
                    values.push(Number::Float(step(0) + step(1) + step(2) + origin))?;
                }
            }
            Ok(())
        })
    }

    /// The points that have these coordinates along each axis.
    pub fn rectilinear(self, axes: Vec<DataArray>) -> Result<Array> {
        let counts = Vec::from_iter(axes.iter().map(|axis| axis.count));
        if counts != self.sides {
            refuse!("a grid of {:?} points has {counts:?} coordinates", self.sides);
        }
        let is_narrow = axes.iter().all(|axis| axis.scalar.dtype() == DType::F32);
        let dtype = if is_narrow { DType::F32 } else { DType::F64 };
        Ok(Array::new([self.count(), 3], dtype, move |rows, values| {
            let read = |axis: &DataArray| {
                let mut numbers = axis.numbers(0)?;
                (0..axis.count).map(|_| Ok(numbers.read()?.float())).collect()
            };
            let axes: Vec<Vec<f64>> = axes.iter().map(read).collect::<Result<_>>()?;
            let mut places = rows.flat_map(|row| axes.iter().zip(self.place(row)));
            places.try_for_each(|(axis, at)| values.push(Number::Float(axis[at])))
        }))
    }

    /// One array from its boxes, which are alike but for their rows, and may overlap.
    pub fn stitch(self, mut boxes: Vec<(Self, Array)>) -> Result<Array> {
        if boxes.len() == 1 && boxes[0].0 == self {
            return Ok(boxes.remove(0).1);
        }
        let is_inside = |inner: &Self, axis: usize| {
            let start = inner.first[axis] - self.first[axis];
            start >= 0 && start as usize + inner.sides[axis] <= self.sides[axis]
        };
        if !boxes.iter().all(|(inner, _)| (0..3).all(|axis| is_inside(inner, axis))) {
            refuse!("a piece reaches beyond the grid's whole extent");
        }
        const GAP: &str = "the pieces do not cover the grid's whole extent";
        if boxes.iter().map(|(inner, _)| inner.count() as u128).sum::<u128>() < self.count() as u128
        {
            refuse!("{GAP}");
        }
        let (mut shape, dtype) = (boxes[0].1.shape.clone(), boxes[0].1.dtype);
        shape[0] = self.count();
        let size = shape[1..].iter().product::<usize>() * dtype.size_in_bytes();
        Ok(Array::new(shape, dtype, move |rows, values| {
            values.bytes.resize(rows.len() * size, 0);
            let mut is_filled = vec![false; rows.len()];
            for (inner, array) in &boxes {
                let outer = |row| self.row_of(*inner, row);
                let local = first_from(inner.count(), outer, rows.start)
                    ..first_from(inner.count(), outer, rows.end);
                let read = array.values(local.clone())?;
                for (row, bytes) in local.zip(read.bytes.chunks(size)) {
                    let at = outer(row) - rows.start;
                    values.bytes[at * size..][..size].copy_from_slice(bytes);
                    is_filled[at] = true;
                }
            }
            if is_filled.contains(&false) {
                refuse!("{GAP}");
            }
            Ok(())
        }))
    }

    /// The number that a row of a box inside this one has here.
    fn row_of(self, inner: Self, row: usize) -> usize {
        let place = inner.place(row);
        self.row([0, 1, 2].map(|at| place[at] + (inner.first[at] - self.first[at]) as usize))
    }
}

/// The first of `count` rows at which a rising function reaches `least`.
fn first_from(count: usize, function: impl Fn(usize) -> usize, least: usize) -> usize {
    let mut open: Range<usize> = 0..count;
    while !open.is_empty() {
        let middle = open.start + open.len() / 2;
        open = if function(middle) < least { middle + 1..open.end } else { open.start..middle };
    }
    open.start
}

impl Default for Frame {
    fn default() -> Self {
        Self { origin: [0.; 3], spacing: [1.; 3], direction: [1., 0., 0., 0., 1., 0., 0., 0., 1.] }
    }
}
