//! Collects the gradients of the leaves, and sums them over the ranks.
//!
//! Where collectives run beside the computation, the sums start while backward goes on. Nothing
//! tells when a gradient is complete, as a recomputed function may use any parameter. But sums are
//! linear: what a leaf gets after its sum has started is summed at the end, and added.

use std::collections::{BTreeMap, BTreeSet};

use super::buckets::{BUCKET_BYTES, Sums, buckets};
use crate::error::Result;
use crate::sharding::{Along, Sharding};
use crate::tensor::ShardTensor;

/// The first sums start at this size, which then doubles: early for a small model, and in few
/// collectives for a large one.
pub(super) const FIRST_BYTES: usize = 256 << 10;

/// Everything here follows from the tape and from specs, and so is the same on every rank.
pub(super) struct Leaves {
    /// The gradients that are not under way, by the id of the leaf.
    held: BTreeMap<u64, ShardTensor>,
    started: Vec<Sums<u64>>,
    /// The leaves that have had terms to sum. Only the first ones start early.
    seen: BTreeSet<u64>,
    /// Those of them that are yet to start, and their size.
    waiting: Vec<u64>,
    bytes: usize,
    /// The size at which they do, if before the end.
    enough: Option<usize>,
}

impl Leaves {
    pub fn new(start_early: bool) -> Self {
        let (held, started, seen, waiting, bytes) = Default::default();
        Self { held, started, seen, waiting, bytes, enough: start_early.then_some(FIRST_BYTES) }
    }

    pub fn give(&mut self, id: u64, gradient: ShardTensor) -> Result<()> {
        if self.enough.is_some() && gradient.sharding().is_partial() && self.seen.insert(id) {
            self.waiting.push(id);
            self.bytes += gradient.spec.bytes();
        }
        self.hold(id, gradient)
    }

    /// Starts the sums of the waiting leaves, if they are worth a collective.
    pub fn start_if_full(&mut self) -> Result<()> {
        let Some(enough) = self.enough.filter(|&enough| self.bytes >= enough) else {
            return Ok(());
        };
        let waiting = self.waiting.drain(..).filter_map(|id| self.held.remove_entry(&id));
        for bucket in buckets(waiting) {
            self.started.push(bucket.start()?);
        }
        (self.bytes, self.enough) = (0, Some(BUCKET_BYTES.min(2 * enough)));
        Ok(())
    }

    pub fn finish(mut self) -> Result<BTreeMap<u64, ShardTensor>> {
        let rest = self.held.extract_if(.., |_, gradient| gradient.sharding().is_partial());
        for bucket in buckets(rest) {
            self.started.push(bucket.start()?);
        }
        for sums in std::mem::take(&mut self.started) {
            sums.wait()?.into_iter().try_for_each(|(id, sum)| self.hold(id, sum))?;
        }
        Ok(self.held)
    }

    fn hold(&mut self, id: u64, gradient: ShardTensor) -> Result<()> {
        let total = add(self.held.remove(&id), gradient)?;
        self.held.insert(id, total);
        Ok(())
    }
}

/// Adds two gradients of one value. If either is still to be summed over ranks, so is the result.
pub(super) fn add(earlier: Option<ShardTensor>, later: ShardTensor) -> Result<ShardTensor> {
    let Some(earlier) = earlier else { return Ok(later) };
    let as_terms = |x: &ShardTensor, other: &ShardTensor| {
        let axes = x.spec.axes().iter().zip(other.spec.axes());
        x.redistribute(Sharding::from_axes(axes.map(|pair| {
            if pair == (&Along::REPLICATE, &Along::SUM) { Along::SUM } else { pair.0.clone() }
        })))
    };
    as_terms(&earlier, &later)?.add(&as_terms(&later, &earlier)?)
}
