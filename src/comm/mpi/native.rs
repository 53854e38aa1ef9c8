//! MPI's own collectives. They block, which lets the library use its best algorithms; the ranks
//! have compared headers by then, so all of them come.

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use candle_core::{DType, Shape, Tensor};

use super::abi::{Api, Handle};
use super::region::{CHUNK, Region, bytes_of};
use crate::comm::transport::Plan;
use crate::error::Result;
use crate::local::copy::join;
use crate::local::rows::Rows;
use crate::local::uninit::Uninit;
use crate::sharding::{ReduceOp, Split};

/// A collective on CPU tensors. Whoever makes one is the only thread in MPI until it is dropped.
pub(super) struct Native<'a> {
    pub api: &'a Api,
    pub comm: Handle,
    pub me: usize,
    pub dtype: DType,
}

impl Native<'_> {
    pub fn run(&self, plan: Plan) -> Result<Option<Vec<Tensor>>> {
        match plan {
            Plan::Broadcast { tensor, shape, root } => {
                Ok(Some(vec![self.broadcast(tensor, shape, root)?]))
            }
            Plan::AllToAll { parts, shapes } => self.all_to_all(parts, shapes).map(Some),
            Plan::AllGather { tensor, shapes } => self.all_gather(tensor, shapes),
            Plan::Reduce { tensor, op, root } => self.reduce(tensor, op, root),
            Plan::ReduceScatter { parts, op } => self.reduce_scatter(parts, op),
        }
    }

    fn broadcast(&self, tensor: Option<&Tensor>, shape: &Shape, root: usize) -> Result<Tensor> {
        let cast = |bytes: *mut [u8]| {
            (0..bytes.len()).step_by(CHUNK).try_for_each(|start| {
                let len = CHUNK.min(bytes.len() - start) as c_int;
                // SAFETY: the chunk lies within `bytes`, and the root's is only read.
                unsafe {
                    self.api.MPI_Bcast(
                        bytes.byte_add(start).cast(),
                        len,
                        self.api.handles.byte,
                        root as c_int,
                        self.comm,
                    )
                }
            })
        };
        if let Some(tensor) = tensor {
            cast(bytes_of(tensor)?.cast_mut())?;
            return Ok(tensor.clone());
        }
        let mut copy = Uninit::new(shape, self.dtype)?;
        cast(copy.bytes())?;
        // SAFETY: the broadcast has filled it.
        Ok(unsafe { copy.into_tensor() })
    }

    /// Each part goes from its own memory into a buffer of its own, and the caller's stays put.
    fn all_to_all(&self, parts: &[Tensor], shapes: &[Shape]) -> Result<Vec<Tensor>> {
        let keep = parts[self.me].shape() == &shapes[self.me];
        let mut sends = parts.iter().map(bytes_of).collect::<Result<Vec<_>>>()?;
        let buffer = |(rank, shape): (usize, &Shape)| match keep && rank == self.me {
            true => Uninit::new(0, self.dtype),
            // Ranks allocate alike, so their parts for this one tend to lie as its own does.
            false => Uninit::for_copy_of(sends[self.me], shape, self.dtype),
        };
        let mut buffers = shapes.iter().enumerate().map(buffer).collect::<Result<Vec<_>>>()?;
        sends[self.me] = &[];
        let recvs = buffers.iter_mut().map(|buffer| buffer.bytes().cast_const()).collect();
        let describe = |memory: Vec<*const [u8]>| -> Result<_> {
            // SAFETY: this thread alone is in MPI.
            let regions = memory.into_iter().map(|bytes| unsafe { Region::new(self.api, bytes) });
            let regions = regions.collect::<Result<Vec<_>>>()?;
            let (counts, types): (Vec<c_int>, Vec<Handle>) =
                regions.iter().map(|region| (region.count, region.datatype)).unzip();
            Ok((counts, self.api.abi.array(&types), regions))
        };
        let (sends, recvs, starts) = (describe(sends)?, describe(recvs)?, vec![0; parts.len()]);
        // MPICH refuses a send buffer that equals the receive buffer, as two `MPI_BOTTOM`s would.
        let (offset, back) = (8, vec![-8; parts.len()]);
        // SAFETY: every array has an entry for each rank, and the regions are alive and disjoint.
        unsafe {
            self.api.MPI_Alltoallw(
                null::<u8>().wrapping_add(offset).cast(),
                sends.0.as_ptr(),
                back.as_ptr(),
                sends.1.as_ptr().cast(),
                null_mut(),
                recvs.0.as_ptr(),
                starts.as_ptr(),
                recvs.1.as_ptr().cast(),
                self.comm,
            )?;
        }
        // SAFETY: MPI has filled every buffer.
        let mut received: Vec<Tensor> =
            buffers.into_iter().map(|buffer| unsafe { buffer.into_tensor() }).collect();
        if keep {
            received[self.me] = parts[self.me].clone();
        }
        Ok(received)
    }

    fn all_gather(&self, tensor: &Tensor, shapes: &[Shape]) -> Result<Option<Vec<Tensor>>> {
        let split = Split::from_shares(&shapes.iter().map(Shape::elem_count).collect::<Vec<_>>());
        let width = self.dtype.size_in_bytes();
        if !(1..=CHUNK).contains(&(split.len() * width)) {
            return Ok(None);
        }
        let in_bytes = |rank| {
            ((split.span(rank).start * width) as c_int, (split.share(rank) * width) as c_int)
        };
        let (starts, lens): (Vec<c_int>, Vec<c_int>) = (0..shapes.len()).map(in_bytes).unzip();
        let (mut all, mine, byte) =
            (Uninit::new(split.len(), self.dtype)?, bytes_of(tensor)?, self.api.handles.byte);
        // An empty slice may have address 1, which is Open MPI's `MPI_IN_PLACE`.
        let from = if mine.is_empty() { null() } else { mine.cast() };
        // SAFETY: `all` holds every rank's run, and `mine` has the length given.
        unsafe {
            self.api.MPI_Allgatherv(
                from,
                mine.len() as c_int,
                byte,
                all.bytes().cast(),
                lens.as_ptr(),
                starts.as_ptr(),
                byte,
                self.comm,
            )?;
        }
        // SAFETY: the runs cover it.
        let all = unsafe { all.into_tensor() };
        let part =
            |(rank, shape)| Ok(Rows::Range(split.span(rank)).select(&all, 0)?.reshape(shape)?);
        shapes.iter().enumerate().map(part).collect::<Result<_>>().map(Some)
    }

    fn reduce(
        &self,
        tensor: &Tensor,
        op: ReduceOp,
        root: Option<usize>,
    ) -> Result<Option<Vec<Tensor>>> {
        let Some((datatype, op)) = self.arithmetic(op) else { return Ok(None) };
        let mine = root.is_none_or(|root| root == self.me);
        let term = bytes_of(tensor)?;
        let mut total =
            mine.then(|| Uninit::for_copy_of(term, tensor.shape(), self.dtype)).transpose()?;
        for start in (0..term.len()).step_by(CHUNK) {
            let len = (CHUNK.min(term.len() - start) / self.dtype.size_in_bytes()) as c_int;
            let to = total
                .as_mut()
                .map_or(null_mut(), |total| total.bytes().wrapping_byte_add(start).cast());
            // SAFETY: both chunks have `len` elements; off the root there is none to write.
            unsafe {
                let from = term.byte_add(start).cast();
                match root {
                    Some(root) => self.api.MPI_Reduce(
                        from,
                        to,
                        len,
                        datatype,
                        op,
                        root as c_int,
                        self.comm,
                    )?,
                    None => self.api.MPI_Allreduce(from, to, len, datatype, op, self.comm)?,
                }
            }
        }
        // SAFETY: the chunks cover it.
        Ok(Some(Vec::from_iter(total.map(|total| unsafe { total.into_tensor() }))))
    }

    fn reduce_scatter(&self, parts: &[Tensor], op: ReduceOp) -> Result<Option<Vec<Tensor>>> {
        let bytes =
            parts.iter().map(Tensor::elem_count).sum::<usize>() * self.dtype.size_in_bytes();
        let Some((datatype, op)) = self.arithmetic(op).filter(|_| (1..=CHUNK).contains(&bytes))
        else {
            return Ok(None);
        };
        let lens: Vec<c_int> = parts.iter().map(|part| part.elem_count() as c_int).collect();
        let terms =
            join(&parts.iter().map(Tensor::flatten_all).collect::<Result<Vec<_>, _>>()?, 0)?;
        let mut total = Uninit::new(parts[self.me].shape(), self.dtype)?;
        // SAFETY: `terms` has every rank's run, and `total` room for this rank's.
        unsafe {
            self.api.MPI_Reduce_scatter(
                bytes_of(&terms)?.cast(),
                total.bytes().cast(),
                lens.as_ptr(),
                datatype,
                op,
                self.comm,
            )?;
            Ok(Some(vec![total.into_tensor()]))
        }
    }

    /// MPI's datatype and op, where every library gives our result. They differ on NaN in min and
    /// max, on unsigned order and on the overflow of small integers, and have no 16-bit floats.
    fn arithmetic(&self, op: ReduceOp) -> Option<(Handle, Handle)> {
        let handles = &self.api.handles;
        let datatype = match self.dtype {
            DType::I32 => handles.i32,
            DType::I64 => handles.i64,
            DType::F32 => handles.f32,
            DType::F64 => handles.f64,
            _ => return None,
        };
        match op {
            ReduceOp::Sum => Some((datatype, handles.sum)),
            ReduceOp::Product => Some((datatype, handles.product)),
            ReduceOp::Min => self.dtype.is_int().then_some((datatype, handles.min)),
            ReduceOp::Max => self.dtype.is_int().then_some((datatype, handles.max)),
        }
    }
}
