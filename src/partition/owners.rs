//! From each row's owner to a split.

use crate::comm::{Communicator, Scope};
use crate::error::{Result, ensure};
use crate::local::ids::tensor_ids;
use crate::sharding::{Along, Placement, Split};
use crate::tensor::{ShardTensor, exchange_ids};

/// The split in which row `i` belongs to rank `owners[i]` of the mesh axis. Each rank's ids ascend.
/// Communicates.
#[track_caller]
pub fn by_owner(owners: &ShardTensor) -> Result<Split> {
    const OP: &str = "by_owner";
    ensure!(
        owners.rank() == 1 && owners.dtype().is_int(),
        OP,
        "owners must be a vector of integers, not {owners}"
    );
    let (owners, comm) = shard_rows(owners)?;
    let _scope = Scope::enter(OP, owners.lineage);
    let rows: Vec<_> =
        owners.spec.global_ids(0).into_iter().zip(tensor_ids(&owners.local)?).collect();
    let stray = rows.iter().filter(|&&(_, owner)| owner >= comm.size()).min();
    comm.settle_first(
        OP,
        stray.map(|&(id, owner)| {
            (
                id,
                format!(
                    "node {id} is given to rank {}, but there are {}",
                    owner as i64,
                    comm.size()
                ),
            )
        }),
    )?;
    send_to_owners(&comm, rows)
}

/// Tells each owner its ids.
pub(super) fn send_to_owners(
    comm: &Communicator,
    rows: impl IntoIterator<Item = (usize, usize)>,
) -> Result<Split> {
    let mut lists = vec![Vec::new(); comm.size()];
    rows.into_iter().for_each(|(id, owner)| lists[owner].push(id));
    let mut own = exchange_ids(comm, &lists)?.concat();
    own.sort_unstable();
    Split::scattered(comm, own)
}

/// A tensor off the tape, with its rows sharded and nothing else, and the ranks that share them.
pub(crate) fn shard_rows(tensor: &ShardTensor) -> Result<(ShardTensor, Communicator)> {
    let (mesh, axis) = (tensor.mesh(), tensor.sharding().axis_of(0).unwrap_or_default());
    let rows = tensor
        .detach()
        .redistribute(mesh.replicated().with(axis, Along::bare(Placement::Shard(0))))?;
    Ok((rows, mesh.axis_comm(axis)?.clone()))
}

/// Checks a list of edges between so many sources and destinations, and gives its two vectors
/// with the same rows on each rank.
pub(crate) fn check_edges(
    op: &'static str,
    ends: [&ShardTensor; 2],
    counts: [usize; 2],
) -> Result<([ShardTensor; 2], Communicator)> {
    let [sources, destinations] = ends;
    let fits = |end: &&ShardTensor| {
        end.dtype().is_int() && end.dims() == [sources.elem_count()] && end.mesh() == sources.mesh()
    };
    ensure!(
        ends.iter().all(fits),
        op,
        "edges must be two integer vectors of one length on one mesh, not {sources} and {destinations}"
    );
    let (sources, comm) = shard_rows(sources)?;
    let ends = [sources.clone(), destinations.detach().redistribute(sources.sharding())?];
    let (ids, mut strays) = (sources.spec.global_ids(0), Vec::new());
    for ((end, count), name) in ends.iter().zip(counts).zip(["source", "destination"]) {
        let stray =
            ids.iter().zip(tensor_ids(&end.local)?).filter(|&(_, node)| node >= count).min();
        strays.extend(stray.map(|(&edge, node)| {
            (
                edge,
                format!(
                    "edge {edge} has the {name} {}, but there are {count} {name}s",
                    node as i64
                ),
            )
        }));
    }
    comm.settle_first(op, strays.into_iter().min())?;
    Ok((ends, comm))
}
