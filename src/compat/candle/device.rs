//! Where a model makes its tensors.

use std::cell::RefCell;

use candle_core::{DType, Result};

use crate::error::Error;
use crate::world::{Mesh, WeakMesh};

thread_local! {
    /// The meshes that are in use, up to the last one. It must not keep a job alive.
    static USED: RefCell<Vec<WeakMesh>> = RefCell::default();
}

/// Tensors that are made on a mesh are replicated on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Device {
    /// Stands for the mesh that the model last used. Moving a tensor there leaves it as it is.
    Cpu,
    Mesh(Mesh),
}

impl From<Mesh> for Device {
    fn from(mesh: Mesh) -> Self {
        Self::Mesh(mesh)
    }
}

impl From<&Mesh> for Device {
    fn from(mesh: &Mesh) -> Self {
        mesh.clone().into()
    }
}

impl Device {
    /// Also notes it as the last one used.
    pub(in crate::compat) fn using(mesh: &Mesh) -> Self {
        USED.with_borrow_mut(|used| {
            used.retain(|old| old.is_other_than(mesh));
            used.push(mesh.downgrade());
        });
        mesh.into()
    }

    pub(super) fn mesh(&self) -> Result<Mesh> {
        let reason = "`Device::Cpu` stands for the model's mesh, but there is none yet; make the tensor on `x.device()`";
        match self {
            Self::Cpu => Ok(USED
                .with_borrow(|used| used.iter().rev().find_map(WeakMesh::upgrade))
                .ok_or_else(|| Error::invalid("compat", reason))?),
            Self::Mesh(mesh) => Ok(mesh.clone()),
        }
    }

    fn of_rank(&self) -> &candle_core::Device {
        match self {
            Self::Cpu => &candle_core::Device::Cpu,
            Self::Mesh(mesh) => mesh.world().device(),
        }
    }

    pub fn is_cpu(&self) -> bool {
        self.of_rank().is_cpu()
    }

    pub fn is_cuda(&self) -> bool {
        self.of_rank().is_cuda()
    }

    pub fn is_metal(&self) -> bool {
        self.of_rank().is_metal()
    }

    pub fn supports_bf16(&self) -> bool {
        self.of_rank().supports_bf16()
    }

    pub fn bf16_default_to_f32(&self) -> DType {
        self.of_rank().bf16_default_to_f32()
    }

    pub fn synchronize(&self) -> Result<()> {
        self.of_rank().synchronize()
    }

    pub fn same_device(&self, other: &Self) -> bool {
        self.mesh().ok() == other.mesh().ok()
    }

    pub fn set_seed(&self, seed: u64) -> Result<()> {
        self.mesh().map(|mesh| mesh.set_seed(seed))
    }
}
