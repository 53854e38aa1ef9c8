//! The linear layer.

use candle_nn::init::DEFAULT_KAIMING_NORMAL;

use super::var_builder::{VarBuilder, uniform_for};
use crate::compat::candle::{Module, Result, Tensor};

#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias }
    }

    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl Module for Linear {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // candle takes any bias that broadcasts, and the fused op only a vector.
        let bias = self.bias().filter(|bias| Some(bias.dims()) == self.weight.dims().get(..1));
        let y = x.value().linear(&self.weight.value(), bias.map(Tensor::value).as_ref())?;
        match self.bias().filter(|_| bias.is_none()) {
            Some(bias) => Tensor::from(y).broadcast_add(bias),
            None => Ok(y.into()),
        }
    }
}

pub fn linear_b(inputs: usize, outputs: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let weight = vb.get_with_hints((outputs, inputs), "weight", DEFAULT_KAIMING_NORMAL)?;
    let bias = bias.then(|| vb.get_with_hints(outputs, "bias", uniform_for(inputs)));
    Ok(Linear::new(weight, bias.transpose()?))
}

pub fn linear(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(inputs, outputs, true, vb)
}

pub fn linear_no_bias(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(inputs, outputs, false, vb)
}
