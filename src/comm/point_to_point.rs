//! Tensors that go from one rank to another while both do other work.

use candle_core::{DType, Shape, Tensor};

use super::backend::{Backend, Call, Work};
use super::communicator::Communicator;
use super::context::Context;
use super::header::Header;
use super::message::{Channel, Message};
use super::messenger::Messenger;
use super::traffic::Kind;
use crate::error::{Error, Result};
use crate::local::copy::{compact, to_device};
use crate::local::device::zeros;
use crate::local::host::byte_len;

/// Tensors on their way to this rank.
#[must_use = "the tensors arrive through `wait`"]
pub struct Pending {
    comm: Communicator,
    header: Header,
    sources: Vec<Source>,
    work: Option<Work>,
}

enum Source {
    Here(Tensor),
    /// The next result of the work.
    Backend,
    /// A rank of the group, with what it must send if that is known.
    Rank(usize, Option<(Shape, DType)>),
}

impl Pending {
    /// Waits until the tensors are here. With NCCL it is the GPU that waits, and the host goes on.
    #[track_caller]
    pub fn wait(self) -> Result<Vec<Tensor>> {
        let endpoint = self.comm.endpoint.clone();
        endpoint.call("wait", |context| self.finish(context))
    }

    pub(super) fn finish(self, context: &mut Context) -> Result<Vec<Tensor>> {
        let mut flown = self.work.map_or(Ok(Vec::new()), Work::wait)?.into_iter();
        let mut tensors = Vec::with_capacity(self.sources.len());
        for source in self.sources {
            match source {
                Source::Here(tensor) => tensors.push(tensor),
                Source::Backend => tensors.extend(flown.next()),
                Source::Rank(from, expected) => {
                    let got =
                        self.comm.take(context, &self.header.call, from, self.header.channel())?;
                    if let Some((shape, dtype)) = expected
                        && !matches!(&got[..], [got] if *got.shape() == shape && got.dtype() == dtype)
                    {
                        let call = &self.header.call;
                        let reason = format!(
                            "{call} expected {dtype:?} {shape:?} from rank {from}, and got something else"
                        );
                        return Err(Error::Diverged { reason });
                    }
                    tensors.extend(got);
                }
            }
        }
        Ok(tensors)
    }
}

impl Header {
    fn channel(&self) -> Channel {
        Channel::Collective { group: self.group, sequence: self.sequence }
    }
}

impl Communicator {
    /// Sends a tensor to one rank, without waiting for it. Not a collective.
    ///
    /// Tensors with the same sender, receiver and tag arrive in order. One that is never received
    /// is an error at the end of the job.
    #[track_caller]
    pub fn send(&self, tensor: &Tensor, to: usize, tag: u32) -> Result<()> {
        self.check_rank("send", to)?;
        self.send_on(Channel::Tagged { group: self.id(), tag }, tensor, to)
    }

    #[track_caller]
    pub(super) fn send_on(&self, channel: Channel, tensor: &Tensor, to: usize) -> Result<()> {
        let tensor = self.pack("send", tensor)?;
        self.endpoint.call("send", |context| {
            context.count(Kind::Send, if to == self.rank() { 0 } else { byte_len(&tensor) });
            context.send_tensor(self.group.ranks[to], channel, tensor)
        })
    }

    /// Waits for the next tensor that one rank sends with this tag. Not a collective.
    #[track_caller]
    pub fn recv(&self, from: usize, tag: u32) -> Result<Tensor> {
        self.check_rank("recv", from)?;
        self.endpoint.call("recv", |context| {
            let channel = Channel::Tagged { group: self.id(), tag };
            Ok(self.take(context, &format!("recv with tag {tag}"), from, channel)?.swap_remove(0))
        })
    }

    /// Starts to pass tensors to the next rank of the ring, and returns while they travel.
    /// Their shapes may differ from rank to rank. The previous rank's come from [`Pending::wait`].
    #[track_caller]
    pub fn ring_shift(&self, tensors: &[Tensor]) -> Result<Pending> {
        let tensors = self.pack_all("ring_shift", tensors)?;
        let dtypes: Vec<DType> = tensors.iter().map(Tensor::dtype).collect();
        let (rank, size) = (self.rank(), self.size());
        let bytes = if size == 1 { 0 } else { tensors.iter().map(byte_len).sum() };
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let dims = || tensors.iter().map(|tensor| tensor.dims().to_vec()).collect::<Vec<_>>();
        // A backend's receiver must know the shapes beforehand.
        let coming =
            self.backend().map(|_| self.all_gather_object("ring_shift", &dims())).transpose()?;
        self.collective(Kind::RingShift, format_args!("of {dtypes:?}"), bytes, |context, header| {
            if let Some((backend, mut coming)) = self.backend().zip(coming) {
                let sends = tensors.into_iter().map(|tensor| (next, tensor));
                let coming = coming.swap_remove(previous).into_iter().zip(&dtypes);
                let receives = coming.map(|(dims, &dtype)| (previous, dims.into(), dtype));
                return self.send_by_backend(
                    backend,
                    context,
                    &header,
                    sends.collect(),
                    receives.collect(),
                );
            }
            let sources = if size == 1 {
                tensors.into_iter().map(Source::Here).collect()
            } else {
                context.send(
                    self.group.ranks[next],
                    Message::Tensors(header.channel()),
                    tensors,
                )?;
                vec![Source::Rank(previous, None)]
            };
            Ok(Pending { comm: self.clone(), header, sources, work: None })
        })
    }

