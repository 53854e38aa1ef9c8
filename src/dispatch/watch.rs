//! Tells which handlers ran.

use std::cell::RefCell;
use std::collections::BTreeSet;

/// Names of ops, each with the name of a handler.
type Used = BTreeSet<(&'static str, &'static str)>;

thread_local! {
    static WATCHED: RefCell<Option<Used>> = const { RefCell::new(None) };
}

/// Runs `f`, and gives the name of each op that it called with that of the handler that ran.
pub fn watch<T>(f: impl FnOnce() -> T) -> (T, BTreeSet<(&'static str, &'static str)>) {
    let outer = WATCHED.replace(Some(Used::new()));
    let (result, used) = (f(), WATCHED.take().unwrap_or_default());
    WATCHED.set(outer.map(|outer| &outer | &used));
    (result, used)
}

pub(super) fn note(op: &'static str, handler: &'static str) {
    WATCHED.with_borrow_mut(|used| used.as_mut().map(|used| used.insert((op, handler))));
}
