//! One call's sends and waits.

use std::collections::HashMap;
use std::fmt;
use std::thread::{Thread, ThreadId};
use std::time::{Duration, Instant};

use candle_core::Tensor;
use parking_lot::MutexGuard;

use super::backend::{Backend, timed_out};
use super::deadlock::{Probe, WaitFor};
use super::header::Header;
use super::health::Health;
use super::inbox::Inbox;
use super::message::{Channel, Envelope, Message};
use super::messenger::Messenger;
use super::settings::Settings;
use super::stopwatch::{Stopwatch, TICK};
use super::traffic::{Kind, Traffic};
use super::transport::{Group, Transport, pause};
use super::window::Ledger;
use crate::error::{Error, Result};
use crate::local::copy::to_host;

/// How long a rank waits before it first probes for a deadlock. The pause then doubles.
const FIRST_PROBE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// How soon a waiting rank learns of a failure that its own watchdog has found.
const WATCHFUL: Duration = Duration::from_millis(20);

/// The right to communicate, held for one call.
pub(super) struct Context<'a> {
    pub transport: &'a dyn Transport,
    pub backend: Option<&'a dyn Backend>,
    pub health: &'a Health,
    pub settings: Settings,
    /// Whether a wait goes on for as long as the process that it waits for answers its probes.
    pub is_patient: bool,
    pub state: MutexGuard<'a, State>,
}

/// What lasts from call to call.
#[derive(Default)]
pub(super) struct State {
    /// The one thread that may communicate, during a run of the job.
    pub owner: Option<ThreadId>,
    pub has_ended: bool,
    pub watchdog: Option<Thread>,
    pub inbox: Inbox,
    pub traffic: Traffic,
    ledger: Ledger,
    /// Whether a wait of this rank has run out of time.
    timed_out: bool,
    holds_requests: bool,
    /// How many collectives each group has begun.
    sequences: HashMap<u64, u64>,
    waits: u64,
}

/// A wait in progress.
pub(super) struct Wait<'a> {
    call: &'a str,
    waited: Stopwatch,
    /// The reading from which the timeout counts.
    since: Duration,
    next_probe: Duration,
    /// The rank on which, by the probes, it hangs in the end.
    culprit: Option<usize>,
}

impl Wait<'_> {
    pub fn waited(&mut self) -> Duration {
        self.waited.elapsed()
    }
}

impl Messenger for Context<'_> {
    fn rank(&self) -> usize {
        self.transport.rank()
    }

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn count(&mut self, kind: Kind, bytes: usize) {
        self.state.traffic.count(kind, bytes);
    }

    fn send(&mut self, to: usize, message: Message, tensors: Vec<Tensor>) -> Result<()> {
        self.state.inbox.peer(to).sent += 1;
        self.transport.send(to, message, tensors.iter().map(to_host).collect::<Result<_>>()?)
    }

    fn recv(
        &mut self,
        call: &str,
        from: usize,
        wanted: &dyn Fn(&Message) -> bool,
    ) -> Result<Envelope> {
        let mut wait = self.begin_wait(call);
        loop {
            if let Some(envelope) = self.state.inbox.take(from, wanted) {
                return Ok(envelope);
            }
            self.listen(&mut wait, from, None, Duration::MAX)?;
        }
    }

    fn wait_until(&mut self, call: &str, done: &dyn Fn() -> bool) -> Result<()> {
        let (start, mut waited) = (Instant::now(), Stopwatch::start());
        let limit = self.settings.for_setup().timeout;
        while !done() {
            self.progress()?;
            if waited.elapsed() >= limit {
                self.state.timed_out = true;
                return Err(timed_out(call, limit));
            }
            pause(start);
        }
        Ok(())
    }

    fn hold_requests(&mut self, holds: bool) -> Result<()> {
        self.state.holds_requests = holds;
        self.serve()
    }
}

