//! Partitions, halos and rows by their ids.

use pyo3::prelude::*;
use shardtensor::candle::{DType, Tensor};
use shardtensor::graph::{self as native, Nodes};
use shardtensor::{Result, ShardTensor, Split, partition};

use crate::array::Array;
use crate::call::{Arguments, Call, Outputs};

/// The input is points.
#[pyfunction]
pub fn bisect(arguments: Arguments, parts: Option<usize>) -> PyResult<Outputs> {
    arguments.call(move |call| {
        let owners = partition::bisect_owners(&call.rows(0)?, parts.unwrap_or(call.world.size()))?;
        call.give(&owners.to_dtype(DType::I64)?)
    })
}

/// The inputs are sources and destinations.
#[pyfunction]
pub fn metis(arguments: Arguments, nodes: usize, parts: Option<usize>) -> PyResult<Outputs> {
    arguments.call(move |call| {
        let ranks = call.world.size();
        let owners =
            partition::metis_owners(&call.rows(0)?, &call.rows(1)?, nodes, parts.unwrap_or(ranks))?;
        call.give(&owners.to_dtype(DType::I64)?.redistribute(Split::even(nodes, ranks))?)
    })
}

fn give_rows(call: &mut Call, table: &ShardTensor) -> Result<()> {
    let ids = call.rows(1)?;
    call.give(&table.index_select(&ids, 0)?.redistribute(ids.sharding())?)
}

/// The inputs are rows, and a vector of ids.
#[pyfunction]
pub fn lookup(arguments: Arguments) -> PyResult<Outputs> {
    arguments.call(|call| {
        let table = call.rows(0)?;
        give_rows(call, &table)
    })
}

#[pyclass(frozen)]
pub struct Graph(native::Graph);

#[pymethods]
impl Graph {
    /// The inputs are sources and destinations, and owners if there is no count of `nodes`. It also gives
    /// this rank's edges, and the ids of its nodes, its halo and its edges.
    #[staticmethod]
    fn build(arguments: Arguments, nodes: Option<usize>) -> PyResult<(Vec<Array>, Self)> {
        let ((arrays, _), graph) = arguments.call_for(move |call| {
            let nodes: Nodes = match nodes {
                Some(count) => Split::even(count, call.world.size()).into(),
                None => partition::by_owner(&call.rows(2)?)?.into(),
            };
            let graph = native::Graph::from_edges(&call.kept_rows(0)?, &call.kept_rows(1)?, nodes)?;
            let device = call.world.device();
            let vector = |ids: &[usize]| Tensor::from_iter(ids.iter().map(|&id| id as i64), device);
            let ids_of = |split: &Split| {
                ShardTensor::zeros(split.len(), DType::U8, graph.mesh(), split)?.global_ids(0)
            };
            let offsets = graph.local().offsets().to_vec1::<i64>()?;
            let runs = offsets.windows(2).enumerate();
            let rows =
                Vec::from_iter(runs.flat_map(|(row, run)| (run[0]..run[1]).map(move |_| row)));
            call.give_local(Tensor::stack(&[graph.local().indices(), &vector(&rows)?], 0)?);
            for ids in
                [&ids_of(graph.sources())?, graph.local().halo_ids(), &ids_of(graph.edges())?]
            {
                call.give_local(vector(ids)?);
            }
            Ok(graph)
        })?;
        Ok((arrays, Self(graph)))
    }

    /// The input is a row for each of this rank's nodes.
    fn with_halo(&self, arguments: Arguments) -> PyResult<Outputs> {
        let graph = self.0.clone();
        arguments.call(move |call| {
            let own = call.share(0, graph.sources())?;
            call.give(&graph.with_halo(&own)?)
        })
    }

    /// The inputs are a row for each of this rank's nodes, and a vector of ids.
    fn lookup(&self, arguments: Arguments) -> PyResult<Outputs> {
        let graph = self.0.clone();
        arguments.call(move |call| {
            let own = call.share(0, graph.sources())?;
            give_rows(call, &own)
        })
    }
}
