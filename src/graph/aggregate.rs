//! Reduces each destination's incoming edges, in the order of their ids.

use super::structure::{Graph, On};
use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call};
use crate::error::Result;
use crate::local::number::accumulator;
use crate::register;
use crate::sharding::ReduceOp;
use crate::tensor::{ShardTensor, Spec};

/// How a node's incoming edges are combined. A node without any gets zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Aggregation {
    /// The sum.
    Sum,
    /// The mean.
    Mean,
    /// The maximum. Edges that tie share the gradient.
    Max,
    /// The minimum. Edges that tie share the gradient.
    Min,
}

/// From a row for each edge to a row for each destination.
#[derive(Debug)]
#[non_exhaustive]
pub struct Aggregate {
    /// The graph.
    pub graph: Graph,
    /// How rows are combined.
    pub aggregation: Aggregation,
}

impl Op for Aggregate {
    const NAME: &str = "aggregate";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        self.graph.check(Self::NAME, inputs, &[On::Edges])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (graph, g) = (&self.graph, backward.grad()?);
        backward.each(|_| match self.aggregation {
            Aggregation::Sum => graph.gather_destinations(&g),
            Aggregation::Mean => graph.gather_destinations(&graph.per_edge(&g)?),
            Aggregation::Max | Aggregation::Min => {
                let wins =
                    backward.input(0)?.attains(&graph.gather_destinations(backward.output(0)?)?)?;
                let wide = accumulator(g.dtype());
                let ties = graph.aggregate(&wins.to_dtype(wide)?, Aggregation::Sum)?.maximum(1.)?;
                let each = g.to_dtype(wide)?.div(&ties)?.to_dtype(g.dtype())?;
                graph.gather_destinations(&each)?.masked(&wins)
            }
        })
    }

    fn keep(&self) -> Keep {
        if matches!(self.aggregation, Aggregation::Max | Aggregation::Min) {
            Keep::All
        } else {
            Keep::Nothing
        }
    }
}

fn aggregate(
    Aggregate { graph, aggregation }: &Aggregate,
    inputs: &[&ShardTensor],
) -> Result<Outputs> {
    let op = match aggregation {
        Aggregation::Sum | Aggregation::Mean => ReduceOp::Sum,
        Aggregation::Max => ReduceOp::Max,
        Aggregation::Min => ReduceOp::Min,
    };
    let (edges, is_mean) = (inputs[0], *aggregation == Aggregation::Mean);
    // A sum of 16-bit floats may overflow where their mean does not.
    let dtype = if is_mean { accumulator(edges.dtype()) } else { edges.dtype() };
    let table = graph.rows(edges, On::Edges)?.into();
    let rows = graph.local().by_destination().reduce(table, None, op, dtype)?;
    let like = Spec::new(edges.shape(), dtype, edges.mesh(), edges.sharding())?;
    let total = graph.feature(&rows, On::Destinations, &like)?.with_lineage(edges.lineage);
    Ok(if is_mean { graph.per_edge(&total)?.to_dtype(edges.dtype())? } else { total }.into())
}

register!(Handler::new("local", aggregate));

impl Graph {
    /// Combines the rows of each destination's incoming edges. The result has the same bits on any
    /// ranks and threads. Does not communicate.
    #[track_caller]
    pub fn aggregate(&self, edges: &ShardTensor, aggregation: Aggregation) -> Result<ShardTensor> {
        call(Aggregate { graph: self.clone(), aggregation }, &[edges])
    }

    /// Divides each destination's row by its number of edges, or by 1.
    pub(crate) fn per_edge(&self, totals: &ShardTensor) -> Result<ShardTensor> {
        let mut dims = vec![1; totals.rank()];
        dims[0] = totals.dims()[0];
        let wide = totals.to_dtype(accumulator(totals.dtype()))?;
        let counts = self.in_degrees(wide.dtype())?.maximum(1.)?.reshape(dims)?;
        wide.broadcast_div(&counts)?.to_dtype(totals.dtype())
    }
}
