//! Convolutions and their transposes.

use candle_nn::init::DEFAULT_KAIMING_NORMAL;
pub use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};

use super::batch_norm::BatchNorm;
use super::var_builder::{VarBuilder, uniform_for};
use crate::compat::candle::{Module, Result, Tensor, bail};
use crate::ops::Conv;

/// The weight and the bias, which start as candle's do.
fn parameters(
    op: Conv,
    [inputs, outputs]: [usize; 2],
    taps: &[usize],
    bias: bool,
    vb: &VarBuilder,
) -> Result<(Tensor, Option<Tensor>)> {
    let groups = op.groups.max(1);
    let (channels, inits) = match op.transposed {
        None => ([outputs, inputs / groups], [DEFAULT_KAIMING_NORMAL, uniform_for(inputs)]),
        Some(_) => {
            ([inputs, outputs / groups], [uniform_for(outputs * taps.iter().product::<usize>()); 2])
        }
    };
    let weight = vb.get_with_hints([&channels, taps].concat(), "weight", inits[0])?;
    Ok((weight, bias.then(|| vb.get_with_hints(outputs, "bias", inits[1])).transpose()?))
}

macro_rules! layers {
    ($($Layer:ident $Config:ident $with_bias:ident $without:ident $dims:literal |$config:ident| $groups:expr, $transposed:expr;)+) => {$(
        #[derive(Clone, Debug)]
        pub struct $Layer {
            weight: Tensor,
            bias: Option<Tensor>,
            config: $Config,
        }

        impl $Layer {
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $Config) -> Self {
                Self { weight, bias, config }
            }

            pub fn config(&self) -> &$Config {
                &self.config
            }

            pub fn weight(&self) -> &Tensor {
                &self.weight
            }

            pub fn bias(&self) -> Option<&Tensor> {
                self.bias.as_ref()
            }

            fn op($config: $Config) -> Conv {
                let $Config { padding, stride, dilation, .. } = $config;
                Conv { padding, stride, dilation, groups: $groups, transposed: $transposed }
            }
        }

        impl Module for $Layer {
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let (weight, bias) = (self.weight.value(), self.bias().map(Tensor::value));
                Ok(x.value().conv($dims, Self::op(self.config), &weight, bias.as_ref())?.into())
            }
        }

        layers!(@ $Layer $Config $dims $with_bias true, $without false);
    )+};
    (@ $Layer:ident $Config:ident $dims:literal $($name:ident $bias:literal),+) => {$(
        pub fn $name(inputs: usize, outputs: usize, kernel: usize, config: $Config, vb: VarBuilder) -> Result<$Layer> {
            let (weight, bias) = parameters($Layer::op(config), [inputs, outputs], &[kernel; $dims], $bias, &vb)?;
            Ok($Layer::new(weight, bias, config))
        }
    )+};
}

layers! {
    Conv1d Conv1dConfig conv1d conv1d_no_bias 1 |config| config.groups, None;
    Conv2d Conv2dConfig conv2d conv2d_no_bias 2 |config| config.groups, None;
    ConvTranspose1d ConvTranspose1dConfig conv_transpose1d conv_transpose1d_no_bias 1
        |config| config.groups, Some(config.output_padding);
    ConvTranspose2d ConvTranspose2dConfig conv_transpose2d conv_transpose2d_no_bias 2
        |config| 1, Some(config.output_padding);
}

impl Conv2d {
    /// This layer and then `norm`, by its running statistics, as one layer.
    pub fn absorb_bn(&self, norm: &BatchNorm) -> Result<Self> {
        let Some((weight, bias)) = norm.weight_and_bias() else {
            bail!("absorb_bn: the batch norm has no weight and bias")
        };
        let [mean, variance] =
            [norm.running_mean(), norm.running_var()].map(|x| x.to_dtype(weight.dtype()));
        let (scale, mean) = (weight.div(&(variance? + norm.eps())?.sqrt()?)?, &mean?);
        let shift = self.bias().map_or_else(|| mean.neg(), |own| own - mean)?;
        let weight = self.weight.broadcast_mul(&scale.reshape(((), 1, 1, 1))?)?;
        Ok(Self::new(weight, Some((bias + scale * shift)?), self.config))
    }
}