    /// Sends a part to each rank and expects one of a given shape from each. Empty ones stay home.
    pub(super) fn send_parts(
        &self,
        context: &mut Context,
        header: &Header,
        parts: &[Tensor],
        shapes: &[Shape],
    ) -> Result<Pending> {
        if let Some(backend) = self.backend() {
            let own = Some(self.rank()).filter(|_| self.size() > 1);
            let others = || (0..self.size()).filter(|&rank| Some(rank) != own);
            let sends = others().map(|to| (to, parts[to].clone())).collect();
            let receives = others().map(|from| (from, shapes[from].clone(), parts[from].dtype()));
            let mut pending =
                self.send_by_backend(backend, context, header, sends, receives.collect())?;
            if let Some(own) = own {
                pending.sources.insert(own, self.own_part(&parts[own], &shapes[own])?);
            }
            return Ok(pending);
        }
        let mut sources = Vec::with_capacity(parts.len());
        for (rank, (part, shape)) in parts.iter().zip(shapes).enumerate() {
            if rank != self.rank() && part.elem_count() > 0 {
                context.send(
                    self.group.ranks[rank],
                    Message::Tensors(header.channel()),
                    vec![part.clone()],
                )?;
            }
            sources.push(match rank == self.rank() || shape.elem_count() == 0 {
                true => self.own_part(part, shape)?,
                false => Source::Rank(rank, Some((shape.clone(), part.dtype()))),
            });
        }
        Ok(Pending { comm: self.clone(), header: header.clone(), sources, work: None })
    }

    /// A part that does not travel: the caller's own, or nothing.
    fn own_part(&self, part: &Tensor, shape: &Shape) -> Result<Source> {
        Ok(Source::Here(match shape.elem_count() {
            0 => zeros(shape, part.dtype(), self.device())?,
            _ => part.clone(),
        }))
    }

    fn send_by_backend(
        &self,
        backend: &dyn Backend,
        context: &mut Context,
        header: &Header,
        mut sends: Vec<(usize, Tensor)>,
        receives: Vec<(usize, Shape, DType)>,
    ) -> Result<Pending> {
        sends.retain(|(_, tensor)| tensor.elem_count() > 0);
        let mut filled = receives.clone();
        filled.retain(|(_, shape, _)| shape.elem_count() > 0);
        let work = backend.exchange(
            Call { messenger: context, header, group: &self.group },
            &sends,
            &filled,
        )?;
        let sources = receives.iter().map(|(_, shape, dtype)| match shape.elem_count() {
            0 => zeros(shape, *dtype, self.device()).map(Source::Here),
            _ => Ok(Source::Backend),
        });
        let sources = sources.collect::<Result<_>>()?;
        Ok(Pending { comm: self.clone(), header: header.clone(), sources, work: Some(work) })
    }

    pub(super) fn take(
        &self,
        context: &mut Context,
        call: &str,
        from: usize,
        channel: Channel,
    ) -> Result<Vec<Tensor>> {
        let from = self.group.ranks[from];
        let envelope = context.recv(call, from, &|message| message.channel() == Some(channel))?;
        match (envelope.message, self.endpoint.backend()) {
            (Message::Offer(_, offer), Some(backend)) => {
                Ok(vec![backend.fetch(context, call, from, offer)?])
            }
            _ => envelope.tensors.iter().map(|tensor| to_device(tensor, self.device())).collect(),
        }
    }

    /// A tensor as transports take it: contiguous, on this rank's device, and not a `Var`, which
    /// its owner may overwrite while another thread reads it.
    pub(super) fn pack(&self, op: &'static str, tensor: &Tensor) -> Result<Tensor> {
        let packed = || -> Result<Tensor> {
            if tensor.dtype().size_in_bytes() == 0 {
                return Err(Error::other(format!(
                    "{:?} elements are not whole bytes",
                    tensor.dtype()
                )));
            }
            let own = tensor.detach();
            let own = if tensor.track_op() || !own.is_contiguous() { compact(&own)? } else { own };
            to_device(&own, self.device())
        };
        packed().map_err(|error| self.fail(op, error.to_string()))
    }

    pub(super) fn pack_all(&self, op: &'static str, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        tensors.iter().map(|tensor| self.pack(op, tensor)).collect()
    }
}
