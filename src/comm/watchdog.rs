//! A thread that looks after a rank's backend, since the rank does not wait for its transfers.
//!
//! It fails the job at an error or a timeout, but it never aborts a transfer: a download behind
//! that would then succeed, with garbage. Transfers are aborted when every rank's program has
//! ended. If one is stuck in the driver and cannot end, the process does, if it may.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::backend::{Backend, timed_out};
use super::deadline::{report_waiting, watch};
use super::endpoint::Endpoint;
use super::monitor::exit_for;
use crate::error::Result;

const ROUND: Duration = Duration::from_millis(10);

/// While a receiver may be waiting for an answer.
const SERVING: Duration = Duration::from_micros(200);

/// How long a failed job may leave a transfer hanging. Less than its threads get to end, so that
/// the error is printed once.
const GRACE: Duration = Duration::from_secs(4);

/// Dropping it aborts the backend.
pub(crate) struct Watchdog {
    endpoint: Arc<Endpoint>,
    dismissed: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    #[cfg_attr(not(feature = "nccl"), expect(dead_code))]
    pub(super) fn start(endpoint: Arc<Endpoint>) -> Result<Self> {
        let dismissed = Arc::<AtomicBool>::default();
        let (watched, stop) = (endpoint.clone(), dismissed.clone());
        let thread =
            thread::Builder::new().name("watchdog".into()).spawn(move || run(&watched, &stop))?;
        endpoint.state.lock().watchdog = Some(thread.thread().clone());
        Ok(Self { endpoint, dismissed, thread: Some(thread) })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.dismissed.store(true, Ordering::Relaxed);
        self.thread.iter().for_each(|thread| thread.thread().unpark());
        watch("the abort of NCCL", self.endpoint.settings.for_setup(), || {
            drop(self.thread.take().map(JoinHandle::join));
            self.endpoint.backend().into_iter().for_each(Backend::abort);
        });
    }
}

fn run(endpoint: &Endpoint, dismissed: &AtomicBool) {
    let backend = endpoint.backend().expect("only a backend has a watchdog");
    let (timeout, mut failed_at, reported) = (endpoint.settings.timeout, None, Once::new());
    while !dismissed.load(Ordering::Relaxed) {
        // A peer that fails says why, and its word is better than that of a broken connection.
        endpoint.if_idle(|context| context.progress());
        // The driver may hold this thread up too, behind a rank that waits for a stuck transfer.
        let oldest = watch("a call of CUDA", endpoint.settings.for_setup(), || backend.inspect());
        match &oldest {
            Err(error) => endpoint.health.announce(&*endpoint.transport, error, false),
            Ok(Some((call, waited))) if *waited >= timeout => {
                endpoint.health.announce(&*endpoint.transport, &timed_out(call, timeout), true);
            }
            Ok(_) => {}
        }
        if let Err(failure) = endpoint.health.check()
            && failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE
            && !matches!(oldest, Ok(None))
        {
            if endpoint.settings.may.exit {
                exit_for(failure);
            }
            reported.call_once(|| report_waiting(failure));
        }
        thread::park_timeout(if backend.has_offers() { SERVING } else { ROUND });
    }
}
