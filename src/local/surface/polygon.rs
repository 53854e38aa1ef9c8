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
    // A repeated corner would hide a turn, so it is cut off first, with no area.
    let mut next = Vec::from_iter((0..len).map(|at| (at + 1) % len));
    let (mut triangles, mut is_cut, mut a, mut tries) = (Vec::new(), vec![false; len], 0, 0);
    for b in 1..len {
        let is_repeat = corners[b] == corners[a] || corners[b..].iter().all(|&c| c == corners[0]);
        if is_repeat && triangles.len() + 2 < len {
            triangles.push([a, b, next[b]]);
            (next[a], is_cut[b]) = (next[b], true);
        } else {
            a = b;
        }
    }
    // Only a corner that turns inward can lie in an ear.
    let turns_inward = |&a: &usize| !is_cut[a] && turn(a, next[a], next[next[a]]) < 0.;
    let inward = Vec::from_iter((0..len).filter(turns_inward).map(|a| next[a]));
    a = 0;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_corner_changes_no_area() {
        let arrow = [[0., 0., 0.], [2., 1., 0.], [0., 2., 0.], [1., 1., 0.]];
        for (repeated, first) in (0..4).flat_map(|at| (0..6).map(move |first| (at, first))) {
            let mut corners = arrow.to_vec();
            corners.splice(repeated..repeated, [arrow[repeated]; 2]);
            corners.rotate_left(first);
            let area = |[a, b, c]: [usize; 3]| {
                cross(minus(corners[b], corners[a]), minus(corners[c], corners[a]))[2].abs() / 2.
            };
            let areas = Vec::from_iter(triangulate(&corners).into_iter().map(area));
            assert_eq!((areas.len(), areas.iter().sum()), (4, 1.), "{corners:?}");
        }
    }
}
