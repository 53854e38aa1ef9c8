//! A sharded list of edges, and the sort that makes one without gathering it.

use std::path::Path;

use candle_core::{Device, Tensor};

use super::formats::{EdgeRows, fault};
use super::team::{agree, join_parts, my_rows, row_group, sum_before};
use crate::comm::Communicator;
use crate::{Mesh, Result, ShardTensor};

/// A list of directed edges, divided among the ranks in ranges.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Edges {
    /// The node that each edge leaves, as i64, from 0.
    pub sources: ShardTensor,
    /// The node that each edge reaches, as i64, from 0.
    pub destinations: ShardTensor,
    /// How many nodes can be sources.
    pub source_count: usize,
    /// How many nodes can be destinations.
    pub destination_count: usize,
    /// For an edge list that was numbered anew: the id that each node has in the file, ascending.
    pub ids: Option<ShardTensor>,
}

impl Edges {
    pub(super) fn read(
        mesh: &Mesh,
        path: &Path,
        rows: &EdgeRows,
        node_count: Option<usize>,
    ) -> Result<Self> {
        let mine = my_rows(mesh, rows.ends.rows())?;
        let ends = agree(mesh, path, rows.ends.read(mine.clone()))?;
        let mut ends: Vec<i64> = ends.flatten_all()?.to_vec1()?;
        let (counts, ids) = match (rows.nodes, node_count) {
            (Some(counts), _) => (counts, None),
            (None, Some(count)) => {
                let stray = ends.iter().position(|&id| id < 0 || id as usize >= count).map(|at| {
                    let (edge, id) = (mine.start + at / 2, ends[at]);
                    fault(format!(
                        "edge {edge}: there is no node {id} among the {count}, counted from 0"
                    ))
                });
                agree(mesh, path, stray.map_or(Ok(()), Err))?;
                ([count; 2], None)
            }
            (None, None) => {
                let ids = join_parts(mesh, renumber(&row_group(mesh)?, &mut ends)?)?;
                ([ids.dims()[0]; 2], Some(ids))
            }
        };
        Ok(Self { ids, ..Self::join(mesh, ends.as_chunks().0.iter().copied(), counts)? })
    }

    /// The distinct ones of all ranks' pairs of a destination and a source, in order.
    pub(super) fn distinct(mesh: &Mesh, pairs: Vec<[i64; 2]>, nodes: usize) -> Result<Self> {
        let received = deal_sorted(&row_group(mesh)?, &sorted_distinct(pairs))?;
        let mine = sorted_distinct(received.concat());
        Self::join(
            mesh,
            mine.iter().map(|&[destination, source]| [source, destination]),
            [nodes; 2],
        )
    }

    fn join(mesh: &Mesh, mine: impl Iterator<Item = [i64; 2]>, counts: [usize; 2]) -> Result<Self> {
        let (sources, destinations) = mine.map(<(i64, i64)>::from).unzip();
        Ok(Self {
            sources: join_parts(mesh, sources)?,
            destinations: join_parts(mesh, destinations)?,
            source_count: counts[0],
            destination_count: counts[1],
            ids: None,
        })
    }
}

/// Replaces each id by its place among the distinct ids of all ranks, and returns the caller's
/// stretch of those.
fn renumber(group: &Communicator, ids: &mut [i64]) -> Result<Vec<i64>> {
    let place = |sorted: &[[i64; 1]], id: i64| sorted.partition_point(|other| other[0] < id);
    let used = sorted_distinct(ids.iter().map(|&id| [id]).collect());
    let asked = deal_sorted(group, &used)?;
    let owned = sorted_distinct(asked.concat());
    let first = sum_before(group, owned.len())?;
    let answer = |ids: &Vec<[i64; 1]>| {
        ids.iter().map(|&[id]| [(first + place(&owned, id)) as i64]).collect()
    };
    let answers: Vec<Vec<_>> = asked.iter().map(answer).collect();
    let numbers = exchange(group, answers.iter().map(Vec::as_slice))?.concat();
    for id in ids {
        *id = numbers[place(&used, *id)][0];
    }
    Ok(owned.into_flattened())
}

fn sorted_distinct<T: Ord>(mut keys: Vec<T>) -> Vec<T> {
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// Sends sorted keys so that each rank gets one stretch of the whole order, of about even length.
/// Returns what came from each rank.
fn deal_sorted<const N: usize>(
    group: &Communicator,
    keys: &[[i64; N]],
) -> Result<Vec<Vec<[i64; N]>>> {
    const SAMPLES: usize = 256;
    let sample: Vec<_> =
        keys.iter().step_by(keys.len().div_ceil(SAMPLES).max(1)).flatten().copied().collect();
    let mut samples = group.share("sort", &sample)?.concat();
    let samples = samples.as_chunks_mut::<N>().0;
    samples.sort_unstable();
    let start = |rank: usize| match samples.get(rank * samples.len() / group.size()) {
        Some(least) => keys.partition_point(|key| key < least),
        None => keys.len(),
    };
    exchange(group, (0..group.size()).map(|rank| &keys[start(rank)..start(rank + 1)]))
}

fn exchange<'a, const N: usize>(
    group: &Communicator,
    parts: impl Iterator<Item = &'a [[i64; N]]>,
) -> Result<Vec<Vec<[i64; N]>>> {
    let parts =
        parts.map(|keys| Tensor::from_slice(keys.as_flattened(), N * keys.len(), &Device::Cpu));
    let received = group.all_to_all(&parts.collect::<Result<Vec<_>, _>>()?)?;
    received.iter().map(|part| Ok(part.to_vec1()?.as_chunks().0.to_vec())).collect()
}
