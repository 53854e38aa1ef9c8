//! The kinds of cell in a mesh, and their sides.

/// A kind of cell, by the number that VTK gives it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct CellKind(pub u8);

type Sides = &'static [[u8; 2]];

const LINE: Sides = &[[0, 1]];
const TRIANGLE: Sides = &[[0, 1], [1, 2], [2, 0]];
const PIXEL: Sides = &[[0, 1], [1, 3], [3, 2], [2, 0]];
const QUAD: Sides = &[[0, 1], [1, 2], [2, 3], [3, 0]];
const TETRAHEDRON: Sides = &[[0, 1], [1, 2], [2, 0], [0, 3], [1, 3], [2, 3]];
#[rustfmt::skip]
const VOXEL: Sides = &[
    [0, 1], [1, 3], [3, 2], [2, 0], [4, 5], [5, 7], [7, 6], [6, 4], [0, 4], [1, 5], [2, 6], [3, 7],
];
#[rustfmt::skip]
const HEXAHEDRON: Sides = &[
    [0, 1], [1, 2], [2, 3], [3, 0], [4, 5], [5, 6], [6, 7], [7, 4], [0, 4], [1, 5], [2, 6], [3, 7],
];
#[rustfmt::skip]
const WEDGE: Sides = &[[0, 1], [1, 2], [2, 0], [3, 4], [4, 5], [5, 3], [0, 3], [1, 4], [2, 5]];
#[rustfmt::skip]
const PYRAMID: Sides = &[[0, 1], [1, 2], [2, 3], [3, 0], [0, 4], [1, 4], [2, 4], [3, 4]];

/// How the points of a cell are joined.
enum Shape {
    /// Any number of points, each joined to this many of those that follow.
    Chain(usize),
    /// Any number of points in a ring.
    Ring,
    Linear {
        points: usize,
        sides: Sides,
    },
    /// The point in the middle of side i follows the corners, at place i.
    Quadratic {
        points: usize,
        corners: usize,
        sides: Sides,
    },
}

impl CellKind {
    pub fn vertices(points: usize) -> Self {
        Self(if points == 1 { 1 } else { 2 })
    }

    pub fn line(points: usize) -> Self {
        Self(if points == 2 { 3 } else { 4 })
    }

    pub fn strip(_points: usize) -> Self {
        Self(6)
    }

    pub fn polygon(points: usize) -> Self {
        Self(match points {
            3 => 5,
            4 => 9,
            _ => 7,
        })
    }

    fn shape(self) -> Option<Shape> {
        let linear = |points, sides| Shape::Linear { points, sides };
        let quadratic = |points, corners, sides| Shape::Quadratic { points, corners, sides };
        Some(match self.0 {
            0..=2 => Shape::Chain(0),
            3 => linear(2, LINE),
            4 => Shape::Chain(1),
            5 => linear(3, TRIANGLE),
            6 => Shape::Chain(2),
            7 => Shape::Ring,
            8 => linear(4, PIXEL),
            9 => linear(4, QUAD),
            10 => linear(4, TETRAHEDRON),
            11 => linear(8, VOXEL),
            12 => linear(8, HEXAHEDRON),
            13 => linear(6, WEDGE),
            14 => linear(5, PYRAMID),
            21 => quadratic(3, 2, LINE),
            22 => quadratic(6, 3, TRIANGLE),
            23 => quadratic(8, 4, QUAD),
            24 => quadratic(10, 4, TETRAHEDRON),
            25 => quadratic(20, 8, HEXAHEDRON),
            26 => quadratic(15, 6, WEDGE),
            27 => quadratic(13, 5, PYRAMID),
            28 => quadratic(9, 4, QUAD),
            29 => quadratic(27, 8, HEXAHEDRON),
            32 => quadratic(18, 6, WEDGE),
            33 => quadratic(24, 8, HEXAHEDRON),
            34 => quadratic(7, 3, TRIANGLE),
            _ => return None,
        })
    }

    /// Why a cell of this kind cannot have these points, out of `nodes`.
    ///
    /// More points than the kind needs are allowed: converters leave them, and VTK ignores them.
    pub fn check(self, cell: &[i64], nodes: usize) -> Result<(), String> {
        let kind = self.0;
        match self.shape() {
            None => return Err(format!("VTK's cell type {kind} is not supported")),
            Some(Shape::Linear { points, .. } | Shape::Quadratic { points, .. })
                if points > cell.len() =>
            {
                return Err(format!(
                    "VTK's cell type {kind} has {points} points, not {}",
                    cell.len()
                ));
            }
            Some(_) => {}
        }
        match cell.iter().find(|&&id| id < 0 || id as usize >= nodes) {
            Some(id) => Err(format!("there is no point {id} among the {nodes}, counted from 0")),
            None => Ok(()),
        }
    }

    /// Gives `side` the two ends of each side of a checked cell. A middle point cuts its side in two.
    pub fn for_each_side(self, cell: &[i64], mut side: impl FnMut(i64, i64)) {
        let ends = |ends: &[u8; 2]| ends.map(|at| cell[usize::from(at)]);
        match self.shape() {
            Some(Shape::Chain(reach)) => {
                for (at, &a) in cell.iter().enumerate() {
                    cell[at + 1..].iter().take(reach).for_each(|&b| side(a, b));
                }
            }
            Some(Shape::Ring) => {
                cell.iter().zip(cell.iter().cycle().skip(1)).for_each(|(&a, &b)| side(a, b))
            }
            Some(Shape::Linear { sides, .. }) => {
                sides.iter().map(ends).for_each(|[a, b]| side(a, b))
            }
            Some(Shape::Quadratic { corners, sides, .. }) => {
                for ([a, b], &middle) in sides.iter().map(ends).zip(&cell[corners..]) {
                    side(a, middle);
                    side(middle, b);
                }
            }
            None => {}
        }
    }
}
