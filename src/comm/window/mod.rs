//! One-sided memory: buffers that any rank reads and writes while their owner does something else.
//!
//! A transport only copies bytes and adds to a few words ([`Memory`]). Locks, counts and checks are
//! built on that, once for all transports.

mod ledger;
mod lock;
mod memory;
mod publish;
mod threads;
mod transfers;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use candle_core::DType;
use parking_lot::Mutex;

pub(super) use ledger::Ledger;
pub use lock::{Counts, LockGuard};
pub(crate) use memory::{Control, Extent, Memory, Reading};
pub(super) use threads::Heap;

use super::communicator::Communicator;
use crate::error::{Error, Result, ensure};

/// The buffers that a group has [published](Communicator::publish) under one tag.
///
/// Only [`fence`](Self::fence) and [`close`](Self::close) are collectives. A transfer is complete
/// when it returns, and is indivisible: no rank ever sees half of one. Buffers live in host memory,
/// so tensors on a GPU are staged through it.
///
/// Dropping a window does not communicate, and the other ranks can still use the rank's buffers.
///
/// ```
/// # use shardtensor::{Launcher, candle::Tensor};
/// Launcher::new().ranks(3).run(|world| {
///     let zero = Tensor::new(&[0i64], world.device())?;
///     let mine: &[_] = if world.rank() == 0 { &[("tickets", &zero)] } else { &[] };
///     let mut window = world.comm().publish(7, mine)?;
///     assert!(window.fetch_add("tickets", 0, 1i64)? < 3);
///     window.fence()?;
///     assert_eq!(window.get("tickets", ..)?.to_vec1::<i64>()?, [3]);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
pub struct Window {
    comm: Communicator,
    /// The same on all ranks of the group, and new in the job.
    id: u64,
    /// The crate's own windows have none.
    tag: Option<u32>,
    buffers: Vec<BufferInfo>,
    indices: HashMap<String, usize>,
    destroyed: Vec<bool>,
    /// The buffers that this rank wants destroyed at the next fence.
    doomed: Mutex<Vec<usize>>,
    memory: Arc<dyn Memory>,
}

/// What every rank knows of a published buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferInfo {
    /// The name under which it was published.
    pub key: String,
    /// The rank of the group that holds it.
    pub owner: usize,
    /// The number of its elements.
    pub len: usize,
    /// The type of its elements.
    pub dtype: DType,
}

impl Window {
    /// The buffers that are not destroyed, by owner and then as published. Does not communicate.
    pub fn buffers(&self) -> impl Iterator<Item = &BufferInfo> {
        self.buffers.iter().zip(&self.destroyed).filter(|(_, gone)| !**gone).map(|(info, _)| info)
    }

    /// The owner, size and dtype of a buffer. Does not communicate.
    pub fn buffer(&self, key: &str) -> Result<&BufferInfo> {
        Ok(&self.buffers[self.find("buffer", key)?])
    }

    /// Asks for a buffer to be destroyed at the next fence. Any rank may, any number of times.
    /// Does not communicate.
    pub fn destroy(&self, key: &str) -> Result<()> {
        let index = self.index("destroy", key)?;
        self.doomed.lock().push(index);
        Ok(())
    }

    /// Waits until every rank has completed the transfers that it made before its own fence, and
    /// then destroys the buffers that any rank asked for. A collective.
    #[track_caller]
    pub fn fence(&mut self) -> Result<()> {
        let mine = (self.id, self.to_string(), std::mem::take(self.doomed.get_mut()));
        let notes = self.comm.all_gather_object("fence", &mine)?;
        if let Some(other) = notes.iter().position(|note| note.0 != notes[0].0) {
            let reason =
                format!("rank 0 is at {}, but rank {other} at {}", notes[0].1, notes[other].1);
            return Err(self.comm.fail("fence", reason));
        }
        for index in notes.into_iter().flat_map(|note| note.2) {
            self.destroyed[index] = true;
            self.memory.discard(index);
        }
        Ok(())
    }

    /// Frees the window's memory and its tag. A collective.
    ///
    /// A window that all ranks have merely dropped is freed when the group next publishes, or at
    /// the end of the job.
    #[track_caller]
    pub fn close(mut self) -> Result<()> {
        self.fence()?;
        let comm = self.comm.clone();
        drop(self);
        comm.free_dropped_windows("close")
    }

    fn index(&self, op: &'static str, key: &str) -> Result<usize> {
        let missing = || Error::invalid(op, format!("{self} has no buffer {key:?}"));
        self.indices.get(key).copied().ok_or_else(missing)
    }

    /// The index of a buffer that may be used.
    fn find(&self, op: &'static str, key: &str) -> Result<usize> {
        let index = self.index(op, key)?;
        ensure!(!self.destroyed[index], op, "{} has been destroyed", self.name(index));
        Ok(index)
    }

    fn name(&self, index: usize) -> String {
        format!("buffer {:?} of {self}", self.buffers[index].key)
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tag {
            Some(tag) => write!(f, "window {tag}"),
            None => write!(f, "window {:08x}", self.id as u32),
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ")?;
        f.debug_list().entries(self.buffers()).finish()
    }
}
