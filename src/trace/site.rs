//! The line of the user's program that this thread is running.

use std::cell::Cell;
use std::fmt;
use std::panic::Location;

/// The start of the path of every file in this library.
const LIBRARY: &str = file!().split_at(file!().len() - "trace/site.rs".len()).0;

thread_local! {
    static CURRENT: Cell<Option<Site>> = const { Cell::new(None) };
}

/// The last call into the library that came with its caller, by `#[track_caller]`.
#[derive(Clone, Copy)]
pub(crate) struct Site {
    location: &'static Location<'static>,
    returned: bool,
}

impl Site {
    pub fn current() -> Option<Self> {
        CURRENT.get()
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let relation = if self.returned { "after" } else { "at" };
        write!(f, "{relation} {}:{}", self.location.file(), self.location.line())
    }
}

/// While it lives, the thread is at its maker's caller, if that is the user's code.
pub(super) struct Visit {
    outer: Option<Site>,
}

impl Visit {
    #[track_caller]
    pub fn begin() -> Self {
        let (outer, location) = (CURRENT.get(), Location::caller());
        if !location.file().starts_with(LIBRARY) {
            CURRENT.set(Some(Site { location, returned: false }));
        }
        Self { outer }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let last = || CURRENT.get().map(|site| Site { returned: true, ..site });
        CURRENT.set(self.outer.filter(|outer| !outer.returned).or_else(last));
    }
}
