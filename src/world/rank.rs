//! One rank of a job, from run to run.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::observe::Observers;
use super::view::World;
use crate::comm::{Communicator, Endpoint, Kind, Locality, Monitor, Settings, Transport, Watchdog};
use crate::error::{Error, Result};

/// As much as a main thread has, where people are used to running their programs.
const STACK: usize = 8 << 20;

/// What a launcher has decided for each rank.
pub(super) struct Options {
    pub settings: Settings,
    pub threads: Option<usize>,
    pub observers: Observers,
}

/// It also gets the rank's place among those of this process.
pub(super) type Program<'a> = &'a (dyn Fn(usize, &World) -> Result<()> + Sync);

/// One run of a job.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    pub options: &'a Options,
    /// None at the start and the end of a lasting job.
    pub program: Option<Program<'a>>,
    pub is_last: bool,
}

/// An error that every rank has returned, and after which the job goes on.
pub(super) type Refusal = Option<Error>;

pub(super) struct Rank {
    comm: Communicator,
    /// The program runs in a pool of the rank's own, so that `par_iter` and candle's matrix products
    /// use the rank's cores, and a rank that waits blocks nobody else's work.
    started: Option<(World, ThreadPool)>,
    /// It must live until every rank's program has ended.
    pub watchdog: Option<Watchdog>,
}

impl Rank {
    pub fn new(transport: Box<dyn Transport>, settings: Settings) -> Self {
        let comm = Communicator::world(Endpoint::new(transport, settings));
        Self { comm, started: None, watchdog: None }
    }

    pub fn is_process(&self) -> bool {
        self.comm.is_of_processes()
    }

    pub fn run(&mut self, place: usize, run: Run) -> Result<Refusal> {
        let comm = self.comm.clone();
        match comm.endpoint().begin_run() {
            Err(error) if error.is_shared() => return Ok(Some(error)),
            begun => begun?,
        }
        let _monitor = Monitor::of(&comm);
        let result = catching(|| self.in_pool(place, run))
            .inspect_err(|error| comm.endpoint().poison(error));
        match (comm.endpoint().end_run(run.is_last), result) {
            // With one rank there is nobody to tell apart, so the error keeps its type.
            (_, Err(error)) if comm.size() == 1 => Err(error),
            (ended, result) => ended.and(result),
        }
    }

    fn in_pool(&mut self, place: usize, run: Run) -> Result<Refusal> {
        let Run { options, program, is_last } = run;
        if self.started.is_none() {
            self.started = Some(self.start(options)?);
        }
        let ((world, pool), comm) = (self.started.as_ref().expect("it has started"), &self.comm);
        pool.install(|| {
            comm.endpoint().claim();
            let sends = || comm.traffic().calls_of(Kind::Send);
            let before = sends();
            let result = program.map_or(Ok(()), |program| {
                options.observers.watch(comm, || catching(|| program(place, world)))
            });
            // Only headers would show a rank that has gone on to its next collective. And a tensor
            // that was sent in vain would be taken for the next run's.
            let may_go_on = !is_last && options.settings.checks && sends() == before;
            let refusal = match result {
                Err(error) if !(may_go_on && error.is_shared()) => return Err(error),
                result => result.err(),
            };
            let end = if is_last { "the end of the job" } else { "the end of a run" };
            comm.finish(end, refusal.as_ref())?;
            Ok(refusal)
        })
    }

    fn start(&mut self, options: &Options) -> Result<(World, ThreadPool)> {
        let fair = Locality::bind(&self.comm, &mut self.watchdog)?;
        let (threads, rank) = (options.threads.unwrap_or(fair), self.comm.rank());
        let pool = ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK);
        let pool = pool.thread_name(move |_| format!("rank {rank}")).build().map_err(no_thread)?;
        Ok((World::new(self.comm.clone(), threads), pool))
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.comm.endpoint().end();
    }
}

pub(super) fn no_thread(error: impl std::fmt::Display) -> Error {
    let advice = "use fewer ranks or threads, or raise `ulimit -u` and `ulimit -v`";
    Error::other(format!("cannot start a thread ({error}): {advice}"))
}

fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(panicked)?
}

fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let message = payload
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(payload.downcast_ref::<&str>().copied());
    Error::other(format!("panicked: {}", message.unwrap_or("no message")))
}
