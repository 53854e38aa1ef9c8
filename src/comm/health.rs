//! What a rank knows of its job's failure, and how it tells the others.

use std::sync::OnceLock;

use parking_lot::Mutex;

use super::journal::Journal;
use super::message::{Failure, Message};
use super::scope::Scope;
use super::transport::Transport;
use crate::error::{Error, Result};

/// Any thread may use it, also while the rank waits.
#[derive(Default)]
pub(super) struct Health {
    failure: OnceLock<Failure>,
    pub journal: Mutex<Journal>,
}

impl Health {
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.get()
    }

    /// Fails if the job has.
    pub fn check(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |failure| Err(failure.clone().into()))
    }

    /// Only the first counts.
    pub fn fail(&self, failure: Failure) {
        self.failure.get_or_init(|| failure);
    }

    /// Makes an error the job's failure, unless that has one, and tells the other ranks.
    pub fn announce(&self, transport: &dyn Transport, error: &Error, timed_out: bool) {
        if self.failure().is_some() {
            return;
        }
        let names_no_op = matches!(
            error,
            Error::Candle(_) | Error::Io(_) | Error::Other(_) | Error::Transport { .. }
        );
        let reason = match (Scope::current(), self.journal.lock().last()) {
            (Some((op, _)), _) if names_no_op => format!("{op}: {error}"),
            (None, Some(last)) if names_no_op && last.site.is_some() => {
                format!("{error}; its last communication was {last}")
            }
            _ => error.to_string(),
        };
        let failure = Failure { rank: transport.rank(), reason, timed_out };
        tell(transport, &failure);
        self.fail(failure);
    }

    /// Prints the journal once, if any rank has timed out.
    pub fn report_timeout(&self, rank: usize) {
        if self.failure().is_some_and(|failure| failure.timed_out) {
            self.journal.lock().print_once(rank);
        }
    }
}

pub(super) fn tell(transport: &dyn Transport, failure: &Failure) {
    for to in (0..transport.size()).filter(|&to| to != transport.rank()) {
        // A rank that cannot be told finds out by its timeout.
        let _ = transport.send(to, Message::Poison(failure.clone()), vec![]);
    }
}
