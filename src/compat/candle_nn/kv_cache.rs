//! The keys and values of earlier tokens.

use crate::compat::candle::{Result, Tensor};

/// It holds them off the tape.
#[derive(Clone, Debug)]
pub struct ConcatKvCache {
    dim: usize,
    held: Option<(Tensor, Tensor)>,
}

impl ConcatKvCache {
    pub fn new(dim: usize) -> Self {
        Self { dim, held: None }
    }

    pub fn dim(&self) -> usize {
        self.dim
    }

    pub fn current_seq_len(&self) -> usize {
        self.k().and_then(|k| k.dims().get(self.dim).copied()).unwrap_or(0)
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_none()
    }

    pub fn k(&self) -> Option<&Tensor> {
        self.held.as_ref().map(|held| &held.0)
    }

    pub fn v(&self) -> Option<&Tensor> {
        self.held.as_ref().map(|held| &held.1)
    }

    pub fn reset(&mut self) {
        self.held = None;
    }

    /// All so far. Unlike candle's, the new ones keep their gradients, so that the model trains.
    #[track_caller]
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let all = match &self.held {
            Some(old) => {
                (Tensor::cat(&[&old.0, k], self.dim)?, Tensor::cat(&[&old.1, v], self.dim)?)
            }
            None => (k.clone(), v.clone()),
        };
        self.held = Some((all.0.detach(), all.1.detach()));
        Ok(all)
    }
}

/// A [`ConcatKvCache`], which needs no room in advance.
#[derive(Clone, Debug)]
pub struct KvCache(ConcatKvCache);

impl KvCache {
    pub fn new(dim: usize, _max_seq_len: usize) -> Self {
        Self(ConcatKvCache::new(dim))
    }

    pub fn current_seq_len(&self) -> usize {
        self.0.current_seq_len()
    }

    pub fn k(&self) -> Result<Option<Tensor>> {
        Ok(self.0.k().cloned())
    }

    pub fn v(&self) -> Result<Option<Tensor>> {
        Ok(self.0.v().cloned())
    }

    pub fn reset(&mut self) {
        self.0.reset();
    }

    #[track_caller]
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        self.0.append(k, v)
    }
}
