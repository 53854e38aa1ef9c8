//! The ranks of a process, which run programs and fail together.

use std::fmt;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::rank::{Options, Program, Rank, Refusal, Run, no_thread};
use super::view::World;
use crate::comm::{Transport, report_fatal, report_waiting};
use crate::error::{Result, ensure};

/// How long the threads of a failed job get to notice.
const GRACE: Duration = Duration::from_secs(5);

/// Ranks whose [`World`]s, and so whose tensors, last from one closure to the next. It is what a
/// server or a notebook keeps, and [`Launcher::start`](crate::Launcher::start) makes it.
///
/// Under MPI every process makes the same calls. Between them the job calls no MPI and catches no
/// signal. Dropping it [finishes](Self::finish) it.
///
/// ```
/// # use shardtensor::{Launcher, Placement::Shard, ShardTensor};
/// let mut job = Launcher::new().ranks(2).embedded().start()?;
/// let x = job.run(|world| ShardTensor::arange(0f32, 4., &world.mesh(), &[Shard(0)]))?;
/// let sums = job.run_each(&x, |_, x| x.sum_all()?.to_scalar::<f32>())?;
/// assert_eq!(sums, [6., 6.]);
/// job.finish()?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
pub struct Job {
    /// Those of this process. None are left once the job has ended.
    ranks: Vec<Rank>,
    options: Options,
    failure: Option<String>,
}

impl Job {
    pub(super) fn new(transports: Vec<Box<dyn Transport>>, options: Options) -> Self {
        let ranks = transports.into_iter().map(|transport| Rank::new(transport, options.settings));
        Self { ranks: ranks.collect(), options, failure: None }
    }

    /// Runs `program` on every rank, and gives one result for each rank of this process.
    ///
    /// If all ranks return the same [`Invalid`](crate::Error::Invalid) or [`File`](crate::Error::File)
    /// error, and [checks](crate::Launcher::checks) are on, the job goes on, unless that run has made
    /// point-to-point sends. Any other error or a
    /// panic ends it, as for [`Launcher::run`](crate::Launcher::run).
    pub fn run<T: Send>(&mut self, program: impl Fn(&World) -> Result<T> + Sync) -> Result<Vec<T>> {
        self.collect(false, &|_, world| program(world))
    }

    /// [`run`](Self::run), with an item for each rank of this process, such as the results of an
    /// earlier run or references to them.
    pub fn run_each<S: Send, T: Send>(
        &mut self,
        items: impl IntoIterator<Item = S>,
        program: impl Fn(&World, S) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.check_running()?;
        let ranks = self.ranks.len();
        let items = Mutex::new(Vec::from_iter(items.into_iter().take(ranks + 1).map(Some)));
        let fits = items.lock().len() == ranks;
        self.collect(false, &|place, world| {
            ensure!(
                fits,
                "run_each",
                "needs one item for each of the {ranks} ranks of this process"
            );
            let item = items.lock()[place].take();
            program(world, item.expect("a rank runs once"))
        })
    }

    /// Whether it can run again: no error has ended it.
    pub fn is_running(&self) -> bool {
        !self.ranks.is_empty()
    }

    /// Ends the job. It is an error if a tensor was sent and never received.
    pub fn finish(mut self) -> Result<()> {
        self.execute(true, None)
    }

    pub(super) fn collect<T: Send>(
        &mut self,
        is_last: bool,
        program: &(dyn Fn(usize, &World) -> Result<T> + Sync),
    ) -> Result<Vec<T>> {
        let results = Mutex::new(Vec::from_iter(self.ranks.iter().map(|_| None)));
        self.execute(
            is_last,
            Some(&|place, world| {
                program(place, world).map(|result| results.lock()[place] = Some(result))
            }),
        )?;
        Ok(results.into_inner().into_iter().flatten().collect())
    }

    fn check_running(&self) -> Result<()> {
        let failure = self.failure.as_deref().unwrap_or_default();
        ensure!(self.is_running(), "run", "the job has failed, so start another: {failure}");
        Ok(())
    }

    pub(super) fn execute(&mut self, is_last: bool, program: Option<Program>) -> Result<()> {
        self.check_running()?;
        let run = Run { options: &self.options, program, is_last };
        let result = match &mut self.ranks[..] {
            [rank] if rank.is_process() => rank.run(0, run),
            ranks => on_threads(ranks, run),
        };
        if is_last || result.is_err() {
            self.failure = result.as_ref().err().map(ToString::to_string);
            self.release();
        }
        result?.map_or(Ok(()), Err)
    }

    /// One rank's abort of NCCL may wait for another's, so each gets a thread.
    fn release(&mut self) {
        thread::scope(|scope| {
            for watchdog in self.ranks.drain(..).filter_map(|mut rank| rank.watchdog.take()) {
                scope.spawn(|| drop(watchdog));
            }
        });
    }
}

fn on_threads(ranks: &mut [Rank], run: Run) -> Result<Refusal> {
    let (sender, finished) = channel();
    thread::scope(|scope| {
        // No rank starts unless all have a thread, or it would wait for the others.
        let mut starts = Vec::new();
        for (place, rank) in ranks.iter_mut().enumerate() {
            let (sender, (start, started)) = (sender.clone(), channel());
            let work = move || started.recv().map(|()| sender.send(rank.run(place, run)).is_ok());
            thread::Builder::new()
                .stack_size(2 << 20)
                .spawn_scoped(scope, work)
                .map_err(no_thread)?;
            starts.push(start);
        }
        starts.into_iter().for_each(|start| start.send(()).expect("the thread waits for it"));
        drop(sender);
        let (mut outcome, mut grace) = (Ok(None), GRACE);
        loop {
            match (finished.recv_timeout(grace), &outcome) {
                (Ok(result), _) => outcome = outcome.and(result),
                // A thread that borrows the caller's stack can be neither killed nor left behind.
                (Err(RecvTimeoutError::Timeout), Err(error)) if run.options.settings.may.exit => {
                    report_fatal(error);
                    std::process::exit(1);
                }
                (Err(RecvTimeoutError::Timeout), Err(error)) => {
                    report_waiting(error);
                    grace = Duration::MAX;
                }
                (Err(RecvTimeoutError::Timeout), Ok(_)) => {}
                (Err(RecvTimeoutError::Disconnected), _) => return outcome,
            }
        }
    })
}

impl Drop for Job {
    fn drop(&mut self) {
        // The other processes do not expect a panicking one to finish, and learn of it when it exits.
        if self.is_running() && !thread::panicking() {
            let _ = self.execute(true, None);
        }
        self.release();
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("ranks", &self.ranks.len())
            .field("failure", &self.failure)
            .finish()
    }
}
