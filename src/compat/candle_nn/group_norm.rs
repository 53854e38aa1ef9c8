//! Group norm.

use candle_nn::init::{ONE, ZERO};

use super::var_builder::VarBuilder;
use crate::compat::candle::{Module, Result, Tensor, bail};

#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    groups: usize,
    eps: f64,
}

impl GroupNorm {
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        channels: usize,
        groups: usize,
        eps: f64,
    ) -> Result<Self> {
        if !channels.is_multiple_of(groups) {
            bail!("group_norm: {channels} channels do not make {groups} equal groups")
        }
        Ok(Self { weight, bias, groups, eps })
    }
}

impl Module for GroupNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (self.weight.flatten_all()?.value(), self.bias.flatten_all()?.value());
        Ok(x.value().group_norm(self.groups, Some(&weight), Some(&bias), self.eps)?.into())
    }
}

pub fn group_norm(groups: usize, channels: usize, eps: f64, vb: VarBuilder) -> Result<GroupNorm> {
    let weight = vb.get_with_hints(channels, "weight", ONE)?;
    GroupNorm::new(weight, vb.get_with_hints(channels, "bias", ZERO)?, channels, groups, eps)
}
