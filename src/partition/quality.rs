//! How good a partition of a graph is.

use std::collections::{HashMap, HashSet};

use super::owners::{check_edges, shard_rows};
use crate::error::{Result, ensure};
use crate::local::ids::tensor_ids;
use crate::tensor::{Route, ShardTensor, exchange_ids};

/// What a partition costs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quality {
    /// Edges whose ends are in different parts.
    pub cut_edges: usize,
    /// The rows that one halo exchange moves, over all parts.
    pub halo_rows: usize,
    /// The size of the largest part over the mean: 1 at best.
    pub imbalance: f64,
}

/// Measures the partition of a graph's nodes into `parts` by their `owners`. Communicates.
#[track_caller]
pub fn quality(
    sources: &ShardTensor,
    destinations: &ShardTensor,
    owners: &ShardTensor,
    parts: usize,
) -> Result<Quality> {
    const OP: &str = "quality";
    let nodes = owners.elem_count();
    let fits = owners.rank() == 1 && owners.dtype().is_int() && owners.mesh() == sources.mesh();
    ensure!(fits, OP, "owners must be a vector of integers on the edges' mesh, not {owners}");
    let (ends, comm) = check_edges(OP, [sources, destinations], [nodes; 2])?;
    let owners = shard_rows(owners)?.0.redistribute(&ends[0].placements())?;
    let (from, to) = (tensor_ids(&ends[0].local)?, tensor_ids(&ends[1].local)?);
    let parts_of = |nodes: &[usize]| {
        tensor_ids(&Route::to_rows_of(owners.spec(), 0, nodes)?.forward(&owners, 0)?)
    };
    let cut = from
        .iter()
        .zip(parts_of(&from)?.into_iter().zip(parts_of(&to)?))
        .filter(|(_, (from, to))| from != to);

    // A halo row is a distinct pair of a source and another part. One rank sees all of a source's.
    let mut pairs = vec![Vec::new(); comm.size()];
    cut.for_each(|(&source, (_, part))| pairs[source % comm.size()].extend([source, part]));
    let pairs = exchange_ids(&comm, &pairs)?.concat();
    let halo = pairs.chunks_exact(2).collect::<HashSet<_>>().len();
    let tally = |counts: &mut dyn Iterator<Item = (usize, usize)>| {
        let mut sizes = HashMap::<usize, usize>::new();
        counts.for_each(|(part, count)| *sizes.entry(part).or_default() += count);
        sizes
    };
    let sizes = tally(&mut tensor_ids(&owners.local)?.into_iter().map(|part| (part, 1)));
    let all = comm.all_gather_object(OP, &(pairs.len() / 2, halo, sizes))?;
    let largest = tally(&mut all.iter().flat_map(|rank| rank.2.clone())).into_values().max();
    Ok(Quality {
        cut_edges: all.iter().map(|rank| rank.0).sum(),
        halo_rows: all.iter().map(|rank| rank.1).sum(),
        imbalance: largest.map_or(1., |largest| largest as f64 * parts as f64 / nodes as f64),
    })
}
