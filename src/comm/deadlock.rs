//! Finds ranks that wait for each other in a circle, by passing a probe along the waits
//! (Chandy, Misra and Haas). A probe that meets no circle shows which rank holds up the rest.

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// One rank's wait for a message from another, or for a lock that another holds.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WaitFor {
    pub rank: usize,
    /// Tells the waits of a rank apart.
    pub number: u64,
    pub call: String,
    pub awaited: usize,
    /// How many messages it has had from the awaited rank.
    pub received: u64,
    /// The token of the lock.
    pub lock: Option<i64>,
}

/// A chain of waits, each for the rank of the next.
#[derive(Serialize, Deserialize)]
pub(crate) struct Probe(Vec<WaitFor>);

impl Probe {
    pub fn new(wait: WaitFor) -> Self {
        Self(vec![wait])
    }

    pub fn origin(&self) -> &WaitFor {
        &self.0[0]
    }

    /// Adds the wait of the rank that got the probe, which has `sent` so many messages to its sender.
    /// Gives nothing if one of them is still on its way, as it may end the sender's wait, or
    /// if the sender waits for a lock that this rank no longer `holds`.
    pub fn extend(
        mut self,
        wait: WaitFor,
        sent: u64,
        holds: impl Fn(i64) -> bool,
    ) -> Result<Option<Self>, Error> {
        if !self.0.last().is_some_and(|last| last.lock.map_or(last.received == sent, holds)) {
            return Ok(None);
        }
        let Some(start) = self.0.iter().position(|earlier| earlier.rank == wait.rank) else {
            self.0.push(wait);
            return Ok(Some(self));
        };
        if self.0[start].number != wait.number {
            return Ok(None);
        }
        let describe = |wait: &WaitFor| {
            format!("rank {} waits for rank {} in {}", wait.rank, wait.awaited, wait.call)
        };
        let circle: Vec<String> = self.0[start..].iter().map(describe).collect();
        Err(Error::Diverged { reason: circle.join(", and ") })
    }
}
