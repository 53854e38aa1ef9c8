//! Tensors between GPUs, through NCCL.

mod api;
mod queue;
mod rendezvous;
mod state;

use std::sync::Arc;
use std::time::Duration;

use candle_core::{DType, Shape, Tensor};

use self::api::{Id, Invitation, Step, can_reduce};
pub(super) use self::api::{check_version_for_threads, version};
use self::queue::{Launch, Peers, Transfer};
pub(super) use self::state::Nccl;
use super::agreement::agree;
use super::backend::{Backend, Call, Transfers, Work};
use super::message::{Channel, Offer, Request};
use super::messenger::Messenger;
use super::transport::Plan;
use crate::error::Result;
use crate::local::cast::{cast, widen};
use crate::local::copy::{compact, join, reshape};
use crate::local::cuda::{fault, uninit};
use crate::local::device::zeros;
use crate::local::number::accumulator;
use crate::sharding::ReduceOp;

impl Nccl {
    /// Enqueues a collective as one NCCL group, after what the rank has computed so far.
    fn start(
        &self,
        Call { messenger, header, group }: Call,
        steps: Vec<Step>,
    ) -> Result<Arc<Transfer>> {
        let peers = Peers::Group(group.id);
        let mut invitation = None;
        if !self.queue.knows(peers) {
            // Not `ncclCommSplit`, which needs every rank of the parent.
            let id = if group.me == 0 { Id::new()?.to_bytes() } else { Vec::new() };
            let id = Id::from_bytes(&agree(messenger, header, group, Some(id))?[0])?;
            invitation = Some(Invitation { id, size: group.ranks.len(), rank: group.me });
        }
        let after = self.compute.record_event(None).map_err(fault)?;
        let launch = Launch { call: header.call.clone(), peers, invitation, after, steps };
        // No header has shown that the others are here. One may first want what this rank offers,
        // and NCCL waits for it if it has a connection to make.
        if !messenger.settings().checks && self.has_offers() {
            return self.queue.launch_aside(messenger, launch);
        }
        self.queue.launch(messenger, launch)
    }

    /// What `results` gives once the rank's stream waits for the transfer.
    fn work(
        &self,
        transfer: Arc<Transfer>,
        results: impl FnOnce() -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Work {
        let compute = self.compute.clone();
        Work::new(move || transfer.precede(&compute).and_then(|()| results()))
    }

    fn reduce(
        &self,
        call: Call,
        tensor: &Tensor,
        op: ReduceOp,
        root: Option<usize>,
    ) -> Result<Work> {
        let (dtype, input) = (tensor.dtype(), widen(tensor)?);
        let wanted = root.is_none_or(|root| root == call.group.me);
        let output = wanted.then(|| uninit(input.shape(), input.dtype(), &self.device));
        let output = output.transpose()?;
        let step = Step::Reduce { input, output: output.clone(), op, root };
        let narrowed = move || output.iter().map(|total| cast(total, dtype)).collect();
        Ok(self.work(self.start(call, vec![step])?, narrowed))
    }

    /// NCCL's parts have one length, so the shorter ones are padded with zeros.
    fn sum_and_scatter(&self, call: Call, parts: &[Tensor]) -> Result<Work> {
        let (dtype, shape) = (parts[0].dtype(), parts[call.group.me].shape().clone());
        let lens = || parts.iter().map(Tensor::elem_count);
        let (shortest, longest) = (lens().min().unwrap_or(0), lens().max().unwrap_or(0));
        let padding = zeros(longest - shortest, dtype, &self.device)?;
        let mut runs = Vec::new();
        for (part, len) in parts.iter().zip(lens()) {
            runs.extend([reshape(part, &[len])?, padding.narrow(0, 0, longest - len)?]);
        }
        let input = widen(&join(&runs, 0)?)?;
        let output = uninit(longest, input.dtype(), &self.device)?;
        let step = Step::ReduceScatter { input, output: output.clone() };
        Ok(self.work(self.start(call, vec![step])?, move || {
            let mine = reshape(&output.narrow(0, 0, shape.elem_count())?, shape.dims())?;
            // A view would keep the padding alive.
            let keeps_much = dtype == mine.dtype() && 2 * shape.elem_count() < longest;
            Ok(vec![if keeps_much { compact(&mine)? } else { cast(&mine, dtype)? }])
        }))
    }
}

impl Backend for Nccl {
    fn exchange(
        &self,
        call: Call,
        sends: &[(usize, Tensor)],
        receives: &[(usize, Shape, DType)],
    ) -> Result<Work> {
        let outputs = receives.iter().map(|(_, shape, dtype)| uninit(shape, *dtype, &self.device));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let sends = sends.iter().map(|(to, input)| Step::Send { input: input.clone(), to: *to });
        let receives = (receives.iter().zip(outputs.clone()))
            .map(|(&(from, ..), output)| Step::Receive { output, from });
        Ok(self.work(self.start(call, sends.chain(receives).collect())?, || Ok(outputs)))
    }

