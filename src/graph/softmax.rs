//! The softmax over each destination's incoming edges.

use super::aggregate::Aggregation;
use super::structure::{Graph, On};
use crate::dispatch::{Backward, Handler, Keep, Op, call};
use crate::error::Result;
use crate::local::number::accumulator;
use crate::register;
use crate::tensor::{ShardTensor, Spec};

/// The softmax over each destination's incoming edges, for each column.
#[derive(Debug)]
#[non_exhaustive]
pub struct EdgeSoftmax {
    /// The graph.
    pub graph: Graph,
}

impl EdgeSoftmax {
    /// For each edge, the aggregate over the edges into its destination.
    fn among_siblings(&self, edges: &ShardTensor, aggregation: Aggregation) -> Result<ShardTensor> {
        self.graph.gather_destinations(&self.graph.aggregate(edges, aggregation)?)
    }
}

impl Op for EdgeSoftmax {
    const NAME: &str = "edge_softmax";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        self.graph.check(Self::NAME, inputs, &[On::Edges])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (g, y) = (backward.grad()?, backward.output(0)?);
        backward.each(|_| y.mul(&g.sub(&self.among_siblings(&g.mul(y)?, Aggregation::Sum)?)?))
    }

    fn keep(&self) -> Keep {
        Keep::Outputs
    }
}

register!(Handler::<EdgeSoftmax>::new("local", |op, inputs| {
    let scores =
        inputs[0].redistribute(op.graph.edges())?.to_dtype(accumulator(inputs[0].dtype()))?;
    let powers = scores.sub(&op.among_siblings(&scores, Aggregation::Max)?)?.exp()?;
    Ok(powers
        .div(&op.among_siblings(&powers, Aggregation::Sum)?)?
        .to_dtype(inputs[0].dtype())?
        .into())
}));

impl Graph {
    /// The softmax of edge scores over each destination's incoming edges. Does not communicate.
    #[track_caller]
    pub fn edge_softmax(&self, scores: &ShardTensor) -> Result<ShardTensor> {
        call(EdgeSoftmax { graph: self.clone() }, &[scores])
    }
}
