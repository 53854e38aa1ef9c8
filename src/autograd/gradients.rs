//! Asking for gradients, and getting them.

use std::collections::{BTreeMap, BTreeSet};

use super::engine::{self, Goal};
use super::leaves::Leaves;
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::tensor::ShardTensor;
use crate::tensor::tape::{self, Edge, Node, Recording, State};
use crate::trace::Span;

/// The gradients that [`backward`](ShardTensor::backward) found. Each is sharded like its tensor,
/// and already summed over the ranks.
#[derive(Debug, Default)]
pub struct Gradients {
    pub(crate) by_id: BTreeMap<u64, ShardTensor>,
    /// The parameters of which the loss used a value that had been replaced.
    pub(crate) stale: BTreeSet<u64>,
    /// Whether they are those of one replica among several.
    pub(crate) is_of_one_replica: bool,
}

impl Gradients {
    /// The gradient of a [`Param`](crate::nn::Param), or of a tensor that came from
    /// [`requires_grad`](ShardTensor::requires_grad), if the loss depends on it. Does not communicate.
    pub fn get(&self, of: impl Into<ShardTensor>) -> Option<&ShardTensor> {
        self.by_id.get(&of.into().leaf_id()?)
    }

    /// Adds the gradients of another backward pass, as when a batch comes in pieces. Does not
    /// communicate.
    pub fn accumulate(&mut self, other: Self) -> Result<()> {
        self.stale.extend(other.stale);
        self.is_of_one_replica |= other.is_of_one_replica;
        for (id, gradient) in other.by_id {
            let total = self
                .by_id
                .get(&id)
                .map_or(Ok(gradient.clone()), |earlier| earlier.add(&gradient))?;
            self.by_id.insert(id, total);
        }
        Ok(())
    }
}

impl From<&ShardTensor> for ShardTensor {
    fn from(tensor: &ShardTensor) -> Self {
        tensor.clone()
    }
}

/// Runs `f` without putting its ops on the tape.
pub fn no_grad<T>(f: impl FnOnce() -> T) -> T {
    tape::leave();
    tape::off(f)
}

/// The goal of `backward`.
struct AllLeaves {
    leaves: Leaves,
    stale: BTreeSet<u64>,
}

impl Goal for AllLeaves {
    const OP: &str = "backward";
    const KEEPS_TAPE: bool = false;

    fn needs(&mut self, _: &Edge) -> bool {
        true
    }

    fn at_leaf(&mut self, edge: &Edge, gradient: ShardTensor, now: u64) -> Result<()> {
        let id = edge.node.leaf_id().expect("a leaf stays one");
        self.stale.extend(edge.node.is_stale_for(now).then_some(id));
        self.leaves.give(id, gradient)
    }

    fn at_node(&mut self, _: &Node, _: &[Option<ShardTensor>]) -> Result<bool> {
        self.leaves.start_if_full().map(|()| true)
    }
}

impl ShardTensor {
    /// The same value, as a new start of the tape whose gradient `backward` will find. Integers
    /// have none. Does not communicate.
    #[must_use]
    pub fn requires_grad(&self) -> Self {
        self.as_leaf(tape::next_id())
    }

    /// Whether the tensor is on the tape. Does not communicate.
    pub fn track_op(&self) -> bool {
        self.edge.is_some()
    }

    /// The gradients of the sum of this tensor's elements. Communicates, and frees the tape behind
    /// this tensor as it goes.
    ///
    /// ```
    /// # use shardtensor::{Launcher, Placement::Shard, ShardTensor};
    /// Launcher::new().ranks(2).run(|world| {
    ///     let x = ShardTensor::arange(0f32, 3., &world.mesh(), &[Shard(0)])?.requires_grad();
    ///     let gradients = x.sqr()?.sum_all()?.backward()?;
    ///     assert_eq!(gradients.get(&x).unwrap().full_tensor()?.to_vec1::<f32>()?, [0., 2., 4.]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn backward(&self) -> Result<Gradients> {
        self.backward_with(&self.ones_like()?)
    }

    /// [`backward`](Self::backward) from a given gradient of this tensor.
    #[track_caller]
    pub fn backward_with(&self, gradient: &Self) -> Result<Gradients> {
        ensure!(
            self.track_op(),
            "backward",
            "{self} depends on no tensor that requires a gradient"
        );
        tape::leave();
        let (_span, _untaped) = (Span::op("backward", None), Recording::set(false));
        let seed = gradient.detach().with_lineage(fingerprint((self.lineage, gradient.lineage)));
        let leaves = Leaves::new(self.mesh().world().comm().is_asynchronous());
        let is_of_one_replica = self.mesh().replica_count() > 1;
        let mut goal = AllLeaves { leaves, stale: BTreeSet::new() };
        engine::run(self, seed, &mut goal)
            .and_then(|()| {
                Ok(Gradients { by_id: goal.leaves.finish()?, stale: goal.stale, is_of_one_replica })
            })
            .inspect_err(|error| self.mesh().world().fail_unless_shared(error))
    }

    pub(crate) fn as_leaf(&self, id: u64) -> Self {
        let mut leaf = [self.detach()];
        tape::attach("requires_grad", State::Leaf(id), &mut leaf);
        let [leaf] = leaf;
        leaf
    }

    pub(crate) fn leaf_id(&self) -> Option<u64> {
        std::iter::successors(self.edge.clone(), |edge| edge.node.alias_of()).last()?.node.leaf_id()
    }
}
