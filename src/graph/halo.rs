//! The halo exchange: each source row that a rank reads from another crosses once, and its
//! gradient is added back into the owner.

use std::sync::Arc;

use candle_core::Tensor;

use super::structure::{Graph, Inner, On, wrap};
use crate::dispatch::{Backward, Handler, Keep, Op, call};
use crate::error::Result;
use crate::fingerprint::fingerprint;
use crate::local::binary::Binary;
use crate::local::cast::widen;
use crate::local::copy::join;
use crate::local::number::accumulator;
use crate::local::rows::Rows;
use crate::local::segments::{Segments, Table};
use crate::register;
use crate::sharding::ReduceOp;
use crate::tensor::{ShardTensor, Spec};

/// Each rank's rows of source features, and then those of its halo.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WithHalo {
    /// The graph.
    pub graph: Graph,
}

impl Op for WithHalo {
    const NAME: &str = "with_halo";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        self.graph.check(Self::NAME, inputs, &[On::Sources])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward.transposed(self, |g| {
            let rows = self.graph.without_halo().rows(g, On::Sources)?;
            self.graph.return_halo(&widen(&rows)?, backward.spec(0)?)
        })
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

register!(Handler::<WithHalo>::new("halo", |WithHalo { graph }, inputs| {
    let own = graph.rows(inputs[0], On::Sources)?;
    Ok(wrap(
        &join(&[own.clone(), graph.fetch_halo(&own)?], 0)?,
        &graph.0.extended,
        inputs[0].spec(),
    )?
    .into())
}));

impl Graph {
    /// Source features with each rank's halo after its own rows. Communicates the halo.
    ///
    /// This rank's share is what [`LocalGraph::indices`](super::LocalGraph::indices) counts in.
    #[track_caller]
    pub fn with_halo(&self, sources: &ShardTensor) -> Result<ShardTensor> {
        call(WithHalo { graph: self.clone() }, &[sources])
    }

    /// The same edges, from the rows of [`with_halo`](Self::with_halo). Ops on it do not communicate.
    pub(crate) fn without_halo(&self) -> Self {
        let Inner { mesh, destinations, edges, local, extended, lineage, .. } = &*self.0;
        Self(Arc::new(Inner {
            mesh: mesh.clone(),
            sources: extended.clone(),
            destinations: destinations.clone(),
            edges: edges.clone(),
            local: local.clone(),
            halo: None,
            extended: extended.clone(),
            lineage: fingerprint(lineage),
        }))
    }

    pub(super) fn fetch_halo(&self, own: &Tensor) -> Result<Tensor> {
        self.0
            .halo
            .as_ref()
            .map_or_else(|| Rows::Range(0..0).select(own, 0), |route| route.gather(own, 0))
    }

    /// Starts the exchange of a share, and runs `kernel` on its rows while the halo travels.
    /// Also gives the halo.
    pub(super) fn during_exchange(
        &self,
        share: &Tensor,
        kernel: impl FnOnce(Table) -> Result<Tensor>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (arriving, mut halo) =
            (self.0.halo.as_ref().map(|route| route.start_gather(share, 0)).transpose()?, None);
        let kept = &mut halo;
        let late = arriving.map(|arriving| {
            Box::new(move || Ok(kept.insert(arriving.wait()?).clone())) as Box<dyn FnOnce() -> _>
        });
        Ok((kernel(Table { own: share.clone(), late })?, halo))
    }

    /// The gradient of source features, from the rows of `table` in a segment for each source.
    pub(super) fn sum_by_source(
        &self,
        segments: Segments,
        table: Tensor,
        weights: Option<&Tensor>,
        like: &Spec,
    ) -> Result<ShardTensor> {
        // Sums to which other ranks add are not rounded yet.
        let dtype = if self.0.halo.is_some() { accumulator(table.dtype()) } else { table.dtype() };
        self.return_halo(&segments.reduce(table.into(), weights, ReduceOp::Sum, dtype)?, like)
    }

    /// The same, from that of own rows and halo together.
    fn return_halo(&self, rows: &Tensor, like: &Spec) -> Result<ShardTensor> {
        let own = self.sources().share(self.mesh().comm()?.rank());
        let mut total = Rows::Range(0..own).select(rows, 0)?;
        if let Some(route) = &self.0.halo {
            total = Binary::Add.apply(
                &total,
                &route.reverse(&Rows::Range(own..rows.dims()[0]).select(rows, 0)?, 0)?,
            )?;
        }
        self.feature(&total, On::Sources, like)
    }
}
