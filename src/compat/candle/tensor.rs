//! The tensor, and what can be read of it.

use std::fmt;

use candle_core::shape::Dim;
use candle_core::{DType, Result, Shape, WithDType};

use super::device::Device;
use crate::error::Error;
use crate::nn::Param;
use crate::tensor::{ShardTensor, Spec};

/// A [`ShardTensor`], or a [`Param`], which has its current value whenever it is used.
#[derive(Clone)]
pub struct Tensor {
    source: Source,
    spec: Spec,
    device: Device,
}

#[derive(Clone)]
enum Source {
    Value(ShardTensor),
    Param(Param),
}

impl From<ShardTensor> for Tensor {
    fn from(x: ShardTensor) -> Self {
        Self { spec: x.spec.clone(), device: Device::using(x.mesh()), source: Source::Value(x) }
    }
}

impl From<&ShardTensor> for Tensor {
    fn from(x: &ShardTensor) -> Self {
        x.clone().into()
    }
}

impl From<Param> for Tensor {
    fn from(param: Param) -> Self {
        Self { source: Source::Param(param.clone()), ..param.tensor().into() }
    }
}

impl From<&Tensor> for ShardTensor {
    fn from(x: &Tensor) -> Self {
        x.value()
    }
}

impl From<Tensor> for ShardTensor {
    fn from(x: Tensor) -> Self {
        x.value()
    }
}

macro_rules! dims {
    ($($name:ident -> $type:ty),+) => {$(
        pub fn $name(&self) -> Result<$type> {
            self.shape().$name()
        }
    )+};
}

macro_rules! readers {
    ($($name:ident -> $type:ty),+) => {$(
        /// Every rank gets all the values. Communicates unless the tensor is replicated.
        #[track_caller]
        pub fn $name<T: WithDType>(&self) -> Result<$type> {
            Ok(self.value().detach().replicated()?.$name()?)
        }
    )+};
}

impl Tensor {
    pub(in crate::compat) fn value(&self) -> ShardTensor {
        match &self.source {
            Source::Value(x) => x.clone(),
            Source::Param(param) if param.is_statistic() => param.tensor().with_edge(None),
            Source::Param(param) => param.tensor(),
        }
    }

    pub(in crate::compat) fn param(&self) -> Option<&Param> {
        if let Source::Param(param) = &self.source { Some(param) } else { None }
    }

    pub fn shape(&self) -> &Shape {
        self.spec.shape()
    }

    pub fn dims(&self) -> &[usize] {
        self.spec.dims()
    }

    pub fn dim(&self, dim: impl Dim) -> Result<usize> {
        self.shape().dim(dim)
    }

    pub fn rank(&self) -> usize {
        self.shape().rank()
    }

    pub fn elem_count(&self) -> usize {
        self.shape().elem_count()
    }

    pub fn dtype(&self) -> DType {
        self.spec.dtype()
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn normalize_axis(&self, axis: i64) -> Result<usize> {
        Ok(self.value().normalize_axis(axis)?)
    }

    pub fn track_op(&self) -> bool {
        self.value().track_op()
    }

    dims!(
        dims1 -> usize, dims2 -> (usize, usize), dims3 -> (usize, usize, usize),
        dims4 -> (usize, usize, usize, usize), dims5 -> (usize, usize, usize, usize, usize)
    );

    readers!(to_scalar -> T, to_vec0 -> T, to_vec1 -> Vec<T>, to_vec2 -> Vec<Vec<T>>, to_vec3 -> Vec<Vec<Vec<T>>>);

    #[must_use]
    pub fn detach(&self) -> Self {
        self.value().detach().into()
    }

    /// Always: no op minds strides, and ranks must not branch on their own.
    pub fn is_contiguous(&self) -> bool {
        true
    }

    pub fn contiguous(&self) -> Result<Self> {
        Ok(self.clone())
    }

    pub fn force_contiguous(&self) -> Result<Self> {
        self.copy()
    }

    pub fn copy(&self) -> Result<Self> {
        Ok(self.value().contiguous()?.into())
    }

    #[track_caller]
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        Ok(if dtype == self.dtype() { self.clone() } else { self.value().to_dtype(dtype)?.into() })
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        match device {
            Device::Mesh(mesh) if mesh != self.spec.mesh() => {
                let reason =
                    format!("{self} cannot move to {mesh:?}; `ShardTensor::send_to` does that");
                Err(Error::invalid("to_device", reason).into())
            }
            _ => Ok(self.clone()),
        }
    }
}

impl AsRef<Tensor> for Tensor {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// Shows the spec, and so does not communicate.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?})", self.spec)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
