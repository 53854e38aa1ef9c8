//! The options of a search.

use std::fmt;
use std::sync::Arc;

use super::engine::Engine;
use super::goal::Watcher;
use super::method::Method;
use crate::error::{Result, ensure};
use crate::local::search::Space;
use crate::tensor::{ShardTensor, Spec};

/// The options of a kNN or radius search. No method communicates.
///
/// ```
/// # use shardtensor::search::{Method, SearchOptions};
/// let options = SearchOptions::new().exclude_self(true).method(Method::Ring).periodic(&[1., 1., f64::INFINITY]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SearchOptions {
    pub(super) settings: Settings,
    /// The batch ids of the points and of the queries.
    pub(super) batches: Option<[ShardTensor; 2]>,
}

/// The attributes that both ops have.
#[derive(Clone, Default)]
pub(super) struct Settings {
    pub method: Method,
    pub exclude_self: bool,
    pub max_neighbors: Option<usize>,
    pub periods: Option<Vec<f64>>,
    pub watcher: Option<Watcher>,
    /// The points, if they are indexed already.
    pub engine: Option<Engine>,
}

impl SearchOptions {
    /// The defaults: an open space, one cloud, and [`Method::Auto`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves point `i` out of the neighbors of query `i`. Other points in the same place stay.
    pub fn exclude_self(mut self, exclude: bool) -> Self {
        self.settings.exclude_self = exclude;
        self
    }

    /// Chooses how sharded points are searched. The result does not depend on it.
    pub fn method(mut self, method: Method) -> Self {
        self.settings.method = method;
        self
    }

    /// Keeps only so many of the nearest neighbors in a radius search. kNN does not look at it.
    pub fn max_neighbors(mut self, most: impl Into<Option<usize>>) -> Self {
        self.settings.max_neighbors = most.into();
        self
    }

    /// Makes space periodic, with a period for each axis, which is infinite for an open one. A
    /// point is found once, at its nearest image, and may lie outside the box.
    pub fn periodic(mut self, periods: &[f64]) -> Self {
        self.settings.periods = Some(periods.to_vec());
        self
    }

    /// Searches many clouds at once: a query finds only the points with its batch id. Ids are
    /// integers in `0..2^24`, one for each row, in any order.
    pub fn batches(mut self, of_points: &ShardTensor, of_queries: &ShardTensor) -> Self {
        self.batches = Some([of_points.clone(), of_queries.clone()]);
        self
    }

    /// Calls `watcher` now and then, from any of the rank's threads, with the part of this rank's
    /// search that is done, from 0 to 1. It must not communicate. Ranks may differ in this option.
    pub fn on_progress(mut self, watcher: impl Fn(f64) + Send + Sync + 'static) -> Self {
        self.settings.watcher = Some(Arc::new(watcher));
        self
    }

    /// The inputs of either op.
    pub(super) fn inputs<'a>(
        &'a self,
        points: &'a ShardTensor,
        queries: &'a ShardTensor,
    ) -> Vec<&'a ShardTensor> {
        [points, queries].into_iter().chain(self.batches.iter().flatten()).collect()
    }
}

impl Settings {
    /// Checks the inputs of either op: points, queries, and maybe the batch ids of both.
    pub fn check(&self, op: &'static str, inputs: &[&Spec]) -> Result<()> {
        ensure!(
            matches!(inputs.len(), 2 | 4),
            op,
            "the inputs are points, queries and maybe the batch ids of both"
        );
        let (points, queries) = (inputs[0], inputs[1]);
        for (name, spec) in [("points", points), ("queries", queries)] {
            let dims = spec.dims();
            ensure!(
                matches!(dims, [_, dim] if *dim > 0),
                op,
                "{name} must have the shape [rows, coordinates], not {dims:?}"
            );
            let dtype = spec.dtype();
            let float = dtype.is_float() && dtype.size_in_bytes() > 1;
            ensure!(float, op, "{name} must be f16, bf16, f32 or f64, not {}", dtype.as_str());
        }
        let (of_points, of_queries) = (points.dims(), queries.dims());
        let dim = of_points[1];
        ensure!(
            dim == of_queries[1],
            op,
            "points {of_points:?} and queries {of_queries:?} differ in dimension"
        );
        ensure!(
            points.dtype() == queries.dtype(),
            op,
            "points are {} and queries are {}; convert one with `to_dtype`",
            points.dtype().as_str(),
            queries.dtype().as_str()
        );
        ensure!(
            !self.exclude_self || of_points == of_queries,
            op,
            "to exclude each point itself there must be a query for each, but points are {of_points:?} and queries {of_queries:?}"
        );
        if let Some(periods) = &self.periods {
            ensure!(
                periods.len() == dim,
                op,
                "got {} periods for {dim} coordinates",
                periods.len()
            );
            let positive = |&period: &f64| {
                if points.dtype().size_in_bytes() == 8 { period > 0. } else { period as f32 > 0. }
            };
            ensure!(
                periods.iter().all(positive),
                op,
                "periods must be positive, or infinite for an open axis, not {periods:?}"
            );
        }
        for (batch, (name, rows)) in
            inputs[2..].iter().zip([("points", of_points[0]), ("queries", of_queries[0])])
        {
            ensure!(
                batch.dtype().is_int() && batch.dims() == [rows],
                op,
                "the batch ids of the {name} must be {rows} integers, not {} {:?}",
                batch.dtype().as_str(),
                batch.dims()
            );
        }
        Ok(())
    }

    pub fn space(&self, dim: usize, batched: bool) -> Space {
        Space { dim, batched, periods: self.periods.clone().unwrap_or_default() }
    }
}

/// Shows what must be the same on every rank.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("method", &self.method)
            .field("exclude_self", &self.exclude_self)
            .field("max_neighbors", &self.max_neighbors)
            .field("periods", &self.periods)
            .field("indexed", &self.engine.is_some())
            .finish()
    }
}
