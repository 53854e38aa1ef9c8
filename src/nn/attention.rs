//! Multi-head self-attention.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::layers::Linear;
use super::module::Module;
use super::weights::Weights;
use crate::error::{Result, ensure};
use crate::ops::AttentionOptions;
use crate::tensor::ShardTensor;

/// [`ShardTensor::scaled_dot_product_attention`] of `[batch, tokens, width]` to itself, between the
/// linear layers `q_proj`, `k_proj`, `v_proj` and `out_proj`.
#[derive(Clone, Debug)]
pub struct SelfAttention {
    inputs: [Linear; 3],
    output: Linear,
    head_width: usize,
    causal: bool,
    training: Arc<AtomicBool>,
}

impl SelfAttention {
    /// A layer in which every token sees all. Does not communicate.
    pub fn new(width: usize, heads: usize, weights: &Weights) -> Result<Self> {
        Self::grouped(width, heads, heads, weights)
    }

    /// The same, with fewer heads of keys and values than of queries.
    pub fn grouped(
        width: usize,
        heads: usize,
        key_heads: usize,
        weights: &Weights,
    ) -> Result<Self> {
        ensure!(
            width > 0 && width.is_multiple_of(heads) && heads.is_multiple_of(key_heads),
            "attention",
            "the width {width} must be a multiple of the {heads} heads, and those of the {key_heads} heads of keys"
        );
        let head_width = width / heads;
        let layer = |name, heads| Linear::new(width, heads * head_width, &weights.pp(name));
        let inputs =
            [layer("q_proj", heads)?, layer("k_proj", key_heads)?, layer("v_proj", key_heads)?];
        Ok(Self {
            inputs,
            output: layer("out_proj", heads)?,
            head_width,
            causal: false,
            training: weights.training.clone(),
        })
    }

    /// Sets whether a token sees only itself and those before it.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// [`forward`](Module::forward) with a mask, key padding or dropout. It is causal if either the layer or
    /// the options are, and drops weights only during [training](Weights::set_training).
    ///
    /// A mask hides where it is 0, which is the reverse of `attn_mask` in PyTorch's `MultiheadAttention`. One for
    /// each sample is `[batch, 1, queries, keys]`.
    #[track_caller]
    pub fn forward_with(&self, x: &ShardTensor, options: &AttentionOptions) -> Result<ShardTensor> {
        let (batch, tokens, _) = x.dims3()?;
        let heads = |input: usize| {
            let flat = self.inputs[input].forward(x)?;
            flat.reshape((batch, tokens, flat.dims()[2] / self.head_width, self.head_width))?
                .transpose(1, 2)
        };
        let mut options = options.clone().causal(self.causal || options.causal);
        if !self.training.load(Ordering::Relaxed) {
            options = options.dropout(0.);
        }
        let y = heads(0)?.scaled_dot_product_attention_with(&heads(1)?, &heads(2)?, &options)?;
        self.output.forward(&y.transpose(1, 2)?.flatten_from(2)?)
    }
}

impl Module for SelfAttention {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        self.forward_with(x, &AttentionOptions::new())
    }
}