impl Context<'_> {
    pub fn ledger(&mut self) -> &mut Ledger {
        &mut self.state.ledger
    }

    /// The number of a group's next collective.
    pub fn next_sequence(&mut self, group: u64) -> u64 {
        let sequence = self.state.sequences.entry(group).or_default();
        *sequence += 1;
        *sequence
    }

    /// The header of a group's next collective.
    pub fn header(&mut self, group: &Group, call: fmt::Arguments) -> Header {
        Header::new(call, group.id, self.next_sequence(group.id))
    }

    /// Sends a tensor without waiting for the receiver: by the backend if there is one.
    pub fn send_tensor(&mut self, to: usize, channel: Channel, tensor: Tensor) -> Result<()> {
        let Some(backend) = self.backend.filter(|_| tensor.elem_count() > 0) else {
            return self.send(to, Message::Tensors(channel), vec![tensor]);
        };
        backend.offer(self, to, channel, tensor)?;
        self.state.watchdog.iter().for_each(Thread::unpark);
        Ok(())
    }

    pub fn begin_wait<'a>(&mut self, call: &'a str) -> Wait<'a> {
        self.state.waits += 1;
        let next_probe = FIRST_PROBE.min(self.settings.timeout / 2);
        Wait { call, waited: Stopwatch::start(), since: Duration::ZERO, next_probe, culprit: None }
    }

    /// One round of a wait for a rank, or for the `lock` that it holds: probes if it is time to,
    /// and handles the next message if one comes within `patience`.
    pub fn listen(
        &mut self,
        wait: &mut Wait,
        from: usize,
        lock: Option<i64>,
        patience: Duration,
    ) -> Result<()> {
        let (call, waited, timeout) = (wait.call, wait.waited(), self.settings.timeout);
        self.health.check()?;
        self.health.journal.lock().awaited = Some(wait.culprit.unwrap_or(from));
        if waited - wait.since >= timeout {
            self.state.timed_out = true;
            let (op, seconds) = (call.to_owned(), timeout.as_secs_f64());
            return Err(Error::Timeout { op, rank: wait.culprit.unwrap_or(from), seconds });
        }
        if waited >= wait.next_probe {
            wait.next_probe = waited + waited.min(LONGEST_PAUSE).min(timeout / 8);
            let probe = Probe::new(self.wait_for(call, from, lock));
            self.transport.send(from, Message::Probe(probe), vec![])?;
        }
        let longest = if self.backend.is_some() { WATCHFUL } else { TICK };
        let patience = patience.min(wait.next_probe - waited).min(longest);
        let Some(envelope) = self.transport.recv(patience)? else { return Ok(()) };
        match envelope.message {
            Message::Probe(probe) => {
                let (mine, sent) =
                    (self.wait_for(call, from, lock), self.state.inbox.peer(envelope.from).sent);
                if let Some(probe) =
                    probe.extend(mine, sent, |token| self.state.ledger.holds(token))?
                {
                    self.blame(&probe, from)?;
                    self.transport.send(from, Message::Probe(probe), vec![])?;
                }
            }
            Message::Blame { wait: number, rank } if number == self.state.waits => {
                wait.culprit = Some(rank);
                if self.is_patient {
                    wait.since = waited;
                }
            }
            _ => self.handle(envelope)?,
        }
        self.serve()
    }

    /// Handles the messages that have arrived, and serves their requests.
    pub fn progress(&mut self) -> Result<()> {
        self.poll()?;
        self.serve()
    }

    /// Handles the messages that have arrived, and fails if the job has.
    pub fn poll(&mut self) -> Result<()> {
        self.health.check()?;
        while let Some(envelope) = self.transport.recv(Duration::ZERO)? {
            self.handle(envelope)?;
        }
        Ok(())
    }

    pub fn handle(&mut self, envelope: Envelope) -> Result<()> {
        match envelope.message {
            Message::Poison(failure) => {
                self.health.fail(failure);
                return self.health.check();
            }
            // This rank waits for nobody, and so is the one that holds up the rest.
            Message::Probe(probe) if self.state.owner.is_some() => {
                self.blame(&probe, self.rank())?
            }
            // They concern a wait that is over.
            Message::Probe(_) | Message::Blame { .. } => {}
            _ => self.state.inbox.push(envelope),
        }
        Ok(())
    }

    pub fn poison(&self, error: &Error) {
        if self.state.owner.is_some() {
            self.health.announce(self.transport, error, self.state.timed_out);
        }
    }

    fn wait_for(&mut self, call: &str, awaited: usize, lock: Option<i64>) -> WaitFor {
        WaitFor {
            rank: self.rank(),
            number: self.state.waits,
            call: call.to_owned(),
            awaited,
            received: self.state.inbox.peer(awaited).received,
            lock,
        }
    }

    /// Tells the rank that began a probe which rank its wait hangs on.
    fn blame(&self, probe: &Probe, rank: usize) -> Result<()> {
        let origin = probe.origin();
        self.transport.send(origin.rank, Message::Blame { wait: origin.number, rank }, vec![])
    }

    /// Comes before the next probe is looked at, which would take a rank that waits for its answer
    /// to be stuck.
    fn serve(&mut self) -> Result<()> {
        let Some(backend) = self.backend else { return Ok(()) };
        while !self.state.holds_requests
            && let Some((to, request)) = self.state.inbox.requests.pop_front()
        {
            backend.serve(self, to, request)?;
        }
        Ok(())
    }
}
