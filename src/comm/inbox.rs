//! The messages that have arrived before the rank asked for them.

use std::collections::{HashMap, VecDeque};

use super::message::{Channel, Envelope, Message, Request};
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Inbox {
    peers: HashMap<usize, Peer>,
    /// For offered tensors, with the rank that asks.
    pub requests: VecDeque<(usize, Request)>,
}

/// The messages to and from one rank, without probes.
#[derive(Default)]
pub(super) struct Peer {
    queue: VecDeque<Envelope>,
    pub sent: u64,
    pub received: u64,
}

impl Inbox {
    pub fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.entry(rank).or_default()
    }

    pub fn push(&mut self, envelope: Envelope) {
        self.peer(envelope.from).received += 1;
        match envelope.message {
            Message::Request(request) => self.requests.push_back((envelope.from, request)),
            _ => self.peer(envelope.from).queue.push_back(envelope),
        }
    }

    pub fn take(&mut self, from: usize, wanted: &dyn Fn(&Message) -> bool) -> Option<Envelope> {
        let queue = &mut self.peer(from).queue;
        queue.remove(queue.iter().position(|envelope| wanted(&envelope.message))?)
    }

    /// Fails if the program has sent rank `to` something that it never received.
    pub fn check_empty(&self, to: usize) -> Result<()> {
        for Envelope { from, message, .. } in self.peers.values().flat_map(|peer| &peer.queue) {
            let how = match (message, message.channel()) {
                (_, Some(Channel::Tagged { tag, .. })) => format!("with tag {tag}"),
                (Message::Note { .. }, _) | (_, Some(Channel::Link(_))) => {
                    "between meshes: a `recv_from`, or the `backward` of a token, is missing"
                        .to_owned()
                }
                _ => continue,
            };
            let reason = format!("rank {to} never received what rank {from} sent {how}");
            return Err(Error::Diverged { reason });
        }
        Ok(())
    }
}
