//! Ranks as threads of one process. A tensor is handed over, never copied.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use candle_core::Tensor;
use parking_lot::Mutex;

use super::message::{Envelope, Failure, Message};
use super::transport::{Group, Transport};
use super::window::{Extent, Heap, Memory};
use crate::error::Result;

/// How long a rank looks for a message before it sleeps, which costs about as much.
const SPIN: Duration = Duration::from_micros(50);

pub(crate) struct Threads {
    rank: usize,
    senders: Arc<[Sender<Envelope>]>,
    mine: Mutex<Receiver<Envelope>>,
    heap: Arc<Heap>,
}

impl Threads {
    /// The ends of a new world, in rank order.
    pub fn connect(size: usize) -> Vec<Self> {
        let (senders, receivers): (Vec<_>, Vec<_>) = (0..size).map(|_| channel()).unzip();
        let senders: Arc<[_]> = senders.into();
        let heap = Arc::<Heap>::default();
        let end = |(rank, mine)| Self {
            rank,
            senders: senders.clone(),
            mine: Mutex::new(mine),
            heap: heap.clone(),
        };
        receivers.into_iter().enumerate().map(end).collect()
    }
}

impl Transport for Threads {
    fn name(&self) -> &'static str {
        "threads"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.senders.len()
    }

    fn send(&self, to: usize, message: Message, tensors: Vec<Tensor>) -> Result<()> {
        // A rank that is gone has ended or poisoned the job, which the sender learns by a message.
        let _ = self.senders[to].send(Envelope { from: self.rank, message, tensors });
        Ok(())
    }

    fn recv(&self, patience: Duration) -> Result<Option<Envelope>> {
        let mine = self.mine.lock();
        if patience.is_zero() {
            return Ok(mine.try_recv().ok());
        }
        let start = Instant::now();
        while start.elapsed() < SPIN {
            if let Ok(envelope) = mine.try_recv() {
                return Ok(Some(envelope));
            }
            std::thread::yield_now();
        }
        Ok(mine.recv_timeout(patience).ok())
    }

    fn expose(&self, group: &Group, id: u64, extents: &[Extent]) -> Result<Arc<dyn Memory>> {
        self.heap.expose(id, group.ranks.len(), extents)
    }

    fn end_run(&self, _: Option<&Failure>, _: bool) -> Result<Vec<Envelope>> {
        Ok(self.mine.lock().try_iter().collect())
    }
}
