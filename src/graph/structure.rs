//! What a rank holds of a graph.

use std::fmt;
use std::sync::{Arc, OnceLock};

use candle_core::op::CmpOp;
use candle_core::{DType, Tensor};

use crate::dispatch::check_floats;
use crate::error::{Result, ensure};
use crate::local::add_rows::add_rows;
use crate::local::binary::{Binary, compare};
use crate::local::cast::cast;
use crate::local::copy::{join, reshape};
use crate::local::dims::with_len;
use crate::local::ids::id_tensor;
use crate::local::indices::Indices;
use crate::local::rows::Rows;
use crate::local::segments::Segments;
use crate::local::sort::Groups;
use crate::sharding::Split;
use crate::tensor::{Route, ShardTensor, Spec};
use crate::world::Mesh;

/// A directed graph from source nodes to destination nodes, which may be the same, on a 1-D mesh.
///
/// A rank owns some destinations with all their incoming edges, and some sources. The sources that
/// its edges read from other ranks are its *halo*. Features under any other sharding than the
/// graph's are first moved to it, which communicates whatever a method's doc says. Cloning is cheap.
#[derive(Clone)]
pub struct Graph(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub mesh: Mesh,
    pub sources: Split,
    pub destinations: Split,
    pub edges: Split,
    pub local: Arc<LocalGraph>,
    /// The route to this rank's halo, unless no rank has one.
    pub halo: Option<Route>,
    /// Each rank's own sources and then its halo, as rows of one tensor.
    pub extended: Split,
    pub lineage: u64,
}

/// One rank's edges in compressed sparse columns, for handlers of your own. Edges are ordered by
/// their destination's local row, and then by id.
pub struct LocalGraph {
    pub(super) offsets: Tensor,
    pub(super) indices: Tensor,
    pub(super) halo: Vec<usize>,
    /// Own sources and halo together.
    pub(super) source_rows: usize,
    pub(super) destination_rows: OnceLock<Tensor>,
    pub(super) by_source: OnceLock<BySource>,
    /// How many edges lead from each destination to itself.
    pub(super) loops: OnceLock<Tensor>,
}

/// The same edges in segments by their source, which gradients need.
pub(super) struct BySource {
    pub offsets: Tensor,
    pub edges: Tensor,
    pub destinations: Tensor,
}

/// Which of a graph's splits a feature has.
#[derive(Clone, Copy, Debug)]
pub(super) enum On {
    Sources,
    Destinations,
    Edges,
}

impl LocalGraph {
    /// Where the edges of each local destination start, and then their end, as i64.
    pub fn offsets(&self) -> &Tensor {
        &self.offsets
    }

    /// Each edge's source, as a local row of [`Graph::with_halo`]'s result, in i64.
    pub fn indices(&self) -> &Tensor {
        &self.indices
    }

    /// The global ids of the halo's rows, which follow the rank's own sources.
    pub fn halo_ids(&self) -> &[usize] {
        &self.halo
    }

    pub(super) fn by_destination(&self) -> Segments<'_> {
        Segments { offsets: &self.offsets, rows: None }
    }

    /// Each edge's destination.
    pub(super) fn destination_rows(&self) -> Result<&Tensor> {
        once(&self.destination_rows, || self.by_destination().owners(self.indices.elem_count()))
    }

    pub(super) fn by_source(&self) -> Result<&BySource> {
        once(&self.by_source, || {
            let Groups { members: edges, starts: offsets } =
                Groups::new(&self.indices, self.source_rows)?;
            Ok(BySource {
                destinations: Rows::List(edges.clone()).select(self.destination_rows()?, 0)?,
                offsets,
                edges,
            })
        })
    }
}

fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

impl Graph {
    /// The ranks that hold the graph. Like the other accessors, it does not communicate.
    pub fn mesh(&self) -> &Mesh {
        &self.0.mesh
    }

    /// Who owns the source nodes. It converts to the sharding of their features.
    pub fn sources(&self) -> &Split {
        &self.0.sources
    }

    /// Who owns the destination nodes.
    pub fn destinations(&self) -> &Split {
        &self.0.destinations
    }

    /// Who owns the edges: the owners of their destinations.
    pub fn edges(&self) -> &Split {
        &self.0.edges
    }

    /// The rows that one halo exchange moves, over all ranks.
    pub fn halo_rows(&self) -> usize {
        self.0.extended.len() - self.sources().len()
    }

