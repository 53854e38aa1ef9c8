//! What the ranks of a mesh do together around a file.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;

use candle_core::{Device, Tensor};

use crate::Placement::Shard;
use crate::comm::Communicator;
use crate::local::copy::to_host;
use crate::sharding::Along;
use crate::{Mesh, Result, ShardTensor, Sharding, Split, disk};

/// Gives every rank the fault of the lowest rank that has one: the first in the file.
pub(super) fn agree<T>(mesh: &Mesh, path: &Path, outcome: std::io::Result<T>) -> Result<T> {
    let explain = |error: std::io::Error| match error.kind() {
        ErrorKind::UnexpectedEof => disk::fault(path, "truncated: the data ends early"),
        _ => disk::fault(path, error),
    };
    disk::agree(mesh.comm()?, path, outcome.map_err(explain))
}

/// Rows are divided along the mesh's first axis.
fn on_first_axis(mesh: &Mesh) -> Sharding {
    Sharding::replicated(mesh.shape().len()).with(0, Along::bare(Shard(0)))
}

/// The ranks that divide rows among them.
pub(super) fn row_group(mesh: &Mesh) -> Result<Communicator> {
    mesh.axis_comm(0).cloned()
}

/// The caller's even share of so many rows.
pub(super) fn my_rows(mesh: &Mesh, rows: usize) -> Result<Range<usize>> {
    let group = row_group(mesh)?;
    Ok(Split::even(rows, group.size()).span(group.rank()))
}

/// The caller's [rows](my_rows) of a tensor in any sharding, on the host.
pub(super) fn even_share(tensor: &ShardTensor) -> Result<Tensor> {
    let split = Split::even(tensor.dims()[0], tensor.mesh().shape()[0]);
    let mine =
        tensor.redistribute(on_first_axis(tensor.mesh()).with_split(0, split))?.to_local()?;
    to_host(&mine)
}

/// The tensor of which each rank has some rows.
pub(super) fn join_rows(mesh: &Mesh, mine: Tensor) -> Result<ShardTensor> {
    ShardTensor::from_local(mine, mesh, on_first_axis(mesh))
}

/// The vector of which each rank has a part.
pub(super) fn join_parts<T: candle_core::WithDType>(
    mesh: &Mesh,
    mine: Vec<T>,
) -> Result<ShardTensor> {
    let len = mine.len();
    join_rows(mesh, Tensor::from_vec(mine, len, &Device::Cpu)?)
}

/// The sum of `mine` over the ranks before the caller.
pub(super) fn sum_before(group: &Communicator, mine: usize) -> Result<usize> {
    Ok(group.all_gather_object("file", &mine)?[..group.rank()].iter().sum())
}
