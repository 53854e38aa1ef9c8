//! Transfers in which each rank of a group moves only its own slice of a tensor.
//!
//! Of `n` ranks, rank `i` has the `i`-th of `n` even runs of the flattened elements. The names say
//! `partial` as other frameworks do. They have nothing to do with the `Partial` placement, whose
//! ranks hold terms of a reduction: nothing here is ever added up.

use std::ops::Range;

use candle_core::{Device, Shape, Tensor};

use super::communicator::Communicator;
use super::message::{Channel, Message};
use super::messenger::Messenger;
use super::traffic::Kind;
use crate::error::{Error, Result};
use crate::local::copy::join;
use crate::local::device::zeros;
use crate::local::host::byte_len;
use crate::local::ids::{id_tensor, tensor_ids};
use crate::local::rows::Rows;
use crate::sharding::Split;

impl Communicator {
    /// Completes a tensor of which each rank has only its own *slice* right: run `rank` of
    /// [`Split::even`] over the flattened elements. The rest of the argument is ignored.
    ///
    /// Slices are joined, never added: this is unrelated to [`Partial`](crate::Placement::Partial).
    ///
    /// ```
    /// # use shardtensor::{Launcher, candle::Tensor};
    /// Launcher::new().ranks(2).run(|world| {
    ///     let mine = Tensor::new(&[[1u8, 2, 0], [0, 0, 3]][world.rank()], world.device())?;
    ///     assert_eq!(world.comm().partial_all_gather(&mine)?.to_vec1::<u8>()?, [1, 2, 3]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn partial_all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        self.join_slices(&self.slice_of("partial_all_gather", tensor)?, tensor.shape())
    }

    /// Sends one rank the slice of a tensor that is the caller's within `team`, as in
    /// [`partial_all_gather`](Self::partial_all_gather), without waiting. Not a collective.
    ///
    /// This is unrelated to the [`Partial`](crate::Placement::Partial) placement.
    #[track_caller]
    pub fn partial_send(&self, tensor: &Tensor, team: &Self, to: usize, tag: u32) -> Result<()> {
        const OP: &str = "partial_send";
        self.check_rank(OP, to)?;
        let slice = self.pack(OP, &team.slice_of(OP, tensor)?)?;
        let label = [&[team.rank(), team.size()], tensor.dims()].concat();
        let label = id_tensor(&label, &Device::Cpu)?;
        self.endpoint.call(OP, |context| {
            context.count(Kind::Send, if to == self.rank() { 0 } else { byte_len(&slice) });
            let (to, channel) = (self.group.ranks[to], Channel::Tagged { group: !self.id(), tag });
            context.send(to, Message::Tensors(channel), vec![label])?;
            context.send_tensor(to, channel, slice)
        })
    }

    /// Waits for a [`partial_send`](Self::partial_send), and gives a tensor of the full shape with
    /// zeros around the slice, for `team` to complete by
    /// [`partial_all_gather`](Self::partial_all_gather). Not a collective.
    ///
    /// The caller must have the place in its team that the sender has in a team of the same size.
    /// This is unrelated to the [`Partial`](crate::Placement::Partial) placement.
    #[track_caller]
    pub fn partial_recv(&self, team: &Self, from: usize, tag: u32) -> Result<Tensor> {
        const OP: &str = "partial_recv";
        self.check_rank(OP, from)?;
        self.endpoint.call(OP, |context| {
            let channel = Channel::Tagged { group: !self.id(), tag };
            let call = format!("{OP} with tag {tag}");
            let is_label = |message: &Message| message.channel() == Some(channel);
            let label =
                tensor_ids(&context.recv(&call, self.group.ranks[from], &is_label)?.tensors[0])?;
            if label[..2] != [team.rank(), team.size()] {
                let reason = format!(
                    "rank {from} sent slice {} of {}, but this rank's is slice {} of {}",
                    label[0],
                    label[1],
                    team.rank(),
                    team.size()
                );
                return Err(Error::data(OP, reason));
            }
            let slice = self.take(context, &call, from, channel)?.swap_remove(0);
            let shape = Shape::from(&label[2..]);
            let (mine, len) = (team.slice(shape.elem_count()), shape.elem_count());
            let zeros = |len| zeros(len, slice.dtype(), slice.device());
            let (before, after) = (zeros(mine.start)?, zeros(len - mine.end)?);
            Ok(join(&[before, slice, after], 0)?.reshape(shape)?)
        })
    }

    /// A partial all-gather from the caller's slice alone.
    pub(crate) fn join_slices(&self, slice: &Tensor, shape: &Shape) -> Result<Tensor> {
        let slice = self.pack("partial_all_gather", slice)?;
        let shares = Split::even(shape.elem_count(), self.size()).shares();
        let shapes: Vec<Shape> = shares.into_iter().map(Shape::from).collect();
        let details = format_args!("of the slices of {:?} {shape:?}", slice.dtype());
        let bytes = byte_len(&slice) * (self.size() - 1);
        self.collective(Kind::AllGather, details, bytes, |context, header| {
            Ok(join(&self.all_gather_transfer(context, &header, &slice, &shapes)?, 0)?
                .reshape(shape)?)
        })
    }

    fn slice(&self, len: usize) -> Range<usize> {
        Split::even(len, self.size()).span(self.rank())
    }

    fn slice_of(&self, op: &'static str, tensor: &Tensor) -> Result<Tensor> {
        let flat = self.pack(op, tensor)?.flatten_all()?;
        Rows::Range(self.slice(flat.elem_count())).select(&flat, 0)
    }
}
