//! The basic layers. Making one does not communicate, and its clones share its parameters.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::activation::Activation;
use super::module::Module;
use super::param::Param;
use super::weights::{Init, Weights};
use crate::error::{Result, ensure};
use crate::ops;
use crate::tensor::ShardTensor;
use crate::world::LayerKey;

/// `x Wᵀ + b`, with a `weight` of `[outputs, inputs]` and a `bias`.
///
/// Sharding the weight on dim 0 and the next layer's on dim 1 needs one reduction for the two.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Param,
    bias: Option<Param>,
}

impl Linear {
    /// A layer that starts as PyTorch's does.
    pub fn new(inputs: usize, outputs: usize, weights: &Weights) -> Result<Self> {
        let unbiased = Self::without_bias(inputs, outputs, weights)?;
        Ok(Self { bias: Some(weights.get(outputs, "bias", Init::for_fan_in(inputs))?), ..unbiased })
    }

    /// A layer with a weight alone.
    pub fn without_bias(inputs: usize, outputs: usize, weights: &Weights) -> Result<Self> {
        Ok(Self {
            weight: weights.get((outputs, inputs), "weight", Init::for_fan_in(inputs))?,
            bias: None,
        })
    }

    /// The weight.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Param> {
        self.bias.as_ref()
    }

    #[track_caller]
    fn forward_then(&self, x: &ShardTensor, relu: bool) -> Result<ShardTensor> {
        x.linear_then(&self.weight.tensor(), self.bias.as_ref().map(Param::tensor).as_ref(), relu)
    }
}

impl Module for Linear {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        self.forward_then(x, false)
    }
}

/// A `weight` of `[rows, width]`, whose rows are looked up by ids of any shape.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Param,
}

impl Embedding {
    /// A table of standard normal numbers.
    pub fn new(rows: usize, width: usize, weights: &Weights) -> Result<Self> {
        Ok(Self {
            weight: weights.get((rows, width), "weight", Init::Randn { mean: 0., stdev: 1. })?,
        })
    }

    /// The table.
    pub fn weight(&self) -> &Param {
        &self.weight
    }
}

impl Module for Embedding {
    #[track_caller]
    fn forward(&self, ids: &ShardTensor) -> Result<ShardTensor> {
        self.weight.tensor().embedding(ids)
    }
}

/// [`ShardTensor::layer_norm`] with a `weight` and a `bias`.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Param,
    bias: Param,
    eps: f64,
}

impl LayerNorm {
    /// A layer that starts by only normalizing.
    pub fn new(width: usize, eps: f64, weights: &Weights) -> Result<Self> {
        let weight = weights.get(width, "weight", Init::Const(1.))?;
        Ok(Self { weight, bias: weights.get(width, "bias", Init::Const(0.))?, eps })
    }

    /// `self.forward(x)? + residual`, in one pass over memory.
    #[track_caller]
    pub fn forward_add(&self, x: &ShardTensor, residual: &ShardTensor) -> Result<ShardTensor> {
        let norm = ops::LayerNorm { eps: self.eps, center: true };
        norm.then_add([x, &self.weight.tensor(), &self.bias.tensor()], residual)
    }
}

impl Module for LayerNorm {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        x.layer_norm(&self.weight.tensor(), &self.bias.tensor(), self.eps)
    }
}

/// [`ShardTensor::rms_norm`] with a `weight`.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Param,
    eps: f64,
}

impl RmsNorm {
    /// A layer that starts by only normalizing.
    pub fn new(width: usize, eps: f64, weights: &Weights) -> Result<Self> {
        Ok(Self { weight: weights.get(width, "weight", Init::Const(1.))?, eps })
    }

    /// `self.forward(x)? + residual`, in one pass over memory.
    #[track_caller]
    pub fn forward_add(&self, x: &ShardTensor, residual: &ShardTensor) -> Result<ShardTensor> {
        let (norm, weight) =
            (ops::LayerNorm { eps: self.eps, center: false }, self.weight.tensor());
        norm.then_add([x, &weight, &weight.zeros_like()?], residual)
    }
}

impl Module for RmsNorm {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        x.rms_norm(&self.weight.tensor(), self.eps)
    }
}

/// [`ShardTensor::dropout`] during [training](Weights::set_training), and nothing otherwise.
#[derive(Clone, Debug)]
pub struct Dropout {
    p: f64,
    key: LayerKey,
    is_seeded: bool,
    training: Arc<AtomicBool>,
}

impl Dropout {
    /// A layer whose choices follow from the weights' seed and prefix, and from how often it has
    /// been called. Give each its own [`pp`](Weights::pp).
    pub fn new(p: f64, weights: &Weights) -> Self {
        Self {
            p,
            key: weights.random_layer(),
            is_seeded: weights.is_seeded(),
            training: weights.training.clone(),
        }
    }
}

impl Module for Dropout {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        if !self.training.load(Ordering::Relaxed) {
            return Ok(x.clone());
        }
        let stream = x.mesh().world().next_stream(self.key);
        x.dropout_by(if self.is_seeded { stream } else { x.mesh().own_stream(stream) }, self.p)
    }
}

/// Linear layers with an activation between them, and perhaps a layer norm at the end.
///
/// They are named `0`, `2`, `4` and so on, and the norm by the next number, as in a PyTorch
/// `Sequential`.
#[derive(Clone, Debug)]
pub struct Mlp {
    layers: Vec<Linear>,
    norm: Option<LayerNorm>,
    pub(super) activation: Activation,
}

impl Mlp {
    /// Layers between these widths, from the input's to the output's.
    pub fn new(widths: &[usize], weights: &Weights) -> Result<Self> {
        ensure!(
            widths.len() >= 2,
            "mlp",
            "needs the widths of an input and an output, but got {widths:?}"
        );
        let layer = |(index, pair): (usize, &[usize])| {
            Linear::new(pair[0], pair[1], &weights.pp(2 * index))
        };
        Ok(Self {
            layers: widths.windows(2).enumerate().map(layer).collect::<Result<_>>()?,
            norm: None,
            activation: Activation::Relu,
        })
    }

    /// The same, followed by a layer norm with an `eps` of 1e-5.
    pub fn with_norm(widths: &[usize], weights: &Weights) -> Result<Self> {
        let plain = Self::new(widths, weights)?;
        let norm = LayerNorm::new(
            widths[widths.len() - 1],
            1e-5,
            &weights.pp(2 * plain.layers.len() - 1),
        )?;
        Ok(Self { norm: Some(norm), ..plain })
    }

    /// Sets the activation, which starts as a ReLU.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    pub(super) fn first(&self) -> &Linear {
        &self.layers[0]
    }

    /// Everything from a layer on, plus a residual.
    #[track_caller]
    pub(super) fn forward_from(
        &self,
        first: usize,
        x: &ShardTensor,
        residual: Option<&ShardTensor>,
    ) -> Result<ShardTensor> {
        let mut layers = self.layers.iter().enumerate().skip(first);
        let x = layers.try_fold(x.clone(), |x, (index, layer)| match self.activation {
            _ if index + 1 == self.layers.len() => layer.forward(&x),
            Activation::Relu => layer.forward_then(&x, true),
            other => other.forward(&layer.forward(&x)?),
        })?;
        match (&self.norm, residual) {
            (Some(norm), Some(residual)) => norm.forward_add(&x, residual),
            (Some(norm), None) => norm.forward(&x),
            (None, Some(residual)) => x + residual,
            (None, None) => Ok(x),
        }
    }
}

impl Module for Mlp {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        self.forward_from(0, x, None)
    }
}
