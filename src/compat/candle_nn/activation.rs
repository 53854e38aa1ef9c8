//! Activations as modules.

pub use candle_nn::Activation;
use candle_nn::Init;

use super::ops;
use super::var_builder::VarBuilder;
use crate::compat::candle::{Module, Result, Tensor};
use crate::local::dims::with_len;

impl Module for Activation {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match *self {
            Self::Elu(alpha) => x.elu(alpha),
            Self::Gelu => x.gelu_erf(),
            Self::GeluPytorchTanh | Self::NewGelu => x.gelu(),
            Self::HardSigmoid => ops::hard_sigmoid(x),
            Self::HardSwish => ops::hard_sigmoid(x)?.mul(x),
            Self::LeakyRelu(slope) => ops::leaky_relu(x, slope),
            Self::Mish => ops::mish(x),
            Self::Relu => x.relu(),
            Self::Relu2 => x.relu()?.sqr(),
            Self::Relu6 => x.clamp(0, 6),
            Self::Sigmoid => ops::sigmoid(x),
            Self::Silu | Self::Swish => x.silu(),
            Self::Swiglu => ops::swiglu(x),
        }
    }
}

#[derive(Clone, Debug)]
pub struct PReLU {
    weight: Tensor,
    is_scalar: bool,
}

impl PReLU {
    pub fn new(weight: Tensor, is_scalar: bool) -> Self {
        Self { weight, is_scalar }
    }

    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    pub fn is_scalar(&self) -> bool {
        self.is_scalar
    }
}

impl Module for PReLU {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let slope = match x.dims() {
            _ if self.is_scalar => self.weight.reshape(())?,
            dims @ &[_, channels, ..] if dims != self.weight.dims() => {
                self.weight.reshape(with_len(&vec![1; dims.len()], 1, channels))?
            }
            _ => self.weight.clone(),
        };
        Ok(x.value().prelu(&slope.value())?.into())
    }
}

pub fn prelu(channels: Option<usize>, vb: VarBuilder) -> Result<PReLU> {
    let weight = vb.get_with_hints(channels.unwrap_or(1), "weight", Init::Const(0.25))?;
    Ok(PReLU::new(weight, channels.is_none()))
}
