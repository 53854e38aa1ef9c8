//! The communicators and streams of one GPU, and the transfers on them.
//!
//! Events order a transfer with the rank's own stream: it runs after one, and records another.
//! Tensors are freed in the order of the rank's stream, so a transfer keeps its buffers until that
//! stream waits for it, or until it is over.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use candle_core::Tensor;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaEvent, CudaStream, result};
use parking_lot::Mutex;

use super::api::{Comm, Invitation, Step};
use crate::comm::backend::Transfers;
use crate::comm::deadline::watch;
use crate::comm::messenger::Messenger;
use crate::comm::stopwatch::Stopwatch;
use crate::error::{Error, Result};
use crate::local::cuda::fault;

/// Whom a communicator connects.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Peers {
    Group(u64),
    /// This rank as the sender, and a rank of the world.
    To(usize),
    From(usize),
}

/// A transfer that is yet to be enqueued.
pub(super) struct Launch {
    pub call: String,
    pub peers: Peers,
    /// If this is the first transfer with these peers.
    pub invitation: Option<Invitation>,
    /// When the inputs are written, and the outputs allocated.
    pub after: CudaEvent,
    pub steps: Vec<Step>,
}

pub(super) struct Transfer {
    call: String,
    done: CudaEvent,
    buffers: Mutex<Vec<Tensor>>,
    awaited: AtomicBool,
}

impl Transfer {
    /// Makes what the rank's stream does from now on come after this transfer.
    pub fn precede(&self, compute: &CudaStream) -> Result<()> {
        compute.wait(&self.done).map_err(fault)?;
        self.awaited.store(true, Ordering::Relaxed);
        self.release();
        Ok(())
    }

    fn release(&self) {
        self.buffers.lock().clear();
    }
}

pub(super) struct Queue {
    context: Arc<CudaContext>,
    state: Mutex<State>,
}

struct State {
    comms: HashMap<Peers, Arc<Comm>>,
    /// Collectives and receives share one, and so run in the order of the program. A send runs when
    /// its receiver says, so it has a stream for that rank, where nothing else can hold it up.
    streams: HashMap<Option<usize>, Arc<CudaStream>>,
    /// Those that may not be over, oldest first.
    transfers: Vec<Arc<Transfer>>,
    /// When one last ended, or there last were none.
    progress: Stopwatch,
    aborted: bool,
}

impl Queue {
    pub fn new(context: Arc<CudaContext>) -> Self {
        let (comms, streams, transfers, aborted) = Default::default();
        let state = State { comms, streams, transfers, progress: Stopwatch::start(), aborted };
        Self { context, state: Mutex::new(state) }
    }

    pub fn knows(&self, peers: Peers) -> bool {
        self.state.lock().comms.contains_key(&peers)
    }

    /// Enqueues a transfer. NCCL waits for the peers only where it has connections to make.
    pub fn launch(
        self: &Arc<Self>,
        messenger: &mut dyn Messenger,
        launch: Launch,
    ) -> Result<Arc<Transfer>> {
        if launch.invitation.is_some() {
            return self.launch_aside(messenger, launch);
        }
        watch("a call of NCCL", messenger.settings().for_setup(), || self.enqueue(launch))
    }

    /// Enqueues from another thread, while this one answers messages. A failed job leaves it behind.
    pub fn launch_aside(
        self: &Arc<Self>,
        messenger: &mut dyn Messenger,
        launch: Launch,
    ) -> Result<Arc<Transfer>> {
        let (queue, call) = (self.clone(), launch.call.clone());
        let thread = thread::Builder::new().spawn(move || queue.enqueue(launch))?;
        messenger.wait_until(&call, &|| thread.is_finished())?;
        thread.join().map_err(|_| Error::other("a call of NCCL panicked"))?
    }

