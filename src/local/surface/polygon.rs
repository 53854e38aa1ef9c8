//! Cuts a polygon into triangles.

use super::space::{Vector, along, cross, dot, minus};

/// Two triangles fewer than there are corners, by their places. They turn as the polygon does. A convex one
/// becomes a fan from its first corner, and of any other *ears* are cut off: corners whose triangle lies within it.
pub(crate) fn triangulate(corners: &[Vector]) -> Vec<[usize; 3]> {
    let len = corners.len();
    let area = |a: usize, b: usize, c: usize| {
        cross(minus(corners[b], corners[a]), minus(corners[c], corners[a]))
    };
    let normal = (2..len).fold([0.; 3], |sum, at| along(sum, 1., area(0, at - 1, at)));
    let turn = |a, b, c| dot(area(a, b, c), normal);
    // Only a corner that turns inward can lie in an ear.
    let inward =
        Vec::from_iter((0..len).filter(|&at| turn((at + len - 1) % len, at, (at + 1) % len) < 0.));
    let mut next = Vec::from_iter((0..len).map(|at| (at + 1) % len));
    let (mut triangles, mut is_cut, mut a, mut tries) = (Vec::new(), vec![false; len], 0, 0);
    while triangles.len() + 2 < len {
        let (b, c) = (next[a], next[next[a]]);
        let is_inside = |&at: &usize| {
            let is_corner = [a, b, c].iter().any(|&corner| corners[corner] == corners[at]);
            !is_cut[at]
                && !is_corner
                && turn(a, b, at) >= 0.
                && turn(b, c, at) >= 0.
                && turn(c, a, at) >= 0.
        };
        // A polygon that crosses itself may have no ear.
        if tries >= len - triangles.len() || (turn(a, b, c) >= 0. && !inward.iter().any(is_inside))
        {
            triangles.push([a, b, c]);
            (next[a], is_cut[b], tries) = (c, true, 0);
        } else {
            (a, tries) = (b, tries + 1);
        }
    }
    triangles
}
