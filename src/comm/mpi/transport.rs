//! One job's use of MPI.

use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use candle_core::{DType, Tensor};

use super::abi::{Abi, fault};
use super::job::{Job, SharedJob};
use super::launcher::MpiLauncher;
use super::native::Native;
use super::process::Process;
use super::rma::Rma;
use crate::comm::deadline::{report_waiting, watch};
use crate::comm::message::{Envelope, Failure, Message};
use crate::comm::settings::Settings;
use crate::comm::stopwatch::Stopwatch;
use crate::comm::temp_file::report_fatal;
use crate::comm::transport::{Group, Plan, Transport, pause};
use crate::comm::window::{Extent, Memory};
use crate::error::{Error, Result};

/// How long a failed rank waits for the others to notice before it aborts them.
const GRACE: Duration = Duration::from_secs(3);

struct Mpi {
    process: &'static Process,
    settings: Settings,
    /// The same in every process.
    number: i32,
    job: SharedJob,
    progress: Thread,
}

impl MpiLauncher {
    /// Starts MPI, unless it has started, and gives the number of processes.
    pub fn start(&self, settings: Settings) -> Result<usize> {
        Ok(Process::get(self, settings)?.size)
    }

    /// Begins a job with the other processes, and its first run.
    pub fn connect(&self, settings: Settings) -> Result<Box<dyn Transport>> {
        let process = Process::get(self, settings)?;
        let (number, job) = process.begin_job(settings)?;
        let shared = job.clone();
        let progress =
            thread::Builder::new().name("mpi progress".into()).spawn(move || shared.progress())?;
        Ok(Box::new(Mpi { process, settings, number, job, progress: progress.thread().clone() }))
    }

    /// This process's rank, if it has started MPI.
    pub fn process_rank() -> Option<usize> {
        Process::started().map(|process| process.rank)
    }
}

impl Mpi {
    /// Drains the job with the other ranks, and frees it unless it goes on, which this tells.
    ///
    /// # Safety
    /// As for [`Job::drain`].
    unsafe fn settle(
        &self,
        job: &mut Job,
        failure: Option<&Failure>,
        is_last: bool,
    ) -> Result<bool> {
        // The rank that failed gives up first, so that its message is the one printed.
        let timeout = failure.map_or(self.settings.timeout, |failure| {
            if failure.rank == self.rank() { GRACE } else { 2 * GRACE }
        });
        let mut waited = Some(Stopwatch::start());
        let check = || {
            if waited.take_if(|waited| waited.elapsed() > timeout).is_some() {
                let late = || fault("timed out at the end of the job");
                let error = failure.cloned().map_or_else(late, Error::from);
                if self.settings.may.exit {
                    return Err(error);
                }
                report_waiting(error);
            }
            Ok(())
        };
        let api = &self.process.api;
        // SAFETY: the caller's. All ranks learn of a failure, and agree on the last run.
        unsafe {
            if !job.drain((api, self.rank()), failure.is_some(), check)? && !is_last {
                return Ok(true);
            }
            watch("the end of the job", Settings { timeout, ..self.settings }, || job.free(api))?;
        }
        Ok(false)
    }
}

impl Drop for Mpi {
    /// A job that was not ended keeps its handles until the process exits, but not its thread.
    fn drop(&mut self) {
        self.job.0.lock().iter_mut().for_each(|job| job.fault = Some(fault("the job has ended")));
    }
}

impl Transport for Mpi {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn library(&self) -> Option<String> {
        Some(self.process.api.version.clone())
    }

    fn rank(&self) -> usize {
        self.process.rank
    }

    fn size(&self) -> usize {
        self.process.size
    }

    fn send(&self, to: usize, message: Message, tensors: Vec<Tensor>) -> Result<()> {
        self.job.lock()?.requests.send(to, message, &tensors)?;
        if tensors.iter().any(|tensor| tensor.elem_count() > 1 << 12) {
            self.progress.unpark();
        }
        Ok(())
    }

