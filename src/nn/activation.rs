//! What stands between the linear layers of an MLP.

use super::module::Module;
use crate::error::Result;
use crate::tensor::ShardTensor;

/// An activation function.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// The fastest, as it is fused with the layer before it. Its second derivative is zero.
    #[default]
    Relu,
    /// With this slope below zero.
    LeakyRelu(f64),
    /// With an `alpha` of 1.
    Elu,
    /// In its exact form.
    Gelu,
    /// `x * sigmoid(x)`.
    Silu,
    /// The hyperbolic tangent.
    Tanh,
}

impl Module for Activation {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        match *self {
            Self::Relu => x.relu(),
            Self::LeakyRelu(slope) => x.leaky_relu(slope),
            Self::Elu => x.elu(1.),
            Self::Gelu => x.gelu_erf(),
            Self::Silu => x.silu(),
            Self::Tanh => x.tanh(),
        }
    }
}
