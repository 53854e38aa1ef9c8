//! Placements together with their splits.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use super::{Placement, ReduceOp, Split, overlap};
use crate::error::{Result, ensure};

/// A placement for each axis of a mesh, with the split of each sharded dim.
///
/// `&[Shard(0)]` converts to one. A `Shard` without a split keeps the split that the tensor has,
/// or else is even.
///
/// ```
/// # use shardtensor::{Placement::{Replicate, Shard}, Sharding, Split};
/// let rows = Sharding::from(&[Shard(0), Replicate]).with_split(0, Split::from_shares(&[7, 3]));
/// assert_eq!(rows.split_of(0).map(Split::shares), Some(vec![7, 3]));
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Sharding {
    axes: SmallVec<[Along; 2]>,
    /// A dim that was given a split although no axis shards it. Resolving reports it.
    stray: Option<usize>,
}

/// A sharding along one mesh axis.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Along {
    pub placement: Placement,
    pub split: Option<Split>,
}

impl Along {
    pub const REPLICATE: Self = Self::bare(Placement::Replicate);
    pub const SUM: Self = Self::bare(Placement::Partial(ReduceOp::Sum));

    pub const fn bare(placement: Placement) -> Self {
        Self { placement, split: None }
    }

    pub fn shard(dim: usize, split: Split) -> Self {
        Self { placement: Placement::Shard(dim), split: Some(split) }
    }

    /// The dim that this axis splits, and how.
    pub fn sharded(&self) -> Option<(usize, &Split)> {
        match self.placement {
            Placement::Shard(dim) => Some((dim, self.split.as_ref()?)),
            _ => None,
        }
    }

    pub fn partial(&self) -> Option<ReduceOp> {
        match self.placement {
            Placement::Partial(op) => Some(op),
            _ => None,
        }
    }
}

impl Sharding {
    /// `Replicate` on each of so many mesh axes.
    pub(crate) fn replicated(axes: usize) -> Self {
        Self::from_axes((0..axes).map(|_| Along::REPLICATE))
    }

    /// Sets the split of a tensor dim that one of the placements shards.
    #[must_use]
    pub fn with_split(mut self, dim: usize, split: Split) -> Self {
        match self.axis_of(dim) {
            Some(axis) => self.axes[axis].split = Some(split),
            None => self.stray = Some(dim),
        }
        self
    }

    /// The placement on each mesh axis.
    pub fn placements(&self) -> Vec<Placement> {
        self.axes.iter().map(|along| along.placement).collect()
    }

    /// The mesh axis that shards a tensor dim.
    pub fn axis_of(&self, dim: usize) -> Option<usize> {
        (self.axes.iter()).position(|along| along.placement == Placement::Shard(dim))
    }

    /// The split of a tensor dim.
    pub fn split_of(&self, dim: usize) -> Option<&Split> {
        self.axes[self.axis_of(dim)?].split.as_ref()
    }

    /// Whether every rank holds the whole tensor.
    pub fn is_replicated(&self) -> bool {
        (self.axes.iter()).all(|along| along.placement == Placement::Replicate)
    }

    /// Whether a reduction is pending on any axis.
    pub fn is_partial(&self) -> bool {
        self.axes.iter().any(|along| along.partial().is_some())
    }

    /// The mesh axis that shards a tensor dim, and its split.
    pub(crate) fn sharded(&self, dim: usize) -> Option<(usize, &Split)> {
        self.axis_of(dim).zip(self.split_of(dim))
    }

    /// The same with ranges in place of scattered splits.
    pub(crate) fn in_ranges(&self) -> Self {
        self.map(|along| along.sharded().map(|(dim, split)| Along::shard(dim, split.as_ranges())))
    }

    /// The sharding of some rows of a dim that is whole or in ranges, left in place.
    pub(crate) fn window(&self, dim: usize, rows: Range<usize>) -> Self {
        let Some(split) = self.split_of(dim) else { return self.clone() };
        let shares = (0..split.parts()).map(|part| overlap(&rows, &split.span(part)).len());
        self.clone().with_split(dim, Split::from_shares(&Vec::from_iter(shares)))
    }

    /// The sharding that a gradient of such a tensor takes, when it comes with `current`: the same
    /// shares, and a sum left pending where the tensor is replicated.
    pub(crate) fn of_gradient(&self, current: &Self) -> Self {
        let along = |(value, current): (&Along, &Along)| match value.placement {
            Placement::Shard(_) => value.clone(),
            Placement::Replicate if *current == Along::SUM => Along::SUM,
            _ => Along::REPLICATE,
        };
        Self::from_axes(self.axes.iter().zip(&current.axes).map(along))
    }

    /// The sharding of a sum over all sharded dims.
    pub(crate) fn terms(&self) -> Self {
        self.map(|along| along.sharded().map(|_| Along::SUM))
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.axes.iter().any(|along| matches!(along.placement, Placement::Shard(_)))
    }

    pub(crate) fn from_axes(axes: impl IntoIterator<Item = Along>) -> Self {
        Self { axes: axes.into_iter().collect(), stray: None }
    }

    pub(crate) fn axes(&self) -> &[Along] {
        &self.axes
    }

