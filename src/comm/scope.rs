//! The op on whose behalf this thread communicates.

use std::cell::Cell;

use crate::fingerprint::fingerprint;
use crate::trace::Span;

thread_local! {
    static CURRENT: Cell<Option<(&'static str, u64)>> = const { Cell::new(None) };
}

/// While it lives, headers carry an op's name and the lineage of its inputs.
pub(crate) struct Scope {
    outer: Option<(&'static str, u64)>,
    _span: Span,
}

impl Scope {
    #[track_caller]
    pub fn enter(op: &'static str, lineage: u64) -> Self {
        Self::of_handler(op, None, lineage)
    }

    #[track_caller]
    pub fn of_handler(op: &'static str, handler: Option<&'static str>, lineage: u64) -> Self {
        let outer = CURRENT.get();
        // Messages name the outermost op, which is the one that the user called.
        let nested = outer.map(|(op, outer)| (op, fingerprint((outer, lineage))));
        CURRENT.set(nested.or(Some((op, lineage))));
        Self { outer, _span: Span::op(op, handler) }
    }

    pub fn current() -> Option<(&'static str, u64)> {
        CURRENT.get()
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        CURRENT.set(self.outer);
    }
}
