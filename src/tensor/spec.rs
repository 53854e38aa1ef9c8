//! Everything about a tensor but its values.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Shape};

use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::number::accumulator;
use crate::local::positions::Positions;
use crate::local::rows::Rows;
use crate::sharding::{Along, Sharding, Split};
use crate::world::Mesh;

/// A tensor's global shape, dtype, mesh and sharding. Every rank of the mesh has the same, so
/// whatever is decided from a spec is decided alike everywhere. No method communicates.
#[derive(Clone)]
pub struct Spec(Arc<Inner>);

struct Inner {
    shape: Shape,
    dtype: DType,
    mesh: Mesh,
    sharding: Sharding,
    /// The dims of this rank's share.
    local: Shape,
    fingerprint: u64,
}

impl Spec {
    /// Checks that the sharding fits the shape and the mesh. A `Shard` without a split is even.
    pub fn new(
        shape: impl Into<Shape>,
        dtype: DType,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        Self::resolve("spec", shape.into(), dtype, mesh, sharding.into())
    }

    pub(crate) fn resolve(
        op: &'static str,
        shape: Shape,
        dtype: DType,
        mesh: &Mesh,
        sharding: Sharding,
    ) -> Result<Self> {
        ensure!(dtype.size_in_bytes() > 0, op, "{dtype:?} elements are not whole bytes");
        check_size(op, shape.dims(), dtype)?;
        let sharding = sharding.resolve(op, shape.dims(), mesh.shape())?;
        for (axis, along) in sharding.axes().iter().enumerate() {
            if let Some((scatter, _)) = along.split.as_ref().and_then(|split| split.scatter()) {
                let comm = mesh.axis_comm(axis)?;
                ensure!(
                    scatter.group == comm.id(),
                    op,
                    "{along:?} was scattered over other ranks than axis {axis} of {mesh:?}"
                );
                if scatter.part != comm.rank() {
                    return Err(comm.fail(
                        op,
                        format!(
                            "{along:?} has the ids of rank {}; each rank needs its own split",
                            scatter.part
                        ),
                    ));
                }
            }
        }
        let local = sharding.share_dims(shape.dims(), mesh.here()?).into();
        let fingerprint = fingerprint((shape.dims(), dtype, mesh.id(), &sharding));
        Ok(Self(Arc::new(Inner { shape, dtype, mesh: mesh.clone(), sharding, local, fingerprint })))
    }

    /// The global shape.
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// The global dims.
    pub fn dims(&self) -> &[usize] {
        self.0.shape.dims()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The ranks that hold the tensor.
    pub fn mesh(&self) -> &Mesh {
        &self.0.mesh
    }

    /// The placements, with a split for each `Shard`.
    pub fn sharding(&self) -> &Sharding {
        &self.0.sharding
    }

    /// The shape of this rank's share. Nothing that decides whether to communicate may read it.
    pub fn local_shape(&self) -> &Shape {
        &self.0.local
    }

    /// The dtype of this rank's share. Terms that are still to be summed are not rounded to 16 bits.
    pub(crate) fn local_dtype(&self) -> DType {
        let mut axes = self.axes().iter().zip(self.mesh().shape());
        match axes.any(|(along, &ranks)| ranks > 1 && *along == Along::SUM) {
            true => accumulator(self.dtype()),
            false => self.dtype(),
        }
    }

    /// The size of the largest share of any rank.
    pub(crate) fn largest_share(&self) -> usize {
        let splits = self.axes().iter().filter_map(Along::sharded);
        splits.fold(self.bytes(), |bytes, (_, split)| bytes / split.len().max(1) * split.largest())
    }

    pub(crate) fn axes(&self) -> &[Along] {
        self.0.sharding.axes()
    }

    /// This rank's place on a mesh axis.
    pub(crate) fn part(&self, axis: usize) -> usize {
        self.mesh().coordinate().expect("`resolve` checked that the rank is in the mesh")[axis]
    }

    /// The global index of each local row along a dim.
    pub(crate) fn global_ids(&self, dim: usize) -> Vec<usize> {
        match self.sharding().sharded(dim) {
            Some((axis, split)) => split.ids(self.part(axis)),
            None => (0..self.dims()[dim]).collect(),
        }
    }

    /// The same for a kernel on the rank's device.
    pub(crate) fn rows(&self, dim: usize) -> Result<Rows> {
        match self.sharding().sharded(dim) {
            Some((axis, split)) => split.rows(self.part(axis), self.mesh().world().device()),
            None => Ok(Rows::Range(0..self.dims()[dim])),
        }
    }

    /// Where the elements of this rank's share lie in the whole.
    pub(crate) fn positions(&self) -> Result<Positions> {
        let dims = self.dims().iter().enumerate().map(|(dim, &len)| Ok((self.rows(dim)?, len)));
        Ok(Positions::new(dims.collect::<Result<Vec<_>>>()?.into_iter()))
    }

    /// The rows of this rank along a dim that is whole or in ranges.
    pub(crate) fn span(&self, dim: usize) -> Range<usize> {
        match self.sharding().sharded(dim) {
            Some((axis, split)) => split.span(self.part(axis)),
            None => 0..self.dims()[dim],
        }
    }

    /// The size of the whole tensor.
    pub(crate) fn bytes(&self) -> usize {
        self.shape().elem_count() * self.dtype().size_in_bytes()
    }

    pub(crate) fn fingerprint(&self) -> u64 {
        self.0.fingerprint
    }

    /// The same tensor with all of dim 0 on one rank of the flattened mesh.
    pub(crate) fn at_root(&self, op: &'static str, root: usize) -> Result<Self> {
        let split = Split::gathered(self.dims()[0], self.mesh().size(), root);
        Self::resolve(op, self.shape().clone(), self.dtype(), &self.mesh().flatten(), split.into())
    }

    /// The same shares on all replicas' ranks, where a last mesh axis, with this placement, runs
    /// through the ranks that hold one share.
    pub(crate) fn with_copies(&self, op: &'static str, copies: Along) -> Result<Self> {
        let sharded =
            self.axes().iter().cloned().enumerate().filter(|(_, along)| along.sharded().is_some());
        let (axes, shards): (Vec<_>, Vec<_>) = sharded.unzip();
        let sharding = Sharding::from_axes(shards.into_iter().chain([copies]));
        Self::resolve(
            op,
            self.shape().clone(),
            self.dtype(),
            &self.mesh().with_replicas(&axes),
            sharding,
        )
    }

    pub(crate) fn with_sharding(&self, op: &'static str, sharding: Sharding) -> Result<Self> {
        if sharding == *self.sharding() {
            return Ok(self.clone());
        }
        Self::resolve(op, self.shape().clone(), self.dtype(), self.mesh(), sharding)
    }
}

/// Refuses a shape whose bytes cannot be counted.
pub(crate) fn check_size(op: &'static str, dims: &[usize], dtype: DType) -> Result<()> {
    let bytes =
        dims.iter().try_fold(dtype.size_in_bytes(), |bytes, &len| bytes.checked_mul(len.max(1)));
    ensure!(
        bytes.is_some_and(|bytes| bytes <= isize::MAX as usize),
        op,
        "shape {dims:?} is too large: a tensor has under 2^63 bytes"
    );
    Ok(())
}

impl PartialEq for Spec {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint() == other.fingerprint() && self.mesh() == other.mesh()
    }
}

impl fmt::Debug for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {:?} as {:?} on {:?}",
            self.dtype().as_str(),
            self.dims(),
            self.sharding(),
            self.mesh()
        )
    }
}
