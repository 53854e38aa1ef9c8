//! What one job holds in MPI.

use std::collections::HashMap;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::abi::{Api, Handle, fault};
use super::requests::Requests;
use crate::comm::transport::{Group, pause};
use crate::error::{Error, Result};

/// Holding this lock is the right to call MPI. Empty once the job has ended.
#[derive(Clone)]
pub(super) struct SharedJob(pub Arc<Mutex<Option<Job>>>);

pub(super) struct Job {
    pub requests: Requests,
    /// The communicator of each group that has run a collective.
    groups: HashMap<u64, Handle>,
    /// The windows that are not yet freed, by id, in the order of their making.
    pub windows: Vec<(u64, Handle)>,
    /// Between runs MPI is the host's, or another job's.
    pub is_running: bool,
    /// An error that the progress thread met, for the rank's own thread to report.
    pub fault: Option<Error>,
}

impl SharedJob {
    pub fn new(requests: Requests) -> Self {
        let (groups, windows, fault) = Default::default();
        let job = Job { requests, groups, windows, is_running: true, fault };
        Self(Arc::new(Mutex::new(Some(job))))
    }

    pub fn lock(&self) -> Result<MappedMutexGuard<'_, Job>> {
        let job =
            MutexGuard::try_map(self.0.lock(), |job| job.as_mut().filter(|job| job.is_running));
        let mut job = job.map_err(|_| fault("the job has ended"))?;
        job.fault.take().map_or(Ok(job), Err)
    }

    /// The progress thread. It keeps messages moving while the rank computes, as MPI makes progress
    /// only inside its calls.
    pub fn progress(&self) {
        const SERVING: Duration = Duration::from_micros(200);
        const BUSY: Duration = Duration::from_micros(500);
        const IDLE: Duration = Duration::from_millis(16);
        const BETWEEN_RUNS: Duration = Duration::from_secs(1);
        let (mut rest, mut longest) = (BUSY, IDLE);
        loop {
            thread::park_timeout(rest);
            // A rank that is in MPI needs no help, and may have to share its core with this thread.
            rest = IDLE.min(8 * longest).min(2 * rest);
            let Some(mut job) = self.0.try_lock() else { continue };
            let Some(job) = job.as_mut().filter(|job| job.fault.is_none()) else { return };
            if !job.is_running {
                rest = BETWEEN_RUNS;
                continue;
            }
            job.fault = job.requests.progress().err();
            // Some libraries serve a window's transfers only within its owner's calls.
            longest = if job.windows.is_empty() { IDLE } else { SERVING };
            rest = rest.min(longest);
            if !job.requests.is_idle() {
                rest = rest.min(BUSY);
            }
        }
    }
}

impl Job {
    pub fn size(&self) -> usize {
        self.requests.sent.len()
    }

    pub fn communicator(&mut self, api: &Api, group: &Group) -> Result<Handle> {
        if let Some(&comm) = self.groups.get(&group.id) {
            return Ok(comm);
        }
        let ranks: Vec<c_int> = group.ranks.iter().map(|&rank| rank as c_int).collect();
        let [mut all, mut members, mut comm] = [Handle::default(); 3];
        // Open MPI takes the tag from the space of ordinary messages, so it must not be one of ours.
        let tag = 2 + (group.id % 30_000) as c_int;
        // SAFETY: the outputs are locals, and every member makes this call at the same collective.
        unsafe {
            api.MPI_Comm_group(self.requests.comm, &mut all)?;
            api.MPI_Group_incl(all, ranks.len() as c_int, ranks.as_ptr(), &mut members)?;
            api.MPI_Comm_create_group(self.requests.comm, members, tag, &mut comm)?;
            api.MPI_Comm_set_errhandler(comm, api.handles.errors_return)?;
            api.MPI_Group_free(&mut members)?;
            api.MPI_Group_free(&mut all)?;
        }
        self.groups.insert(group.id, comm);
        Ok(comm)
    }

    /// Receives every message that is still on its way here, and tells whether any rank has `failed`.
    /// `check` can end the wait for the other ranks.
    ///
    /// # Safety
    /// After an error the job must never be dropped, and MPI takes no other call than abort.
    pub unsafe fn drain(
        &mut self,
        (api, rank): (&Api, usize),
        failed: bool,
        mut check: impl FnMut() -> Result<()>,
    ) -> Result<bool> {
        let mine = [&self.requests.sent[..], &[failed.into()]].concat();
        let mut counts = ManuallyDrop::new([mine.clone(), mine]);
        let ([mine, all], size) = (&mut *counts, self.size());
        let (start, mut request) = (Instant::now(), Handle::default());
        // SAFETY: both arrays have that length, and neither is freed before the request is done.
        unsafe {
            api.MPI_Iallreduce(
                mine.as_ptr().cast(),
                all.as_mut_ptr().cast(),
                size as c_int + 1,
                api.handles.i64,
                api.handles.sum,
                self.requests.comm,
                &mut request,
            )?;
            while !(api.is_done(&mut request)?
                && self.requests.received == all[rank]
                && self.requests.is_idle())
            {
                check()?;
                self.requests.progress()?;
                pause(start);
            }
        }
        Ok(ManuallyDrop::into_inner(counts)[1][size] > 0)
    }

    /// Frees the windows and the communicators.
    ///
    /// # Safety
    /// The job is drained, every rank does this, and none uses its job again.
    pub unsafe fn free(&mut self, api: &Api) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            self.windows.drain(..).try_for_each(|(_, window)| free_window(api, window))?;
            let mut comms = self.groups.values_mut().chain([&mut self.requests.comm]);
            comms.try_for_each(|comm| api.MPI_Comm_free(comm))
        }
    }
}

/// # Safety
/// This thread alone is in MPI, the window's other ranks do the same, and none uses it again.
pub(super) unsafe fn free_window(api: &Api, mut window: Handle) -> Result<()> {
    // SAFETY: the caller's.
    unsafe {
        api.MPI_Win_unlock_all(window)?;
        api.MPI_Win_free(&mut window)
    }
}