    /// The same, but for one axis.
    pub(crate) fn with(&self, axis: usize, along: Along) -> Self {
        let mut changed = self.clone();
        changed.axes[axis] = along;
        changed
    }

    /// The same, with one axis splitting the longest of some dims that none splits yet, or else replicating.
    pub(crate) fn onto_longest(
        &self,
        axis: usize,
        dims: &[usize],
        among: impl DoubleEndedIterator<Item = usize>,
    ) -> Self {
        let free = among.rev().filter(|&dim| self.axis_of(dim).is_none());
        let longest = free.max_by_key(|&dim| dims[dim]);
        self.with(axis, Along::bare(longest.map_or(Placement::Replicate, Placement::Shard)))
    }

    /// The same, but for the axes for which `change` has something else.
    pub(crate) fn map(&self, mut change: impl FnMut(&Along) -> Option<Along>) -> Self {
        let axes = self.axes.iter().map(|along| change(along).unwrap_or_else(|| along.clone()));
        Self { axes: axes.collect(), stray: self.stray }
    }

    /// The same with `Replicate` in place of `Partial`.
    #[must_use]
    pub fn reduced(&self) -> Self {
        self.map(|along| along.partial().map(|_| Along::REPLICATE))
    }

    /// Gives each `Shard` without a split the one that `current` has on the same axis and dim.
    pub(crate) fn inherit(mut self, current: &Self) -> Self {
        for (along, current) in self.axes.iter_mut().zip(&current.axes) {
            if along.split.is_none() && along.placement == current.placement {
                along.split.clone_from(&current.split);
            }
        }
        self
    }

    /// Checks the placements alone against a tensor of `rank` dims and a mesh.
    pub(crate) fn check(&self, op: &'static str, rank: usize, mesh: &[usize]) -> Result<()> {
        ensure!(
            self.axes.len() == mesh.len(),
            op,
            "{self:?} has {} placements, but a mesh of shape {mesh:?} needs {}",
            self.axes.len(),
            mesh.len()
        );
        ensure!(
            self.stray.is_none(),
            op,
            "dim {} was given a split, but {self:?} does not shard it",
            self.stray.unwrap_or_default()
        );
        let reduction = self.axes.iter().find_map(Along::partial);
        for (axis, along) in self.axes.iter().enumerate() {
            if let Placement::Shard(dim) = along.placement {
                ensure!(
                    dim < rank,
                    op,
                    "{self:?} shards dim {dim}, but the tensor has {rank} dims"
                );
                ensure!(
                    self.axis_of(dim) == Some(axis),
                    op,
                    "{self:?} shards dim {dim} on two axes; flatten the mesh to split it over both"
                );
            }
            ensure!(
                along.partial().is_none() || along.partial() == reduction,
                op,
                "{self:?} mixes reductions, so its value would depend on their order"
            );
        }
        Ok(())
    }

    /// Checks the sharding against a shape and a mesh, and makes the missing splits even.
    pub(crate) fn resolve(
        mut self,
        op: &'static str,
        dims: &[usize],
        mesh: &[usize],
    ) -> Result<Self> {
        self.check(op, dims.len(), mesh)?;
        for (along, &ranks) in self.axes.iter_mut().zip(mesh) {
            let Placement::Shard(dim) = along.placement else { continue };
            let split = along.split.get_or_insert_with(|| Split::even(dims[dim], ranks));
            ensure!(
                (split.len(), split.parts()) == (dims[dim], ranks),
                op,
                "{split:?} split {} rows over {} ranks, but dim {dim} of shape {dims:?} has {} and its mesh axis has {ranks}",
                split.len(),
                split.parts(),
                dims[dim]
            );
        }
        Ok(self)
    }

    /// The dims of the share at a mesh coordinate.
    pub(crate) fn share_dims(&self, dims: &[usize], coordinate: &[usize]) -> Vec<usize> {
        let mut dims = dims.to_vec();
        for (along, &part) in self.axes.iter().zip(coordinate) {
            if let Some((dim, split)) = along.sharded() {
                dims[dim] = split.share(part);
            }
        }
        dims
    }
}

impl From<&[Placement]> for Sharding {
    fn from(placements: &[Placement]) -> Self {
        Self::from_axes(placements.iter().copied().map(Along::bare))
    }
}

impl<const N: usize> From<&[Placement; N]> for Sharding {
    fn from(placements: &[Placement; N]) -> Self {
        placements.as_slice().into()
    }
}

impl From<&Vec<Placement>> for Sharding {
    fn from(placements: &Vec<Placement>) -> Self {
        placements.as_slice().into()
    }
}

impl From<&Sharding> for Sharding {
    fn from(sharding: &Sharding) -> Self {
        sharding.clone()
    }
}

/// Dim 0, split like this over a 1-D mesh.
impl From<Split> for Sharding {
    fn from(split: Split) -> Self {
        Self::from_axes([Along::shard(0, split)])
    }
}

impl From<&Split> for Sharding {
    fn from(split: &Split) -> Self {
        split.clone().into()
    }
}

impl fmt::Debug for Along {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.placement)?;
        self.split.iter().try_for_each(|split| write!(f, " {split:?}"))
    }
}

impl fmt::Debug for Sharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.axes())
    }
}
