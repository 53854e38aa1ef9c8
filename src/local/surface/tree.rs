//! The tree over a mesh's triangles. It follows from the mesh alone, and a rank has some of its branches.
//!
//! The mesh is divided into *patches*. The top of the tree halves their range down to single ones, and below
//! that each is halved across its longest side.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::space::{Vector, along, cross, dot, greater, lesser, minus, square, times};
use super::triangle::Triangle;

/// The most triangles of a leaf.
const LEAF: usize = 4;

/// Nodes are in preorder. Counts are floats too, so that a tensor holds it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Node {
    /// With a margin, so that no triangle's nearest point is rounded to outside the box.
    low: Vector,
    high: Vector,
    center: Vector,
    radius: f64,
    /// The sum of the areas times the normals, over 4π, and the symmetric part of its moment about the center.
    normal: Vector,
    moment: [Vector; 3],
    /// The nodes of its subtree, itself included.
    size: f64,
    /// The triangles of a leaf.
    first: f64,
    count: f64,
}

impl Node {
    fn of(triangle: &Triangle) -> Self {
        let [a, b, c] = triangle.corners;
        let margin = 16.
            * f64::EPSILON
            * triangle.corners.as_flattened().iter().fold(0., |most, x| greater(most, x.abs()));
        let center = times(triangle.center(), 1. / 3.);
        Self {
            low: std::array::from_fn(|axis| lesser(lesser(a[axis], b[axis]), c[axis]) - margin),
            high: std::array::from_fn(|axis| greater(greater(a[axis], b[axis]), c[axis]) + margin),
            center,
            radius: triangle
                .corners
                .map(|corner| square(minus(corner, center)))
                .into_iter()
                .fold(0., greater)
                .sqrt(),
            normal: times(
                cross(minus(b, a), minus(c, a)),
                triangle.turn / (8. * std::f64::consts::PI),
            ),
            ..Self::zeroed()
        }
    }

    /// The node above these, without its place in a tree.
    fn above(parts: &[Self]) -> Self {
        let mut node =
            Self { low: [f64::INFINITY; 3], high: [f64::NEG_INFINITY; 3], ..Self::zeroed() };
        for (part, axis) in parts.iter().flat_map(|part| [0, 1, 2].map(|axis| (part, axis))) {
            (node.low[axis], node.high[axis]) =
                (lesser(node.low[axis], part.low[axis]), greater(node.high[axis], part.high[axis]));
        }
        node.center = times(along(node.low, 1., node.high), 0.5);
        for part in parts {
            let shift = minus(part.center, node.center);
            node.radius = greater(node.radius, square(shift).sqrt() + part.radius);
            node.normal = along(node.normal, 1., part.normal);
            for (axis, row) in node.moment.iter_mut().enumerate() {
                *row = along(
                    *row,
                    1.,
                    along(
                        along(part.moment[axis], 0.5 * shift[axis], part.normal),
                        0.5 * part.normal[axis],
                        shift,
                    ),
                );
            }
        }
        Self { radius: lesser(node.radius, square(minus(node.high, node.center)).sqrt()), ..node }
    }

    #[inline(always)]
    pub(super) fn size(&self) -> usize {
        self.size as usize
    }

    #[inline(always)]
    pub(super) fn triangles(&self) -> Range<usize> {
        self.first as usize..(self.first + self.count) as usize
    }

    /// It is at most that of any of its triangles, also as they are rounded.
    #[inline(always)]
    pub(super) fn squared_distance(&self, p: Vector) -> f64 {
        let gap =
            |axis: usize| greater(greater(0., self.low[axis] - p[axis]), p[axis] - self.high[axis]);
        square([gap(0), gap(1), gap(2)])
    }

    /// Whether a point is so many `radii` away.
    #[inline(always)]
    pub(super) fn is_far(&self, p: Vector, radii: f64) -> bool {
        square(minus(self.center, p)) > (radii * self.radius) * (radii * self.radius)
    }

    /// What it adds to the winding number of a far point: two terms of the expansion of Barill and others (2018).
    #[inline(always)]
    pub(super) fn winding(&self, p: Vector) -> f64 {
        let (over, [x, y, z]) = (1. / square(minus(self.center, p)).sqrt(), self.moment);
        let way = times(minus(self.center, p), over);
        let bend = x[0] + y[1] + z[2] - 3. * dot(way, [dot(x, way), dot(y, way), dot(z, way)]);
        (dot(self.normal, way) + bend * over) * (over * over)
    }
}

/// The subtrees of one rank's patches.
pub(crate) struct Patches {
    pub triangles: Vec<Triangle>,
    subtrees: Vec<Vec<Node>>,
}

