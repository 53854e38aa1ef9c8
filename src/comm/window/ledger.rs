//! What a rank remembers of its windows, whatever becomes of the program's handles to them.

use std::sync::Arc;

use super::memory::Memory;

#[derive(Default)]
pub(crate) struct Ledger {
    /// In the order of publishing.
    pub(super) open: Vec<Open>,
    pub(super) locks: Vec<Held>,
    /// How many locks the rank has asked for.
    pub(super) claims: u32,
}

/// A window that has not been freed.
pub(super) struct Open {
    pub id: u64,
    pub group: u64,
    pub tag: Option<u32>,
    /// Shared with the `Window` until that is dropped.
    pub memory: Arc<dyn Memory>,
}

/// A lock that a guard holds.
pub(super) struct Held {
    pub window: u64,
    pub buffer: usize,
    pub token: i64,
}

impl Ledger {
    /// Whether this rank still holds the lock that it took with this token.
    pub fn holds(&self, token: i64) -> bool {
        self.locks.iter().any(|lock| lock.token == token)
    }

    pub(super) fn has_locked(&self, window: u64, buffer: usize) -> bool {
        self.locks.iter().any(|lock| (lock.window, lock.buffer) == (window, buffer))
    }
}
