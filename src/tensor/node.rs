//! The nodes of the tape, whose values `V` are tensors that themselves point at nodes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::spec::Spec;
use crate::error::Result;

/// How a pass gets from a node's outputs to its inputs. A rule holds only detached tensors.
pub(crate) type Rule<V> = Box<dyn FnMut(Visit<V>) -> Result<Step<V>> + Send>;

/// A pass at one node.
pub(crate) struct Visit<'a, V> {
    pub node: &'a Arc<Node<V>>,
    pub inputs: &'a [Option<Edge<V>>],
    /// Of each output. `None` is zero.
    pub gradients: &'a [Option<V>],
    /// Which inputs need one.
    pub needed: &'a [bool],
    /// Whether the tape stays for other passes, as under `grad`.
    pub keeps_tape: bool,
}

/// What a rule gives.
pub(crate) enum Step<V> {
    /// Of each input. `None` is zero.
    Gradients(Vec<Option<V>>),
    /// The outputs, computed again on the tape.
    Replayed(Vec<V>),
}

/// One op on the tape, or a leaf.
pub(crate) struct Node<V> {
    /// Grows with creation, so that its reverse is an order in which to run backward.
    pub id: u64,
    pub op: &'static str,
    pub outputs: Vec<Spec>,
    pub state: Mutex<State<V>>,
    /// Where `grad` has replayed it: an output, and the node and the output that then stood for that.
    pub replays: Mutex<Vec<(usize, (u64, usize))>>,
    /// For a parameter's value: the ids from which it is no longer the current one.
    pub(super) retired: AtomicU64,
}

pub(crate) enum State<V> {
    /// A tensor whose gradient is wanted, with the id under which that is filed.
    Leaf(u64),
    Recorded {
        inputs: Vec<Option<Edge<V>>>,
        rule: Rule<V>,
        /// Whether it may depend on older nodes that are not among its inputs.
        is_open: bool,
    },
    /// Another name for a value, in which `grad` tells its uses apart. It holds nothing to free.
    Alias(Edge<V>),
    /// Backward has run it, and freed what it held.
    Spent,
}

impl<V> Node<V> {
    pub fn leaf_id(&self) -> Option<u64> {
        match *self.state.lock() {
            State::Leaf(id) => Some(id),
            _ => None,
        }
    }

    pub fn retire(&self) {
        self.retired.store(next_id(), Ordering::Relaxed);
    }

    /// Whether it had been retired when the node with this id was made.
    pub fn is_stale_for(&self, id: u64) -> bool {
        self.retired.load(Ordering::Relaxed) < id
    }

    /// The value of which this is another name.
    pub fn alias_of(&self) -> Option<Edge<V>> {
        match &*self.state.lock() {
            State::Alias(Edge { node, output }) => {
                Some(Edge { node: node.clone(), output: *output })
            }
            _ => None,
        }
    }

    /// Takes what a recorded node holds.
    pub fn spend(&self) -> State<V> {
        std::mem::replace(&mut *self.state.lock(), State::Spent)
    }
}

/// One output of a node.
#[derive(Clone)]
pub(crate) struct Edge<V> {
    pub node: Arc<Node<V>>,
    pub output: usize,
}

/// A number that is larger than all given before.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl<V> Drop for Node<V> {
    /// Unlinks the nodes behind this one in a loop, as a long chain would overflow the stack.
    fn drop(&mut self) {
        fn unlink<V>(node: &mut Node<V>, orphans: &mut Vec<Edge<V>>) {
            match std::mem::replace(node.state.get_mut(), State::Spent) {
                State::Recorded { inputs, .. } => orphans.extend(inputs.into_iter().flatten()),
                State::Alias(edge) => orphans.push(edge),
                State::Leaf(_) | State::Spent => {}
            }
        }

        let mut orphans = Vec::new();
        unlink(self, &mut orphans);
        while let Some(edge) = orphans.pop() {
            if let Some(mut node) = Arc::into_inner(edge.node) {
                unlink(&mut node, &mut orphans);
            }
        }
    }
}
