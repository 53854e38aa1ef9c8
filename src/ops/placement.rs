//! How points are sharded by ops that need all coordinates of each.

use crate::comm::Communicator;
use crate::error::Result;
use crate::sharding::{Along, Placement, Sharding, Split};
use crate::tensor::Spec;

/// The nearest sharding that divides only rows. Unless the tensor is replicated, it does divide
/// them, so that no rank gets the whole.
pub(super) fn row_sharding(spec: &Spec) -> Sharding {
    let sharding = spec.sharding();
    let rows =
        sharding.map(|along| (along.placement != Placement::Shard(0)).then_some(Along::REPLICATE));
    match sharding.placements().iter().position(|&placement| placement != Placement::Replicate) {
        Some(axis) if rows.is_replicated() => evenly(spec, axis),
        _ => rows,
    }
}

pub(super) fn evenly(spec: &Spec, axis: usize) -> Sharding {
    let (rows, mesh) = (spec.dims()[0], spec.mesh().shape());
    Sharding::replicated(mesh.len()).with(axis, Along::shard(0, Split::even(rows, mesh[axis])))
}

/// The ranks among which the rows of a tensor are divided, if they are.
pub(super) fn row_comm<'a>(
    spec: &'a Spec,
    sharding: &Sharding,
) -> Result<Option<&'a Communicator>> {
    sharding.axis_of(0).map(|axis| spec.mesh().axis_comm(axis)).transpose()
}
