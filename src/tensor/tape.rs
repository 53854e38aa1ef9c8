//! The record of global ops that `backward` replays.
//!
//! Every rank of a mesh runs the same ops, so each has the same tape, whatever its share.

use std::cell::Cell;
use std::sync::Arc;

use parking_lot::Mutex;

use super::node;
pub(crate) use super::node::next_id;
use super::shard_tensor::ShardTensor;
use crate::error::Result;

pub(crate) type Edge = node::Edge<ShardTensor>;
pub(crate) type Node = node::Node<ShardTensor>;
pub(crate) type State = node::State<ShardTensor>;
pub(crate) type Step = node::Step<ShardTensor>;
pub(crate) type Visit<'a> = node::Visit<'a, ShardTensor>;

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(true) };
    /// Under a [`Watch`], whether a value has left the tape.
    static HAS_LEFT: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Whether an op on these inputs goes on the tape.
pub(crate) fn wanted(inputs: &[&ShardTensor]) -> bool {
    inputs.iter().any(|input| input.edge.is_some()) && is_recording()
}

pub(crate) fn is_recording() -> bool {
    RECORDING.get()
}

/// Runs `f` off the tape.
pub(crate) fn off<T>(f: impl FnOnce() -> T) -> T {
    let _untaped = Recording::set(false);
    f()
}

/// Notes whether a gradient reads a value in a way that the tape does not record, until it is dropped.
pub(crate) struct Watch(Option<bool>);

impl Watch {
    pub fn set(on: bool) -> Self {
        Self(HAS_LEFT.replace(on.then_some(false)))
    }

    pub fn has_left(self) -> bool {
        HAS_LEFT.get() == Some(true)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        HAS_LEFT.set(self.0);
    }
}

/// Says that a value leaves the tape. Gives whether a [`Watch`] takes note of it.
pub(crate) fn leave() -> bool {
    let is_watched = is_recording() && HAS_LEFT.get().is_some();
    if is_watched {
        HAS_LEFT.set(Some(true));
    }
    is_watched
}

impl ShardTensor {
    /// The same value, off the tape.
    #[must_use]
    pub fn detach(&self) -> Self {
        self.leave_tape();
        self.with_edge(None)
    }

    pub(crate) fn leave_tape(&self) {
        if self.edge.is_some() {
            leave();
        }
    }

    /// The same value, as one of its own on the tape.
    pub(super) fn alias(&self) -> Self {
        let mut alias = [self.clone()];
        if let Some(edge) = self.edge.as_ref().filter(|_| is_recording()) {
            attach(edge.node.op, State::Alias(edge.clone()), &mut alias);
        }
        let [alias] = alias;
        alias
    }

    pub(crate) fn with_edge(&self, edge: Option<Edge>) -> Self {
        Self { local: self.local.clone(), spec: self.spec.clone(), lineage: self.lineage, edge }
    }
}

/// Puts an op on the tape. Its integer outputs have no gradient, and stay off.
pub(crate) fn record(
    op: &'static str,
    inputs: &[&ShardTensor],
    outputs: &mut [ShardTensor],
    rule: impl FnMut(Visit) -> Result<Step> + Send + 'static,
) {
    let inputs = inputs.iter().map(|input| input.edge.clone()).collect();
    attach(op, State::Recorded { inputs, rule: Box::new(rule), is_open: false }, outputs);
}

/// The rule of a node whose outputs are its first inputs, unchanged.
pub(crate) fn identity(visit: Visit) -> Result<Step> {
    let mut gradients = visit.gradients.to_vec();
    gradients.resize(visit.inputs.len(), None);
    Ok(Step::Gradients(gradients))
}

pub(crate) fn attach(op: &'static str, state: State, outputs: &mut [ShardTensor]) {
    let specs = outputs.iter().map(|output| output.spec.clone()).collect();
    let node = Arc::new(Node {
        id: next_id(),
        op,
        outputs: specs,
        state: Mutex::new(state),
        replays: Mutex::default(),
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
