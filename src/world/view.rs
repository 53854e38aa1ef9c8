//! One rank's view of the job.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use candle_core::Device;
use parking_lot::{Mutex, MutexGuard};

use super::draws::Draws;
use crate::comm::{Communicator, Environment, Settings, Traffic};
use crate::error::{Error, Result};

/// This rank's view of the job, which [`launch`](crate::launch) or a [`Job`](crate::Job) makes.
///
/// No method communicates. Only the thread that was given the world may communicate through it,
/// and only during a run of its job.
#[derive(Clone)]
pub struct World(Arc<Inner>);

struct Inner {
    comm: Communicator,
    threads: usize,
    /// The ops that have been warned about.
    warned: Mutex<HashSet<&'static str>>,
    draws: Mutex<Draws>,
}

impl World {
    pub(super) fn new(comm: Communicator, threads: usize) -> Self {
        Self(Arc::new(Inner { comm, threads, warned: Mutex::default(), draws: Mutex::default() }))
    }

    /// This rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.0.comm.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.comm.size()
    }

    /// Where this rank keeps its shares.
    pub fn device(&self) -> &Device {
        self.0.comm.device()
    }

    /// The communicator of all ranks.
    pub fn comm(&self) -> &Communicator {
        &self.0.comm
    }

    /// The size of the rayon pool in which this rank runs.
    pub fn threads_per_rank(&self) -> usize {
        self.0.threads
    }

    /// What carries tensors between the ranks: `threads`, `mpi` or `nccl`.
    pub fn transport(&self) -> &'static str {
        self.0.comm.transport()
    }

    /// This rank's machine, device and libraries.
    pub fn environment(&self) -> Result<Environment> {
        Environment::of(&self.0.comm)
    }

    /// What this rank has sent so far.
    pub fn traffic(&self) -> Traffic {
        self.0.comm.traffic()
    }

    /// Fails the job with an error, unless it is of the kind that every rank has too.
    pub(crate) fn fail_unless_shared(&self, error: &Error) {
        if !error.is_shared() {
            self.0.comm.endpoint().poison(error);
        }
    }

    pub(crate) fn draws(&self) -> MutexGuard<'_, Draws> {
        self.0.draws.lock()
    }

    pub(crate) fn is_first_warning(&self, op: &'static str) -> bool {
        self.0.warned.lock().insert(op)
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.comm.endpoint().settings
    }
}

impl PartialEq for World {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} on {}", self.rank(), self.size(), self.transport())
    }
}
