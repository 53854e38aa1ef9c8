//! A tensor from one rank to another, by a send that does not wait.
//!
//! NCCL has no tags, and its send occupies the GPU until the receive runs. So messages do the
//! matching, and NCCL hears of a tensor only when its receiver asks for it:
//!
//! 1. The sender keeps the tensor, and sends an *offer*.
//! 2. The receiver picks the offer by its channel, and sends a *request*.
//! 3. The sender, or its watchdog if it is busy, answers and enqueues the send.
//! 4. The receiver enqueues the receive, which thus never waits on the GPU for another's program.
//!
//! Each direction between two ranks has a communicator, on which tensors go in the order of the
//! requests. The first request carries its id. Connecting takes both ranks, so that one is answered
//! when they have.

use std::sync::atomic::Ordering;

use candle_core::Tensor;

use super::api::{Id, Invitation, Step};
use super::queue::{Launch, Peers};
use super::state::Nccl;
use crate::comm::message::{Channel, Message, Offer, Request};
use crate::comm::messenger::Messenger;
use crate::error::{Error, Result};
use crate::local::cuda::{fault, uninit};

const SENDER: usize = 0;
const RECEIVER: usize = 1;

pub(super) fn offer(
    nccl: &Nccl,
    messenger: &mut dyn Messenger,
    to: usize,
    channel: Channel,
    tensor: Tensor,
) -> Result<()> {
    let serial = nccl.outbox.serial.fetch_add(1, Ordering::Relaxed);
    let (dims, dtype) = (tensor.dims().to_vec(), tensor.dtype().as_str().to_owned());
    let written = nccl.compute.record_event(None).map_err(fault)?;
    nccl.outbox.tensors.lock().insert(serial, (tensor, written));
    messenger.send(to, Message::Offer(channel, Offer { serial, dims, dtype }), vec![])
}

pub(super) fn fetch(
    nccl: &Nccl,
    messenger: &mut dyn Messenger,
    call: &str,
    from: usize,
    Offer { serial, dims, dtype }: Offer,
) -> Result<Tensor> {
    if from == messenger.rank() {
        return Ok(nccl.outbox.take(serial)?.0);
    }
    let output = uninit(dims, dtype.parse().map_err(Error::other)?, &nccl.device)?;
    let (peers, after) = (Peers::From(from), nccl.compute.record_event(None).map_err(fault)?);
    let id = (!nccl.queue.knows(peers)).then(Id::new).transpose()?;
    let request = Request { serial, id: id.as_ref().map(Id::to_bytes) };
    let invitation = id.map(|id| Invitation { id, size: 2, rank: RECEIVER });
    let (connects, steps) =
        (invitation.is_some(), vec![Step::Receive { output: output.clone(), from: SENDER }]);
    let launch =
        Launch { call: format!("{call} from rank {from}"), peers, invitation, after, steps };
    let answer = |messenger: &mut dyn Messenger| {
        messenger.recv(call, from, &|message| matches!(message, Message::Sent))
    };
    // Streams may share a queue of the GPU, so two ranks that fetch from each other must not both
    // enqueue their sends first.
    messenger.hold_requests(from < messenger.rank())?;
    messenger.send(from, Message::Request(request), vec![])?;
    if !connects {
        answer(messenger)?;
    }
    nccl.queue.launch(messenger, launch)?.precede(&nccl.compute)?;
    messenger.hold_requests(false)?;
    if connects {
        answer(messenger)?;
    }
    Ok(output)
}

pub(super) fn serve(
    nccl: &Nccl,
    messenger: &mut dyn Messenger,
    to: usize,
    request: Request,
) -> Result<()> {
    let (input, after) = nccl.outbox.take(request.serial)?;
    let id = request.id.as_deref().map(Id::from_bytes).transpose()?;
    let invitation = id.map(|id| Invitation { id, size: 2, rank: SENDER });
    let (call, steps) = (format!("send to rank {to}"), vec![Step::Send { input, to: RECEIVER }]);
    let connects = invitation.is_some();
    // Once the send runs, a library that loads a kernel may hold up this thread until it is over.
    if !connects {
        messenger.send(to, Message::Sent, vec![])?;
    }
    nccl.queue
        .launch(messenger, Launch { call, peers: Peers::To(to), invitation, after, steps })?;
    if connects { messenger.send(to, Message::Sent, vec![]) } else { Ok(()) }
}
