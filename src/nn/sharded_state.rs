//! Divides a parameter's step among the ranks that hold the same share of it.

use candle_core::Shape;

use crate::comm::Scope;
use crate::error::Result;
use crate::fingerprint::fingerprint;
use crate::local::copy::{compact, flatten, join, reshape};
use crate::local::rows::Rows;
use crate::sharding::{Along, Placement};
use crate::tensor::{ShardTensor, Spec};

const OP: &str = "step";

/// The spec under which those ranks, in all replicas, split the dim that divides most evenly. If no
/// dim is left to split, they all keep the share.
pub(super) fn divide(spec: &Spec) -> Result<Spec> {
    let copies = spec.with_copies(OP, Along::REPLICATE)?;
    let axis = copies.axes().len() - 1;
    let largest = |dim: usize| {
        let len = spec.dims()[dim].max(1);
        len.div_ceil(copies.mesh().shape()[axis]) as f64 / len as f64
    };
    let free = (0..spec.dims().len()).filter(|&dim| spec.sharding().axis_of(dim).is_none());
    let dim = free.min_by(|&a, &b| largest(a).total_cmp(&largest(b)));
    copies.with_sharding(
        OP,
        copies
            .sharding()
            .with(axis, Along::bare(dim.map_or(Placement::Replicate, Placement::Shard))),
    )
}

/// This rank's part of a tensor, under a sharding from [`divide`]. All replicas call it `label`.
pub(super) fn part_of(x: &ShardTensor, part: &Spec, label: u64) -> Result<ShardTensor> {
    let part = Spec::new(x.shape(), x.dtype(), part.mesh(), part.sharding())?;
    if x.spec == part {
        return Ok(x.detach().with_lineage(label));
    }
    let share = match part.axes().last().and_then(Along::sharded) {
        Some((dim, _)) => Rows::Range(part.span(dim)).select(&x.local, dim)?,
        None => x.local.clone(),
    };
    Ok(ShardTensor::from_share(share, part)?.with_lineage(label))
}

/// The reverse for parts of one mesh and dtype, in one collective. Each replaces an old value.
pub(super) fn gather(
    parts: &[ShardTensor],
    old: impl Iterator<Item = ShardTensor>,
) -> Result<Vec<ShardTensor>> {
    let _scope =
        Scope::enter(OP, fingerprint(Vec::from_iter(parts.iter().map(|part| part.lineage))));
    let (mesh, axis) = (parts[0].mesh(), parts[0].mesh().shape().len() - 1);
    let (comm, here) = (mesh.axis_comm(axis)?, mesh.here()?);
    let shape = |part: &ShardTensor, rank: usize| {
        Shape::from(part.sharding().share_dims(part.dims(), &[&here[..axis], &[rank]].concat()))
    };
    let len = |rank| parts.iter().map(|part| shape(part, rank).elem_count()).sum::<usize>().into();
    let mine = parts.iter().map(|part| flatten(&part.local)).collect::<Result<Vec<_>>>()?;
    let all = comm.all_gather_into(&join(&mine, 0)?, &Vec::from_iter((0..comm.size()).map(len)))?;
    let mut ends = vec![0; comm.size()];
    let whole = |(part, old): (&ShardTensor, ShardTensor)| {
        let piece = |(rank, end): (usize, &mut usize)| {
            let (shape, start) = (shape(part, rank), *end);
            *end += shape.elem_count();
            reshape(&Rows::Range(start..*end).select(&all[rank], 0)?, shape.dims())
        };
        let pieces = ends.iter_mut().enumerate().map(piece).collect::<Result<Vec<_>>>()?;
        let share = match part.spec.axes()[axis].sharded() {
            Some((dim, split)) if split.largest() < split.len() => join(&pieces, dim)?,
            // One piece is all of it, and as a view would keep the others alive.
            _ => compact(pieces.iter().max_by_key(|piece| piece.elem_count()).expect("a rank"))?,
        };
        Ok(ShardTensor::from_share(share, old.spec)?
            .with_lineage(fingerprint((old.lineage, part.lineage))))
    };
    parts.iter().zip(old).map(whole).collect()
}
