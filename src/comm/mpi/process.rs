//! MPI in this process: adopted from the host, or started at the first launch and finalized at exit.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::abi::{Api, Handle, Status, fault};
use super::job::SharedJob;
use super::launcher::MpiLauncher;
use super::requests::Requests;
use crate::comm::communicator::Communicator;
use crate::comm::deadline::watch;
use crate::comm::settings::Settings;
use crate::comm::signals::Actions;
use crate::comm::stopwatch::Stopwatch;
use crate::comm::transport::pause;
use crate::error::{Error, Result};

pub(super) struct Process {
    pub api: Api,
    pub rank: usize,
    pub size: usize,
    /// A duplicate of `MPI_COMM_WORLD` that returns its errors.
    world: Handle,
    /// Whether we started MPI, and so must finalize it.
    ours: bool,
    phase: Mutex<Phase>,
    next_job: AtomicI32,
    /// In the order of their making. Those that never end are the same in every process.
    jobs: Mutex<Vec<SharedJob>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Idle,
    /// A job has MPI to itself, which is what serializes calls into it.
    Running,
    /// Another process has exited, so no more jobs can start.
    Deserted,
    /// It has failed with requests under way.
    Broken,
}

/// What a process can do next, other than run a job that has a number.
const EXIT: c_int = 0;
const NEW_JOB: c_int = 1;

const DESERTED: &str = "another process has exited instead of launching this job";

static PROCESS: OnceLock<Result<Process, String>> = OnceLock::new();

impl Process {
    pub fn get(launcher: &MpiLauncher, settings: Settings) -> Result<&'static Self> {
        let start = || {
            // Libraries of MPI install handlers as they load and start.
            let _kept = (!settings.may.catch_signals).then(|| Actions::save(1..32));
            watch("MPI_Init", settings, || Self::start(launcher))
        };
        let started = PROCESS.get_or_init(|| start().map_err(|error| error.to_string()));
        started.as_ref().map_err(|reason| fault(reason.trim_start_matches("MPI: ")))
    }

    pub fn started() -> Option<&'static Self> {
        PROCESS.get()?.as_ref().ok()
    }

    fn start(launcher: &MpiLauncher) -> Result<Self> {
        let api = launcher.load()?;
        api.check_not_finalized()?;
        let (mut running, mut level, mut rank, mut size, mut world) =
            (0, 0, 0, 0, Handle::default());
        // SAFETY: this runs once, and every pointer is to a local of the right type.
        unsafe {
            api.MPI_Initialized(&mut running)?;
            match running {
                0 => api.MPI_Init_thread(
                    null_mut(),
                    null_mut(),
                    api.abi.thread_serialized(),
                    &mut level,
                )?,
                _ => api.MPI_Query_thread(&mut level)?,
            }
            api.MPI_Comm_dup(api.handles.world, &mut world)?;
            api.MPI_Comm_set_errhandler(world, api.handles.errors_return)?;
            api.MPI_Comm_rank(world, &mut rank)?;
            api.MPI_Comm_size(world, &mut size)?;
            libc::atexit(at_exit);
        }
        if launcher.size.map_or(launcher.least > size as usize, |started| started != size as usize)
        {
            let started = launcher
                .size
                .map_or(format!("at least {}", launcher.least), |size| size.to_string());
            return Err(fault(format!(
                "the launcher started {started} processes, but \"{}\" sees {size}, so it is another MPI's library; \
                 set SHARDTENSOR_MPI_LIB to the path of the launcher's",
                api.version
            )));
        }
        if level < api.abi.thread_serialized() {
            return Err(fault(format!(
                "\"{}\" does not provide MPI_THREAD_SERIALIZED; a program that starts MPI itself must ask MPI_Init_thread for at least that",
                api.version
            )));
        }
        let (rank, size) = (rank as usize, size as usize);
        Ok(Self {
            api,
            rank,
            size,
            world,
            ours: running == 0,
            phase: Mutex::new(Phase::Idle),
            next_job: (NEW_JOB + 1).into(),
            jobs: Mutex::default(),
        })
    }

    /// Begins a job and its first run with every other process. Gives its number, and the job on a
    /// communicator of its own.
    pub fn begin_job(&'static self, settings: Settings) -> Result<(c_int, SharedJob)> {
        self.begin_run(NEW_JOB, settings)?;
        let mut comm = Handle::default();
        // SAFETY: the communicator is valid, and the phase keeps other threads out.
        let duplicate = || unsafe { self.api.MPI_Comm_dup(self.world, &mut comm) };
        watch(Communicator::START, settings, duplicate)?;
        let (job, mut jobs) =
            (SharedJob::new(Requests::new(&self.api, comm, self.size)), self.jobs.lock());
        jobs.retain(|job| job.0.lock().is_some());
        jobs.push(job.clone());
        Ok((self.next_job.fetch_add(1, Ordering::Relaxed), job))
    }

    /// Takes MPI for a run of the job with this number, which every other process must run too.
    pub fn begin_run(&self, job: c_int, settings: Settings) -> Result<()> {
        let mut phase = self.phase.lock();
        match *phase {
            Phase::Idle => self.api.check_not_finalized()?,
            Phase::Running if job != NEW_JOB => {
                return Err(Error::invalid(
                    "run",
                    "another job of this process is running under MPI",
                ));
            }
            Phase::Running => {
                return Err(fault(
                    "a job is already running in this process; `.threads()` launches another beside it",
                ));
            }
            Phase::Deserted => return Err(fault(DESERTED)),
            Phase::Broken => return Err(fault("it has failed in an earlier job of this process")),
        }
        // A monitor that may exit ends the launcher's other processes too.
        let limit = (!(settings.may.monitor && settings.may.exit)).then_some(settings.timeout);
        let meet = || self.least_and_greatest(job, limit);
        let met = if limit.is_some() { meet() } else { watch(Communicator::START, settings, meet) };
        match met.inspect_err(|_| *phase = Phase::Broken)? {
            [EXIT, _] => {
                *phase = Phase::Deserted;
                Err(fault(DESERTED))
            }
            [least, greatest] if least != greatest => {
                Err(fault("another process has begun to run a different job"))
            }
            _ => {
                *phase = Phase::Running;
                Ok(())
            }
        }
    }

    pub fn end_run(&self) {
        *self.phase.lock() = Phase::Idle;
    }

    pub fn give_up(&self) {
        *self.phase.lock() = Phase::Broken;
    }

    /// Of what the processes do next. Running and exiting are one collective, so that neither waits
    /// for the other forever.
    fn least_and_greatest(&self, mine: c_int, limit: Option<Duration>) -> Result<[c_int; 2]> {
        // On the heap and leaked on failure, as MPI may then still write to it.
        let ints = Box::into_raw(Box::new([mine, -mine, 0, 0])).cast::<c_int>();
        let (handles, mut request) = (&self.api.handles, Handle::default());
        // SAFETY: the ints stay valid until the request is done, and only then are they freed.
        unsafe {
            self.api.MPI_Iallreduce(
                ints.cast(),
                ints.add(2).cast(),
                2,
                handles.i32,
                handles.min,
                self.world,
                &mut request,
            )?;
            let (start, mut waited) = (Instant::now(), Stopwatch::start());
            while !self.api.is_done(&mut request)? {
                if let Some(seconds) =
                    limit.filter(|&limit| waited.elapsed() > limit).map(|limit| limit.as_secs_f64())
                {
                    return Err(fault(format!(
                        "timed out after {seconds} s, waiting for the other processes to begin a run (SHARDTENSOR_TIMEOUT sets the limit)"
                    )));
                }
                pause(start);
            }
            let [.., least, negated] = *Box::from_raw(ints.cast::<[c_int; 4]>());
            Ok([least, -negated])
        }
    }
}

