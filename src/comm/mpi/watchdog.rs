//! Bounds blocking MPI calls, which cannot be interrupted, by ending the process.

use std::sync::Once;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The blocking call in progress: what it is, its start and its limit.
static WATCHED: Mutex<Option<(&'static str, Instant, Duration)>> = Mutex::new(None);

/// Runs `call`, and ends the process if it takes longer than `timeout`. The launcher ends the rest.
pub(super) fn watch<T>(what: &'static str, timeout: Duration, call: impl FnOnce() -> T) -> T {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| drop(std::thread::spawn(patrol)));
    let outer = WATCHED.lock().replace((what, Instant::now(), timeout));
    let result = call();
    *WATCHED.lock() = outer;
    result
}

fn patrol() {
    loop {
        std::thread::sleep(Duration::from_millis(250));
        if let Some((what, start, timeout)) = *WATCHED.lock()
            && start.elapsed() > timeout
        {
            let seconds = timeout.as_secs_f64();
            eprintln!(
                "error: timed out after {seconds} s in {what} (SHARDTENSOR_TIMEOUT sets the limit)"
            );
            // SAFETY: ends the process without exit handlers, which would enter MPI again.
            unsafe { libc::_exit(1) };
        }
    }
}
