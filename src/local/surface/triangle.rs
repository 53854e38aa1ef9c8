//! What one triangle is to a point. `kernels/exact/surface.cu` has the same, and gives the same bits.

use bytemuck::{Pod, Zeroable};

use super::space::{Vector, along, cross, dot, greater, lesser, minus, square, times};

/// The ends of each side.
const SIDES: [[usize; 2]; 3] = [[0, 1], [0, 2], [1, 2]];

/// Ids are floats too, so that a tensor holds it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Triangle {
    /// In ascending order. So all faces around a side or a vertex are at the very same distance from a point
    /// that is nearest to that, and the lowest wins.
    pub(super) corners: [Vector; 3],
    vertices: [f64; 3],
    pub(super) face: f64,
    /// 1 if that order turns as the face does, and else -1.
    pub(super) turn: f64,
    /// For each side, one over its squared length, or 0.
    shares: [f64; 3],
    /// Their products with a point, from the first corner, are its weights of the other two.
    duals: [Vector; 2],
}

impl Triangle {
    pub fn new(given: [Vector; 3], vertices: [f64; 3], face: f64) -> Self {
        let mut order = [0, 1, 2];
        order.sort_by(|&a, &b| given[a].partial_cmp(&given[b]).expect("corners are finite"));
        let (corners, turn) =
            (order.map(|at| given[at]), if order[1] == (order[0] + 1) % 3 { 1. } else { -1. });
        let sides = SIDES.map(|[from, to]| minus(corners[to], corners[from]));
        let (normal, over) =
            (cross(sides[0], sides[1]), |x: f64| if x > f64::MIN_POSITIVE { 1. / x } else { 0. });
        let duals = [cross(sides[1], normal), cross(normal, sides[0])]
            .map(|dual| times(dual, over(square(normal))));
        let (vertices, shares) =
            (order.map(|at| vertices[at]), sides.map(|side| over(square(side))));
        Self { corners, vertices, face, turn, shares, duals }
    }

    /// Three times its centroid.
    pub fn center(&self) -> Vector {
        along(along(self.corners[0], 1., self.corners[1]), 1., self.corners[2])
    }

    /// The point of a side that is nearest to `p`, and how far along the side that would be.
    #[inline(always)]
    fn on_side(&self, side: usize, p: Vector) -> (Vector, f64) {
        let (from, to) = (self.corners[SIDES[side][0]], self.corners[SIDES[side][1]]);
        let part = dot(minus(p, from), minus(to, from)) * self.shares[side];
        let q = along(from, greater(0., part), minus(to, from));
        let pick = |axis: usize| if part >= 1. { to[axis] } else { q[axis] };
        ([pick(0), pick(1), pick(2)], part)
    }

    /// The foot of `p` on the plane, and whether that is within the sides.
    #[inline(always)]
    fn within(&self, p: Vector) -> (Vector, bool) {
        let [a, b, c] = self.corners;
        let (u, v) = (dot(minus(p, a), self.duals[0]), dot(minus(p, a), self.duals[1]));
        (along(along(a, u, minus(b, a)), v, minus(c, a)), (u > 0.) & (v > 0.) & (u + v < 1.))
    }

    #[inline(always)]
    pub(super) fn squared_distance(&self, p: Vector) -> f64 {
        let (foot, is_within) = self.within(p);
        let least = if is_within { square(minus(p, foot)) } else { f64::INFINITY };
        let least = lesser(least, square(minus(p, self.on_side(0, p).0)));
        let least = lesser(least, square(minus(p, self.on_side(1, p).0)));
        lesser(least, square(minus(p, self.on_side(2, p).0)))
    }

    /// The point at that distance, and its *support*: the vertices of the face in their turn if it is the foot of `p`,
    /// or else of the side or the vertex on which it lies, with the first repeated.
    pub(super) fn closest(&self, p: Vector) -> (Vector, [f64; 3]) {
        let ((foot, is_within), least) = (self.within(p), self.squared_distance(p));
        let whole = if self.turn > 0. { [0, 1, 2] } else { [0, 2, 1] };
        let (point, corners) = if is_within && square(minus(p, foot)) == least {
            (foot, whole)
        } else {
            let side = (0..2)
                .find(|&side| square(minus(p, self.on_side(side, p).0)) == least)
                .unwrap_or(2);
            let ((point, part), [from, to]) = (self.on_side(side, p), SIDES[side]);
            (
                point,
                if part >= 1. {
                    [to; 3]
                } else if part > 0. {
                    [from, to, from]
                } else {
                    [from; 3]
                },
            )
        };
        // Over a side that parts a flat region, the point is free to leave that side.
        let is_over = square(self.duals[0]) > 0.
            && square(minus(foot, point)) <= 1e-24 * square(minus(p, self.corners[0]));
        (point, if is_over { whole } else { corners }.map(|at| self.vertices[at]))
    }

    /// Its solid angle at `p`, in whole spheres (Van Oosterom and Strackee). In its plane that is 0.
    #[inline(always)]
    pub(super) fn winding(&self, p: Vector) -> f64 {
        let (a, b, c) =
            (minus(self.corners[0], p), minus(self.corners[1], p), minus(self.corners[2], p));
        let (la, lb, lc) = (square(a).sqrt(), square(b).sqrt(), square(c).sqrt());
        let volume = dot(a, cross(minus(b, a), minus(c, a)));
        let across = la * lb * lc + dot(a, b) * lc + dot(b, c) * la + dot(c, a) * lb;
        let angle = angle(volume.abs(), across) * (self.turn / std::f64::consts::TAU);
        if volume > 0. {
            angle
        } else if volume < 0. {
            -angle
        } else {
            0.
        }
    }
}

/// `atan2` for a positive `y`, to 2e-8, by formula 4.4.49 of Abramowitz and Stegun.
#[inline(always)]
fn angle(y: f64, x: f64) -> f64 {
    use std::f64::consts::{FRAC_PI_2, PI};
    const FIT: [f64; 8] = [
        -0.0161657367,
        0.0429096138,
        -0.07528964,
        0.1065626393,
        -0.1420889944,
        0.1999355085,
        -0.3333314528,
        1.,
    ];
    let ratio = lesser(y, x.abs()) / greater(y, x.abs());
    let mut sum = 0.0028662257;
    for term in FIT {
        sum = sum * (ratio * ratio) + term;
    }
    let angle = if y > x.abs() { FRAC_PI_2 - sum * ratio } else { sum * ratio };
    if x < 0. { PI - angle } else { angle }
}
