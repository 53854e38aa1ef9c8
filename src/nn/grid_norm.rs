//! Norms of `[batch, channels, ..]`. Making one does not communicate.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::module::Module;
use super::param::{Blend, Param};
use super::weights::{Init, Weights};
use crate::error::{Result, ensure};
use crate::local::dims::with_len;
use crate::local::number::accumulator;
use crate::tensor::{ShardTensor, tape};

/// [`ShardTensor::group_norm`] with a `weight` and a `bias`. With as many groups as channels, it is
/// an instance norm.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Param,
    bias: Param,
    groups: usize,
    eps: f64,
}

impl GroupNorm {
    /// A layer that starts by only normalizing.
    pub fn new(groups: usize, channels: usize, eps: f64, weights: &Weights) -> Result<Self> {
        let weight = weights.get(channels, "weight", Init::Const(1.))?;
        Ok(Self { weight, bias: weights.get(channels, "bias", Init::Const(0.))?, groups, eps })
    }
}

impl Module for GroupNorm {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        x.group_norm(self.groups, Some(&self.weight.tensor()), Some(&self.bias.tensor()), self.eps)
    }
}

/// [`ShardTensor::batch_norm`] during [training](Weights::set_training). Otherwise it normalizes by
/// `running_mean` and `running_var`, which training updates.
///
/// Those two are parameters that never get a gradient, so they are saved and loaded with the rest.
/// They are at least f32, and a layer in f32 also takes 16-bit input.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    weight: Param,
    bias: Param,
    running: Running,
    training: Arc<AtomicBool>,
}

impl BatchNorm {
    /// A layer that starts by only normalizing, with a momentum of 0.1.
    pub fn new(channels: usize, eps: f64, weights: &Weights) -> Result<Self> {
        let param = |name, value| weights.get(channels, name, Init::Const(value));
        Ok(Self {
            weight: param("weight", 1.)?,
            bias: param("bias", 0.)?,
            running: Running::new(Running::params(channels, weights)?, eps, 0.1),
            training: weights.training.clone(),
        })
    }

    /// Sets the weight of a new batch in the running statistics.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { running: Running { momentum, ..self.running }, ..self }
    }
}

impl Module for BatchNorm {
    #[track_caller]
    fn forward(&self, x: &ShardTensor) -> Result<ShardTensor> {
        let (weight, bias) = (self.weight.tensor(), self.bias.tensor());
        self.running.normalize(x, Some([&weight, &bias]), self.training.load(Ordering::Relaxed))
    }
}

/// The running statistics of a batch norm.
#[derive(Clone, Debug)]
pub(crate) struct Running {
    /// The mean and the variance.
    params: [Param; 2],
    pub eps: f64,
    pub momentum: f64,
    /// Under which the world counts this layer's calls.
    source: u64,
    /// The last call that updated the statistics. Recomputing a call must not do so again.
    updated: Arc<AtomicU64>,
}

fn wide(x: &ShardTensor) -> Result<ShardTensor> {
    x.to_dtype(accumulator(x.dtype()))
}

impl Running {
    pub fn params(channels: usize, weights: &Weights) -> Result<[Param; 2]> {
        let mean = weights.statistic(channels, "running_mean", 0.)?;
        Ok([mean, weights.statistic(channels, "running_var", 1.)?])
    }

    pub fn new(params: [Param; 2], eps: f64, momentum: f64) -> Self {
        Self { params, eps, momentum, source: tape::next_id(), updated: Arc::default() }
    }

    /// A batch norm, perhaps with a weight and a bias.
    #[track_caller]
    pub fn normalize(
        &self,
        x: &ShardTensor,
        affine: Option<[&ShardTensor; 2]>,
        training: bool,
    ) -> Result<ShardTensor> {
        let [weight, bias] =
            x.or_neutral("batch_norm", affine.map(|x| x[0]), affine.map(|x| x[1]))?;
        let inputs = [&wide(x)?, &wide(&weight)?, &wide(&bias)?];
        if training { self.train(inputs)? } else { self.infer(inputs)? }.to_dtype(x.dtype())
    }

    fn train(&self, [x, weight, bias]: [&ShardTensor; 3]) -> Result<ShardTensor> {
        let momentum = self.momentum;
        ensure!(
            (0. ..=1.).contains(&momentum),
            "batch_norm",
            "the momentum must be from 0 to 1, not {momentum}"
        );
        let [y, mean, variance] = x.batch_norm_with_statistics(weight, bias, self.eps)?;
        let call = x.mesh().world().next_call(self.source);
        if self.updated.fetch_max(call, Ordering::Relaxed) < call {
            let count = (x.elem_count() / mean.elem_count()) as f64;
            for (running, new) in
                self.params.iter().zip([mean, (variance * (count / (count - 1.)))?])
            {
                running.blend(Blend { kept: 1. - momentum, added: (new * momentum)? })?;
            }
        }
        Ok(y)
    }

    fn infer(&self, [x, weight, bias]: [&ShardTensor; 3]) -> Result<ShardTensor> {
        let [mean, variance] =
            self.params.each_ref().map(|running| wide(&running.tensor().detach()));
        let (mean, variance) = (mean?, variance?);
        let channels = mean.elem_count();
        ensure!(
            x.dims().get(1) == Some(&channels),
            "batch_norm",
            "dim 1 of {:?} must be the layer's {channels} channels",
            x.dims()
        );
        let along = |vector: ShardTensor| vector.reshape(with_len(&vec![1; x.rank()], 1, channels));
        let scale = weight.div(&(variance + self.eps)?.sqrt()?)?;
        x.broadcast_sub(&along(mean)?)?
            .broadcast_mul(&along(scale)?)?
            .broadcast_add(&along(bias.clone())?)
    }
}
