//! A sharded list of edges, and the sort that makes one without gathering it.

use std::path::Path;

use candle_core::{Device, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::formats::{EdgeRows, fault};
use super::team::{agree, join_parts, join_rows, my_rows, row_group, sum_before};
use crate::comm::Communicator;
use crate::local::host::view;
use crate::local::memory::zeroed;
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
    /// The same for edges between names: `[nodes, longest]` bytes of UTF-8, with zeros after each.
    pub names: Option<ShardTensor>,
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
        if let &[_, _, width] = ends.dims() {
            let refusal = node_count.map(|_| fault("the ends are names, which no node count fits"));
            agree(mesh, path, refusal.map_or(Ok(()), Err))?;
            let name = |padded: &[u8]| {
                padded[..padded.iter().rposition(|&byte| byte > 0).map_or(0, |last| last + 1)]
                    .to_vec()
            };
            let ends = Vec::from_iter(view::<u8>(&ends)?.chunks(width.max(1)).map(name));
            let (ends, names) = renumber(&row_group(mesh)?, &ends)?;
            let mut bytes = zeroed::<u8>(names.len() * width)?;
            for (row, name) in names.iter().enumerate() {
                bytes[row * width..][..name.len()].copy_from_slice(name);
            }
            let names = Tensor::from_vec(bytes, (names.len(), width), &Device::Cpu)?;
            let names = join_rows(mesh, names)?;
            let edges = Self::join(mesh, ends.as_chunks().0.iter().copied(), [names.dims()[0]; 2])?;
            return Ok(Self { names: Some(names), ..edges });
        }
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
                let ids;
                (ends, ids) = renumber(&row_group(mesh)?, &ends)?;
                let ids = join_parts(mesh, ids)?;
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
            names: None,
        })
    }
}

trait Key: Clone + Ord + Serialize + DeserializeOwned {}

impl<T: Clone + Ord + Serialize + DeserializeOwned> Key for T {}

/// The place of each key among the distinct keys of all ranks, and the caller's stretch of those.
fn renumber<K: Key>(group: &Communicator, keys: &[K]) -> Result<(Vec<i64>, Vec<K>)> {
    let place = |sorted: &[K], key: &K| sorted.partition_point(|other| other < key);
    let used = sorted_distinct(keys.to_vec());
    let asked = deal_sorted(group, &used)?;
    let owned = sorted_distinct(asked.concat());
    let first = sum_before(group, owned.len())?;
    let answer =
        |keys: &Vec<K>| Vec::from_iter(keys.iter().map(|key| (first + place(&owned, key)) as i64));
    let numbers = group.all_to_all_object(&Vec::from_iter(asked.iter().map(answer)))?.concat();
    Ok((keys.iter().map(|key| numbers[place(&used, key)]).collect(), owned))
}

fn sorted_distinct<T: Ord>(mut keys: Vec<T>) -> Vec<T> {
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// Sends sorted keys so that each rank gets one stretch of the whole order, of about even length.
/// Returns what came from each rank.
fn deal_sorted<K: Key>(group: &Communicator, keys: &[K]) -> Result<Vec<Vec<K>>> {
    const SAMPLES: usize = 256;
    let sample = Vec::from_iter(keys.iter().step_by(keys.len().div_ceil(SAMPLES).max(1)).cloned());
    let mut samples = group.all_gather_object("sort", &sample)?.concat();
    samples.sort_unstable();
    let start = |rank: usize| match samples.get(rank * samples.len() / group.size()) {
        Some(least) => keys.partition_point(|key| key < least),
        None => keys.len(),
    };
    group.all_to_all_object(&Vec::from_iter(
        (0..group.size()).map(|rank| keys[start(rank)..start(rank + 1)].to_vec()),
    ))
}
