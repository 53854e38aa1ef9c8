//! A thread that acts for ranks that cannot: those stuck in MPI, stalled in the program's own code,
//! or stopped by a signal.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::communicator::Communicator;
use super::deadline::{overdue, report_waiting};
use super::endpoint::Endpoint;
use super::settings::Settings;
use super::signals;
use super::temp_file::{remove_all, report_fatal};

const ROUND: Duration = Duration::from_millis(50);

/// A launcher kills all processes when the first ends, so each gives the others time to speak.
const DEFERENCE: Duration = Duration::from_millis(300);

/// The ranks that are running in this process.
static RANKS: Mutex<Vec<Arc<Endpoint>>> = Mutex::new(Vec::new());

/// While it lives, the monitor looks after a rank.
pub(crate) struct Monitor(Arc<Endpoint>);

impl Monitor {
    /// Starts the thread, once for the process. It comes before anything that is watched.
    pub fn start() -> io::Result<()> {
        static STARTED: Mutex<bool> = Mutex::new(false);
        let mut started = STARTED.lock();
        if !*started {
            thread::Builder::new().name("monitor".into()).stack_size(1 << 20).spawn(run)?;
        }
        *started = true;
        Ok(())
    }

    /// Gives none if the rank's job has no monitor.
    pub fn of(world: &Communicator) -> Option<Self> {
        world.endpoint.settings.may.monitor.then(|| {
            update(|ranks| ranks.push(world.endpoint.clone()));
            Self(world.endpoint.clone())
        })
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        update(|ranks| ranks.retain(|rank| !Arc::ptr_eq(rank, &self.0)));
    }
}

/// Signals are caught for as long as any rank wants that.
fn update(change: impl FnOnce(&mut Vec<Arc<Endpoint>>)) {
    let mut ranks = RANKS.lock();
    change(&mut ranks);
    match ranks.iter().any(|rank| rank.settings.may.catch_signals) {
        true => signals::hold(),
        false => signals::release(),
    }
}

/// Ends the process for a failed job, one of whose ranks cannot be told.
pub(super) fn exit_for(failure: impl Display) -> ! {
    signals::end_process_soon();
    let ranks = RANKS.lock();
    report_fatal(failure);
    exit(&ranks)
}

fn run() {
    loop {
        thread::sleep(ROUND);
        let ranks = RANKS.lock();
        if let Some(signal) = signals::caught() {
            stop(&ranks, signal);
        }
        if let Some((what, settings)) = overdue() {
            time_out(&ranks, what, settings);
        }
        for rank in ranks.iter() {
            rank.if_idle(|context| {
                context.poll().inspect_err(|_| rank.health.report_timeout(rank.transport.rank()))
            });
        }
    }
}

fn stop(ranks: &[Arc<Endpoint>], signal: &str) -> ! {
    // After a failure the signal is the launcher's, and the cause has been told.
    let first = ranks.iter().find(|rank| rank.transport.rank() == 0 && rank.health.check().is_ok());
    if let Some(first) = first {
        let whereabouts = first.health.journal.lock().whereabouts();
        report_fatal(format_args!("rank 0: stopped by {signal} {whereabouts}"));
    }
    exit(ranks)
}

/// If the process may end, the launcher then ends the rest.
fn time_out(ranks: &[Arc<Endpoint>], what: &str, settings: Settings) {
    if settings.may.exit {
        signals::end_process_soon();
    }
    let (mut who, mut whereabouts) = (String::new(), String::new());
    if let Some(stuck) = under_mpi(ranks) {
        let (rank, mut journal) = (stuck.transport.rank(), stuck.health.journal.lock());
        journal.print_once(rank);
        (who, whereabouts) = (format!("rank {rank}: "), format!(", {}", journal.whereabouts()));
    }
    let seconds = settings.timeout.as_secs_f64();
    let error = format!(
        "{who}timed out after {seconds} s in {what}{whereabouts} (SHARDTENSOR_TIMEOUT sets the limit)"
    );
    if !settings.may.exit {
        return report_waiting(error);
    }
    report_fatal(error);
    exit(ranks)
}

fn exit(ranks: &[Arc<Endpoint>]) -> ! {
    let _removed = remove_all();
    if let Some(rank) = under_mpi(ranks) {
        thread::sleep(DEFERENCE);
        rank.transport.abort();
    }
    signals::end_process()
}

fn under_mpi(ranks: &[Arc<Endpoint>]) -> Option<&Arc<Endpoint>> {
    ranks.iter().find(|rank| rank.transport.name() == "mpi")
}
