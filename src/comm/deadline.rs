//! The blocking calls in progress, which cannot be interrupted, and their time limits.

use std::fmt::Display;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use super::settings::Settings;
use super::stopwatch::Stopwatch;
use crate::error::say;

static CALLS: Mutex<Vec<Blocking>> = Mutex::new(Vec::new());

struct Blocking {
    thread: ThreadId,
    what: &'static str,
    /// Gone once the call has been found overdue.
    waited: Option<Stopwatch>,
    settings: Settings,
}

/// Runs a call under the eyes of the monitor, if the job has one.
pub(super) fn watch<T>(what: &'static str, settings: Settings, call: impl FnOnce() -> T) -> T {
    if !settings.may.monitor {
        return call();
    }
    let thread = thread::current().id();
    CALLS.lock().push(Blocking { thread, what, waited: Some(Stopwatch::start()), settings });
    let result = call();
    let mut calls = CALLS.lock();
    let own = calls.iter().rposition(|call| call.thread == thread);
    calls.remove(own.expect("only this thread removes its calls"));
    result
}

/// A call that has just passed its timeout.
pub(super) fn overdue() -> Option<(&'static str, Settings)> {
    CALLS.lock().iter_mut().find_map(|call| {
        call.waited.take_if(|waited| waited.elapsed() > call.settings.timeout)?;
        Some((call.what, call.settings))
    })
}

/// What a job says where it would end its process, but may not.
pub(crate) fn report_waiting(error: impl Display) {
    say!("warning: {error}; the job may not exit, and so waits for the ranks that are stuck");
}
