//! Walks a tree with a *packet* of neighboring points at once, one in each lane of the vectors. What a point
//! finds does not depend on the others.

use bytemuck::{Pod, Zeroable};

use super::space::Vector;
use super::tree::{Node, halve};
use super::triangle::Triangle;
use crate::local::real::vectorized;
use crate::local::search::LEAF;

/// A leaf of the cloud's order.
pub(super) const LANES: usize = LEAF;
type Lanes = [f64; LANES];
/// The points that look for their nearest triangles together.
const GROUP: usize = 8;

/// What a point has found in the trees so far.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Found {
    pub squared: f64,
    pub face: f64,
    pub closest: Vector,
    pub support: [f64; 3],
    pub winding: f64,
}

/// What a walk does.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    /// So many radii away, a node's expansion stands for its triangles in the winding number.
    pub radii: f64,
    pub finds_faces: bool,
    /// Whether this is its first tree.
    pub is_fresh: bool,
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
    pub fn visit(&self, pass: Pass, found: &mut [Found]) {
        let mut windings = [0.; LANES];
        vectorized!(self.wind(pass.radii, &mut windings));
        for (found, winding) in found.iter_mut().zip(windings) {
            found.winding = if pass.is_fresh { winding } else { found.winding + winding };
        }
        if !pass.finds_faces {
            return;
        }
        if pass.is_fresh {
            found
                .iter_mut()
                .for_each(|found| (found.squared, found.face) = (f64::INFINITY, f64::INFINITY));
        }

        // Nearest faces are shared by fewer neighbors than far nodes are.
        let mut lanes = Vec::from_iter((0..found.len()).map(|lane| (self.point(lane), lane)));
        let mut hint = None;
        arrange(&mut lanes);
        for group in lanes.chunks(GROUP) {
            let member = |at: usize| group[at.min(group.len() - 1)];
            let mut best = Nearest {
                points: [0, 1, 2].map(|axis| std::array::from_fn(|at| member(at).0[axis])),
                squared: std::array::from_fn(|at| found[member(at).1].squared),
                faces: std::array::from_fn(|at| found[member(at).1].face),
                places: [usize::MAX; GROUP],
            };
            vectorized!(best.search(self.nodes, self.triangles, hint));
            for (at, &(point, lane)) in group.iter().enumerate() {
                if let Some(triangle) = self.triangles.get(best.places[at]) {
                    let (closest, support) = triangle.closest(point);
                    found[lane] = Found {
                        squared: best.squared[at],
                        face: triangle.face,
                        closest,
                        support,
                        ..found[lane]
                    };
                    hint = Some(best.places[at]);
                }
            }
        }
    }

    #[inline(always)]
    fn point(&self, lane: usize) -> Vector {
        [self.points[0][lane], self.points[1][lane], self.points[2][lane]]
    }

    #[inline(always)]
    fn wind(&self, radii: f64, windings: &mut Lanes) {
        // A lane that has taken a node's expansion sits out until the end of that subtree.
        let (mut at, mut resumes) = (0, [0; LANES]);
        while let Some(&node) = self.nodes.get(at) {
            let (end, mut far, mut near) = (at + node.size(), 0u64, 0u64);
            for (lane, &resume) in resumes.iter().enumerate() {
                let (takes_part, is_far) = (resume <= at, node.is_far(self.point(lane), radii));
                (far, near) =
                    (far + u64::from(takes_part & is_far), near + u64::from(takes_part & !is_far));
            }
            if far > 0 {
                for lane in 0..LANES {
                    let (counts, term) = (
                        (resumes[lane] <= at) & node.is_far(self.point(lane), radii),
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

/// Puts neighbors into the same group.
fn arrange(points: &mut [(Vector, usize)]) {
    if points.len() > GROUP {
        let (left, right) = halve(points, GROUP);
        arrange(left);
        arrange(right);
    }
}

/// A group of points, each with the squared distance, the face and the place of its nearest triangle so far.
struct Nearest {
    points: [[f64; GROUP]; 3],
    squared: [f64; GROUP],
    faces: [f64; GROUP],
    places: [usize; GROUP],
}

impl Nearest {
    /// The `hint` is a triangle that is likely to be near.
    #[inline(always)]
    fn search(&mut self, nodes: &[Node], triangles: &[Triangle], hint: Option<usize>) {
        if let Some(place) = hint {
            self.meet(&triangles[place], place);
        }
        // The tree is balanced, and so less deep than this.
        let (mut stack, mut depth) = ([(0, [0.; GROUP]); 64], 1);
        while depth > 0 {
            depth -= 1;
            let (mut at, mut gaps) = stack[depth];
            while self.needs(&gaps) {
                let node = &nodes[at];
                if node.size() == 1 {
                    for place in node.triangles() {
                        self.meet(&triangles[place], place);
                    }
                    break;
                }
                let right = at + 1 + nodes[at + 1].size();
                let is_alone = right == at + node.size();
                (at, gaps) = (at + 1, self.gaps(&nodes[at + 1]));
                if !is_alone {
                    let mut other = (right, self.gaps(&nodes[right]));
                    if other.1.iter().sum::<f64>() < gaps.iter().sum() {
                        (other, (at, gaps)) = ((at, gaps), other);
                    }
                    stack[depth] = other;
                    depth += usize::from(self.needs(&other.1));
                }
            }
        }
    }

    #[inline(always)]
    fn point(&self, at: usize) -> Vector {
        [self.points[0][at], self.points[1][at], self.points[2][at]]
    }

    #[inline(always)]
    fn gaps(&self, node: &Node) -> [f64; GROUP] {
        let mut gaps = [0.; GROUP];
        for (at, gap) in gaps.iter_mut().enumerate() {
            *gap = node.squared_distance(self.point(at));
        }
        gaps
    }

    #[inline(always)]
    fn needs(&self, gaps: &[f64; GROUP]) -> bool {
        gaps.iter().zip(&self.squared).fold(false, |any, (gap, squared)| any | (gap <= squared))
    }

    #[inline(always)]
    fn meet(&mut self, &triangle: &Triangle, place: usize) {
        for at in 0..GROUP {
            let new = triangle.squared_distance(self.point(at));
            let wins = (new < self.squared[at])
                | ((new == self.squared[at]) & (triangle.face < self.faces[at]));
            self.squared[at] = if wins { new } else { self.squared[at] };
            self.faces[at] = if wins { triangle.face } else { self.faces[at] };
            self.places[at] = if wins { place } else { self.places[at] };
        }
    }
}
