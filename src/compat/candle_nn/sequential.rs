//! Modules, one after another.

use crate::compat::candle::{Module, Result, Tensor};

pub struct Sequential(Vec<Box<dyn Module>>);

pub fn seq() -> Sequential {
    Sequential(Vec::new())
}

impl Sequential {
    pub fn len(&self) -> i64 {
        self.0.len() as i64
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[must_use]
    #[allow(clippy::should_implement_trait)]
    pub fn add(mut self, module: impl Module + 'static) -> Self {
        self.0.push(Box::new(module));
        self
    }

    #[must_use]
    pub fn add_fn(self, f: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        self.add(f)
    }

    /// The result of each module.
    pub fn forward_all(&self, x: &Tensor) -> Result<Vec<Tensor>> {
        let mut results = Vec::new();
        for module in &self.0 {
            results.push(module.forward(results.last().unwrap_or(x))?);
        }
        Ok(results)
    }
}

impl Module for Sequential {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.iter().try_fold(x.clone(), |x, module| module.forward(&x))
    }
}
