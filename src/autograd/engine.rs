//! Walks the tape from the newest node to the oldest, which is the same order on every rank.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::leaves::add;
use crate::comm::Scope;
use crate::dispatch::{Op, Precision, autocast};
use crate::error::{Error, Result, ensure};
use crate::fingerprint::fingerprint;
use crate::ops::{BroadcastAs, Permute};
use crate::tensor::tape::{self, Edge, Node, State, Step, Visit, Watch, next_id};
use crate::tensor::{ShardTensor, Spec};

/// Which gradients a pass is for, and where they go.
pub(super) trait Goal {
    /// The function that runs the pass.
    const OP: &str;
    /// Whether the tape stays for other passes.
    const KEEPS_TAPE: bool;

    /// Whether the gradient of this value is of any use.
    fn needs(&mut self, edge: &Edge) -> bool;

    /// Takes a term of a leaf's gradient, from the node with the id `now`.
    fn at_leaf(&mut self, edge: &Edge, gradient: ShardTensor, now: u64) -> Result<()>;

    /// Sees the gradients of a node's outputs, and tells whether to go on to its inputs.
    fn at_node(&mut self, node: &Node, gradients: &[Option<ShardTensor>]) -> Result<bool>;
}

struct Frontier<'a, G> {
    /// The nodes that have been given gradients, by id, with one for each output so far.
    nodes: BTreeMap<u64, (Arc<Node>, Vec<Option<ShardTensor>>)>,
    goal: &'a mut G,
    /// The id of the node that is being passed, or of the one that it replays.
    now: u64,
}

/// Carries `seed`, the gradient of `root`, to the goal. If the tape is on, it records that too.
pub(super) fn run<G: Goal>(root: &ShardTensor, seed: ShardTensor, goal: &mut G) -> Result<()> {
    let mut frontier = Frontier { nodes: BTreeMap::new(), goal, now: next_id() };
    frontier.give(G::OP, root.edge.as_ref(), Some(seed))?;
    while let Some((_, (node, gradients))) = frontier.nodes.pop_last() {
        frontier.now = frontier.now.min(node.id);
        if frontier.goal.at_node(&node, &gradients)? {
            frontier.pass(&node, gradients)?;
        }
    }
    Ok(())
}

impl<G: Goal> Frontier<'_, G> {
    fn pass(&mut self, node: &Arc<Node>, mut gradients: Vec<Option<ShardTensor>>) -> Result<()> {
        if let Some(edge) = node.alias_of() {
            return self.give(node.op, Some(&edge), gradients.swap_remove(0));
        }
        let lineages = gradients.iter().flatten().map(|gradient| gradient.lineage);
        let (op, lineage) = (node.op, lineages.fold(0, |all, one| fingerprint((all, one))));
        let _scope = Scope::of_handler(op, Some("gradient"), lineage);
        let State::Recorded { inputs, mut rule, is_open } = node.spend() else {
            let reason = format!(
                "an earlier backward has freed the tape at `{op}`; add the losses and run it once"
            );
            return Err(Error::invalid(G::OP, reason));
        };
        let needs = |edge: &Option<Edge>| edge.as_ref().is_some_and(|edge| self.goal.needs(edge));
        let needed = &Vec::from_iter(inputs.iter().map(needs));
        let visit = Visit {
            node,
            inputs: &inputs,
            gradients: &gradients,
            needed,
            keeps_tape: G::KEEPS_TAPE,
        };
        let (watch, before) = (Watch::set(true), next_id());
        let (step, has_left) = (autocast(Precision::F32, || rule(visit)), watch.has_left());
        match G::KEEPS_TAPE {
            true => *node.state.lock() = State::Recorded { inputs: inputs.clone(), rule, is_open },
            false => drop(rule),
        }
        let mut results = match step? {
            Step::Gradients(results) => results,
            // The new nodes are the newest, so they come next, and lead on to the old ones.
            Step::Replayed(outputs) => {
                if tape::is_recording() {
                    let edges = outputs
                        .iter()
                        .enumerate()
                        .filter_map(|(at, y)| Some((at, y.edge.as_ref()?)));
                    let new = edges.filter(|(_, edge)| edge.node.id > before);
                    node.replays
                        .lock()
                        .extend(new.map(|(at, edge)| (at, (edge.node.id, edge.output))));
                }
                let mut pairs = outputs.iter().zip(gradients);
                return pairs
                    .try_for_each(|(y, gradient)| self.give(op, y.edge.as_ref(), gradient));
            }
        };
        let counts = [results.len(), inputs.len()];
        ensure!(
            counts[0] == counts[1],
            op,
            "gave {} gradients for {} inputs",
            counts[0],
            counts[1]
        );
        for result in results.iter_mut().flatten() {
            if has_left {
                bar(op, result, &inputs, &gradients);
            } else if !tape::is_recording() {
                result.edge = None;
            }
        }
        drop(gradients);
        for (index, (edge, result)) in inputs.iter().zip(results).enumerate() {
            let result =
                result.map(|result| result.with_lineage(fingerprint((lineage, op, index))));
            self.give(op, edge.as_ref(), result)?;
        }
        Ok(())
    }

    fn give(
        &mut self,
        op: &'static str,
        edge: Option<&Edge>,
        gradient: Option<ShardTensor>,
    ) -> Result<()> {
        let edge = edge.filter(|edge| self.goal.needs(edge));
        let (Some(edge @ Edge { node, output }), Some(gradient)) = (edge, gradient) else {
            return Ok(());
        };
        let value = &node.outputs[*output];
        let fits = (gradient.dims(), gradient.dtype()) == (value.dims(), value.dtype())
            && gradient.mesh().ranks() == value.mesh().ranks();
        ensure!(fits, op, "gave the gradient {gradient} for an input of {value:?}");
        // A broadcast is large only in name, and so is a transpose of one. So its gradient is
        // summed where it lies, not gathered.
        let is_view = [BroadcastAs::NAME, Permute::NAME].contains(&node.op);
        let stays = is_view && gradient.mesh() == value.mesh();
        let gradient = if stays { gradient } else { conform(op, &gradient, value)? };
        if node.leaf_id().is_some() {
            return self.goal.at_leaf(edge, gradient, self.now);
        }
        let (_, gradients) = self
            .nodes
            .entry(node.id)
            .or_insert_with(|| (node.clone(), vec![None; node.outputs.len()]));
        gradients[*output] = Some(add(gradients[*output].take(), gradient)?);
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
    let target = value.with_sharding(op, value.sharding().of_gradient(like))?;
    if gradient.spec == target {
        Ok(gradient.clone())
    } else {
        gradient.move_on_tape("redistribute", &target)
    }
}

/// Makes it an error to differentiate a gradient of which the tape has only a part.
fn bar(
    op: &'static str,
    result: &mut ShardTensor,
    inputs: &[Option<Edge>],
    gradients: &[Option<ShardTensor>],
) {
    let sources = gradients.iter().flatten().chain([&*result]).map(|source| source.edge.clone());
    let inputs = sources.chain(inputs.iter().cloned()).collect();
    let rule = Box::new(move |_: Visit| {
        let reason = "its gradient leaves the tape, and so cannot be differentiated again; write it in `ShardTensor` ops on the inputs and outputs, or, if the op is linear in its only input, within `Backward::transposed`";
        Err(Error::invalid(op, reason))
    });
    tape::attach(
        op,
        State::Recorded { inputs, rule, is_open: false },
        std::slice::from_mut(result),
    );
}
