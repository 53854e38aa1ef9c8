//! Walks the tape from the newest node to the oldest, which is the same order on every rank.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::comm::Scope;
use crate::dispatch::Op;
use crate::error::{Error, Result, ensure};
use crate::fingerprint::fingerprint;
use crate::ops::BroadcastAs;
use crate::sharding::{Along, Sharding};
use crate::tensor::tape::{Edge, Node, Recording, State, Step};
use crate::tensor::{ShardTensor, Spec};

/// The nodes that have been given gradients, by id, with one for each output so far.
#[derive(Default)]
struct Frontier(BTreeMap<u64, (Arc<Node>, Vec<Option<ShardTensor>>)>);

/// The gradient of each leaf behind `root`, by its id. Sums over ranks are left pending.
pub(super) fn run(root: &ShardTensor, seed: ShardTensor) -> Result<BTreeMap<u64, ShardTensor>> {
    let (mut frontier, mut leaves) = (Frontier::default(), BTreeMap::new());
    frontier.give("backward", root.edge.as_ref(), Some(seed))?;
    while let Some((_, (node, mut gradients))) = frontier.0.pop_last() {
        let lineage = gradients
            .iter()
            .flatten()
            .fold(0, |lineage, gradient| fingerprint((lineage, gradient.lineage)));
        let _scope = Scope::of_handler(node.op, Some("gradient"), lineage);
        let (inputs, step) = match node.spend() {
            State::Recorded { inputs, step } => (inputs, step),
            State::Leaf(id) => {
                // A parameter that was set between two uses is two leaves with one id.
                if let Some(total) = add(leaves.remove(&id), gradients.pop().flatten())? {
                    leaves.insert(id, total);
                }
                continue;
            }
            State::Spent => {
                let reason = format!(
                    "an earlier backward has freed the tape at `{}`; add the losses and run it once",
                    node.op
                );
                return Err(Error::invalid("backward", reason));
            }
        };
        match step {
            Step::Rule(rule) => {
                let needed: Vec<bool> = inputs.iter().map(Option::is_some).collect();
                let results = rule(gradients, &needed)?;
                ensure!(
                    results.len() == inputs.len(),
                    node.op,
                    "gave {} gradients for {} inputs",
                    results.len(),
                    inputs.len()
                );
                for (index, (edge, result)) in inputs.iter().zip(results).enumerate() {
                    let result = result
                        .map(|result| result.with_lineage(fingerprint((lineage, node.op, index))));
                    frontier.give(node.op, edge.as_ref(), result)?;
                }
            }
            // The new nodes are the newest, so they come next, and lead on to the old ones.
            Step::Replay(replay) => {
                let outputs = {
                    let _taped = Recording::set(true);
                    replay(inputs)?
                };
                for (output, gradient) in outputs.iter().zip(gradients) {
                    frontier.give(node.op, output.edge.as_ref(), gradient)?;
                }
            }
        }
    }
    Ok(leaves)
}

impl Frontier {
    fn give(
        &mut self,
        op: &'static str,
        edge: Option<&Edge>,
        gradient: Option<ShardTensor>,
    ) -> Result<()> {
        let (Some(Edge { node, output }), Some(gradient)) = (edge, gradient) else { return Ok(()) };
        let value = &node.outputs[*output];
        let fits = (gradient.dims(), gradient.dtype()) == (value.dims(), value.dtype())
            && gradient.mesh().ranks() == value.mesh().ranks();
        ensure!(fits, op, "gave the gradient {gradient} for an input of {value:?}");
        // A broadcast is large only in name, so its gradient is summed where it lies, not gathered.
        let stays = node.op == BroadcastAs::NAME && gradient.mesh() == value.mesh();
        let gradient = if stays { gradient } else { conform(op, &gradient, value)? };
        let (_, gradients) =
            self.0.entry(node.id).or_insert_with(|| (node.clone(), vec![None; node.outputs.len()]));
        gradients[*output] = add(gradients[*output].take(), Some(gradient))?;
        Ok(())
    }
}

/// Gives a gradient the sharding of its value.
fn conform(op: &'static str, gradient: &ShardTensor, value: &Spec) -> Result<ShardTensor> {
    let like = if gradient.mesh() == value.mesh() {
        gradient.sharding()
    } else {
        &value.sharding().reduced()
    };
    gradient.moved(&value.with_sharding(op, value.sharding_of_gradient(like))?)
}

/// Adds two gradients of one value. If either is still to be summed over ranks, so is the result.
fn add(a: Option<ShardTensor>, b: Option<ShardTensor>) -> Result<Option<ShardTensor>> {
    let (Some(a), Some(b)) = (&a, &b) else { return Ok(a.or(b)) };
    let as_terms = |x: &ShardTensor, other: &ShardTensor| {
        let axes = x.spec.axes().iter().zip(other.spec.axes());
        x.redistribute(Sharding::from_axes(axes.map(|pair| {
            if pair == (&Along::REPLICATE, &Along::SUM) { Along::SUM } else { pair.0.clone() }
        })))
    };
    as_terms(a, b)?.add(&as_terms(b, a)?).map(Some)
}
