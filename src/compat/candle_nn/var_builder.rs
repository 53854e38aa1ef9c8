//! Where layers get their weights.

use crate::compat::candle::{DType, Device, Result, Shape, Tensor};
use crate::nn::{Init, Weights};

/// [`Weights`], whose [`params`](Weights::params) are then those of the model.
#[derive(Clone)]
pub struct VarBuilder<'a> {
    pub(super) weights: Weights<'a>,
    device: Device,
}

impl<'a> From<Weights<'a>> for VarBuilder<'a> {
    fn from(weights: Weights<'a>) -> Self {
        Self { device: Device::using(weights.mesh()), weights }
    }
}

impl<'a> From<&Weights<'a>> for VarBuilder<'a> {
    fn from(weights: &Weights<'a>) -> Self {
        weights.clone().into()
    }
}

impl VarBuilder<'_> {
    #[must_use]
    pub fn pp(&self, name: impl ToString) -> Self {
        self.weights.pp(name).into()
    }

    #[must_use]
    pub fn push_prefix(&self, name: impl ToString) -> Self {
        self.pp(name)
    }

    #[must_use]
    pub fn root(&self) -> Self {
        self.weights.root().into()
    }

    #[must_use]
    pub fn set_prefix(&self, prefix: impl ToString) -> Self {
        self.root().pp(prefix)
    }

    #[must_use]
    pub fn to_dtype(&self, dtype: DType) -> Self {
        self.weights.to_dtype(dtype).into()
    }

    #[must_use]
    pub fn set_dtype(self, dtype: DType) -> Self {
        self.to_dtype(dtype)
    }

    pub fn prefix(&self) -> String {
        self.weights.prefix().into()
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn dtype(&self) -> DType {
        self.weights.dtype()
    }

    pub fn contains_tensor(&self, name: &str) -> bool {
        self.weights.contains(name)
    }

    pub fn get(&self, shape: impl Into<Shape>, name: &str) -> Result<Tensor> {
        self.get_with_hints(shape, name, candle_nn::Init::default())
    }

    pub fn get_with_hints(
        &self,
        shape: impl Into<Shape>,
        name: &str,
        hints: candle_nn::Init,
    ) -> Result<Tensor> {
        let shape = shape.into();
        Ok(self.weights.get(&shape, name, Init::from_hint(hints, &shape))?.into())
    }

    pub fn get_with_hints_dtype(
        &self,
        shape: impl Into<Shape>,
        name: &str,
        hints: candle_nn::Init,
        dtype: DType,
    ) -> Result<Tensor> {
        self.to_dtype(dtype).get_with_hints(shape, name, hints)
    }
}

/// Uniform within one over the root of `count`.
pub(super) fn uniform_for(count: usize) -> candle_nn::Init {
    let up = (count.max(1) as f64).sqrt().recip();
    candle_nn::Init::Uniform { lo: -up, up }
}
