//! The table of what each op cost.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

/// What one rank spent on each op. It prints as a table.
#[derive(Clone, Debug, Default)]
pub struct Profile(Vec<Row>);

/// What one rank spent in one handler. Ops that the handler called have their own rows, so nothing
/// counts twice.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// The name of the op.
    pub op: &'static str,
    /// The handler's name, or `gradient` for the op's part in backward. Calls that bypass the
    /// registry, such as `redistribute` and collectives, have none.
    pub handler: Option<&'static str>,
    /// How often it ran.
    pub calls: u64,
    /// The payload that it sent.
    pub bytes: u64,
    /// Its time on the host.
    pub time: Duration,
    /// The part of that time spent sending, receiving and waiting for other ranks.
    pub communicating: Duration,
}

impl Profile {
    /// The rows, from the longest time down.
    pub fn rows(&self) -> &[Row] {
        &self.0
    }

    pub(super) fn add(&mut self, more: &Row) {
        let same = |row: &&mut Row| (row.op, row.handler) == (more.op, more.handler);
        let Some(row) = self.0.iter_mut().find(same) else { return self.0.push(more.clone()) };
        row.calls += more.calls;
        row.bytes += more.bytes;
        row.time += more.time;
        row.communicating += more.communicating;
    }

    pub(super) fn sorted(mut self) -> Self {
        self.0.sort_by_key(|row| Reverse(row.time));
        self
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.0.iter().map(|row| row.op.len()).fold(2, usize::max);
        write!(
            f,
            "{:width$}  handler         calls     bytes sent    seconds  communicating",
            "op"
        )?;
        for Row { op, handler, calls, bytes, time, communicating } in &self.0 {
            let handler = handler.unwrap_or("-");
            let [time, part] = [time, communicating].map(Duration::as_secs_f64);
            write!(f, "\n{op:width$}  {handler:12} {calls:8} {bytes:14} {time:10.4} {part:14.4}")?;
        }
        Ok(())
    }
}
