//! Messages and their tensors as non-blocking MPI messages.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::ptr::{null, null_mut};

use candle_core::Tensor;

use super::abi::{Api, Handle, Status};
use super::region::{Region, bytes_of};
use crate::comm::message::{Envelope, Message};
use crate::error::{Error, Result};
use crate::local::host::Buffer;

const FRAME: c_int = 0;
const TENSOR: c_int = 1;

/// A message on the wire, with the dtype and dims of each tensor that follows it.
type Frame = (Message, Vec<(String, Vec<usize>)>);

/// Requests, and the memory that they use.
struct InFlight<T> {
    requests: Vec<Handle>,
    memory: T,
}

impl<T> InFlight<T> {
    fn new(memory: T) -> Self {
        Self { requests: Vec::new(), memory }
    }

    fn is_done(&mut self, api: &Api) -> Result<bool> {
        while let Some(request) = self.requests.last_mut() {
            // SAFETY: the request is active, and `Requests` is used by one thread at a time.
            if !unsafe { api.is_done(request)? } {
                return Ok(false);
            }
            self.requests.pop();
        }
        Ok(true)
    }
}

/// What is being received from one rank. Each stage keeps the order of sending.
#[derive(Default)]
struct Incoming {
    frames: VecDeque<InFlight<Vec<u8>>>,
    payloads: VecDeque<InFlight<(Message, Vec<Buffer>)>>,
}

/// The messages of one job. Whoever has it mutably is the only one in MPI.
/// Its memory must outlive its requests: it is only dropped once `is_idle`, and else leaked.
pub(super) struct Requests {
    api: &'static Api,
    pub comm: Handle,
    outgoing: VecDeque<InFlight<(Vec<u8>, Vec<Tensor>)>>,
    incoming: HashMap<usize, Incoming>,
    pub arrived: VecDeque<Envelope>,
    /// Messages sent to each rank.
    pub sent: Vec<i64>,
    /// Messages that have arrived whole, from all ranks.
    pub received: i64,
}

impl Requests {
    pub fn new(api: &'static Api, comm: Handle, size: usize) -> Self {
        let (outgoing, incoming, arrived) = Default::default();
        Self { api, comm, outgoing, incoming, arrived, sent: vec![0; size], received: 0 }
    }

    pub fn send(&mut self, to: usize, message: Message, tensors: &[Tensor]) -> Result<()> {
        let contents = tensors
            .iter()
            .map(|tensor| (tensor.dtype().as_str().to_owned(), tensor.dims().to_vec()));
        let frame: Frame = (message, contents.collect());
        let frame = postcard::to_stdvec(&frame).map_err(Error::other)?;
        let len = c_int::try_from(frame.len()).map_err(Error::other)?;
        self.sent[to] += 1;
        let InFlight { requests, memory: (frame, tensors) } =
            self.outgoing.push_back_mut(InFlight::new((frame, tensors.to_vec())));
        let (api, to, mut request) = (self.api, to as c_int, Handle::default());
        // SAFETY: `outgoing` keeps the frame and the tensors until their requests are done.
        unsafe {
            api.MPI_Isend(
                frame.as_ptr().cast(),
                len,
                api.handles.byte,
                to,
                FRAME,
                self.comm,
                &mut request,
            )?;
            requests.push(request);
            for tensor in tensors {
                let region = Region::new(api, bytes_of(tensor)?)?;
                api.MPI_Isend(
                    null(),
                    region.count,
                    region.datatype,
                    to,
                    TENSOR,
                    self.comm,
                    &mut request,
                )?;
                requests.push(request);
            }
        }
        Ok(())
    }

    /// Whether nothing is being sent or received.
    pub fn is_idle(&self) -> bool {
        self.outgoing.is_empty() && self.incoming.is_empty()
    }

    /// Moves every message along as far as it can go without waiting.
    pub fn progress(&mut self) -> Result<()> {
        let api = self.api;
        // Sends first: their memory is freed before more is allocated.
        for index in (0..self.outgoing.len()).rev() {
            if self.outgoing[index].is_done(api)? {
                self.outgoing.swap_remove_back(index);
            }
        }
        while self.accept()? {}
        for (&from, incoming) in &mut self.incoming {
            while let Some(frame) = pop_done(&mut incoming.frames, api)? {
                let (message, contents): Frame =
                    postcard::from_bytes(&frame).map_err(Error::other)?;
                let buffer = |(dtype, dims): (String, Vec<usize>)| {
                    Buffer::new(dims, dtype.parse().map_err(Error::other)?)
                };
                let buffers = contents.into_iter().map(buffer).collect::<Result<_>>()?;
                let payload = incoming.payloads.push_back_mut(InFlight::new((message, buffers)));
                for buffer in &mut payload.memory.1 {
                    let mut request = Handle::default();
                    // SAFETY: `payloads` keeps the buffer until its request is done.
                    unsafe {
                        let region = Region::new(api, std::ptr::from_mut(buffer.bytes_mut()))?;
                        api.MPI_Irecv(
                            null_mut(),
                            region.count,
                            region.datatype,
                            from as c_int,
                            TENSOR,
                            self.comm,
                            &mut request,
                        )?;
                    }
                    payload.requests.push(request);
                }
            }
            while let Some((message, buffers)) = pop_done(&mut incoming.payloads, api)? {
                let tensors = buffers.into_iter().map(Buffer::into_tensor).collect();
                self.arrived.push_back(Envelope { from, message, tensors });
                self.received += 1;
            }
        }
        self.incoming
            .retain(|_, incoming| !incoming.frames.is_empty() || !incoming.payloads.is_empty());
        Ok(())
    }

    /// Begins to receive the next frame, if one is waiting.
    fn accept(&mut self) -> Result<bool> {
        let (api, byte) = (self.api, self.api.handles.byte);
        let (mut found, mut len, mut status, mut request) =
            (0, 0, Status::default(), Handle::default());
        // SAFETY: the outputs are locals, and `frames` keeps the buffer until its request is done.
        unsafe {
            api.MPI_Iprobe(api.abi.any_source(), FRAME, self.comm, &mut found, &mut status)?;
            if found == 0 {
                return Ok(false);
            }
            api.MPI_Get_count(&status, byte, &mut len)?;
            let from = api.abi.source(&status);
            let frames = &mut self.incoming.entry(from).or_default().frames;
            let frame = frames.push_back_mut(InFlight::new(vec![0u8; len as usize]));
            api.MPI_Irecv(
                frame.memory.as_mut_ptr().cast(),
                len,
                byte,
                from as c_int,
                FRAME,
                self.comm,
                &mut request,
            )?;
            frame.requests.push(request);
        }
        Ok(true)
    }
}

fn pop_done<T>(queue: &mut VecDeque<InFlight<T>>, api: &Api) -> Result<Option<T>> {
    let done = queue.front_mut().map_or(Ok(false), |first| first.is_done(api))?;
    Ok(queue.pop_front_if(|_| done).map(|first| first.memory))
}
