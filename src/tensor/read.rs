//! Gets values out of a sharded tensor.

use candle_core::shape::Dim;
use candle_core::{Tensor, WithDType};

use super::shard_tensor::{ShardTensor, refused};
use crate::comm::Scope;
use crate::error::{Result, ensure};
use crate::local::copy::{compact, to_host};
use crate::local::memory::check_allocation;

impl ShardTensor {
    /// This rank's share, off the tape. Does not communicate, and so refuses a `Partial` tensor.
    pub fn to_local(&self) -> Result<Tensor> {
        ensure!(
            !self.sharding().is_partial(),
            "to_local",
            "{self} holds terms, not values; redistribute it first, or take `to_term`"
        );
        Ok(self.to_term())
    }

    /// This rank's share, off the tape, also of a `Partial` tensor: then it is this rank's term, in f32
    /// if the tensor is a 16-bit sum. [`from_share`](Self::from_share) takes it back. Does not communicate.
    pub fn to_term(&self) -> Tensor {
        self.leave_tape();
        self.local.clone()
    }

    /// The global index of each local row along a dim. Does not communicate.
    pub fn global_ids(&self, dim: impl Dim) -> Result<Vec<usize>> {
        let dim = self.dim_index("global_ids", dim)?;
        check_allocation(self.local.dims()[dim].saturating_mul(size_of::<usize>()))?;
        Ok(self.spec.global_ids(dim))
    }

    /// The whole tensor on every rank, off the tape. Communicates, even if it is replicated: that
    /// is when replicas that differ are caught.
    #[track_caller]
    pub fn full_tensor(&self) -> Result<Tensor> {
        const OP: &str = "full_tensor";
        let _scope = Scope::enter(OP, self.lineage);
        if self.sharding().is_replicated() || self.mesh().shape().len() > 1 {
            self.mesh().check_in_step()?;
        }
        let whole = self.spec.with_sharding(OP, self.mesh().replicated())?;
        Ok(self.moved(&whole)?.local)
    }

    /// The value of a replicated tensor without dims. Does not communicate.
    pub fn to_scalar<T: WithDType>(&self) -> Result<T> {
        self.read("to_scalar", Tensor::to_scalar)
    }

    /// The same as [`to_scalar`](Self::to_scalar).
    pub fn to_vec0<T: WithDType>(&self) -> Result<T> {
        self.read("to_vec0", Tensor::to_vec0)
    }

    /// The values of a replicated tensor of one dim. Does not communicate.
    pub fn to_vec1<T: WithDType>(&self) -> Result<Vec<T>> {
        self.read("to_vec1", Tensor::to_vec1)
    }

    /// The values of a replicated tensor of two dims. Does not communicate.
    pub fn to_vec2<T: WithDType>(&self) -> Result<Vec<Vec<T>>> {
        self.read("to_vec2", Tensor::to_vec2)
    }

    /// The values of a replicated tensor of three dims. Does not communicate.
    pub fn to_vec3<T: WithDType>(&self) -> Result<Vec<Vec<Vec<T>>>> {
        self.read("to_vec3", Tensor::to_vec3)
    }

    fn read<T>(
        &self,
        op: &'static str,
        read: impl Fn(&Tensor) -> candle_core::Result<T>,
    ) -> Result<T> {
        ensure!(
            self.sharding().is_replicated(),
            op,
            "{self} is not replicated; call `full_tensor` on every rank for the whole, or `to_local` for this rank's share"
        );
        self.leave_tape();
        check_allocation(self.spec.bytes())?;
        // candle panics on some empty views.
        let whole = if self.elem_count() == 0 { &compact(&self.local)? } else { &self.local };
        read(&to_host(whole)?).map_err(|error| refused(op, error))
    }
}
