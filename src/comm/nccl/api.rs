//! The calls into NCCL. cudarc's own `Comm` can neither be polled nor change threads.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::nccl::sys::{
    self, ncclDataType_t as Type, ncclRedOp_t as Op, ncclResult_t as Status,
};
use candle_core::{DType, Tensor};

use crate::error::{Error, Result};
use crate::local::cuda::address;
use crate::local::host::byte_len;
use crate::sharding::ReduceOp;

/// What the ranks of a new communicator have in common.
pub(super) struct Id(sys::ncclUniqueId);

impl Id {
    pub fn new() -> Result<Self> {
        let mut id = sys::ncclUniqueId { internal: [0; _] };
        // SAFETY: the output is a local.
        check(unsafe { sys::ncclGetUniqueId(&mut id) })?;
        Ok(Self(id))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        bytemuck::cast_slice(&self.0.internal).to_vec()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let internal = bytemuck::cast_slice(bytes).try_into().map_err(Error::other)?;
        Ok(Self(sys::ncclUniqueId { internal }))
    }
}

/// The start of `ncclConfig_t`, which grows with every release. NCCL reads `size` bytes of it, and
/// gives the fields that are newer than `version` their defaults.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
}

/// One call of a group. Tensors are contiguous, on the GPU and not empty.
pub(super) enum Step {
    Send {
        input: Tensor,
        to: usize,
    },
    Receive {
        output: Tensor,
        from: usize,
    },
    Broadcast {
        buffer: Tensor,
        root: usize,
    },
    AllGather {
        input: Tensor,
        output: Tensor,
    },
    /// To every rank if there is no root.
    Reduce {
        input: Tensor,
        output: Option<Tensor>,
        op: ReduceOp,
        root: Option<usize>,
    },
}

impl Step {
    pub fn buffers(&self) -> Vec<Tensor> {
        match self {
            Self::Send { input: one, .. }
            | Self::Receive { output: one, .. }
            | Self::Broadcast { buffer: one, .. } => vec![one.clone()],
            Self::AllGather { input, output } => vec![input.clone(), output.clone()],
            Self::Reduce { input, output, .. } => output.iter().chain([input]).cloned().collect(),
        }
    }
}

/// A communicator whose calls never block. Dropping it aborts what it is doing.
pub(super) struct Comm(sys::ncclComm_t);

// SAFETY: any thread may use a communicator, one at a time, and this type is not `Sync`.
unsafe impl Send for Comm {}

