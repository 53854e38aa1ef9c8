//! Before a collective moves data, its ranks check that they make the same call.
//!
//! Headers go up a tree, where each rank compares its children's with its own, and the all-clear
//! comes back down. Small notes can ride along, which every rank then gets.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::endpoint::Line;
use super::letter::Letter;
use super::scope::Scope;
use super::traffic::Kind;
use super::transport::Group;
use crate::error::{Error, Result};
use crate::trace::Site;

/// Children of each rank. Small groups agree in two hops, and 4,000 ranks in six.
const FAN: usize = 16;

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
    /// The header of a group's next collective.
    pub(super) fn next(line: &mut Line, group: &Group, call: fmt::Arguments) -> Self {
        let (call, lineage) = match Scope::current() {
            Some((op, lineage)) => (format!("{op} ({call})"), lineage),
            None => (call.to_string(), 0),
        };
        let site = Site::current().map(|site| site.to_string());
        Self { call, group: group.id, sequence: line.next_sequence(group.id), lineage, site }
    }

    /// Returns once every rank of the group has come with the same header. If each brings a note,
    /// it gives them all, in rank order.
    pub(super) fn agree(
        &self,
        line: &mut Line,
        group: &Group,
        note: Option<Vec<u8>>,
    ) -> Result<Vec<Vec<u8>>> {
        let bytes = self.call.len() + 3 * size_of::<u64>() + note.as_ref().map_or(0, Vec::len);
        line.traffic().count(Kind::Header, bytes);
        let (parent, children) = family(group.me, group.ranks.len());
        let mut notes = Vec::from_iter(note);
        for child in children.iter().map(|&child| group.ranks[child]) {
            let mail =
                line.wait(&self.call, child, |letter| matches!(letter, Letter::Header(..)))?;
            if let Letter::Header(theirs, more) = mail.letter {
                self.compare(group.ranks[group.me], &theirs, child)?;
                notes.extend(more);
            }
        }
        if let Some(parent) = parent.map(|parent| group.ranks[parent]) {
            line.post(parent, Letter::Header(self.clone(), std::mem::take(&mut notes)), vec![])?;
            let mail =
                line.wait(&self.call, parent, |letter| matches!(letter, Letter::Agreed(_)))?;
            if let Letter::Agreed(all) = mail.letter {
                notes = all;
            }
        }
        for &child in children.iter().rev() {
            line.post(group.ranks[child], Letter::Agreed(notes.clone()), vec![])?;
        }
        Ok(notes)
    }

    fn compare(&self, me: usize, theirs: &Self, them: usize) -> Result<()> {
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

/// The parent and children of a rank, in a tree whose subtrees are runs of consecutive ranks.
fn family(me: usize, size: usize) -> (Option<usize>, Vec<usize>) {
    let mut children = Vec::new();
    let mut stride = 1;
    while stride < size {
        let above = me % (stride * FAN);
        if above != 0 {
            return (Some(me - above), children);
        }
        children.extend((me + stride..size.min(me + stride * FAN)).step_by(stride));
        stride *= FAN;
    }
    (None, children)
}