    /// This rank's edges.
    pub fn local(&self) -> &LocalGraph {
        &self.0.local
    }

    /// The number of edges into each destination, as a vector.
    pub fn in_degrees(&self, dtype: DType) -> Result<ShardTensor> {
        let (offsets, len) = (&self.local().offsets, self.local().offsets.elem_count() - 1);
        let degrees =
            Binary::Sub.apply(&offsets.narrow(0, 1, len)?, &offsets.narrow(0, 0, len)?)?;
        let beyond = [(DType::U8, 1 << 8), (DType::I16, 1 << 15)];
        if let Some((_, end)) = beyond.into_iter().find(|&(narrow, _)| narrow == dtype)
            && let Some((_, degree)) = Indices::new(&degrees)?.first_beyond(end)?
        {
            let reason = format!("a degree of {degree} does not fit in {dtype:?}");
            return Err(self.mesh().comm()?.fail("in_degrees", reason));
        }
        self.of_destinations(&degrees, dtype, self.0.lineage)
    }

    /// The number of edges from each node to itself.
    pub(crate) fn loops(&self, dtype: DType) -> Result<ShardTensor> {
        let (local, part, device) =
            (self.local(), self.mesh().comm()?.rank(), self.mesh().world().device());
        let loops = once(&local.loops, || {
            let own = |split: &Split| split.rows(part, device)?.list(device);
            let sources = join(&[own(self.sources())?, id_tensor(&local.halo, device)?], 0)?;
            let (sources, rows) = (
                Rows::List(local.indices.clone()).select(&sources, 0)?,
                Rows::List(local.destination_rows()?.clone()),
            );
            let destinations = own(self.destinations())?;
            let is_loop = compare(&sources, &rows.select(&destinations, 0)?, CmpOp::Eq)?;
            add_rows(&[(&rows, &cast(&is_loop, DType::I64)?)], 0, destinations.elem_count())
        })?;
        self.of_destinations(loops, dtype, !self.0.lineage)
    }

    fn of_destinations(&self, counts: &Tensor, dtype: DType, lineage: u64) -> Result<ShardTensor> {
        let spec = Spec::new(self.destinations().len(), dtype, self.mesh(), self.destinations())?;
        Ok(ShardTensor::from_share(cast(counts, dtype)?, spec)?.with_lineage(lineage))
    }

    fn split(&self, on: On) -> &Split {
        match on {
            On::Sources => self.sources(),
            On::Destinations => self.destinations(),
            On::Edges => self.edges(),
        }
    }

    /// Checks that the inputs are float features with a row for each node or edge.
    pub(super) fn check(&self, op: &'static str, inputs: &[&Spec], on: &[On]) -> Result<()> {
        check_floats(op, inputs, on.len())?;
        for (input, &on) in inputs.iter().zip(on) {
            let (rows, what) = (self.split(on).len(), format!("{on:?}").to_lowercase());
            ensure!(
                input.mesh() == self.mesh(),
                op,
                "the graph is on {:?}, but the features on {:?}",
                self.mesh(),
                input.mesh()
            );
            ensure!(
                input.dims().first() == Some(&rows),
                op,
                "the graph has {rows} {what}, but their features have shape {:?}",
                input.dims()
            );
        }
        Ok(())
    }

    /// This rank's rows of a feature, as a matrix.
    pub(super) fn rows(&self, feature: &ShardTensor, on: On) -> Result<Tensor> {
        let share = feature.redistribute(self.split(on))?.local;
        reshape(&share, &[share.dims()[0], share.dims()[1..].iter().product()])
    }

    /// A kernel's matrix as a feature, with the dtype and the row shape of `like`.
    pub(super) fn feature(&self, rows: &Tensor, on: On, like: &Spec) -> Result<ShardTensor> {
        wrap(rows, self.split(on), like)
    }
}

pub(super) fn wrap(rows: &Tensor, split: &Split, like: &Spec) -> Result<ShardTensor> {
    let spec = Spec::new(with_len(like.dims(), 0, split.len()), like.dtype(), like.mesh(), split)?;
    ShardTensor::from_share(reshape(&cast(rows, like.dtype())?, spec.local_shape().dims())?, spec)
}

/// The same on every rank, so that an op may hold a graph.
impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [sources, destinations, edges] =
            [self.sources(), self.destinations(), self.edges()].map(Split::len);
        write!(
            f,
            "Graph({sources} sources, {destinations} destinations, {edges} edges, {:016x})",
            self.0.lineage
        )
    }
}