impl Comm {
    /// Begins to connect the GPU of the current context with the others.
    pub fn join(id: Id, size: usize, rank: usize) -> Result<Self> {
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21400,
            blocking: 0,
            cga_cluster_size: c_int::MIN,
        };
        let (mut comm, config) = (null_mut(), (&raw mut config).cast());
        // SAFETY: the output is a local, and NCCL copies no more of the configuration than there is.
        check(unsafe {
            sys::ncclCommInitRankConfig(&mut comm, size as c_int, id.0, rank as c_int, config)
        })?;
        Ok(Self(comm))
    }

    /// Whether it has carried out the last call, and may get another. Fails if a transfer has.
    pub fn is_ready(&self) -> Result<bool> {
        let mut state = Status::ncclSuccess;
        // SAFETY: the communicator is alive, and the output is a local.
        check(unsafe { sys::ncclCommGetAsyncError(self.0, &mut state) })?;
        check(state).map(|()| state == Status::ncclSuccess)
    }

    /// Issues the steps as one group, so that none waits for another.
    ///
    /// # Safety
    /// Their tensors must live until the stream has run them, or the communicator is dropped.
    pub unsafe fn enqueue(&self, steps: &[Step], stream: &CudaStream) -> Result<()> {
        // SAFETY: the group is ended whatever happens in it, and the caller keeps the tensors.
        unsafe {
            check(sys::ncclGroupStart())?;
            let issued = steps.iter().try_for_each(|step| check(self.issue(step, stream)?));
            issued.and(check(sys::ncclGroupEnd()))
        }
    }

    unsafe fn issue(&self, step: &Step, stream: &CudaStream) -> Result<Status> {
        const BYTES: Type = Type::ncclUint8;
        let at = |tensor| address(tensor).map(|at| without_provenance_mut::<c_void>(at as usize));
        let (comm, stream) = (self.0, stream.cu_stream().cast());
        // SAFETY: each count is that of its tensor, and an all-gather's output has one for each rank.
        Ok(unsafe {
            match *step {
                Step::Send { ref input, to } => {
                    sys::ncclSend(at(input)?, byte_len(input), BYTES, to as c_int, comm, stream)
                }
                Step::Receive { ref output, from } => {
                    sys::ncclRecv(at(output)?, byte_len(output), BYTES, from as c_int, comm, stream)
                }
                Step::Broadcast { ref buffer, root } => {
                    let (len, buffer) = (byte_len(buffer), at(buffer)?);
                    sys::ncclBroadcast(buffer, buffer, len, BYTES, root as c_int, comm, stream)
                }
                Step::AllGather { ref input, ref output } => sys::ncclAllGather(
                    at(input)?,
                    at(output)?,
                    byte_len(input),
                    BYTES,
                    comm,
                    stream,
                ),
                Step::Reduce { ref input, ref output, op, root } => {
                    let (dtype, op) = reduction(input.dtype(), op).expect("`can_reduce` was asked");
                    let (len, input) = (input.elem_count(), at(input)?);
                    // Only the root's output is used.
                    let output = output.as_ref().map_or(Ok(null_mut()), at)?;
                    match root {
                        Some(root) => sys::ncclReduce(
                            input,
                            output,
                            len,
                            dtype,
                            op,
                            root as c_int,
                            comm,
                            stream,
                        ),
                        None => sys::ncclAllReduce(input, output, len, dtype, op, comm, stream),
                    }
                }
            }
        })
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. Destroying it instead would wait for lost peers.
        unsafe { sys::ncclCommAbort(self.0) };
    }
}

pub(super) fn can_reduce(dtype: DType, op: ReduceOp) -> bool {
    reduction(dtype, op).is_some()
}

/// NCCL would sum narrow floats in their own precision, and does not let NaN win an extreme.
fn reduction(dtype: DType, op: ReduceOp) -> Option<(Type, Op)> {
    let op = match op {
        ReduceOp::Sum => Op::ncclSum,
        ReduceOp::Product => Op::ncclProd,
        _ if dtype.is_float() => return None,
        ReduceOp::Min => Op::ncclMin,
        ReduceOp::Max => Op::ncclMax,
    };
    let dtype = match dtype {
        DType::U8 => Type::ncclUint8,
        DType::U32 => Type::ncclUint32,
        DType::I32 => Type::ncclInt32,
        DType::I64 => Type::ncclInt64,
        DType::F32 => Type::ncclFloat32,
        DType::F64 => Type::ncclFloat64,
        _ => return None,
    };
    Some((dtype, op))
}

pub(in crate::comm) fn version() -> Result<String> {
    let mut code = 0;
    // SAFETY: the output is a local.
    check(unsafe { sys::ncclGetVersion(&mut code) })?;
    Ok(format!("NCCL {}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}

fn check(status: Status) -> Result<()> {
    if matches!(status, Status::ncclSuccess | Status::ncclInProgress) {
        return Ok(());
    }
    // SAFETY: both give strings that NCCL keeps, and the second ignores its argument.
    let [kind, details] = unsafe {
        [sys::ncclGetErrorString(status), sys::ncclGetLastError(null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    let reason = format!(
        "{kind}: {details} (NCCL_DEBUG=INFO tells more; SHARDTENSOR_NCCL=0 does without it)"
    );
    Err(Error::Transport { library: "NCCL", reason })
}
