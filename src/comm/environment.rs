//! What a rank runs on.

use serde::{Deserialize, Serialize};

use super::communicator::Communicator;
use super::locality::host_name;
use crate::error::Result;

/// What one rank runs on, as people read it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Environment {
    /// The name of its machine.
    pub host: String,
    /// `cpu`, or the number, model and memory of its GPU.
    pub device: String,
    /// The libraries of MPI, CUDA, cuDNN and NCCL that it uses, with their versions.
    pub libraries: Vec<String>,
}

impl Environment {
    pub(crate) fn of(world: &Communicator) -> Result<Self> {
        let libraries = Vec::from_iter(world.endpoint.transport.library());
        let on_cpu = Self { host: host_name(), device: "cpu".into(), libraries };
        #[cfg(feature = "cuda")]
        if world.device().is_cuda() {
            use crate::local::cuda::{Gpu, describe, driver};
            let mut on_gpu = Self { device: describe(world.device())?, ..on_cpu };
            on_gpu.libraries.push(driver()?);
            let cudnn = Gpu::of(world.device()).and_then(|gpu| gpu.cudnn());
            on_gpu
                .libraries
                .extend(cudnn.map(|code| format!("cuDNN {}.{}", code / 10_000, code / 100 % 100)));
            #[cfg(feature = "nccl")]
            on_gpu.libraries.push(super::nccl::version()?);
            return Ok(on_gpu);
        }
        Ok(on_cpu)
    }
}
