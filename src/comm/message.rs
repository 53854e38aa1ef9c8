//! What ranks say to each other.

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::deadlock::Probe;
use super::header::Header;
use crate::error::Error;

/// A small message. Those from one rank arrive in the order in which they were sent.
#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// The sender and the ranks below it are at this call, and have these notes to share.
    Header(Header, Vec<Vec<u8>>),
    /// The whole group is at the same call. These are everyone's notes.
    Agreed(Vec<Vec<u8>>),
    /// Tensors come with this message.
    Tensors(Channel),
    /// In place of a tensor: the sender has a tensor on its GPU.
    Offer(Channel, Offer),
    /// Asks for an offered tensor.
    Request(Request),
    /// The tensor that was asked for is on its way.
    Sent,
    /// Says what is about to come from another mesh.
    Note { link: u64, note: Vec<u8> },
    /// Asks a waiting rank whom it waits for.
    Probe(Probe),
    /// The receiver's wait of this number hangs, in the end, on that rank.
    Blame { wait: u64, rank: usize },
    /// The job has failed.
    Poison(Failure),
}

impl Message {
    /// The channel of a message that brings tensors, or offers one.
    pub fn channel(&self) -> Option<Channel> {
        match *self {
            Self::Tensors(channel) | Self::Offer(channel, _) => Some(channel),
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    /// Tells the sender's offers apart.
    pub serial: u64,
    pub dims: Vec<usize>,
    pub dtype: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub serial: u64,
    /// That of the connection to make, if the ranks have none.
    pub id: Option<Vec<u8>>,
}

/// What tensors belong to.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Channel {
    Tagged { group: u64, tag: u32 },
    Collective { group: u64, sequence: u64 },
    Link(u64),
}

/// The first error of a job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub rank: usize,
    pub reason: String,
    pub timed_out: bool,
}

impl From<Failure> for Error {
    fn from(Failure { rank, reason, .. }: Failure) -> Self {
        Self::Failed { rank, reason }
    }
}

/// A message that has arrived, with its tensors.
pub(crate) struct Envelope {
    pub from: usize,
    pub message: Message,
    pub tensors: Vec<Tensor>,
}
