//! What identifies a collective.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::scope::Scope;
use crate::error::{Error, Result};
use crate::trace::Site;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Header {
    /// The kind, dtype, shape and root, and the op that needs them, as people read them.
    pub call: String,
    pub group: u64,
    pub sequence: u64,
    pub lineage: u64,
    /// The line of the program. Ranks may reach one collective from different lines.
    site: Option<String>,
}

impl Header {
    /// The header of a group's collective, on behalf of the current op.
    pub(super) fn new(call: fmt::Arguments, group: u64, sequence: u64) -> Self {
        let (call, lineage) = match Scope::current() {
            Some((op, lineage)) => (format!("{op} ({call})"), lineage),
            None => (call.to_string(), 0),
        };
        let site = Site::current().map(|site| site.to_string());
        Self { call, group, sequence, lineage, site }
    }

    pub(super) fn compare(&self, me: usize, theirs: &Self, them: usize) -> Result<()> {
        let call = &self.call;
        let numbers = |header: &Self| [header.group, header.sequence, header.lineage];
        let reason = if *call == theirs.call && numbers(self) == numbers(theirs) {
            return Ok(());
        } else if *call != theirs.call {
            format!("rank {me} is at {call}, but rank {them} is at {}", theirs.call)
        } else if self.group != theirs.group {
            format!("ranks {me} and {them} are at {call}, but in different groups")
        } else if self.sequence != theirs.sequence {
            let (mine, theirs) = (self.sequence, theirs.sequence);
            format!("{call} is collective {mine} on rank {me}, but {theirs} on rank {them}")
        } else {
            format!(
                "ranks {me} and {them} are at {call} with different tensors: they ran different ops, \
                 or in another order, or were given replicated data that differs"
            )
        };
        let lines = [(me, self), (them, theirs)].map(|(rank, header)| {
            header.site.as_ref().map_or(String::new(), |site| format!("; rank {rank} is {site}"))
        });
        Err(Error::Diverged { reason: reason + &lines.concat() })
    }
}