impl Patches {
    /// The triangles come patch by patch, with so many in each, and within a patch in the mesh's order.
    pub fn new(mut triangles: Vec<Triangle>, lens: &[usize]) -> Self {
        let (mut rest, mut first, mut patches) = (&mut triangles[..], 0, Vec::new());
        for &len in lens {
            patches.push((first, rest.split_off_mut(..len).expect("the lengths add up")));
            first += len;
        }
        let build = |(first, patch): (usize, &mut [Triangle])| {
            let mut order = Vec::from_iter(patch.iter().map(Triangle::center).zip(0..));
            let mut nodes = Vec::with_capacity(patch.len());
            divide(patch, &mut order, first, &mut nodes);
            patch.copy_from_slice(&Vec::from_iter(order.iter().map(|entry| patch[entry.1])));
            nodes
        };
        let subtrees = patches.into_par_iter().map(build).collect();
        Self { triangles, subtrees }
    }

    pub fn roots(&self) -> Vec<Node> {
        self.subtrees.iter().map(|nodes| nodes[0]).collect()
    }

    /// These subtrees and the nodes above them, given the roots of all patches and the place of the first of these.
    pub fn nodes(&self, roots: &[Node], first: usize) -> Vec<Node> {
        let mut nodes = Vec::with_capacity(self.subtrees.iter().map(|nodes| nodes.len() + 1).sum());
        self.join(roots, 0..roots.len(), first..first + self.subtrees.len(), &mut nodes);
        nodes
    }

    fn join(
        &self,
        roots: &[Node],
        patches: Range<usize>,
        own: Range<usize>,
        nodes: &mut Vec<Node>,
    ) -> Node {
        let (at, is_here) = (nodes.len(), patches.start.max(own.start) < patches.end.min(own.end));
        if patches.len() == 1 {
            nodes.extend(
                is_here.then(|| &self.subtrees[patches.start - own.start]).into_iter().flatten(),
            );
            return roots[patches.start];
        }
        nodes.extend(is_here.then(Node::zeroed));
        let middle = patches.start + patches.len() / 2;
        let node = Node::above(
            &[patches.start..middle, middle..patches.end]
                .map(|half| self.join(roots, half, own.clone(), nodes)),
        );
        if is_here {
            // Of the ranks that have a node, that of its first patch counts its expansion.
            let counted = if own.contains(&patches.start) { node } else { Node::zeroed() };
            nodes[at] = Node {
                size: (nodes.len() - at) as f64,
                normal: counted.normal,
                moment: counted.moment,
                ..node
            };
        }
        node
    }
}

/// Appends the subtree of some triangles, and puts them in its order. They will start at `first`.
fn divide(
    patch: &[Triangle],
    order: &mut [(Vector, usize)],
    first: usize,
    nodes: &mut Vec<Node>,
) -> Node {
    let at = nodes.len();
    nodes.push(Node::zeroed());
    let node = if order.len() <= LEAF {
        let parts: smallvec::SmallVec<[Node; LEAF]> =
            order.iter().map(|entry| Node::of(&patch[entry.1])).collect();
        Node { first: first as f64, count: order.len() as f64, ..Node::above(&parts) }
    } else {
        let (left, right) = halve(order, LEAF);
        let middle = left.len();
        Node::above(&[
            divide(patch, left, first, nodes),
            divide(patch, right, first + middle, nodes),
        ])
    };
    let corners = order.iter().flat_map(|entry| patch[entry.1].corners);
    let radius = corners.map(|corner| square(minus(corner, node.center))).fold(0., greater).sqrt();
    nodes[at] = Node { size: (nodes.len() - at) as f64, radius, ..node };
    nodes[at]
}

type Points<'a> = &'a mut [(Vector, usize)];

/// Divides numbered points across their longest side, after a multiple of `unit`.
pub(super) fn halve(points: Points, unit: usize) -> (Points, Points) {
    let extent = |axis: usize| {
        let values = points.iter().map(|entry| entry.0[axis]);
        values.clone().fold(f64::NEG_INFINITY, greater) - values.fold(f64::INFINITY, lesser)
    };
    let (extents, middle) = ([0, 1, 2].map(extent), points.len().div_ceil(unit).div_ceil(2) * unit);
    let axis = (1..3).fold(0, |best, axis| if extents[axis] > extents[best] { axis } else { best });
    points
        .select_nth_unstable_by(middle, |a, b| a.0[axis].total_cmp(&b.0[axis]).then(a.1.cmp(&b.1)));
    points.split_at_mut(middle)
}
