//! Batch norm over all ranks' shares.

pub use candle_nn::BatchNormConfig;
use candle_nn::init::{ONE, ZERO};

use super::var_builder::VarBuilder;
use crate::compat::candle::{ModuleT, Result, Tensor, bail};
use crate::nn::{Param, Running};

#[derive(Clone, Debug)]
pub struct BatchNorm {
    running: Running,
    /// The mean and the variance.
    statistics: [Tensor; 2],
    affine: Option<[Tensor; 2]>,
    remove_mean: bool,
}

impl BatchNorm {
    fn build(
        channels: usize,
        statistics: [Tensor; 2],
        affine: Option<[Tensor; 2]>,
        config: BatchNormConfig,
    ) -> Result<Self> {
        if let Some(odd) =
            statistics.iter().chain(affine.iter().flatten()).find(|x| x.dims() != [channels])
        {
            bail!("batch_norm: {odd} does not fit {channels} channels")
        }
        let param = |x: &Tensor| {
            x.param().cloned().map_or_else(|| Param::statistic(String::new(), &x.value()), Ok)
        };
        let params = [param(&statistics[0])?, param(&statistics[1])?];
        let running = Running::new(params.clone(), config.eps, config.momentum);
        Ok(Self {
            running,
            statistics: params.map(Tensor::from),
            affine,
            remove_mean: config.remove_mean,
        })
    }

    pub fn new(
        channels: usize,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        Self::build(channels, [mean, variance], Some([weight, bias]), eps.into())
    }

    pub fn new_no_bias(channels: usize, mean: Tensor, variance: Tensor, eps: f64) -> Result<Self> {
        Self::build(channels, [mean, variance], None, eps.into())
    }

    pub fn new_with_momentum(
        channels: usize,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        Self::build(
            channels,
            [mean, variance],
            Some([weight, bias]),
            BatchNormConfig { momentum, ..eps.into() },
        )
    }

    pub fn new_no_bias_with_momentum(
        channels: usize,
        mean: Tensor,
        variance: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        Self::build(channels, [mean, variance], None, BatchNormConfig { momentum, ..eps.into() })
    }

    pub fn running_mean(&self) -> &Tensor {
        &self.statistics[0]
    }

    pub fn running_var(&self) -> &Tensor {
        &self.statistics[1]
    }

    pub fn eps(&self) -> f64 {
        self.running.eps
    }

    pub fn momentum(&self) -> f64 {
        self.running.momentum
    }

    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.affine.as_ref().map(|[weight, bias]| (weight, bias))
    }

    #[track_caller]
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, true)
    }
}

impl ModuleT for BatchNorm {
    #[track_caller]
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if train && !self.remove_mean {
            bail!("batch_norm: training needs `remove_mean`")
        }
        let affine = self.affine.as_ref().map(|pair| pair.each_ref().map(Tensor::value));
        Ok(self
            .running
            .normalize(&x.value(), affine.as_ref().map(<[_; 2]>::each_ref), train)?
            .into())
    }
}

pub fn batch_norm<C: Into<BatchNormConfig>>(
    channels: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    let config = config.into();
    let statistics = Running::params(channels, &vb.weights)?.map(Tensor::from);
    let affine = || {
        Result::Ok([
            vb.get_with_hints(channels, "weight", ONE)?,
            vb.get_with_hints(channels, "bias", ZERO)?,
        ])
    };
    BatchNorm::build(channels, statistics, config.affine.then(affine).transpose()?, config)
}
