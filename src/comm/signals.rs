//! Holds back Ctrl-C and `SIGTERM` during a job, for the moment that it takes to tidy up.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering};

const SIGNALS: [(c_int, &str); 2] = [(libc::SIGINT, "Ctrl-C"), (libc::SIGTERM, "SIGTERM")];

static CAUGHT: AtomicI32 = AtomicI32::new(0);

extern "C" fn note(signal: c_int) {
    // A handler that the program installed later may call the one that it replaced.
    if handler(signal) == ours() {
        CAUGHT.store(signal, Ordering::Relaxed);
        end_process_soon();
    }
}

fn ours() -> libc::sighandler_t {
    note as extern "C" fn(c_int) as libc::sighandler_t
}

fn handler(signal: c_int) -> libc::sighandler_t {
    action(signal).sa_sigaction
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: a zeroed action is valid, and with no new one the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action
    }
}

fn replace(old: libc::sighandler_t, new: libc::sighandler_t) {
    for (signal, _) in SIGNALS.into_iter().filter(|&(signal, _)| handler(signal) == old) {
        // SAFETY: `new` is the default or `note`, which does only what a handler may.
        unsafe { libc::signal(signal, new) };
    }
}

/// Catches the signals that the program neither handles nor ignores.
pub(super) fn hold() {
    replace(libc::SIG_DFL, ours());
}

pub(super) fn release() {
    replace(ours(), libc::SIG_DFL);
}

/// What some signals do. Dropping it puts that back, whatever a foreign library has installed since.
pub(super) struct Actions(Vec<(c_int, libc::sigaction)>);

impl Actions {
    pub fn save(signals: impl IntoIterator<Item = c_int>) -> Self {
        Self(signals.into_iter().map(|signal| (signal, action(signal))).collect())
    }

    fn restore(&self) {
        for (signal, action) in &self.0 {
            // SAFETY: the action is the one that was in place.
            unsafe { libc::sigaction(*signal, action, std::ptr::null_mut()) };
        }
    }
}

impl Drop for Actions {
    fn drop(&mut self) {
        self.restore();
    }
}

/// Runs a call of METIS on another thread, and keeps taking `SIGTERM` back from it. Its handler
/// jumps to a place that only its own thread knows, and so would crash any other.
#[cfg(feature = "metis")]
pub(crate) fn keeping_sigterm<T: Send>(call: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    use std::thread;

    // It catches `SIGABRT` for its own errors, and loses the flags of the handler that was there.
    let (sigterm, _sigabrt) = (Actions::save([libc::SIGTERM]), Actions::save([libc::SIGABRT]));
    thread::scope(|scope| {
        let running = thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, call)?;
        while !running.is_finished() {
            sigterm.restore();
            thread::sleep(std::time::Duration::from_micros(100));
        }
        Ok(running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// The name of the signal that was caught.
pub(super) fn caught() -> Option<&'static str> {
    let caught = CAUGHT.load(Ordering::Relaxed);
    SIGNALS.into_iter().find(|&(signal, _)| signal == caught).map(|(_, name)| name)
}

/// Bounds the tidying up, which a full pipe or a dead file server could block for good.
pub(super) fn end_process_soon() {
    // SAFETY: takes no pointer, and a handler may call it.
    unsafe { libc::alarm(5) };
}

/// Ends the process as the caught signal would have, or else with status 1. Exit handlers do not
/// run, as they would enter MPI again.
pub(super) fn end_process() -> ! {
    release();
    // SAFETY: neither call takes a pointer. Raising 0 does nothing.
    unsafe {
        libc::raise(CAUGHT.load(Ordering::Relaxed));
        libc::_exit(1)
    }
}
