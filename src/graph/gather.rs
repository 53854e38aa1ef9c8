//! Copies node features onto edges.

use super::aggregate::Aggregation;
use super::structure::{Graph, On};
use crate::dispatch::{Backward, Handler, Keep, Op, call, transposed};
use crate::error::{Result, ensure};
use crate::local::segments::{Ends, Segments, Table, gather_sum};
use crate::register;
use crate::tensor::{ShardTensor, Spec};

/// Each edge's source's row.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GatherSources {
    /// The graph.
    pub graph: Graph,
}

impl Op for GatherSources {
    const NAME: &str = "gather_sources";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        self.graph.check(Self::NAME, inputs, &[On::Sources])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward.each(|_| self.graph.sum_into_sources(&backward.grad()?))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

register!(Handler::<GatherSources>::new("halo", |GatherSources { graph }, inputs| {
    let gather = |table: Table| gather_sum(table, graph.local().indices(), None);
    let (rows, _) = graph.during_exchange(&graph.rows(inputs[0], On::Sources)?, gather)?;
    Ok(graph.feature(&rows, On::Edges, inputs[0].spec())?.into())
}));

/// Each edge's destination's row.
#[derive(Debug)]
#[non_exhaustive]
pub struct GatherDestinations {
    /// The graph.
    pub graph: Graph,
}

impl Op for GatherDestinations {
    const NAME: &str = "gather_destinations";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        self.graph.check(Self::NAME, inputs, &[On::Destinations])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward.each(|_| self.graph.aggregate(&backward.grad()?, Aggregation::Sum))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

register!(Handler::<GatherDestinations>::new("local", |GatherDestinations { graph }, inputs| {
    let table = graph.rows(inputs[0], On::Destinations)?.into();
    let rows = gather_sum(table, graph.local().destination_rows()?, None)?;
    Ok(graph.feature(&rows, On::Edges, inputs[0].spec())?.into())
}));

/// `relu(source + destination + edge)` on each edge, in one pass. With it, a linear layer on the
/// three side by side is applied to each node once, and not once for each of its edges.
#[derive(Debug)]
#[non_exhaustive]
pub struct JoinEnds {
    /// The graph.
    pub graph: Graph,
}

impl Op for JoinEnds {
    const NAME: &str = "join_ends";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        self.graph.check(Self::NAME, inputs, &[On::Sources, On::Destinations, On::Edges])?;
        ensure!(
            inputs.iter().all(|input| input.dims()[1..] == inputs[0].dims()[1..]),
            Self::NAME,
            "the rows of {inputs:?} differ in shape"
        );
        Ok(())
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let g = backward.grad()?.through_relu(backward.output(0)?)?;
        backward.each(|input| match input {
            0 => self.graph.sum_into_sources(&g),
            1 => self.graph.aggregate(&g, Aggregation::Sum),
            _ => Ok(g.clone()),
        })
    }

    fn keep(&self) -> Keep {
        Keep::Outputs
    }
}

register!(Handler::<JoinEnds>::new("halo", |JoinEnds { graph }, inputs| {
    let local = graph.local();
    let ends = Ends {
        destinations: graph.rows(inputs[1], On::Destinations)?,
        rows: local.destination_rows()?.clone(),
        edges: graph.rows(inputs[2], On::Edges)?,
    };
    let (rows, _) = graph.during_exchange(&graph.rows(inputs[0], On::Sources)?, |table| {
        gather_sum(table, local.indices(), Some(ends))
    })?;
    Ok(graph.feature(&rows, On::Edges, inputs[0].spec())?.into())
}));

impl Graph {
    /// For each edge, its source's row. Communicates the halo, and meanwhile does the other edges.
    #[track_caller]
    pub fn gather_sources(&self, sources: &ShardTensor) -> Result<ShardTensor> {
        call(GatherSources { graph: self.clone() }, &[sources])
    }

    /// For each edge, its destination's row. Does not communicate.
    #[track_caller]
    pub fn gather_destinations(&self, destinations: &ShardTensor) -> Result<ShardTensor> {
        call(GatherDestinations { graph: self.clone() }, &[destinations])
    }

    /// One round of message passing. `message` gets the source's and the destination's row of every
    /// edge, and its results are aggregated into the destinations. Communicates the halo.
    #[track_caller]
    pub fn propagate(
        &self,
        sources: &ShardTensor,
        destinations: &ShardTensor,
        aggregation: Aggregation,
        message: impl FnOnce(&ShardTensor, &ShardTensor) -> Result<ShardTensor>,
    ) -> Result<ShardTensor> {
        self.aggregate(
            &message(&self.gather_sources(sources)?, &self.gather_destinations(destinations)?)?,
            aggregation,
        )
    }

    #[track_caller]
    pub(crate) fn join_ends(
        &self,
        sources: &ShardTensor,
        destinations: &ShardTensor,
        edges: &ShardTensor,
    ) -> Result<ShardTensor> {
        call(JoinEnds { graph: self.clone() }, &[sources, destinations, edges])
    }

    /// The sum of each source's outgoing edges.
    pub(super) fn sum_into_sources(&self, edges: &ShardTensor) -> Result<ShardTensor> {
        transposed(&GatherSources { graph: self.clone() }, edges, |edges| {
            let by_source = self.local().by_source()?;
            let segments = Segments { offsets: &by_source.offsets, rows: Some(&by_source.edges) };
            self.sum_by_source(segments, self.rows(edges, On::Edges)?, None, edges.spec())
        })
    }
}
