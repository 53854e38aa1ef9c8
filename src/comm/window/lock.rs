//! A buffer's lock and its counts, from atomic additions to its control words.
//!
//! Every transfer takes the lock, shared to read and exclusive to write. MPI's own locks would not
//! do: they cover all of an owner's buffers at once, and their waits cannot time out.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::time::Duration;

use super::Window;
use super::ledger::Held;
use super::memory::Control;
use crate::comm::context::Context;
use crate::comm::stopwatch::Stopwatch;
use crate::error::{Result, ensure};

const WRITER: i64 = 1 << 32;
const NOTHING: Control = Control { users: 0, holder: 0, sent: 0, received: 0 };

/// The longest rest between two looks at a buffer's words.
const LONGEST_REST: Duration = Duration::from_millis(1);

/// How many messages have left and entered a buffer, from all ranks together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// One for each `get` and `fetch_add`.
    pub sent: u64,
    /// One for each `put`, `accumulate` and `fetch_add`.
    pub received: u64,
}

/// Holds a buffer's exclusive lock. Dropping it gives the lock back, which is one-sided too.
#[derive(Debug)]
#[must_use = "the lock is given back when this is dropped"]
pub struct LockGuard<'a> {
    window: &'a Window,
    buffer: usize,
    token: i64,
    /// Only the rank's own thread can give the lock back.
    thread: PhantomData<*const ()>,
}

impl Window {
    /// Waits for a buffer's exclusive lock. While the guard lives, the transfers of other ranks on
    /// that buffer wait, and this rank's go ahead. One-sided.
    ///
    /// Ranks that wait for each other in a circle, by locks or otherwise, get an error.
    #[track_caller]
    pub fn lock(&self, key: &str) -> Result<LockGuard<'_>> {
        let buffer = self.find("lock", key)?;
        let token = self.comm.endpoint.call("lock", |context| {
            if context.ledger().has_locked(self.id, buffer) {
                return Ok(None);
            }
            let token = self.acquire(context, "lock", buffer, true)?.holder;
            context.ledger().locks.push(Held { window: self.id, buffer, token });
            Ok(Some(token))
        })?;
        ensure!(token.is_some(), "lock", "this rank has already locked {}", self.name(buffer));
        Ok(LockGuard {
            window: self,
            buffer,
            token: token.unwrap_or_default(),
            thread: PhantomData,
        })
    }

    /// A buffer's counts. One-sided, and does not wait for the lock.
    #[track_caller]
    pub fn counts(&self, key: &str) -> Result<Counts> {
        let buffer = self.find("counts", key)?;
        self.comm.endpoint.call("counts", |_| Ok(self.memory.add(buffer, NOTHING)?.counts()))
    }

    /// Waits until a buffer has sent at least `count` messages. One-sided.
    ///
    /// When `timeout` passes first, the error is one that the program may handle and go on.
    #[track_caller]
    pub fn wait_sent(&self, key: &str, count: u64, timeout: Duration) -> Result<()> {
        self.wait_count("wait_sent", key, count, timeout, |counts| counts.sent)
    }

    /// Like [`wait_sent`](Self::wait_sent), for the messages that a buffer has received.
    #[track_caller]
    pub fn wait_received(&self, key: &str, count: u64, timeout: Duration) -> Result<()> {
        self.wait_count("wait_received", key, count, timeout, |counts| counts.received)
    }

    #[track_caller]
    fn wait_count(
        &self,
        op: &'static str,
        key: &str,
        goal: u64,
        timeout: Duration,
        pick: fn(Counts) -> u64,
    ) -> Result<()> {
        let (buffer, start) = (self.find(op, key)?, RefCell::new(Stopwatch::start()));
        let over = |words: Control| {
            pick(words.counts()) >= goal || start.borrow_mut().elapsed() >= timeout
        };
        let words =
            self.comm.endpoint.call(op, |context| self.watch(context, op, buffer, false, over))?;
        let (count, seconds) = (pick(words.counts()), timeout.as_secs_f64());
        ensure!(
            count >= goal,
            op,
            "timed out after {seconds} s with {} at {count} of {goal} messages",
            self.name(buffer)
        );
        Ok(())
    }

    /// Runs a transfer under the buffer's lock, and adds `messages` to its counts.
    pub(super) fn locked<T>(
        &self,
        context: &mut Context,
        op: &'static str,
        buffer: usize,
        messages: Counts,
        transfer: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let claim = match context.ledger().has_locked(self.id, buffer) {
            true => NOTHING,
            false => self.acquire(context, op, buffer, messages.received > 0)?,
        };
        let result = transfer()?;
        let (sent, received) = (messages.sent as i64, messages.received as i64);
        self.memory.add(buffer, Control { sent, received, ..-claim })?;
        Ok(result)
    }

    /// Takes the lock, and gives what it added to the words. A writer that has staked its claim
    /// keeps new readers out, so that a stream of them cannot starve it.
    fn acquire(
        &self,
        context: &mut Context,
        op: &str,
        buffer: usize,
        writes: bool,
    ) -> Result<Control> {
        let claim =
            if writes { writer(new_token(context)) } else { Control { users: 1, ..NOTHING } };
        loop {
            let before = self.memory.add(buffer, claim)?;
            if before.writers() == 0 {
                if writes && before.readers() > 0 {
                    self.watch(context, op, buffer, false, |words| words.readers() == 0)?;
                }
                return Ok(claim);
            }
            self.memory.add(buffer, -claim)?;
            self.watch(context, op, buffer, true, |words| words.writers() == 0)?;
        }
    }

    /// Looks at a buffer's words until `over` accepts them, and attends to messages in between.
    fn watch(
        &self,
        context: &mut Context,
        op: &str,
        buffer: usize,
        for_holder: bool,
        over: impl Fn(Control) -> bool,
    ) -> Result<Control> {
        let call = format!("{op} on {}", self.name(buffer));
        let owner = self.comm.members()[self.buffers[buffer].owner];
        let mut wait = context.begin_wait(&call);
        loop {
            let words = self.memory.add(buffer, NOTHING)?;
            if over(words) {
                return Ok(words);
            }
            // While others try for the lock, the sum of their tokens names nobody. Nor does 0.
            let holder = words.holder as u32 as usize;
            let known = for_holder && words.writers() == 1 && holder < context.transport.size();
            let (rank, token) = if known { (holder, words.holder) } else { (owner, 0) };
            let rest = (wait.waited() / 8).clamp(Duration::from_micros(10), LONGEST_REST);
            context.listen(&mut wait, rank, Some(token), rest)?;
        }
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        // A failure here has poisoned the world, which ends every wait for the lock.
        let _ = self.window.comm.endpoint.call("unlock", |context| {
            context.ledger().locks.retain(|lock| lock.token != self.token);
            self.window.memory.add(self.buffer, -writer(self.token))
        });
    }
}

/// Names one claim: the claimant's rank in the world in the low half, and a serial number above.
fn new_token(context: &mut Context) -> i64 {
    let (rank, ledger) = (context.transport.rank() as i64, context.ledger());
    ledger.claims = ledger.claims.wrapping_add(1).max(1);
    i64::from(ledger.claims) << 32 | rank
}

fn writer(token: i64) -> Control {
    Control { users: WRITER, holder: token, ..NOTHING }
}

impl Control {
    fn readers(self) -> i64 {
        self.users % WRITER
    }

    fn writers(self) -> i64 {
        self.users / WRITER
    }

    fn counts(self) -> Counts {
        Counts { sent: self.sent as u64, received: self.received as u64 }
    }
}