    fn offload(&self, call: Call, dtype: DType, plan: Plan) -> Result<Option<Work>> {
        let fresh = |shape: &Shape| uninit(shape, dtype, &self.device);
        let is_float_sum = |op| dtype.is_float() && op == ReduceOp::Sum;
        let is_native =
            |op| can_reduce(if is_float_sum(op) { accumulator(dtype) } else { dtype }, op);
        let (step, tensors) = match plan {
            Plan::Broadcast { tensor, shape, root } if shape.elem_count() > 0 => {
                let output = tensor.cloned().map_or_else(|| fresh(shape), Ok)?;
                (Step::Broadcast { buffer: output.clone(), root }, vec![output])
            }
            Plan::AllGather { tensor, shapes }
                if tensor.elem_count() > 0 && shapes.iter().all(|shape| *shape == shapes[0]) =>
            {
                let output = fresh(&[&[shapes.len()], tensor.dims()].concat().into())?;
                let parts =
                    (0..shapes.len()).map(|rank| Ok(output.get(rank)?)).collect::<Result<_>>()?;
                (Step::AllGather { input: tensor.clone(), output }, parts)
            }
            Plan::Reduce { tensor, op, root } if tensor.elem_count() > 0 && is_native(op) => {
                return self.reduce(call, tensor, op, root).map(Some);
            }
            Plan::ReduceScatter { parts, op }
                if is_float_sum(op)
                    && is_native(op)
                    && parts.iter().any(|part| part.elem_count() > 0) =>
            {
                return self.sum_and_scatter(call, parts).map(Some);
            }
            // The rest is composed of sends and receives, which take any shares.
            _ => return Ok(None),
        };
        Ok(Some(self.work(self.start(call, vec![step])?, || Ok(tensors))))
    }

    fn offer(
        &self,
        messenger: &mut dyn Messenger,
        to: usize,
        channel: Channel,
        tensor: Tensor,
    ) -> Result<()> {
        rendezvous::offer(self, messenger, to, channel, tensor)
    }

    fn fetch(
        &self,
        messenger: &mut dyn Messenger,
        call: &str,
        from: usize,
        offer: Offer,
    ) -> Result<Tensor> {
        rendezvous::fetch(self, messenger, call, from, offer)
    }

    fn serve(&self, messenger: &mut dyn Messenger, to: usize, request: Request) -> Result<()> {
        rendezvous::serve(self, messenger, to, request)
    }

    fn has_offers(&self) -> bool {
        !self.outbox.is_empty()
    }

    fn inspect(&self) -> Result<Option<(String, Duration)>> {
        self.queue.inspect()
    }

    fn has_finished(&self, which: Transfers) -> Result<bool> {
        self.queue.has_finished(which)
    }

    fn abort(&self) {
        self.queue.abort();
        self.outbox.clear();
    }
}