extern "C" fn at_exit() {
    let is_ours = |process: &&Process| process.ours && process.api.check_not_finalized().is_ok();
    let Some(process) = Process::started().filter(is_ours) else { return };
    // Exiting in the middle of a run without finalizing makes the launcher end the others.
    let ready = match process.phase.try_lock().as_deref() {
        Some(Phase::Idle) => process.least_and_greatest(EXIT, None).is_ok(),
        Some(Phase::Deserted) => true,
        Some(Phase::Running | Phase::Broken) | None => false,
    };
    if ready {
        // SAFETY: no job is running, so those that are left are drained, and every process does
        // this. Nothing can be done about an error here.
        unsafe {
            // MPICH aborts if it is finalized with a window left.
            for mut job in process.jobs.lock().iter().filter_map(|job| job.0.lock().take()) {
                let _ = job.free(&process.api);
            }
            let _ = process.api.MPI_Finalize();
        }
    }
}

impl Api {
    fn check_not_finalized(&self) -> Result<()> {
        let mut is_finalized = 0;
        // SAFETY: any thread may ask, at any time.
        unsafe { self.MPI_Finalized(&mut is_finalized)? };
        if is_finalized == 0 { Ok(()) } else { Err(fault("the program has called MPI_Finalize")) }
    }

    /// Whether a request has completed.
    ///
    /// # Safety
    /// The request is active or null, and no other thread is in MPI.
    pub unsafe fn is_done(&self, request: &mut Handle) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the caller's.
        unsafe { self.MPI_Test(request, &mut done, &mut Status::default())? };
        Ok(done != 0)
    }
}
