//! This process as one rank of a job that leaves the process to Python.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use shardtensor::{DeviceKind, Error, Launcher, Result, World};

use crate::gpu;

mod exceptions {
    pyo3::import_exception!(shardtensor._errors, Error);
    pyo3::import_exception!(shardtensor._errors, InvalidError);
    pyo3::import_exception!(shardtensor._errors, FileError);
}

fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid { .. } | Error::Data { .. } => exceptions::InvalidError::new_err(message),
        Error::File { .. } => exceptions::FileError::new_err(message),
        _ => exceptions::Error::new_err(message),
    }
}

/// Whether the caller has stopped waiting.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    const MESSAGE: &str = "the call was interrupted";

    fn check(&self) -> Result<()> {
        if self.0.load(Relaxed) { Err(Error::other(Self::MESSAGE)) } else { Ok(()) }
    }

    /// Leaves a search from its progress callback, which cannot return an error. It prints nothing.
    pub fn unwind(&self) {
        if self.0.load(Relaxed) {
            std::panic::resume_unwind(Box::new(Self::MESSAGE));
        }
    }
}

/// Does `work` on another thread, while this one is without the GIL and runs Python's signal handlers.
fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(Interrupt) -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (interrupt, (sender, mut receiver)) = (Interrupt::default(), channel());
    let theirs = interrupt.clone();
    std::thread::Builder::new().spawn(move || sender.send(work(theirs)).is_ok())?;
    loop {
        let waiting = &mut receiver;
        match py.detach(move || waiting.recv_timeout(Duration::from_millis(20))) {
            Ok(result) => return result.map_err(exception),
            Err(RecvTimeoutError::Timeout) => {
                py.check_signals().inspect_err(|_| interrupt.0.store(true, Relaxed))?;
            }
            Err(RecvTimeoutError::Disconnected) => return Err(exception(Error::other("panicked"))),
        }
    }
}

#[pyclass(frozen)]
pub struct Job {
    /// None once it is finished.
    inner: Arc<Mutex<Option<shardtensor::Job>>>,
    process: u32,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    gpu: Option<usize>,
    #[pyo3(get)]
    stream: Option<usize>,
}

impl Job {
    fn check_process(&self) -> PyResult<()> {
        if self.process != std::process::id() {
            let reason = "this object belongs to the parent process: make it after the fork";
            return Err(exception(Error::invalid("fork", reason)));
        }
        Ok(())
    }

    /// Runs `program` on `state`. If the job fails, `state` is never dropped: a transfer may still read it.
    pub fn run<S: Send + 'static, T: Send + 'static>(
        &self,
        py: Python<'_>,
        mut state: S,
        program: impl FnOnce(&World, &mut S, &Interrupt) -> Result<T> + Send + 'static,
    ) -> PyResult<(T, S)> {
        self.check_process()?;
        let (inner, is_alone) = (self.inner.clone(), self.size == 1 && self.gpu.is_none());
        let (result, state) = interruptibly(py, move |interrupt| {
            let mut job = inner.lock();
            let job = job.as_mut().ok_or_else(|| Error::other("the job has ended"))?;
            let results = job.run_each([(program, &mut state)], |world, (program, state)| {
                let result = program(world, state, &interrupt);
                // The other ranks must not go on as if this one had its result.
                interrupt.check()?;
                result
            });
            match results {
                Err(error) if !is_alone && !job.is_running() => {
                    std::mem::forget(state);
                    Err(error)
                }
                results => Ok((results.map(|mut results| results.remove(0)), state)),
            }
        })?;
        Ok((result.map_err(exception)?, state))
    }
}

#[pymethods]
impl Job {
    /// With `ranks` left open, it joins those of a launcher if it can.
    #[new]
    fn new(py: Python<'_>, ranks: Option<bool>, gpu: Option<usize>) -> PyResult<Self> {
        interruptibly(py, move |_| {
            let launcher = Launcher::new().embedded().device(DeviceKind::Cpu);
            let launcher = gpu.into_iter().try_fold(launcher, gpu::choose)?;
            let alone = launcher.clone().threads().ranks(1);
            let mut job = match (if ranks == Some(false) { &alone } else { &launcher }).start() {
                Err(Error::Invalid { reason, .. })
                    if ranks.is_none() && reason.contains("torchrun") =>
                {
                    alone.start()?
                }
                started => started?,
            };
            let describe =
                |world: &World| Ok((world.rank(), world.size(), gpu::stream(world.device())));
            let [(rank, size, stream)] = job.run(describe)?[..] else {
                let reason = "Python has one rank in each process: unset SHARDTENSOR_RANKS";
                return Err(Error::invalid("launch", reason));
            };
            let inner = Arc::new(Mutex::new(Some(job)));
            Ok(Self { inner, process: std::process::id(), rank, size, gpu, stream })
        })
    }

    /// Whether no error has ended it. It first waits for a call that was interrupted.
    fn is_running(&self, py: Python<'_>) -> PyResult<bool> {
        self.check_process()?;
        let check =
            |job: &Option<shardtensor::Job>| job.as_ref().is_some_and(|job| job.is_running());
        if let Some(job) = self.inner.try_lock() {
            return Ok(check(&job));
        }
        let inner = self.inner.clone();
        interruptibly(py, move |_| Ok(check(&inner.lock())))
    }

    /// Takes the place of a call that this rank cannot make, so that the others do not wait for it.
    fn refuse(&self, py: Python<'_>, reason: String) -> PyResult<()> {
        self.run(py, (), |_, (), _| Err(Error::invalid("python", reason))).map(|((), ())| ())
    }

    /// Ends the job, and with it the other ranks' waits for this one. It waits so long for them.
    fn finish(&self, py: Python<'_>, seconds: Option<u64>) -> PyResult<()> {
        // An interrupted call may still hold it.
        let job = self.inner.try_lock_for(Duration::from_secs(1)).and_then(|mut job| job.take());
        let Some(job) = job.filter(shardtensor::Job::is_running) else { return Ok(()) };
        let (sender, finished) = channel();
        std::thread::Builder::new().spawn(move || sender.send(job.finish()).is_ok())?;
        let patience = seconds.map_or(Duration::MAX, Duration::from_secs);
        interruptibly(py, move |_| finished.recv_timeout(patience).map_err(Error::other)?)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // A forked process has none of the job's threads to end.
        if self.process != std::process::id() {
            std::mem::forget(self.inner.clone());
        }
    }
}
