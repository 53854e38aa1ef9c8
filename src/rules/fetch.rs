//! What windows need. Each row of a result goes to the rank that holds the middle of its window.
//! From the rows that a rank then owns follow those that it needs, and a route fetches them.
//!
//! All of that is arithmetic on specs, so only values travel. Dims are fetched one after another,
//! each with what came along the earlier ones, which brings the corners.

use std::ops::Range;

use candle_core::Tensor;

use super::boundary::Boundary;
use crate::comm::Pending;
use crate::error::Result;
use crate::local::cast::widen;
use crate::local::copy::to_device;
use crate::local::dims::with_len;
use crate::local::number::accumulator;
use crate::local::taps::Taps;
use crate::sharding::Split;
use crate::tensor::{Route, ShardTensor, Spec};

/// The spec of a result that has `len` rows along a dim, whole or in ranges. Each lies with the row
/// of the input that `middle` gives, which never falls.
pub(crate) fn follow(
    op: &'static str,
    input: &Spec,
    dim: usize,
    len: usize,
    middle: impl Fn(usize) -> i64,
) -> Result<Spec> {
    let mut sharding = input.sharding().clone();
    if let Some(split) = input.sharding().split_of(dim) {
        let last = split.len().max(1) as i64 - 1;
        let start = |part| {
            let (mut low, mut high) = (0, len);
            while low < high {
                let row = low.midpoint(high);
                let earlier = middle(row).clamp(0, last) < split.span(part).start as i64;
                (low, high) = if earlier { (row + 1, high) } else { (low, row) };
            }
            low
        };
        let starts: Vec<usize> = (0..split.parts()).map(start).chain([len]).collect();
        let shares: Vec<usize> = starts.windows(2).map(|pair| pair[1] - pair[0]).collect();
        sharding = sharding.with_split(dim, Split::from_shares(&shares));
    }
    let shape = with_len(input.dims(), dim, len).into();
    Spec::resolve(op, shape, input.dtype(), input.mesh(), sharding)
}

/// How this rank gets the rows that it needs along one dim.
pub(crate) struct Fetch {
    dim: usize,
    len: usize,
    boundary: Boundary,
    /// The rows that it has then.
    runs: Vec<Range<usize>>,
    route: Option<Route>,
}

impl Fetch {
    /// `reach` tells which rows of the extended input some rows of the result need. One mesh axis
    /// splits the dim of both into ranges, or none does. Does not communicate.
    pub fn new(
        input: &Spec,
        result: &Spec,
        dim: usize,
        boundary: Boundary,
        reach: impl Fn(Range<usize>) -> Range<i64>,
    ) -> Result<Self> {
        let len = input.dims()[dim];
        let mut fetch =
            Self { dim, len, boundary, runs: Vec::from_iter(Some(0..len)), route: None };
        let splits = input.sharding().split_of(dim).zip(result.sharding().split_of(dim));
        let axis = input.sharding().axis_of(dim).filter(|&axis| input.mesh().shape()[axis] > 1);
        if let Some((axis, (held, owned))) = axis.zip(splits) {
            let runs = |part| boundary.runs(reach(owned.span(part)), len);
            fetch.route = Some(Route::to_runs(input.mesh().axis_comm(axis)?, held, &runs)?);
            fetch.runs = runs(input.part(axis));
        }
        Ok(fetch)
    }

    /// The needed rows, from a share.
    pub fn forward(&self, share: &Tensor) -> Result<Tensor> {
        self.route.as_ref().map_or_else(|| Ok(share.clone()), |route| route.gather(share, self.dim))
    }

    /// Whether rows come from other ranks.
    pub fn communicates(&self) -> bool {
        self.route.is_some()
    }

    /// Begins [`pieces`](Self::pieces).
    pub fn start(&self, share: &Tensor) -> Result<Option<Pending>> {
        self.route.as_ref().map_or(Ok(None), |route| route.departure(share, self.dim))
    }

