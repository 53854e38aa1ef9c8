//! What carries messages and tensors between the ranks of a world.

use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{DType, Shape, Tensor};

use super::message::{Envelope, Failure, Message};
use super::window::{Extent, Memory};
use crate::error::Result;
use crate::fingerprint::fingerprint;
use crate::sharding::ReduceOp;

/// One rank's end of a transport. Tensors given to it are contiguous, and in host memory.
pub(crate) trait Transport: Send + Sync {
    /// `threads` or `mpi`.
    fn name(&self) -> &'static str;

    /// The library that it uses, with its version.
    fn library(&self) -> Option<String> {
        None
    }

    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Sends a message with its tensors, without waiting for the receiver.
    fn send(&self, to: usize, message: Message, tensors: Vec<Tensor>) -> Result<()>;

    /// The next message that has arrived whole, waiting at most `patience` for one.
    fn recv(&self, patience: Duration) -> Result<Option<Envelope>>;

    /// Runs a collective by the transport's own means. With `None`, which must be the answer on
    /// every rank of the group or on none, the caller composes it from simpler ones.
    fn offload(&self, _group: &Group, _dtype: DType, _plan: Plan) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }

    /// Makes the buffers of a window, whose `id` is new in the job. A collective.
    fn expose(&self, group: &Group, id: u64, extents: &[Extent]) -> Result<Arc<dyn Memory>>;

    /// Begins a run of the job with the other ranks.
    fn begin_run(&self) -> Result<()> {
        Ok(())
    }

    /// Ends a run, and gives the messages that were never received. Nothing is in flight until the
    /// next begins. After the last, or after a failure on any rank, none may.
    fn end_run(&self, failure: Option<&Failure>, is_last: bool) -> Result<Vec<Envelope>>;

    /// Tells the launcher of a failure that ends this process at once, if it could miss that.
    /// Any thread may call it, and it need not return.
    fn abort(&self) {}
}

/// A collective on whose arguments the ranks agree. `shapes` are those of the results.
#[derive(Clone, Copy)]
pub(crate) enum Plan<'a> {
    /// Gives one tensor.
    Broadcast { tensor: Option<&'a Tensor>, shape: &'a Shape, root: usize },
    /// Gives a tensor from each rank.
    AllGather { tensor: &'a Tensor, shapes: &'a [Shape] },
    /// Gives a tensor from each rank.
    AllToAll { parts: &'a [Tensor], shapes: &'a [Shape] },
    /// Gives one tensor on the root, or on every rank if there is no root.
    Reduce { tensor: &'a Tensor, op: ReduceOp, root: Option<usize> },
    /// Gives one tensor.
    ReduceScatter { parts: &'a [Tensor], op: ReduceOp },
}

/// Ranks that call collectives together, as one of them sees it.
pub(crate) struct Group {
    /// The members, by their rank in the world.
    pub ranks: Vec<usize>,
    /// The caller's place among them.
    pub me: usize,
    /// The same wherever the members are the same.
    pub id: u64,
}

impl Group {
    /// The group of these ranks, if the caller is among them.
    pub fn new(ranks: Vec<usize>, caller: usize) -> Option<Self> {
        let me = ranks.iter().position(|&rank| rank == caller)?;
        Some(Self { id: fingerprint(&ranks), ranks, me })
    }
}

/// Rests between two polls: the longer the wait so far, the more of the core it gives away.
pub(super) fn pause(start: Instant) {
    match start.elapsed() {
        waited if waited < Duration::from_micros(5) => std::hint::spin_loop(),
        waited if waited < Duration::from_millis(5) => std::thread::yield_now(),
        waited => std::thread::sleep((waited / 100).min(Duration::from_millis(2))),
    }
}
