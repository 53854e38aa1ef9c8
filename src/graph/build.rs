//! Makes a graph: takes each edge to the owner of its destination, and plans the halo.

use std::sync::Arc;

use candle_core::{DType, Device};

use super::structure::{Graph, Inner, LocalGraph};
use crate::comm::{Communicator, Scope};
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::ids::{id_tensor, into_id_tensor, tensor_ids};
use crate::local::indices::Indices;
use crate::local::memory::with_capacity;
use crate::local::rows::read_at;
use crate::local::sort::{Groups, distinct};
use crate::ops::search::{Neighbors, RaggedNeighbors};
use crate::partition::{check_edges, ranges, shard_rows};
use crate::sharding::{Placement, Split};
use crate::tensor::{Route, ShardTensor, Spec, exchange_ids};
use crate::world::Mesh;

/// A graph's source and destination nodes, with their owners.
///
/// A [`Split`] from [`partition`](crate::partition) converts to nodes that are both, and so does a
/// count, which is divided into [`ranges`]. A pair of either makes a bipartite graph.
#[derive(Clone, Debug)]
pub struct Nodes([Side; 2]);

#[derive(Clone, Debug)]
enum Side {
    Count(usize),
    Split(Split),
}

impl From<usize> for Nodes {
    fn from(count: usize) -> Self {
        (count, count).into()
    }
}

impl From<(usize, usize)> for Nodes {
    fn from((sources, destinations): (usize, usize)) -> Self {
        Self([sources, destinations].map(Side::Count))
    }
}

impl From<Split> for Nodes {
    fn from(split: Split) -> Self {
        (split.clone(), split).into()
    }
}

impl From<(Split, Split)> for Nodes {
    fn from((sources, destinations): (Split, Split)) -> Self {
        Self([sources, destinations].map(Side::Split))
    }
}

const OP: &str = "graph";

impl Nodes {
    fn resolve(self, mesh: &Mesh) -> Result<[Split; 2]> {
        ensure!(
            mesh.shape().len() == 1,
            OP,
            "needs a 1-D mesh, not {mesh:?}; take a sub-mesh, or flatten it"
        );
        let splits = self.0.map(|side| match side {
            Side::Count(count) => ranges(count, mesh.size()),
            Side::Split(split) => split,
        });
        for split in &splits {
            Spec::resolve(OP, split.len().into(), DType::I64, mesh, split.into())?;
        }
        Ok(splits)
    }
}

/// One rank's edges, sorted by their destination's local row.
struct Columns {
    offsets: Vec<usize>,
    ids: Vec<usize>,
    sources: Vec<usize>,
}

impl Graph {
    /// The graph with an edge from `sources[i]` to `destinations[i]`, whose id is `i`. Communicates,
    /// and no rank needs more than its part of the lists.
    #[track_caller]
    pub fn from_edges(
        sources: &ShardTensor,
        destinations: &ShardTensor,
        nodes: impl Into<Nodes>,
    ) -> Result<Self> {
        let splits = nodes.into().resolve(sources.mesh())?;
        let lineage = fingerprint((sources.lineage, destinations.lineage, &splits));
        let _scope = Scope::enter(OP, lineage);
        let (ends, comm) =
            check_edges(OP, [sources, destinations], splits.each_ref().map(Split::len))?;
        let positions =
            tensor_ids(&splits[1].positions(&comm, &Indices::new(&ends[1].local)?)?.list)?;
        let mut edges = vec![Vec::new(); comm.size()];
        for ((position, id), source) in
            positions.into_iter().zip(ends[0].spec.global_ids(0)).zip(tensor_ids(&ends[0].local)?)
        {
            let owner = splits[1].part_at(position);
            edges[owner].extend([position - splits[1].span(owner).start, id, source]);
        }
        let edges = exchange_ids(&comm, &std::mem::take(&mut edges))?.concat();
        let edges = edges.as_chunks::<3>().0;
        let rows = into_id_tensor(edges.iter().map(|edge| edge[0]).collect(), &Device::Cpu)?;
        let groups = Groups::new(&rows, splits[1].share(comm.rank()))?;
        let (offsets, mut order) = (tensor_ids(&groups.starts)?, tensor_ids(&groups.members)?);
        drop((rows, groups));
        offsets
            .windows(2)
            .for_each(|run| order[run[0]..run[1]].sort_unstable_by_key(|&at| edges[at][1]));
        let [ids, from] = [1, 2].map(|field| order.iter().map(|&at| edges[at][field]).collect());
        Self::assemble(sources.mesh(), splits, Columns { offsets, ids, sources: from }, lineage)
    }

