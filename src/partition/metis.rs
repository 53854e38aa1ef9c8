//! Partitions by METIS, which needs the whole graph on one rank.

use metis::Idx;
use metis::option::{NCuts, ObjType, Seed, UFactor};
use parking_lot::Mutex;

use super::owners::{by_owner, check_edges};
use crate::comm::keeping_sigterm;
use crate::error::{Result, ensure};
use crate::local::ids::{id_tensor, tensor_ids};
use crate::local::memory::check_allocation;
use crate::sharding::{Along, Placement, Split};
use crate::tensor::ShardTensor;

const OP: &str = "metis";

/// The split of a graph's nodes that METIS finds for the fewest halo rows. Communicates.
///
/// **The first rank needs the whole graph in its memory.** [`bisect`](super::bisect) does not.
#[track_caller]
pub fn metis(sources: &ShardTensor, destinations: &ShardTensor, nodes: usize) -> Result<Split> {
    let ranks = sources.mesh().shape()[sources.sharding().axis_of(0).unwrap_or_default()];
    by_owner(&metis_owners(sources, destinations, nodes, ranks)?)
}

/// Each node's part among any number, as [`metis()`] finds it. Communicates.
#[track_caller]
pub fn metis_owners(
    sources: &ShardTensor,
    destinations: &ShardTensor,
    nodes: usize,
    parts: usize,
) -> Result<ShardTensor> {
    ensure!(parts > 0, OP, "there must be a part");
    let edges = sources.elem_count();
    ensure!(
        nodes.max(2 * edges) <= Idx::MAX as usize,
        OP,
        "{nodes} nodes and {edges} edges are beyond its 32-bit ids; bisect instead"
    );
    let ([sources, destinations], comm) = check_edges(OP, [sources, destinations], [nodes; 2])?;
    let (mesh, axis) = (sources.mesh(), sources.sharding().axis_of(0).unwrap_or_default());
    let whole = |end: &ShardTensor| tensor_ids(&end.to_root(0)?.local);
    let (from, to, at_root) = (whole(&sources)?, whole(&destinations)?, mesh.comm()?.rank() == 0);
    let owners = at_root.then(|| divide(&from, &to, nodes, parts)).transpose();
    mesh.comm()?.settle(OP, owners.clone().err())?;
    let owners =
        owners.ok().flatten().map(|owners| id_tensor(&owners, comm.device())).transpose()?;
    ShardTensor::from_root(
        owners.as_ref(),
        0,
        mesh,
        mesh.replicated().with(axis, Along::bare(Placement::Shard(0))),
    )
}

fn divide(
    sources: &[usize],
    destinations: &[usize],
    nodes: usize,
    parts: usize,
) -> Result<Vec<usize>, String> {
    // About what METIS needs, which aborts if it does not get it.
    check_allocation(64 * (nodes + sources.len())).map_err(|error| error.to_string())?;
    // METIS takes an undirected graph without loops or repeats.
    let both_ways = sources
        .iter()
        .zip(destinations)
        .filter(|(a, b)| a != b)
        .flat_map(|(&a, &b)| [[a as Idx, b as Idx], [b as Idx, a as Idx]]);
    let mut pairs: Vec<[Idx; 2]> = both_ways.collect();
    if parts == 1 || nodes <= parts || pairs.is_empty() {
        let even = Split::even(nodes, parts.min(nodes));
        return Ok((0..nodes).map(|node| even.part_at(node)).collect());
    }
    pairs.sort_unstable();
    pairs.dedup();
    let offsets: Vec<Idx> = (0..=nodes as Idx)
        .map(|node| pairs.partition_point(|pair| pair[0] < node) as Idx)
        .collect();
    let neighbors: Vec<Idx> = pairs.into_iter().map(|pair| pair[1]).collect();
    let graph = metis::Graph::new(1, parts as Idx, &offsets, &neighbors)
        .map_err(|error| error.to_string())?;
    let graph = graph
        .set_option(ObjType::Vol)
        .set_option(UFactor(25))
        .set_option(NCuts(4))
        .set_option(Seed(1));
    // Its random numbers are global, so two calls at once would not be reproducible.
    static ALONE: Mutex<()> = Mutex::new(());
    let (_alone, mut owners) = (ALONE.lock(), vec![0; nodes]);
    let divided = keeping_sigterm(|| graph.part_kway(&mut owners));
    divided.map_err(|error| error.to_string())?.map_err(|error| error.to_string())?;
    Ok(owners.into_iter().map(|owner| owner as usize).collect())
}
