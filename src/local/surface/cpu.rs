//! Walks a tree with a *packet* of neighboring points at once, one in each lane of the vectors. What a point
//! finds does not depend on the others.

use bytemuck::{Pod, Zeroable};

use super::tree::Node;
use super::triangle::Triangle;
use super::vector::Vector;
use crate::local::real::vectorized;
use crate::local::search::LEAF;

/// A leaf of the cloud's order.
pub(super) const LANES: usize = LEAF;
type Lanes = [f64; LANES];

/// What a point has found in the trees so far.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Found {
    pub squared: f64,
    /// -1 before the first.
    pub face: f64,
    pub closest: Vector,
    pub support: [f64; 3],
    pub winding: f64,
}

/// Rounds a term to a multiple of 2⁻³². Sums of those are exact, and so the same in any order.
#[inline(always)]
fn exact(term: f64) -> f64 {
    const ROUND: f64 = (3 << 19) as f64;
    term + ROUND - ROUND
}

pub(super) struct Packet<'a> {
    pub nodes: &'a [Node],
    pub triangles: &'a [Triangle],
    pub points: [Lanes; 3],
}

impl Packet<'_> {
    /// `found` has at most as many entries as there are lanes. Spare lanes repeat a point.
    pub fn visit(&self, found: &mut [Found]) {
        let earlier =
            |lane: usize| Some(found[lane.min(found.len() - 1)]).filter(|found| found.face >= 0.);
        let mut squared: Lanes =
            std::array::from_fn(|lane| earlier(lane).map_or(f64::INFINITY, |found| found.squared));
        let mut faces: Lanes =
            std::array::from_fn(|lane| earlier(lane).map_or(f64::INFINITY, |found| found.face));
        let mut windings: Lanes =
            std::array::from_fn(|lane| earlier(lane).map_or(0., |found| found.winding));
        let mut places = [usize::MAX; LANES];
        vectorized!(self.approach(&mut squared, &mut faces, &mut places));
        vectorized!(self.wind(&mut windings));
        for (lane, found) in found.iter_mut().enumerate() {
            if let Some(triangle) = self.triangles.get(places[lane]) {
                (found.closest, found.support) = triangle.closest(self.point(lane));
            }
            (found.squared, found.face, found.winding) =
                (squared[lane], faces[lane], windings[lane]);
        }
    }

    #[inline(always)]
    fn point(&self, lane: usize) -> Vector {
        [self.points[0][lane], self.points[1][lane], self.points[2][lane]]
    }

    /// Lowers each lane's squared distance and face, and notes the place of the triangle that did.
    #[inline(always)]
    fn approach(&self, squared: &mut Lanes, faces: &mut Lanes, places: &mut [usize; LANES]) {
        let mut stack = smallvec::SmallVec::<[usize; 64]>::from_slice(&[0]);
        while let Some(at) = stack.pop() {
            let (node, mut near) = (&self.nodes[at], 0u64);
            for (lane, squared) in squared.iter().enumerate() {
                near += u64::from(node.squared_distance(self.point(lane)) <= *squared);
            }
            if near == 0 {
                continue;
            }
            for place in node.triangles() {
                let triangle = self.triangles[place];
                for lane in 0..LANES {
                    let new = triangle.squared_distance(self.point(lane));
                    let wins = (new < squared[lane])
                        | ((new == squared[lane]) & (triangle.face < faces[lane]));
                    squared[lane] = if wins { new } else { squared[lane] };
                    faces[lane] = if wins { triangle.face } else { faces[lane] };
                    places[lane] = if wins { place } else { places[lane] };
                }
            }
            if node.size() == 1 {
                continue;
            }
            let (left, right) = (at + 1, at + 1 + self.nodes[at + 1].size());
            if right == at + node.size() {
                stack.push(left);
                continue;
            }
            // The child that is nearer to most of those who need one comes first.
            let (children, mut votes) = ([&self.nodes[left], &self.nodes[right]], 0i64);
            for (lane, &squared) in squared.iter().enumerate() {
                let (a, b) = (
                    children[0].squared_distance(self.point(lane)),
                    children[1].squared_distance(self.point(lane)),
                );
                votes += i64::from((a < b) & (a <= squared)) - i64::from((b < a) & (b <= squared));
            }
            stack.extend(if votes >= 0 { [right, left] } else { [left, right] });
        }
    }

    #[inline(always)]
    fn wind(&self, windings: &mut Lanes) {
        // A lane that has taken a node's expansion sits out until the end of that subtree.
        let (mut at, mut resumes) = (0, [0; LANES]);
        while let Some(&node) = self.nodes.get(at) {
            let (end, mut far, mut near) = (at + node.size(), 0u64, 0u64);
            for (lane, &resume) in resumes.iter().enumerate() {
                let (takes_part, is_far) = (resume <= at, node.is_far(self.point(lane)));
                (far, near) =
                    (far + u64::from(takes_part & is_far), near + u64::from(takes_part & !is_far));
            }
            if far > 0 {
                for lane in 0..LANES {
                    let (counts, term) = (
                        (resumes[lane] <= at) & node.is_far(self.point(lane)),
                        exact(node.winding(self.point(lane))),
                    );
                    windings[lane] += if counts { term } else { 0. };
                    resumes[lane] = if counts { end } else { resumes[lane] };
                }
            }
            if near == 0 {
                at = end;
                continue;
            }
            for &triangle in &self.triangles[node.triangles()] {
                for lane in 0..LANES {
                    let term = exact(triangle.winding(self.point(lane)));
                    windings[lane] += if resumes[lane] <= at { term } else { 0. };
                }
            }
            at += 1;
        }
    }
}
