//! Sums the gradients of a batch over its samples, and once over all ranks of all replicas.
//!
//! Replicas have different tapes, or none. So the buckets follow from the list of weights alone, and
//! every rank starts them in one order. Where collectives run beside the computation, each starts as
//! soon as the backward of the replica's last sample is past all its weights.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use super::buckets::{BUCKET_BYTES, Sums, buckets};
use super::engine::{self, Goal};
use super::leaves::{FIRST_BYTES, add};
use crate::error::Result;
use crate::fingerprint::fingerprint;
use crate::sharding::Along;
use crate::tensor::tape::{Edge, Node, Recording, State};
use crate::tensor::{ShardTensor, Spec};
use crate::trace::Span;

const OP: &str = "backward";

/// A sum to which each replica may add a term.
#[derive(Clone)]
pub(crate) struct Total {
    /// That of the leaf, which is another on each rank.
    pub id: u64,
    /// What all replicas call this sum.
    pub label: u64,
    pub spec: Spec,
}

pub(crate) struct BatchSum {
    /// This replica's terms so far, for each total.
    terms: HashMap<u64, Option<ShardTensor>>,
    /// The buckets that are yet to start, each with the id of the oldest node that adds to it.
    waiting: VecDeque<(Vec<Total>, u64)>,
    started: Vec<Sums<Total>>,
    done: HashMap<u64, ShardTensor>,
    is_asynchronous: bool,
    /// The leaves that have had a term.
    pub found: BTreeSet<u64>,
    pub stale: BTreeSet<u64>,
}

impl BatchSum {
    /// Backward reaches the totals roughly from the last to the first.
    pub fn new(totals: &[Total], is_asynchronous: bool) -> Self {
        let (mut waiting, mut room) = (VecDeque::<(Vec<Total>, u64)>::new(), 0);
        let mut size = if is_asynchronous { FIRST_BYTES } else { BUCKET_BYTES };
        for total in totals.iter().rev() {
            if room == 0 {
                waiting.push_back((Vec::new(), 0));
                (room, size) = (size, BUCKET_BYTES.min(2 * size));
            }
            room = room.saturating_sub(total.spec.bytes());
            waiting.back_mut().expect("one has room").0.push(total.clone());
        }
        let terms = totals.iter().map(|total| (total.id, None)).collect();
        let (started, done, found, stale) = Default::default();
        Self { terms, waiting, started, done, is_asynchronous, found, stale }
    }

    pub fn add(&mut self, id: u64, term: ShardTensor) -> Result<()> {
        if let Some(sum) = self.terms.get_mut(&id) {
            *sum = Some(add(sum.take(), term)?);
            self.found.insert(id);
        }
        Ok(())
    }

    /// Adds the gradients of `weight` times a loss. `is_last` says that nothing more will be added.
    #[track_caller]
    pub fn backward(&mut self, loss: &ShardTensor, weight: f64, is_last: bool) -> Result<()> {
        let (_span, _untaped) = (Span::op(OP, None), Recording::set(false));
        if is_last
            && self.is_asynchronous
            && let Some(oldest) = oldest_uses(loss)
        {
            for (totals, end) in &mut self.waiting {
                *end = totals
                    .iter()
                    .filter_map(|total| oldest.get(&total.id).copied())
                    .fold(u64::MAX, u64::min);
            }
        }
        let seed = loss.spec.constant(weight)?.with_lineage(fingerprint((OP, loss.lineage)));
        engine::run(loss, seed, self)
    }

    fn start(&mut self, totals: Vec<Total>) -> Result<()> {
        let mut pending = Vec::new();
        for total in totals {
            let Total { id, label, spec } = &total;
            let term = self.terms.remove(id).flatten().map_or_else(|| spec.zeros(), Ok)?;
            let copies = spec.with_copies(OP, Along::SUM)?;
            if copies.mesh().shape().last() == Some(&1) {
                self.done.insert(*id, term.moved(spec)?);
                continue;
            }
            let as_term =
                spec.sharding().map(|along| (*along == Along::REPLICATE).then_some(Along::SUM));
            let share = term.moved(&spec.with_sharding(OP, as_term)?)?.local;
            let term = ShardTensor::from_share(share, copies)?.with_lineage(*label);
            pending.push((total, term));
        }
        for bucket in buckets(pending.into_iter()) {
            self.started.push(bucket.start()?);
        }
        Ok(())
    }

    /// Every total by its id, as zeros if no replica had a term. Communicates over all replicas.
    pub fn finish(mut self) -> Result<HashMap<u64, ShardTensor>> {
        while let Some((totals, _)) = self.waiting.pop_front() {
            self.start(totals)?;
        }
        for sums in self.started {
            for (Total { id, label, spec }, sum) in sums.wait()? {
                self.done.insert(id, ShardTensor::from_share(sum.local, spec)?.with_lineage(label));
            }
        }
        Ok(self.done)
    }
}

impl Goal for BatchSum {
    const OP: &str = OP;
    const KEEPS_TAPE: bool = false;

    fn needs(&mut self, edge: &Edge) -> bool {
        edge.node.leaf_id().is_none_or(|id| self.terms.contains_key(&id))
    }

    fn at_leaf(&mut self, edge: &Edge, gradient: ShardTensor, now: u64) -> Result<()> {
        let id = edge.node.leaf_id().expect("a leaf stays one");
        self.stale.extend(edge.node.is_stale_for(now).then_some(id));
        self.add(id, gradient)
    }

    fn at_node(&mut self, node: &Node, _: &[Option<ShardTensor>]) -> Result<bool> {
        while let Some((totals, _)) = self.waiting.pop_front_if(|(_, end)| node.id < *end) {
            self.start(totals)?;
        }
        Ok(true)
    }
}

/// For each leaf behind `root`, the id of the oldest node that takes it, unless the tape does not
/// tell: a recomputed function may use any.
fn oldest_uses(root: &ShardTensor) -> Option<HashMap<u64, u64>> {
    let (mut oldest, mut seen) = (HashMap::new(), HashSet::new());
    let mut stack = Vec::from_iter(root.edge.iter().map(|edge| (edge.node.clone(), u64::MAX)));
    while let Some((node, user)) = stack.pop() {
        match &*node.state.lock() {
            State::Leaf(id) => {
                let known = oldest.entry(*id).or_insert(user);
                *known = user.min(*known);
            }
            State::Alias(edge) => stack.push((edge.node.clone(), node.id)),
            State::Recorded { is_open: true, .. } => return None,
            State::Recorded { inputs, .. } if seen.insert(node.id) => {
                stack.extend(inputs.iter().flatten().map(|edge| (edge.node.clone(), node.id)));
            }
            _ => {}
        }
    }
    Some(oldest)
}