    fn recv(&self, patience: Duration) -> Result<Option<Envelope>> {
        let (start, mut job) = (Instant::now(), self.job.lock()?);
        let Job { requests, windows, .. } = &mut *job;
        loop {
            if requests.arrived.is_empty() {
                requests.progress()?;
            }
            if !requests.arrived.is_empty() || start.elapsed() >= patience {
                return Ok(requests.arrived.pop_front());
            }
            // A transfer may advance only a fragment with each call, so sleeping would throttle it.
            if requests.is_idle() && windows.is_empty() {
                pause(start)
            } else {
                thread::yield_now()
            }
        }
    }

    fn offload(&self, group: &Group, dtype: DType, plan: Plan) -> Result<Option<Vec<Tensor>>> {
        let (api, mut job) = (&self.process.api, self.job.lock()?);
        watch("a collective of MPI", self.settings, || {
            Native { api, comm: job.communicator(api, group)?, me: group.me, dtype }.run(plan)
        })
    }

    fn expose(&self, group: &Group, id: u64, extents: &[Extent]) -> Result<Arc<dyn Memory>> {
        let rma =
            Rma::open(&self.process.api, self.job.clone(), self.settings, (group, id), extents)?;
        self.progress.unpark();
        Ok(Arc::new(rma))
    }

    fn begin_run(&self) -> Result<()> {
        let mut guard = self.job.0.lock();
        if let Some(job) = guard.as_mut().filter(|job| !job.is_running) {
            self.process.begin_run(self.number, self.settings)?;
            job.is_running = true;
            self.progress.unpark();
        }
        Ok(())
    }

    fn end_run(&self, failure: Option<&Failure>, is_last: bool) -> Result<Vec<Envelope>> {
        let mut guard = self.job.0.lock();
        let Some(mut job) = guard.take() else { return Ok(Vec::new()) };
        // SAFETY: after an error the job is leaked, and the process gives up MPI or ends.
        let error = match unsafe { self.settle(&mut job, failure, is_last) } {
            Ok(goes_on) => {
                let late = job.requests.arrived.drain(..).collect();
                job.is_running = false;
                *guard = goes_on.then_some(job);
                self.process.end_run();
                return Ok(late);
            }
            Err(error) => failure.map_or(error, |failure| failure.clone().into()),
        };
        let job = std::mem::ManuallyDrop::new(job);
        if !self.settings.may.exit {
            self.process.give_up();
            return Err(error);
        }
        // Of ranks that failed at once, the lowest speaks, and its abort ends the others.
        let is_lower = |envelope: &Envelope| matches!(&envelope.message, Message::Poison(other) if other.rank < self.rank());
        if job.requests.arrived.iter().any(is_lower) {
            thread::sleep(GRACE);
        }
        report_fatal(error);
        // SAFETY: ends every process of the job.
        let _ = unsafe { self.process.api.MPI_Abort(self.process.api.handles.world, 1) };
        std::process::exit(1)
    }

    // MPICH's launcher may report success for processes that end together, or after a Ctrl-C.
    fn abort(&self) {
        let api = &self.process.api;
        if api.abi == Abi::OpenMpi {
            return;
        }
        if let Some(_alone) = self.job.0.try_lock_for(Duration::from_secs(1)) {
            // SAFETY: no other thread is in MPI.
            let _ = unsafe { api.MPI_Abort(api.handles.world, 1) };
        } else if let Some(launcher) = std::env::var("PMI_FD").ok().and_then(|fd| fd.parse().ok()) {
            // The rank is stuck in MPI, so this thread tells the launcher what `MPI_Abort` would.
            let words = "cmd=abort exitcode=1\n";
            // SAFETY: the bytes are valid. Unless the descriptor is a socket, nothing is written.
            unsafe { libc::send(launcher, words.as_ptr().cast(), words.len(), 0) };
            thread::sleep(GRACE);
        }
    }
}
