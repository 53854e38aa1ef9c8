//! Every point against every triangle, by other formulas than the library's.

pub type Point = [f64; 3];

pub fn minus(a: Point, b: Point) -> Point {
    [0, 1, 2].map(|axis| a[axis] - b[axis])
}

pub fn dot(a: Point, b: Point) -> f64 {
    (0..3).map(|axis| a[axis] * b[axis]).sum()
}

pub fn cross(a: Point, b: Point) -> Point {
    [(1, 2), (2, 0), (0, 1)].map(|(i, j)| a[i] * b[j] - a[j] * b[i])
}

pub fn length(a: Point) -> f64 {
    dot(a, a).sqrt()
}

pub fn triangles(vertices: &[Point], faces: &[Point]) -> Vec<[Point; 3]> {
    faces.iter().map(|face| face.map(|id| vertices[id as usize])).collect()
}

/// The height over the plane if the point is on the inner side of every edge, and else the distance from an edge.
pub fn distance(p: Point, [a, b, c]: [Point; 3]) -> f64 {
    let (normal, edges) = (cross(minus(b, a), minus(c, a)), [(a, b), (b, c), (c, a)]);
    if edges.iter().all(|&(from, to)| dot(cross(minus(to, from), minus(p, from)), normal) > 0.) {
        return dot(minus(p, a), normal).abs() / length(normal);
    }
    let to_edge = |(from, to): (Point, Point)| match minus(to, from) {
        edge if dot(minus(p, from), edge) <= 0. => length(minus(p, from)),
        edge if dot(minus(p, to), edge) >= 0. => length(minus(p, to)),
        edge => length(cross(edge, minus(p, from))) / length(edge),
    };
    edges.map(to_edge).into_iter().fold(f64::INFINITY, f64::min)
}

pub fn winding(p: Point, triangles: &[[Point; 3]]) -> f64 {
    let angle = |corners: &[Point; 3]| {
        let [a, b, c] =
            corners.map(|corner| minus(corner, p).map(|x| x / length(minus(corner, p))));
        dot(a, cross(b, c)).atan2(1. + dot(a, b) + dot(b, c) + dot(c, a))
    };
    triangles.iter().map(angle).sum::<f64>() / std::f64::consts::TAU
}

/// Checks the distances, the closest points and the faces that were found, and the signs where the winding number is clear.
pub fn check(
    points: &[Point],
    triangles: &[[Point; 3]],
    [found, closest, faces]: [&[f64]; 3],
    tolerance: f64,
) {
    for (row, &p) in points.iter().enumerate() {
        let least =
            triangles.iter().map(|&triangle| distance(p, triangle)).fold(f64::INFINITY, f64::min);
        let (q, face, inside) = (
            closest.as_chunks().0[row],
            triangles[faces[row] as usize],
            winding(p, triangles).abs() - 0.5,
        );
        let errors = [
            found[row].abs() - least,
            length(minus(p, q)) - least,
            distance(p, face) - least,
            distance(q, face),
        ];
        assert!(errors.iter().all(|error| error.abs() <= tolerance), "point {row}: {errors:?}");
        assert!(
            inside.abs() < 0.005 || least <= tolerance || (found[row] < 0.) == (inside > 0.),
            "point {row}: {inside}"
        );
    }
}