    /// The graph in which destination `j` has edges from `indices[offsets[j]..offsets[j + 1]]`.
    /// An edge's id is its place in `indices`. Both may have any sharding. Communicates.
    #[track_caller]
    pub fn from_csc(
        offsets: &ShardTensor,
        indices: &ShardTensor,
        nodes: impl Into<Nodes>,
    ) -> Result<Self> {
        let (mesh, edges) = (offsets.mesh(), indices.elem_count());
        let (splits, comm) = (nodes.into().resolve(mesh)?, mesh.comm()?);
        let [source_count, count] = splits.each_ref().map(Split::len);
        let fits = |array: &ShardTensor, len: usize| {
            array.dtype().is_int() && array.dims() == [len] && array.mesh() == mesh
        };
        ensure!(
            fits(offsets, count + 1),
            OP,
            "{count} destinations need {} integer offsets, not {offsets}",
            count + 1
        );
        ensure!(
            fits(indices, edges),
            OP,
            "indices must be a vector of integers on the mesh of the offsets, not {indices}"
        );
        let lineage = fingerprint((offsets.lineage, indices.lineage, &splits));
        let _scope = Scope::enter(OP, lineage);

        let own = splits[1].ids(comm.rank());
        let bounds = look_up(
            offsets,
            &own.iter().flat_map(|&node| [node, node + 1]).chain([0, count]).collect::<Vec<_>>(),
        )?;
        let (runs, [first, last]) = (
            &bounds.as_chunks::<2>().0[..own.len()],
            [bounds[2 * own.len()], bounds[2 * own.len() + 1]],
        );
        ensure!(
            (first, last) == (0, edges),
            OP,
            "offsets must run from 0 to the {edges} edges, but run from {} to {}",
            first as i64,
            last as i64
        );
        let stray =
            own.iter().zip(runs).filter(|(_, [start, end])| start > end || *end > edges).min();
        comm.settle_first(
            OP,
            stray.map(|(&node, &[start, end])| {
                (
                    node,
                    format!(
                        "destination {node} has the offsets {} to {}, among {edges} edges",
                        start as i64, end as i64
                    ),
                )
            }),
        )?;

        let (mut offsets, mut ids) =
            (vec![0], with_capacity(runs.iter().map(|[start, end]| end - start).sum())?);
        for &[start, end] in runs {
            ids.extend(start..end);
            offsets.push(ids.len());
        }
        let sources = look_up(indices, &ids)?;
        let stray = ids.iter().zip(&sources).filter(|&(_, &source)| source >= source_count).min();
        comm.settle_first(
            OP,
            stray.map(|(&edge, &source)| {
                (
                    edge,
                    format!(
                        "edge {edge} has the source {}, but there are {source_count} sources",
                        source as i64
                    ),
                )
            }),
        )?;
        Self::assemble(mesh, splits, Columns { offsets, ids, sources }, lineage)
    }

    /// The graph with an edge to each query from each of its neighbors, in the order of
    /// `neighbors.distances.flatten_all()`. A query that is not finite has no edges, and takes no
    /// place in that order. Communicates.
    #[track_caller]
    pub fn from_knn(neighbors: &Neighbors, nodes: impl Into<Nodes>) -> Result<Self> {
        let indices = shard_rows(&neighbors.indices)?.0.in_order(0)?;
        let (found, k) = (tensor_ids(&indices.local)?, indices.dims()[1]);
        let queries = indices.spec.span(0).flat_map(|query| std::iter::repeat_n(query, k));
        let (from, to): (Vec<_>, Vec<_>) =
            found.into_iter().zip(queries).filter(|&(source, _)| source as i64 >= 0).unzip();
        let list = |ids| {
            ShardTensor::from_local(
                into_id_tensor(ids, indices.device())?,
                indices.mesh(),
                &indices.placements(),
            )
        };
        // The lists follow from the neighbors, so a recomputed block gets the same graph.
        Self::from_edges(
            &list(from)?.with_lineage(indices.lineage),
            &list(to)?.with_lineage(indices.lineage),
            nodes,
        )
    }

    /// The graph with an edge to each query from each point within the radius, in the order of
    /// `neighbors.distances`. Communicates.
    #[track_caller]
    pub fn from_radius(neighbors: &RaggedNeighbors, nodes: impl Into<Nodes>) -> Result<Self> {
        Self::from_csc(&neighbors.offsets, &neighbors.indices, nodes)
    }

    fn assemble(
        mesh: &Mesh,
        [sources, destinations]: [Split; 2],
        columns: Columns,
        lineage: u64,
    ) -> Result<Self> {
        let (comm, device): (&Communicator, _) = (mesh.comm()?, mesh.world().device());
        let (read, mut indices) = distinct(&columns.sources);
        drop(columns.sources);
        // Own sources keep their local rows. The halo follows, in the order in which it arrives.
        let positions = sources.positions(comm, &Indices::upload(&read, device)?)?;
        let (positions, own) = (tensor_ids(&positions.list)?, sources.span(comm.rank()));
        let mut remote: Vec<usize> =
            (0..read.len()).filter(|&at| !own.contains(&positions[at])).collect();
        remote.sort_unstable_by_key(|&at| positions[at]);
        let mut rows: Vec<usize> =
            positions.iter().map(|position| position.wrapping_sub(own.start)).collect();
        remote.iter().zip(own.len()..).for_each(|(&at, row)| rows[at] = row);
        indices.iter_mut().for_each(|index| *index = rows[*index]);

        let (halo, source_rows): (Vec<usize>, _) =
            (remote.iter().map(|&at| read[at]).collect(), own.len() + remote.len());
        let extended = Split::from_shares(&comm.all_gather_object(OP, &source_rows)?);
        let route = (extended.len() > sources.len())
            .then(|| Route::new(comm, &sources, &Indices::upload(&halo, device)?))
            .transpose()?;
        let (offsets, indices) =
            (id_tensor(&columns.offsets, device)?, into_id_tensor(indices, device)?);
        let local = LocalGraph {
            offsets,
            indices,
            halo,
            source_rows,
            destination_rows: Default::default(),
            by_source: Default::default(),
            loops: Default::default(),
        };
        let edges = Split::scattered(comm, columns.ids)?;
        Ok(Self(Arc::new(Inner {
            mesh: mesh.clone(),
            sources,
            destinations,
            edges,
            local: Arc::new(local),
            halo: route,
            extended,
            lineage,
        })))
    }
}

/// The elements of an integer vector at ids that are in range.
fn look_up(vector: &ShardTensor, ids: &[usize]) -> Result<Vec<usize>> {
    let vector = vector.detach().reduced()?;
    if vector.placements() == [Placement::Shard(0)] {
        return tensor_ids(&Route::to_rows_of(vector.spec(), 0, ids)?.forward(&vector, 0)?);
    }
    read_at(&vector.local, ids)
}
