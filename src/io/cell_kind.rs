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
#[rustfmt::skip]
const PENTAGONAL_PRISM: Sides = &[
    [0, 1], [1, 2], [2, 3], [3, 4], [4, 0], [5, 6], [6, 7], [7, 8], [8, 9], [9, 5],
    [0, 5], [1, 6], [2, 7], [3, 8], [4, 9],
];
#[rustfmt::skip]
const HEXAGONAL_PRISM: Sides = &[
    [0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [5, 0], [6, 7], [7, 8], [8, 9], [9, 10], [10, 11], [11, 6],
    [0, 6], [1, 7], [2, 8], [3, 9], [4, 10], [5, 11],
];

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

/// What a cell is to a surface.
pub(super) enum Area {
    None,
    /// The points around it.
    Ring(Vec<i64>),
    Strip,
    Solid,
}

/// The faces of the polyhedron that a list starts with, and the rest of the list. A polyhedron is
/// the number of its faces, and then each face's number of points and the points.
pub(super) fn faces_of(list: &[i64]) -> Option<(Vec<&[i64]>, &[i64])> {
    let (&count, mut rest) = list.split_first().filter(|(count, _)| **count > 0)?;
    let face = |_| {
        let size = usize::try_from(*rest.split_off_first()?).ok()?;
        rest.split_off(..size)
    };
    Some(((0..count).map(face).collect::<Option<_>>()?, rest))
}

impl CellKind {
    /// Its sides are those of its [faces](faces_of).
    pub const POLYHEDRON: Self = Self(42);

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
            15 => linear(10, PENTAGONAL_PRISM),
            16 => linear(12, HEXAGONAL_PRISM),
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

    /// The points of a checked cell, without those beyond what its kind needs.
    pub fn used(self, cell: &[i64]) -> &[i64] {
        match self.shape() {
            Some(Shape::Linear { points, .. } | Shape::Quadratic { points, .. }) => &cell[..points],
            _ => cell,
        }
    }

    /// The area of a checked cell.
    pub fn area(self, cell: &[i64]) -> Area {
        match self.0 {
            0..=4 | 21 => Area::None,
            6 => Area::Strip,
            5 | 7..=9 | 22 | 23 | 28 | 34 => {
                let mut ring = Vec::new();
                self.for_each_side(cell, |from, _| ring.push(from));
                Area::Ring(ring)
            }
            _ => Area::Solid,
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
