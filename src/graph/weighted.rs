//! The product of a graph's weighted adjacency matrix and its source features.

use candle_core::Tensor;

use super::structure::{Graph, On};
use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call};
use crate::error::{Result, ensure};
use crate::local::copy::join;
use crate::local::rows::Rows;
use crate::local::segments::{Segments, edge_dots};
use crate::register;
use crate::sharding::ReduceOp;
use crate::tensor::{ShardTensor, Spec};

/// For each destination, the sum of its sources' rows. A second input weights each edge.
#[derive(Debug)]
#[non_exhaustive]
pub struct SumSources {
    /// The graph.
    pub graph: Graph,
    /// Whether there are weights.
    pub weighted: bool,
}

/// The halo that the handler fetched, for the gradient of the weights.
struct SavedHalo(Tensor);

impl Op for SumSources {
    const NAME: &str = "sum_sources";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        self.graph.check(
            Self::NAME,
            inputs,
            &[On::Sources, On::Edges][..1 + usize::from(self.weighted)],
        )?;
        let (x, weights) =
            (inputs[0].dims(), inputs.get(1).map_or(&[0][..], |weights| weights.dims()));
        ensure!(
            x[1..].starts_with(&weights[1..]),
            Self::NAME,
            "weights {weights:?} do not fit the leading dims of rows {x:?}"
        );
        Ok(())
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        if backward.is_recorded() {
            return self.composed_gradient(backward);
        }
        let (graph, local) = (&self.graph, self.graph.local());
        let g = graph.rows(&backward.grad()?, On::Destinations)?;
        let weights =
            self.weighted.then(|| graph.rows(backward.input(1)?, On::Edges)).transpose()?;
        backward.each(|input| match &weights {
            Some(weights) if input == 1 => {
                let own = graph.rows(backward.input(0)?, On::Sources)?;
                let halo = backward
                    .saved::<SavedHalo>()
                    .map_or_else(|| graph.fetch_halo(&own), |halo| Ok(halo.0.clone()))?;
                let sides =
                    [(&g, local.destination_rows()?), (&join(&[own, halo], 0)?, local.indices())];
                graph.feature(&edge_dots(sides, weights.dims()[1])?, On::Edges, backward.spec(1)?)
            }
            _ => {
                let by_source = local.by_source()?;
                let weights = weights
                    .as_ref()
                    .map(|weights| Rows::List(by_source.edges.clone()).select(weights, 0))
                    .transpose()?;
                let segments =
                    Segments { offsets: &by_source.offsets, rows: Some(&by_source.destinations) };
                graph.sum_by_source(segments, g.clone(), weights.as_ref(), backward.spec(0)?)
            }
        })
    }

    fn keep(&self) -> Keep {
        if self.weighted { Keep::Inputs } else { Keep::Nothing }
    }
}

impl SumSources {
    /// It stores a row for each edge.
    fn composed_gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (graph, g) = (&self.graph, self.graph.gather_destinations(&backward.grad()?)?);
        if !self.weighted {
            return backward.each(|_| graph.sum_into_sources(&g));
        }
        let weights = backward.input(1)?;
        let mut dims = weights.dims().to_vec();
        dims.resize(g.rank(), 1);
        backward.each(|input| match input {
            0 => graph.sum_into_sources(&g.broadcast_mul(&weights.reshape(&dims[..])?)?),
            _ => {
                let products = g.mul(&graph.gather_sources(backward.input(0)?)?)?;
                products.sum_to(&dims)?.reshape(weights.shape())
            }
        })
    }
}

fn fused(SumSources { graph, .. }: &SumSources, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let weights = inputs.get(1).map(|weights| graph.rows(weights, On::Edges)).transpose()?;
    let segments =
        Segments { offsets: graph.local().offsets(), rows: Some(graph.local().indices()) };
    let share = graph.rows(inputs[0], On::Sources)?;
    let (sums, halo) = graph.during_exchange(&share, |table| {
        segments.reduce(table, weights.as_ref(), ReduceOp::Sum, share.dtype())
    })?;
    let outputs = Outputs::from(graph.feature(&sums, On::Destinations, inputs[0].spec())?);
    Ok(match halo.filter(|_| weights.is_some()) {
        Some(halo) => outputs.save(SavedHalo(halo)),
        None => outputs,
    })
}

register!(Handler::new("halo", fused));

impl Graph {
    /// For each destination, the sum of its sources' rows, without a message for each edge in memory.
    /// Communicates the halo, and meanwhile does the destinations that need none of it.
    ///
    /// `weights` has a row for each edge: one number, or one for each head of `[nodes, heads, ..]`
    /// features.
    #[track_caller]
    pub fn sum_sources(
        &self,
        sources: &ShardTensor,
        weights: Option<&ShardTensor>,
    ) -> Result<ShardTensor> {
        let inputs: Vec<_> = [sources].into_iter().chain(weights).collect();
        call(SumSources { graph: self.clone(), weighted: weights.is_some() }, &inputs)
    }
}
