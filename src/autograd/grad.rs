//! Gradients that can be differentiated again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::engine::{self, Goal};
use super::leaves::add;
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::tensor::ShardTensor;
use crate::tensor::tape::{self, Edge, Node, State};
use crate::trace::Span;

const OP: &str = "grad";

/// The gradient of the sum of `output` in each of `inputs`, sharded like that input. Communicates.
///
/// Unlike [`backward`](ShardTensor::backward) it keeps the tape, and its results are on it. So they
/// can enter a loss, or be differentiated again. Under [`no_grad`](crate::no_grad) they are off it,
/// and cost no more than a backward.
///
/// An input is any tensor on the tape from which `output` was computed.
///
/// ```
/// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, grad};
/// Launcher::new().ranks(2).run(|world| {
///     let x = ShardTensor::arange(0f32, 3., &world.mesh(), &[Shard(0)])?.requires_grad();
///     let slope = grad(&x.powf(3.)?, &[&x])?.remove(0);
///     let curvature = grad(&slope, &[&x])?.remove(0);
///     assert_eq!(curvature.full_tensor()?.to_vec1::<f32>()?, [0., 6., 12.]);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[track_caller]
pub fn grad(output: &ShardTensor, inputs: &[&ShardTensor]) -> Result<Vec<ShardTensor>> {
    let why = match tape::is_recording() {
        true => "depends on no tensor that requires a gradient",
        false => "is not on the tape, which is off within `no_grad` and `recompute`",
    };
    ensure!(output.track_op(), OP, "{output} {why}");
    for (index, input) in inputs.iter().enumerate() {
        ensure!(
            input.track_op(),
            OP,
            "input {index}, {input}, is not on the tape; make it a float, and call `requires_grad` before it is used"
        );
    }
    let _span = Span::op(OP, None);
    differentiate(output, inputs)
        .inspect_err(|error| output.mesh().world().fail_unless_shared(error))
}

fn differentiate(output: &ShardTensor, inputs: &[&ShardTensor]) -> Result<Vec<ShardTensor>> {
    let keys = Vec::from_iter(inputs.iter().filter_map(|input| input.edge.as_ref()).map(keys_of));
    let mut goal = Inputs {
        oldest: keys.iter().map(|keys| keys[0].0).min().unwrap_or(u64::MAX),
        gradients: keys.iter().flatten().map(|&key| (key, None)).collect(),
        ..Inputs::default()
    };
    let seed = output.ones_like()?.with_lineage(fingerprint((OP, output.lineage)));
    engine::run(output, seed, &mut goal)?;
    let mut results = Vec::new();
    for (index, (input, keys)) in inputs.iter().zip(&keys).enumerate() {
        ensure!(
            keys.iter().any(|key| goal.reached.contains(key)) || !goal.unopened.is_empty(),
            OP,
            "the output was not computed from input {index}, {input}; use the tensor that `requires_grad` returned"
        );
        let mut terms = keys.iter().filter_map(|key| goal.gradients[key].clone());
        results.push(match terms.try_fold(None, |sum, term| add(sum, term).map(Some))? {
            Some(gradient) => gradient.redistribute(input.sharding().reduced())?,
            None => input.zeros_like()?,
        });
    }
    // A gradient that is constant still comes from the inputs, so its own is zero and not an error.
    for result in results.iter_mut().filter(|_| tape::is_recording()) {
        let gradient = result.clone();
        tape::record(
            OP,
            &[&[&gradient, output], inputs].concat(),
            std::slice::from_mut(result),
            tape::identity,
        );
    }
    Ok(results)
}

/// The id of a node, and one of its outputs.
type Key = (u64, usize);

fn key(edge: &Edge) -> Key {
    (edge.node.id, edge.output)
}

/// That of a value, and those of its replays, on which earlier gradients hang.
fn keys_of(edge: &Edge) -> Vec<Key> {
    let replays = edge.node.replays.lock();
    let replays = replays.iter().filter(|replay| replay.0 == edge.output);
    [key(edge)].into_iter().chain(replays.map(|replay| replay.1)).collect()
}

/// The goal of `grad`. It spares the parts of the tape that lead to no input, such as the weights.
#[derive(Default)]
struct Inputs {
    gradients: HashMap<Key, Option<ShardTensor>>,
    oldest: u64,
    /// The inputs to which some edge has been seen.
    reached: HashSet<Key>,
    /// The open nodes that no gradient has come to, and behind which an input may hide.
    unopened: HashSet<u64>,
    /// By the id of a node, whether an input may lie behind it.
    leads: HashMap<u64, bool>,
}

impl Inputs {
    /// Fills `leads` for a node and those behind it, in a loop, as the tape may be long.
    fn explore(&mut self, root: &Arc<Node>) {
        let (mut stack, mut new) = (vec![root.clone()], Vec::new());
        while let Some(node) = stack.pop() {
            if node.id <= self.oldest || self.leads.contains_key(&node.id) {
                continue;
            }
            let (inputs, is_unknown) = match &*node.state.lock() {
                State::Leaf(_) => (Vec::new(), false),
                State::Alias(edge) => (vec![Some(edge.clone())], false),
                State::Recorded { inputs, is_open, .. } => (inputs.clone(), *is_open),
                State::Spent => (Vec::new(), true),
            };
            self.leads.insert(node.id, is_unknown);
            self.unopened.extend(is_unknown.then_some(node.id));
            stack.extend(inputs.iter().flatten().map(|edge| edge.node.clone()));
            new.push((node.id, inputs));
        }
        new.sort_unstable_by_key(|node| node.0);
        for (id, inputs) in new {
            if inputs.iter().flatten().filter(|edge| self.is_or_leads(edge)).count() > 0 {
                self.leads.insert(id, true);
            }
        }
    }

    fn is_or_leads(&mut self, edge: &Edge) -> bool {
        let is_input = self.gradients.contains_key(&key(edge));
        self.reached.extend(is_input.then(|| key(edge)));
        is_input || self.leads.get(&edge.node.id) == Some(&true)
    }

    fn take(&mut self, key: Key, gradient: &ShardTensor) -> Result<()> {
        if let Some(total) = self.gradients.get_mut(&key) {
            *total = Some(add(total.take(), gradient.clone())?);
        }
        Ok(())
    }
}

impl Goal for Inputs {
    const OP: &str = OP;
    const KEEPS_TAPE: bool = true;

    fn needs(&mut self, edge: &Edge) -> bool {
        self.explore(&edge.node);
        self.is_or_leads(edge)
    }

    fn at_leaf(&mut self, edge: &Edge, gradient: ShardTensor, _: u64) -> Result<()> {
        self.take(key(edge), &gradient)
    }

    fn at_node(&mut self, node: &Node, gradients: &[Option<ShardTensor>]) -> Result<bool> {
        for (output, gradient) in gradients.iter().enumerate() {
            gradient.iter().try_for_each(|gradient| self.take((node.id, output), gradient))?;
        }
        self.unopened.remove(&node.id);
        Ok(self.leads.get(&node.id) == Some(&true))
    }
}
