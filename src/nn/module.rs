//! Functions from a tensor to a tensor.

use std::sync::Arc;

use crate::error::Result;
use crate::tensor::ShardTensor;

/// A layer or a model. Functions and closures, such as `ShardTensor::relu`, are modules too.
pub trait Module {
    /// Applies it. Communicates as its ops do.
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor>;
}

impl<F: Fn(&ShardTensor) -> Result<ShardTensor>> Module for F {
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        self(x)
    }
}

impl ShardTensor {
    /// Applies a module to this tensor. Communicates as the module does.
    pub fn apply(&self, module: &(impl Module + ?Sized)) -> Result<Self> {
        module.forward(self)
    }
}

/// Modules, one after another.
#[derive(Clone, Default)]
pub struct Sequential(Vec<Arc<dyn Module + Send + Sync>>);

impl Sequential {
    /// With no modules, it changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a module.
    #[must_use]
    #[allow(clippy::should_implement_trait)]
    pub fn add(mut self, module: impl Module + Send + Sync + 'static) -> Self {
        self.0.push(Arc::new(module));
        self
    }
}

impl Module for Sequential {
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        self.0.iter().try_fold(x.clone(), |x, module| module.forward(&x))
    }
}
