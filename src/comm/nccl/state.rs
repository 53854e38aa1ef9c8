//! What one rank holds of NCCL.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};
use candle_core::{Device, Tensor};
use parking_lot::Mutex;

use super::queue::Queue;
use crate::error::{Error, Result};
use crate::local::cuda;

pub(in crate::comm) struct Nccl {
    pub(super) queue: Arc<Queue>,
    pub(super) outbox: Outbox,
    /// The rank's own stream.
    pub(super) compute: Arc<CudaStream>,
    pub(super) device: Device,
}

impl Nccl {
    pub fn new(device: &Device) -> Result<Self> {
        let compute = cuda::stream(device)?;
        let queue = Arc::new(Queue::new(compute.context().clone()));
        Ok(Self { queue, outbox: Outbox::default(), compute, device: device.clone() })
    }
}

/// The tensors on offer, each with the event that marks it as written.
#[derive(Default)]
pub(super) struct Outbox {
    pub(super) tensors: Mutex<HashMap<u64, (Tensor, CudaEvent)>>,
    pub(super) serial: AtomicU64,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.tensors.lock().is_empty()
    }

    pub fn clear(&self) {
        self.tensors.lock().clear();
    }

    pub fn take(&self, serial: u64) -> Result<(Tensor, CudaEvent)> {
        self.tensors
            .lock()
            .remove(&serial)
            .ok_or_else(|| Error::other("no such tensor is on offer"))
    }
}
