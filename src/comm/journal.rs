//! A rank's last few communications, for messages about a job that hangs or is stopped.

use std::collections::VecDeque;
use std::fmt;

use super::scope::Scope;
use crate::error::say;
use crate::trace::Site;

const KEPT: usize = 6;

#[derive(Default)]
pub(super) struct Journal {
    recent: VecDeque<Entry>,
    calls: u64,
    /// Whether the last call is still running.
    open: bool,
    /// The rank that it waits for.
    pub awaited: Option<usize>,
    printed: bool,
}

pub(super) struct Entry {
    op: Option<&'static str>,
    call: &'static str,
    pub site: Option<Site>,
}

impl Journal {
    pub fn begin(&mut self, call: &'static str) {
        if self.recent.len() == KEPT {
            self.recent.pop_front();
        }
        let op = Scope::current().map(|(op, _)| op).filter(|&op| op != call);
        self.recent.push_back(Entry { op, call, site: Site::current() });
        self.calls += 1;
        self.open = true;
    }

    pub fn end(&mut self) {
        (self.open, self.awaited) = (false, None);
    }

    pub fn last(&self) -> Option<&Entry> {
        self.recent.back()
    }

    /// Where the rank is, as the end of a sentence.
    pub fn whereabouts(&self) -> String {
        match (self.last(), self.open, self.awaited) {
            (None, ..) => "before it communicated".into(),
            (Some(last), false, _) => format!("after {last}"),
            (Some(last), true, None) => format!("in {last}"),
            (Some(last), true, Some(rank)) => format!("in {last}, waiting for rank {rank}"),
        }
    }

    /// Prints the journal the first time.
    pub fn print_once(&mut self, rank: usize) {
        if !std::mem::replace(&mut self.printed, true) {
            let mut text = format!("the last communications of rank {rank}:");
            for (entry, number) in
                self.recent.iter().zip(self.calls + 1 - self.recent.len() as u64..)
            {
                text += &format!("\n  {number:>6}  {entry}");
            }
            say!("{text}");
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.op {
            Some(op) => write!(f, "{op} ({})", self.call)?,
            None => write!(f, "{}", self.call)?,
        }
        self.site.map_or(Ok(()), |site| write!(f, " {site}"))
    }
}