    /// The needed rows, if they are one run, in the pieces in which they come: each with its rows.
    pub fn pieces(
        &self,
        started: Option<Pending>,
        share: &Tensor,
    ) -> Result<Vec<(Range<usize>, Tensor)>> {
        let pieces = match &self.route {
            Some(route) => route.arrival(started, share, self.dim)?,
            None => vec![share.clone()],
        };
        let mut end = self.runs.first().map_or(0, |run| run.start);
        let place = |piece: Tensor| {
            let start = end;
            end += piece.dims()[self.dim];
            (start < end).then_some((start..end, piece))
        };
        Ok(pieces.into_iter().filter_map(place).collect())
    }

    /// Adds a value for each needed row into its owner's share.
    pub fn reverse(&self, rows: &Tensor) -> Result<Tensor> {
        self.route.as_ref().map_or_else(|| Ok(rows.clone()), |route| route.reverse(rows, self.dim))
    }

    /// Taps on the needed rows, from taps on the extended input.
    pub fn taps(
        &self,
        results: impl Iterator<Item = impl Iterator<Item = (i64, f64)>>,
    ) -> Result<Taps> {
        let before =
            |row: usize| self.runs.iter().map(|run| (run.start..run.end.min(row)).len()).sum();
        let place = |(row, weight)| Some((before(self.boundary.source(row, self.len)?), weight));
        // Zero times an infinite row would be NaN.
        let counts = |tap: &(i64, f64)| tap.1 != 0.;
        Taps::new(before(self.len), results.map(|taps| taps.filter(counts).filter_map(place)))
    }
}

/// From the first row's window to the last one's.
pub(crate) fn hull(rows: Range<usize>, window: impl Fn(usize) -> Range<i64>) -> Range<i64> {
    if rows.is_empty() { 0..0 } else { window(rows.start).start..window(rows.end - 1).end }
}

/// Extends a share along one dim to the rows that its windows read, boundary and all.
pub(super) struct Extension {
    pub dim: usize,
    fetch: Fetch,
    taps: Taps,
}

impl Extension {
    /// The arguments are those of [`Fetch::new`].
    pub fn new(
        input: &Spec,
        result: &Spec,
        dim: usize,
        boundary: Boundary,
        reach: &dyn Fn(Range<usize>) -> Range<i64>,
    ) -> Result<Self> {
        let fetch = Fetch::new(input, result, dim, boundary, reach)?;
        let taps = fetch.taps(reach(result.span(dim)).map(|row| std::iter::once((row, 1.))))?;
        Ok(Self { dim, fetch, taps })
    }

    /// The rows of the extended share.
    pub fn len(&self) -> usize {
        self.taps.len()
    }
}

pub(super) fn extend(extensions: &[Extension], share: Tensor) -> Result<Tensor> {
    extensions
        .iter()
        .try_fold(share, |x, Extension { dim, fetch, taps }| taps.sum(&fetch.forward(&x)?, *dim))
}

/// The transpose of [`extend`], as a tensor of `spec`. A rank whose `wide` does not fit fails the job.
pub(super) fn contract(
    op: &'static str,
    extensions: &[Extension],
    wide: &Tensor,
    spec: &Spec,
) -> Result<ShardTensor> {
    let (dims, dtype) = (extended_dims(extensions, spec), spec.dtype());
    if wide.dims() != dims || ![dtype, accumulator(dtype)].contains(&wide.dtype()) {
        let reason =
            format!("expected {dtype:?} {dims:?}, but got {:?} {:?}", wide.dtype(), wide.dims());
        return Err(spec.mesh().comm()?.fail(op, reason));
    }
    let wide = widen(&to_device(&wide.detach(), spec.mesh().world().device())?)?;
    let sums = extensions.iter().rev().try_fold(wide, |x, Extension { dim, fetch, taps }| {
        fetch.reverse(&taps.transposed()?.sum(&x, *dim)?)
    });
    ShardTensor::from_sums(&sums?, spec.clone())
}

pub(super) fn extended_dims(extensions: &[Extension], spec: &Spec) -> Vec<usize> {
    let share = spec.local_shape().dims().to_vec();
    extensions.iter().fold(share, |dims, extension| with_len(&dims, extension.dim, extension.len()))
}
