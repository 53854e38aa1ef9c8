//! Functions from a tensor to a tensor.

use candle_core::Result;

use super::tensor::Tensor;

pub trait Module {
    fn forward(&self, x: &Tensor) -> Result<Tensor>;
}

/// A module that is told whether it trains.
pub trait ModuleT {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor>;
}

impl<F: Fn(&Tensor) -> Result<Tensor>> Module for F {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self(x)
    }
}

impl<M: Module> Module for Option<&M> {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.map_or_else(|| Ok(x.clone()), |module| module.forward(x))
    }
}

impl<M: Module> ModuleT for M {
    #[track_caller]
    fn forward_t(&self, x: &Tensor, _: bool) -> Result<Tensor> {
        self.forward(x)
    }
}

impl Tensor {
    #[track_caller]
    pub fn apply<M: Module>(&self, module: &M) -> Result<Self> {
        module.forward(self)
    }

    #[track_caller]
    pub fn apply_t<M: ModuleT>(&self, module: &M, train: bool) -> Result<Self> {
        module.forward_t(self, train)
    }
}
