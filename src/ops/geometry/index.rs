//! Divides a mesh's tree among ranks, and passes its branches round a ring.

use std::fmt;

use candle_core::{DType, Tensor};

use super::faces::corners_of;
use crate::comm::Communicator;
use crate::error::{Result, ensure};
use crate::local::cast::cast;
use crate::local::copy::{contiguous, join};
use crate::local::ids::tensor_ids;
use crate::local::search::Ids;
use crate::local::surface::{Node, Patches, Probe, Triangle, Vector, from_rows, to_rows};
use crate::ops::placement::row_comm;
use crate::partition::bisection;
use crate::sharding::Split;
use crate::tensor::ShardTensor;

/// One rank's branches.
#[derive(Clone)]
pub(super) struct Index {
    /// The ranks that have the others.
    ring: Communicator,
    /// The mesh axis of those, unless each rank has the whole.
    pub axis: Option<usize>,
    tree: [Tensor; 2],
}

impl Index {
    /// For the result of [`triangles`](super::faces::triangles), in which a face has `each`.
    #[track_caller]
    pub fn new(
        op: &'static str,
        vertices: &ShardTensor,
        triangles: &ShardTensor,
        each: usize,
    ) -> Result<Self> {
        let (all, device) = (triangles.mesh().comm()?, triangles.device());
        let ring = row_comm(triangles.spec(), triangles.sharding())?
            .cloned()
            .map_or_else(|| all.split(all.rank(), 0), Ok)?;
        let corners = corners_of(&vertices.with_edge(None), triangles)?;
        let reach = corners.abs()?.max_all()?.to_scalar::<f64>()?;
        ensure!(
            reach == 0. || reach >= 1e-60,
            op,
            "the largest coordinate is {reach:e}, and areas would vanish: scale the mesh"
        );
        let corners = from_rows::<[Vector; 3]>(&contiguous(&corners.local)?)?;
        let (ids, first) = (
            from_rows(&contiguous(&cast(&triangles.local, DType::F64)?)?)?,
            triangles.spec.span(0).start,
        );
        let make =
            |((corners, ids), at): (_, usize)| Triangle::new(corners, ids, (at / each) as f64);
        let own = Vec::from_iter(corners.into_iter().zip(ids).zip(first..).map(make));

        // Every rank gets the root of each patch, so both their number and their size grow as a root.
        let total = triangles.dims()[0];
        let count = total.div_ceil((8 * total.isqrt()).max(64));
        let centers = to_rows(&Vec::from_iter(own.iter().map(Triangle::center)), device)?;
        let patch_of = tensor_ids(&bisection::owners(&ring, &centers, &Ids::From(first), count)?)?;
        let (lens, patches) = (Split::even(total, count).shares(), Split::even(count, ring.size()));
        let mut parcels = vec![(Vec::new(), Vec::new()); ring.size()];
        for (triangle, patch) in own.into_iter().zip(patch_of) {
            let (triangles, of_patches) = &mut parcels[patches.part_at(patch)];
            triangles.push(triangle);
            of_patches.push(patch as f64);
        }
        let (parcels, labels): (Vec<_>, Vec<_>) =
            parcels.into_iter().map(|(a, b)| (to_rows(&a, device), to_rows(&b, device))).unzip();
        let exchange = |parts: Vec<Result<Tensor>>| {
            join(&ring.all_to_all(&parts.into_iter().collect::<Result<Vec<_>>>()?)?, 0)
        };
        let (arrived, labels) =
            (from_rows::<Triangle>(&exchange(parcels)?)?, from_rows::<f64>(&exchange(labels)?)?);
        // They arrive in the mesh's order, and keep that within a patch.
        let mut order = Vec::from_iter(0..labels.len());
        order.sort_by_key(|&at| labels[at] as usize);
        let mine = patches.span(ring.rank());
        let patches =
            Patches::new(order.into_iter().map(|at| arrived[at]).collect(), &lens[mine.clone()]);
        drop(arrived);

        let roots =
            from_rows::<Node>(&join(&ring.all_gather(&to_rows(&patches.roots(), device)?)?, 0)?)?;
        let tree = [
            to_rows(&patches.nodes(&roots, mine.start), device)?,
            to_rows(&patches.triangles, device)?,
        ];
        Ok(Self { ring, axis: triangles.sharding().axis_of(0), tree })
    }

    /// What [`Probe::finish`] gives for this rank's points.
    pub fn search(&self, op: &'static str, points: &Tensor) -> Result<[Tensor; 5]> {
        let (probe, unclear) = self.visit(Probe::new(points)?)?.refine()?;
        let is_done =
            self.ring.all_gather_object(op, &unclear)?.iter().all(|&unclear| unclear == 0);
        if is_done { probe } else { self.visit(probe)? }.finish()
    }

    /// Shows every rank's branches to this rank's points. The next ones travel meanwhile.
    fn visit(&self, mut probe: Probe) -> Result<Probe> {
        let mut tree = self.tree.clone();
        for _ in 1..self.ring.size() {
            let next = self.ring.ring_shift(&tree)?;
            probe = probe.visit(&tree)?;
            tree = next.wait()?.try_into().expect("as many as were sent");
        }
        probe.visit(&tree)
    }
}

/// The same on every rank, so that an op may hold it.
impl fmt::Debug for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a tree on {} ranks", self.ring.size())
    }
}