    fn enqueue(&self, launch: Launch) -> Result<Arc<Transfer>> {
        let Launch { call, peers, invitation, after, steps } = launch;
        let ended = || Error::other("the job has ended");
        self.context.bind_to_thread().map_err(fault)?;
        let comm = match invitation {
            Some(invitation) => Arc::new(Comm::join(invitation)?),
            None => self.state.lock().comms.get(&peers).cloned().ok_or_else(ended)?,
        };
        let (stream, done) = (self.stream(peers)?, self.context.new_event(None).map_err(fault)?);
        stream.wait(&after).map_err(fault)?;
        // SAFETY: the transfer keeps the buffers, even if only some steps are enqueued.
        let enqueued = unsafe { comm.enqueue(&steps, &stream) };
        let recorded = done.record(&stream).map_err(fault);
        let buffers = Mutex::new(steps.iter().flat_map(Step::buffers).collect());
        let transfer = Arc::new(Transfer { call, done, buffers, awaited: false.into() });
        let mut state = self.state.lock();
        if state.aborted {
            drop((state, comm));
            return stream.synchronize().map_err(fault).and(Err(ended()));
        }
        if state.transfers.is_empty() {
            state.progress = Stopwatch::start();
        }
        state.comms.insert(peers, comm);
        state.transfers.push(transfer.clone());
        enqueued.and(recorded).map(|()| transfer)
    }

    fn stream(&self, peers: Peers) -> Result<Arc<CudaStream>> {
        let receiver = if let Peers::To(rank) = peers { Some(rank) } else { None };
        match self.state.lock().streams.entry(receiver) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(place) => {
                // Or the blocks of a long kernel would keep a transfer off the GPU.
                let (_, highest) = result::stream::get_priority_range().map_err(fault)?;
                let stream = self.context.new_stream_with_priority(highest).map_err(fault)?;
                Ok(place.insert(stream).clone())
            }
        }
    }

    pub fn inspect(&self) -> Result<Option<(String, Duration)>> {
        self.context.bind_to_thread().map_err(fault)?;
        let state = &mut *self.state.lock();
        state.comms.values().try_for_each(|comm| comm.check())?;
        let is_over = |transfer: &mut Arc<Transfer>| transfer.done.is_complete();
        for transfer in state.transfers.extract_if(.., is_over) {
            transfer.release();
            state.progress = Stopwatch::start();
        }
        let Some(oldest) = state.transfers.first() else { return Ok(None) };
        // A kernel that has faulted leaves every event unfinished.
        oldest.done.try_is_complete().map_err(fault)?;
        Ok(Some((oldest.call.clone(), state.progress.elapsed())))
    }

    pub fn has_finished(&self, which: Transfers) -> Result<bool> {
        self.context.bind_to_thread().map_err(fault)?;
        let state = self.state.lock();
        for transfer in state.transfers.iter().rev() {
            let counts = which == Transfers::All || transfer.awaited.load(Ordering::Relaxed);
            if counts && (state.aborted || !transfer.done.try_is_complete().map_err(fault)?) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn abort(&self) {
        let _ = self.context.bind_to_thread();
        let mut state = self.state.lock();
        // Those that stay in the list never arrive.
        state.transfers.retain(|transfer| !transfer.done.is_complete());
        state.aborted = true;
        let (comms, streams) =
            (std::mem::take(&mut state.comms), std::mem::take(&mut state.streams));
        drop(state);
        let is_in_use = comms.values().any(|comm| Arc::strong_count(comm) > 1);
        // An abort may wait for the other ranks' aborts, and for the kernels of other communicators,
        // so no order would be safe.
        thread::scope(|scope| {
            for comm in comms.into_values() {
                scope.spawn(move || {
                    let _ = self.context.bind_to_thread();
                    drop(comm);
                });
            }
        });
        // A thread that was left behind aborts its communicator last, and its kernels run till then.
        if is_in_use {
            return;
        }
        // It may also return while its kernels still use their buffers.
        for stream in streams.values() {
            let _ = stream.synchronize();
        }
        self.state.lock().transfers.iter().for_each(|transfer| transfer.release());
    }
}
