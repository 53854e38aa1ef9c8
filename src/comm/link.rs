//! Tensors between ranks that share no group, in order on a numbered *link*.

use candle_core::Tensor;

use super::communicator::Communicator;
use super::message::{Channel, Message};
use super::messenger::Messenger;
use super::traffic::Kind;
use crate::error::Result;

impl Communicator {
    /// Like `send`, but on a link.
    pub(crate) fn send_over(&self, link: u64, tensor: &Tensor, to: usize) -> Result<()> {
        self.send_on(Channel::Link(link), tensor, to)
    }

    pub(crate) fn recv_over(&self, op: &'static str, link: u64, from: usize) -> Result<Tensor> {
        self.endpoint.call(op, |context| {
            Ok(self.take(context, op, from, Channel::Link(link))?.swap_remove(0))
        })
    }

    /// Sends a small note, which counts as a header.
    pub(crate) fn send_note(&self, link: u64, note: &[u8], to: usize) -> Result<()> {
        self.endpoint.call("send", |context| {
            context.count(Kind::Header, note.len());
            context.send(self.group.ranks[to], Message::Note { link, note: note.to_vec() }, vec![])
        })
    }

    pub(crate) fn recv_note(&self, op: &'static str, link: u64, from: usize) -> Result<Vec<u8>> {
        self.endpoint.call(op, |context| {
            let wanted = |message: &Message| matches!(message, Message::Note { link: theirs, .. } if *theirs == link);
            match context.recv(op, self.group.ranks[from], &wanted)?.message {
                Message::Note { note, .. } => Ok(note),
                _ => unreachable!("only notes are wanted"),
            }
        })
    }
}
