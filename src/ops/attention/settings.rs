//! What a call of attention asks for, beside its three inputs.

use crate::error::{Result, ensure};
use crate::local::attention::MaskKind;
use crate::local::generate::Stream;
use crate::tensor::ShardTensor;

/// The options of [`ShardTensor::scaled_dot_product_attention_with`]. They mean what they do in PyTorch's
/// function of that name, and the key padding what it does in its `MultiheadAttention`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    pub(crate) causal: bool,
    scale: Option<f64>,
    mask: Option<ShardTensor>,
    key_padding: Option<ShardTensor>,
    dropout: f64,
}

impl AttentionOptions {
    /// Every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether query `i` sees only keys `0..=i`.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets what the scores are multiplied by. It is otherwise `1 / √width`.
    pub fn scale(self, scale: impl Into<Option<f64>>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// Sets a mask that broadcasts to `[batch, heads, queries, keys]`. One of u8 hides a key where it is 0.
    /// One of the queries' dtype is added to the scaled scores.
    pub fn mask(self, mask: &ShardTensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Sets which keys are padding, and so hidden: those where `[batch, keys]` of u8 is not 0.
    pub fn key_padding(self, padding: &ShardTensor) -> Self {
        Self { key_padding: Some(padding.clone()), ..self }
    }

    /// Sets the probability with which a weight is dropped. Leave it at 0 outside training.
    pub fn dropout(self, p: f64) -> Self {
        Self { dropout: p, ..self }
    }

    /// The settings for these queries, and the masks in four dims.
    #[track_caller]
    pub(super) fn resolve(&self, q: &ShardTensor) -> Result<(Settings, Vec<ShardTensor>)> {
        let (mut kinds, mut masks, p) = (Vec::new(), Vec::new(), self.dropout);
        ensure!(
            (0. ..1.).contains(&p),
            "attention",
            "the probability of dropout must be from 0 to below 1, but is {p}"
        );
        if let Some(mask) = &self.mask {
            kinds.push(if mask.dtype().is_float() { MaskKind::Add } else { MaskKind::Keep });
            masks.push((mask.rank()..4).try_fold(mask.clone(), |mask, _| mask.unsqueeze(0))?);
        }
        if let Some(padding) = &self.key_padding {
            ensure!(
                padding.rank() == 2,
                "attention",
                "the key padding must be [batch, keys], but is {:?}",
                padding.dims()
            );
            kinds.push(MaskKind::Hide);
            masks.push(padding.unsqueeze(1)?.unsqueeze(1)?);
        }
        let scale =
            self.scale.unwrap_or(q.dims().last().map_or(1., |&width| width as f64).sqrt().recip());
        let dropout = (p > 0.).then(|| (q.mesh().next_stream(), p));
        Ok((Settings { causal: self.causal, scale, masks: kinds, dropout }, masks))
    }
}

#[derive(Debug)]
pub(super) struct Settings {
    pub causal: bool,
    pub scale: f64,
    /// Of the inputs after the third.
    pub masks: Vec<MaskKind>,
    pub dropout: Option<(Stream, f64)>,
}
