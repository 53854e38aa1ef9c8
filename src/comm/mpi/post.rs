//! Letters and their tensors as non-blocking MPI messages.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::ptr::{null, null_mut};

use candle_core::Tensor;

use super::abi::{Api, Handle, Status};
use super::region::{Region, bytes_of};
use crate::comm::letter::{Letter, Mail};
use crate::error::{Error, Result};
use crate::local::host::Buffer;

const LETTER: c_int = 0;
const TENSOR: c_int = 1;

/// A letter on the wire, with the dtype and dims of each tensor that follows it.
type Envelope = (Letter, Vec<(String, Vec<usize>)>);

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
            // SAFETY: the request is active, and `Post` is used by one thread at a time.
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
    envelopes: VecDeque<InFlight<Vec<u8>>>,
    parcels: VecDeque<InFlight<(Letter, Vec<Buffer>)>>,
}

/// The messages of one job. Whoever has it mutably is the only one in MPI.
/// Its memory must outlive its requests: it is only dropped once `is_idle`, and else leaked.
pub(super) struct Post {
    api: &'static Api,
    pub comm: Handle,
    outgoing: VecDeque<InFlight<(Vec<u8>, Vec<Tensor>)>>,
    incoming: HashMap<usize, Incoming>,
    pub arrived: VecDeque<Mail>,
    /// Letters posted to each rank.
    pub sent: Vec<i64>,
    /// Letters that have arrived whole, from all ranks.
    pub received: i64,
}

impl Post {
    pub fn new(api: &'static Api, comm: Handle, size: usize) -> Self {
        let (outgoing, incoming, arrived) = Default::default();
        Self { api, comm, outgoing, incoming, arrived, sent: vec![0; size], received: 0 }
    }

    pub fn send(&mut self, to: usize, letter: Letter, tensors: &[Tensor]) -> Result<()> {
        let contents = tensors
            .iter()
            .map(|tensor| (tensor.dtype().as_str().to_owned(), tensor.dims().to_vec()));
        let envelope: Envelope = (letter, contents.collect());
        let envelope = postcard::to_stdvec(&envelope).map_err(Error::other)?;
        let len = c_int::try_from(envelope.len()).map_err(Error::other)?;
        self.sent[to] += 1;
        let InFlight { requests, memory: (envelope, tensors) } =
            self.outgoing.push_back_mut(InFlight::new((envelope, tensors.to_vec())));
        let (api, to, mut request) = (self.api, to as c_int, Handle::default());
        // SAFETY: `outgoing` keeps the envelope and the tensors until their requests are done.
        unsafe {
            api.MPI_Isend(
                envelope.as_ptr().cast(),
                len,
                api.handles.byte,
                to,
                LETTER,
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
            while let Some(envelope) = pop_done(&mut incoming.envelopes, api)? {
                let (letter, contents): Envelope =
                    postcard::from_bytes(&envelope).map_err(Error::other)?;
                let buffer = |(dtype, dims): (String, Vec<usize>)| {
                    Buffer::new(dims, dtype.parse().map_err(Error::other)?)
                };
                let buffers = contents.into_iter().map(buffer).collect::<Result<_>>()?;
                let parcel = incoming.parcels.push_back_mut(InFlight::new((letter, buffers)));
                for buffer in &mut parcel.memory.1 {
                    let mut request = Handle::default();
                    // SAFETY: `parcels` keeps the buffer until its request is done.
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
                    parcel.requests.push(request);
                }
            }
            while let Some((letter, buffers)) = pop_done(&mut incoming.parcels, api)? {
                let tensors = buffers.into_iter().map(Buffer::into_tensor).collect();
                self.arrived.push_back(Mail { from, letter, tensors });
                self.received += 1;
            }
        }
        self.incoming
            .retain(|_, incoming| !incoming.envelopes.is_empty() || !incoming.parcels.is_empty());
        Ok(())
    }

    /// Begins to receive the next envelope, if one is waiting.
    fn accept(&mut self) -> Result<bool> {
        let (api, byte) = (self.api, self.api.handles.byte);
        let (mut found, mut len, mut status, mut request) =
            (0, 0, Status::default(), Handle::default());
        // SAFETY: the outputs are locals, and `envelopes` keeps the buffer until its request is done.
        unsafe {
            api.MPI_Iprobe(api.abi.any_source(), LETTER, self.comm, &mut found, &mut status)?;
            if found == 0 {
                return Ok(false);
            }
            api.MPI_Get_count(&status, byte, &mut len)?;
            let from = api.abi.source(&status);
            let envelopes = &mut self.incoming.entry(from).or_default().envelopes;
            let envelope = envelopes.push_back_mut(InFlight::new(vec![0u8; len as usize]));
            api.MPI_Irecv(
                envelope.memory.as_mut_ptr().cast(),
                len,
                byte,
                from as c_int,
                LETTER,
                self.comm,
                &mut request,
            )?;
            envelope.requests.push(request);
        }
        Ok(true)
    }
}

fn pop_done<T>(queue: &mut VecDeque<InFlight<T>>, api: &Api) -> Result<Option<T>> {
    let done = queue.front_mut().map_or(Ok(false), |first| first.is_done(api))?;
    Ok(queue.pop_front_if(|_| done).map(|first| first.memory))
}
