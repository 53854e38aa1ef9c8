//! Tensors that go from one rank to another while both do other work.

use candle_core::{DType, Shape, Tensor};

use super::communicator::Communicator;
use super::endpoint::Line;
use super::header::Header;
use super::letter::{Channel, Letter};
use super::traffic::Kind;
use crate::error::{Error, Result};
use crate::local::host::{self, byte_len};
use crate::local::rows::compact;

/// Tensors on their way to this rank.
#[must_use = "the tensors arrive through `wait`"]
pub struct Pending {
    comm: Communicator,
    header: Header,
    sources: Vec<Source>,
}

enum Source {
    Here(Tensor),
    /// A rank of the group, with what it must send if that is known.
    Rank(usize, Option<(Shape, DType)>),
}

impl Pending {
    /// Waits until the tensors are here.
    pub fn wait(self) -> Result<Vec<Tensor>> {
        let endpoint = self.comm.endpoint.clone();
        endpoint.call("wait", |line| self.finish(line))
    }

    pub(super) fn finish(self, line: &mut Line) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::with_capacity(self.sources.len());
        for source in self.sources {
            match source {
                Source::Here(tensor) => tensors.push(tensor),
                Source::Rank(from, expected) => {
                    let got =
                        self.comm.take(line, &self.header.call, from, self.header.channel())?;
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
    pub fn send(&self, tensor: &Tensor, to: usize, tag: u32) -> Result<()> {
        self.check_rank("send", to)?;
        self.send_on(Channel::Tagged { group: self.id(), tag }, tensor, to)
    }

    pub(super) fn send_on(&self, channel: Channel, tensor: &Tensor, to: usize) -> Result<()> {
        let tensor = self.pack("send", tensor)?;
        self.endpoint.call("send", |line| {
            line.traffic().count(Kind::Send, if to == self.rank() { 0 } else { byte_len(&tensor) });
            line.post(self.group.ranks[to], Letter::Parcel(channel), vec![tensor])
        })
    }

    /// Waits for the next tensor that one rank sends with this tag. Not a collective.
    pub fn recv(&self, from: usize, tag: u32) -> Result<Tensor> {
        self.check_rank("recv", from)?;
        self.endpoint.call("recv", |line| {
            let channel = Channel::Tagged { group: self.id(), tag };
            Ok(self.take(line, &format!("recv with tag {tag}"), from, channel)?.swap_remove(0))
        })
    }

    /// Starts to pass tensors to the next rank of the ring, and returns while they travel.
    /// Their shapes may differ from rank to rank. The previous rank's come from [`Pending::wait`].
    pub fn ring_shift(&self, tensors: &[Tensor]) -> Result<Pending> {
        let tensors = self.pack_all("ring_shift", tensors)?;
        let dtypes: Vec<DType> = tensors.iter().map(Tensor::dtype).collect();
        let (rank, size) = (self.rank(), self.size());
        let bytes = if size == 1 { 0 } else { tensors.iter().map(byte_len).sum() };
        self.collective(Kind::RingShift, format_args!("of {dtypes:?}"), bytes, |line, header| {
            let sources = if size == 1 {
                tensors.into_iter().map(Source::Here).collect()
            } else {
                line.post(
                    self.group.ranks[(rank + 1) % size],
                    Letter::Parcel(header.channel()),
                    tensors,
                )?;
                vec![Source::Rank((rank + size - 1) % size, None)]
            };
            Ok(Pending { comm: self.clone(), header, sources })
        })
    }

    /// Posts a part to each rank and expects one of a given shape from each. Empty ones stay home.
    pub(super) fn post_parts(
        &self,
        line: &mut Line,
        header: &Header,
        parts: &[Tensor],
        shapes: &[Shape],
    ) -> Result<Pending> {
        let mut sources = Vec::with_capacity(parts.len());
        for (rank, (part, shape)) in parts.iter().zip(shapes).enumerate() {
            if rank != self.rank() && part.elem_count() > 0 {
                line.post(
                    self.group.ranks[rank],
                    Letter::Parcel(header.channel()),
                    vec![part.clone()],
                )?;
            }
            sources.push(match shape.elem_count() {
                0 => Source::Here(host::zeros(shape, part.dtype(), self.device())?),
                _ if rank == self.rank() => Source::Here(part.clone()),
                _ => Source::Rank(rank, Some((shape.clone(), part.dtype()))),
            });
        }
        Ok(Pending { comm: self.clone(), header: header.clone(), sources })
    }

    pub(super) fn take(
        &self,
        line: &mut Line,
        call: &str,
        from: usize,
        channel: Channel,
    ) -> Result<Vec<Tensor>> {
        let wanted =
            |letter: &Letter| matches!(letter, Letter::Parcel(theirs) if *theirs == channel);
        let mail = line.wait(call, self.group.ranks[from], wanted)?;
        mail.tensors.iter().map(|tensor| Ok(tensor.to_device(self.device())?)).collect()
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
            let moved = tensor.detach().to_device(self.device())?;
            if tensor.track_op() || !moved.is_contiguous() { compact(&moved) } else { Ok(moved) }
        };
        packed().map_err(|error| self.fail(op, error.to_string()))
    }

    pub(super) fn pack_all(&self, op: &'static str, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        tensors.iter().map(|tensor| self.pack(op, tensor)).collect()
    }
}
