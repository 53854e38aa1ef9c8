//! Layer norm and RMS norm.

pub use candle_nn::LayerNormConfig;
use candle_nn::init::{ONE, ZERO};

use super::var_builder::VarBuilder;
use crate::compat::candle::{Module, Result, Tensor};
use crate::{dispatch, ops};

#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Option<Tensor>,
    remove_mean: bool,
    eps: f64,
}

impl LayerNorm {
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self { weight, bias: Some(bias), remove_mean: true, eps }
    }

    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self { weight, bias: None, remove_mean: true, eps }
    }

    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self { weight, bias: None, remove_mean: false, eps }
    }

    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    pub fn eps(&self) -> f64 {
        self.eps
    }

    pub fn remove_mean(&self) -> bool {
        self.remove_mean
    }
}

impl Module for LayerNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let bias = self.bias.clone().map_or_else(|| self.weight.zeros_like(), Ok)?;
        let op = ops::LayerNorm { eps: self.eps, center: self.remove_mean };
        Ok(dispatch::call(op, &[&x.value(), &self.weight.value(), &bias.value()])?.into())
    }
}

#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    pub fn eps(&self) -> f64 {
        self.0.eps
    }

    #[track_caller]
    pub fn forward_diff(&self, x: &Tensor) -> Result<Tensor> {
        self.forward(x)
    }
}

impl Module for RmsNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

pub fn layer_norm<C: Into<LayerNormConfig>>(
    width: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    let LayerNormConfig { eps, remove_mean, affine } = config.into();
    // Older files have the second names.
    let get = |name, older, init| {
        let is_old = !vb.contains_tensor(name) && vb.contains_tensor(older);
        vb.get_with_hints(width, if is_old { older } else { name }, init)
    };
    let weight = get("weight", "gamma", ONE)?;
    Ok(LayerNorm {
        weight,
        bias: affine.then(|| get("bias", "beta", ZERO)).transpose()?,
        remove_mean,
        eps,
    })
}

pub fn layer_norm_no_bias(width: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    layer_norm(width, LayerNormConfig { eps, remove_mean: true, affine: false }, vb)
}

pub fn rms_norm(width: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    layer_norm(width, LayerNormConfig { eps, remove_mean: false, affine: false }, vb).map(RmsNorm)
}
