//! A table whose rows are looked up.

use candle_nn::Init;

use super::var_builder::VarBuilder;
use crate::compat::candle::{Module, Result, Tensor};

#[derive(Clone, Debug)]
pub struct Embedding {
    embeddings: Tensor,
    hidden_size: usize,
}

impl Embedding {
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        Self { embeddings, hidden_size }
    }

    pub fn embeddings(&self) -> &Tensor {
        &self.embeddings
    }

    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }
}

impl Module for Embedding {
    #[track_caller]
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.embeddings.embedding(ids)
    }
}

pub fn embedding(rows: usize, width: usize, vb: VarBuilder) -> Result<Embedding> {
    let normal = Init::Randn { mean: 0., stdev: 1. };
    Ok(Embedding::new(vb.get_with_hints((rows, width), "weight", normal)?, width))
}
