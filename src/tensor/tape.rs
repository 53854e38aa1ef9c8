//! The record of global ops that `backward` replays.
//!
//! Every rank of a mesh runs the same ops, so each has the same tape, whatever its share.

use std::cell::Cell;
use std::sync::Arc;

use parking_lot::Mutex;

use super::node;
pub(crate) use super::node::{Step, next_id};
use super::shard_tensor::ShardTensor;

pub(crate) type Edge = node::Edge<ShardTensor>;
pub(crate) type Node = node::Node<ShardTensor>;
pub(crate) type State = node::State<ShardTensor>;

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(true) };
}

/// Whether an op on these inputs goes on the tape.
pub(crate) fn wanted(inputs: &[&ShardTensor]) -> bool {
    inputs.iter().any(|input| input.edge.is_some()) && is_recording()
}

pub(crate) fn is_recording() -> bool {
    RECORDING.get()
}

/// Puts an op on the tape. Its integer outputs have no gradient, and stay off.
pub(crate) fn record(
    op: &'static str,
    inputs: &[&ShardTensor],
    outputs: &mut [ShardTensor],
    rule: node::Rule<ShardTensor>,
) {
    let inputs = inputs.iter().map(|input| input.edge.clone()).collect();
    attach(op, State::Recorded { inputs, step: Step::Rule(rule) }, outputs);
}

pub(crate) fn attach(op: &'static str, state: State, outputs: &mut [ShardTensor]) {
    let specs = outputs.iter().map(|output| output.spec.clone()).collect();
    let node = Arc::new(Node {
        id: next_id(),
        op,
        outputs: specs,
        state: Mutex::new(state),
        retired: u64::MAX.into(),
    });
    for (output, tensor) in outputs.iter_mut().enumerate() {
        tensor.edge = tensor.dtype().is_float().then(|| Edge { node: node.clone(), output });
    }
}

/// Turns recording on or off for this thread, until it is dropped.
pub(crate) struct Recording(bool);

impl Recording {
    pub fn set(on: bool) -> Self {
        Self(RECORDING.replace(on))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        RECORDING.set(self.0);
    }
}
