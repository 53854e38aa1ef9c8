//! Tensors between GPUs, through NCCL.
//!
//! Transfers run on a stream of their own, after an event that marks what the rank has computed so
//! far. The rank polls for their end, so its own stream never waits for a peer that may be gone.

mod api;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, result};
use candle_core::{DType, Device, Shape, Tensor};

pub(super) use self::api::version;
use self::api::{Comm, Id, Step, can_reduce};
use super::endpoint::Line;
use super::fabric::{Call, Fabric, Flight};
use super::transport::Plan;
use crate::error::Result;
use crate::local::cuda::{self, fault, uninit};

pub(super) struct Nccl {
    /// One for each group that has communicated. They are aborted before any buffer is freed.
    comms: HashMap<u64, Comm>,
    /// The transfers that may not be over, oldest first.
    flying: VecDeque<Transfer>,
    /// How many are over.
    landed: u64,
    /// All groups share it, so all ranks run their transfers in the order of the program.
    stream: Arc<CudaStream>,
    device: Device,
}

impl Drop for Nccl {
    /// An abort may wait for the other ranks' aborts, and for the kernels of other communicators,
    /// so no order would be safe.
    fn drop(&mut self) {
        let context = self.stream.context();
        std::thread::scope(|scope| {
            for (_, comm) in self.comms.drain() {
                scope.spawn(move || {
                    let _ = context.bind_to_thread();
                    drop(comm);
                });
            }
        });
    }
}

struct Transfer {
    /// Freeing one would let the rank's stream reuse its memory.
    _buffers: Vec<Tensor>,
    done: CudaEvent,
}

impl Nccl {
    pub fn new(device: &Device) -> Result<Self> {
        let context = cuda::stream(device)?.context().clone();
        context.bind_to_thread().map_err(fault)?;
        // Or the blocks of a long kernel would keep a transfer off the GPU.
        let (_, highest) = result::stream::get_priority_range().map_err(fault)?;
        let stream = context.new_stream_with_priority(highest).map_err(fault)?;
        let (comms, flying) = Default::default();
        Ok(Self { comms, flying, landed: 0, stream, device: device.clone() })
    }

    /// Runs the steps as one NCCL group. They fill `tensors`.
    fn start(&mut self, call: Call, steps: Vec<Step>, tensors: Vec<Tensor>) -> Result<Flight> {
        let Call { line, header, group } = call;
        self.stream.context().bind_to_thread().map_err(fault)?;
        if let Entry::Vacant(place) = self.comms.entry(group.id) {
            // Not `ncclCommSplit`, which needs every rank of the parent.
            let id = if group.me == 0 { Id::new()?.to_bytes() } else { Vec::new() };
            let id = Id::from_bytes(&header.agree(line, group, Some(id))?[0])?;
            place.insert(Comm::join(id, group.ranks.len(), group.me)?);
            self.poll(line, &header.call, || self.comms[&group.id].is_ready())?;
        }
        self.stream.join(&*cuda::stream(&self.device)?).map_err(fault)?;
        let done = self.stream.context().new_event(None).map_err(fault)?;
        self.flying
            .push_back(Transfer { _buffers: steps.iter().flat_map(Step::buffers).collect(), done });
        let comm = &self.comms[&group.id];
        // SAFETY: the buffers stay in `flying` until the transfer is over or aborted.
        unsafe { comm.enqueue(&steps, &self.stream) }?;
        // The kernels are on the stream only once the communicator is ready again.
        self.poll(line, &header.call, || comm.is_ready())?;
        self.flying[self.flying.len() - 1].done.record(&self.stream).map_err(fault)?;
        Ok(Flight { ticket: self.landed + self.flying.len() as u64, tensors })
    }

    /// Waits, and meanwhile looks for NCCL's asynchronous errors.
    fn poll(&self, line: &mut Line, call: &str, done: impl Fn() -> Result<bool>) -> Result<()> {
        line.poll("NCCL", call, || {
            self.comms.values().try_for_each(|comm| comm.is_ready().map(drop))?;
            done()
        })
    }
}

impl Fabric for Nccl {
    fn exchange(
        &mut self,
        call: Call,
        sends: &[(usize, Tensor)],
        receives: &[(usize, Shape, DType)],
    ) -> Result<Flight> {
        let outputs = receives.iter().map(|(_, shape, dtype)| uninit(shape, *dtype, &self.device));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let sends = sends.iter().map(|(to, input)| Step::Send { input: input.clone(), to: *to });
        let receives = (receives.iter().zip(outputs.clone()))
            .map(|(&(from, ..), output)| Step::Receive { output, from });
        self.start(call, sends.chain(receives).collect(), outputs)
    }

    fn offload(&mut self, call: Call, dtype: DType, plan: Plan) -> Result<Option<Flight>> {
        let fresh = |shape: &Shape| uninit(shape, dtype, &self.device);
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
            Plan::Reduce { tensor, op, root }
                if tensor.elem_count() > 0 && can_reduce(dtype, op) =>
            {
                let wanted = root.is_none_or(|root| root == call.group.me);
                let output = wanted.then(|| fresh(tensor.shape())).transpose()?;
                let tensors = Vec::from_iter(output.clone());
                (Step::Reduce { input: tensor.clone(), output, op, root }, tensors)
            }
            // The rest is composed of sends and receives, which take any shares.
            _ => return Ok(None),
        };
        self.start(call, vec![step], tensors).map(Some)
    }

    fn land(&mut self, line: &mut Line, call: &str, ticket: u64) -> Result<()> {
        while self.landed < ticket {
            self.poll(line, call, || self.flying[0].done.try_is_complete().map_err(fault))?;
            self.flying.pop_front();
            self.landed += 1;
        }
        Ok(())
    }
}
