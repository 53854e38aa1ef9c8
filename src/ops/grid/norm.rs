//! Group, instance and batch norm. Only tables with a number for each plane travel.
//!
//! A first pass finds a center near the mean, and a second sums deviations from that. So the
//! statistics keep their digits however far from zero the values are.

use candle_core::Tensor;

use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call, call_many, check_floats};
use crate::error::{Error, Result, ensure};
use crate::local::cast::{cast, widen};
use crate::local::copy::contiguous;
use crate::local::number::accumulator;
use crate::local::planes::{self, Centered};
use crate::ops::standardize::Standardized;
use crate::register;
use crate::sharding::Along;
use crate::tensor::{ShardTensor, Spec};

/// Normalizes groups of channels in each sample of its first input, `[batch, channels, ..]`. Then
/// it multiplies each channel by the second and adds the third.
#[derive(Debug)]
#[non_exhaustive]
pub struct GroupNorm {
    /// The number of groups.
    pub groups: usize,
    /// Added to the variance.
    pub eps: f64,
}

/// Like [`GroupNorm`], but normalizes each channel over the batch. Its second and third outputs
/// are each channel's mean and biased variance, through which no gradient flows.
#[derive(Debug)]
#[non_exhaustive]
pub struct BatchNorm {
    /// Added to the variance.
    pub eps: f64,
}

/// An input, in the dtype in which it is summed, and the planes that share their statistics.
struct Planes {
    spec: Spec,
    values: Tensor,
    /// Of `[batch, channels]`, split as the input is.
    table: Spec,
    /// The groups in a sample, or else each channel runs through the batch.
    groups: Option<usize>,
}

/// Tables. The mean is `center + offset`.
#[derive(Clone)]
struct Statistics {
    center: ShardTensor,
    offset: ShardTensor,
    variance: ShardTensor,
}

impl Planes {
    fn new(x: &ShardTensor, groups: Option<usize>) -> Result<Self> {
        let x = x.reduced()?;
        let values = contiguous(&widen(&x.local)?)?;
        let spatial =
            |along: &Along| along.sharded().filter(|&(dim, _)| dim > 1).map(|_| Along::REPLICATE);
        let table = Spec::new(&x.dims()[..2], values.dtype(), x.mesh(), x.sharding().map(spatial))?;
        Ok(Self { spec: x.spec, values, table, groups })
    }

    /// The table of sums over whole planes, from those over this rank's part of them.
    fn summed(&self, terms: Tensor) -> Result<ShardTensor> {
        let spatial =
            |along: &Along| along.sharded().filter(|&(dim, _)| dim > 1).map(|_| Along::SUM);
        let spec = self.table.with_sharding("norm", self.spec.sharding().map(spatial))?;
        ShardTensor::from_share(terms, spec)?.reduced()
    }

    /// For each plane, the mean over all that share its statistics, from their sums.
    fn mean(&self, sums: &ShardTensor) -> Result<ShardTensor> {
        let (batch, channels) = sums.dims2()?;
        let (sums, dim) = match self.groups {
            Some(groups) => (sums.reshape((batch, groups, channels / groups))?, 2),
            None => (sums.clone(), 0),
        };
        let count = sums.dims()[dim] * self.spec.dims()[2..].iter().product::<usize>();
        let mean = (sums.sum_keepdim(dim)?.reduced()? / count.max(1) as f64)?;
        mean.broadcast_as(sums.shape())?
            .moved(sums.spec())?
            .reshape((batch, channels))?
            .moved(&self.table)
    }

    /// A number for each channel, as a table.
    fn of_channels(&self, vector: &ShardTensor) -> Result<ShardTensor> {
        vector.to_dtype(self.table.dtype())?.broadcast_as(self.table.shape())?.moved(&self.table)
    }

    fn around(&self, center: &ShardTensor) -> Centered {
        Centered { planes: self.values.clone(), center: center.local.clone() }
    }

    fn statistics(&self) -> Result<Statistics> {
        let center = self.mean(&self.summed(planes::total(&self.values)?)?)?;
        let [first, second] = planes::moments(self.around(&center), self.around(&center))?;
        let offset = self.mean(&self.summed(first)?)?;
        let variance = self.mean(&self.summed(second)?)?.sub(&offset.sqr()?)?.relu()?;
        Ok(Statistics { center, offset, variance })
    }

    fn mix(&self, shift: &ShardTensor, terms: Vec<(Centered, Tensor)>) -> Result<ShardTensor> {
        let share = cast(&planes::mix(&shift.local, terms)?, self.spec.dtype())?;
        ShardTensor::from_share(share, self.spec.clone())
    }
}

fn normalize(
    inputs: &[&ShardTensor],
    groups: Option<usize>,
    eps: f64,
) -> Result<(ShardTensor, Statistics)> {
    let x = Planes::new(inputs[0], groups)?;
    let statistics = x.statistics()?;
    let scale = x.of_channels(inputs[1])?.div(&(&statistics.variance + eps)?.sqrt()?)?;
    let shift = x.of_channels(inputs[2])?.sub(&statistics.offset.mul(&scale)?)?;
    Ok((x.mix(&shift, vec![(x.around(&statistics.center), scale.local)])?, statistics))
}

fn gradients(
    backward: &Backward,
    groups: Option<usize>,
    eps: f64,
) -> Result<Vec<Option<ShardTensor>>> {
    if backward.is_recorded() {
        return composed_gradients(backward, groups, eps);
    }
    let x = Planes::new(backward.input(0)?, groups)?;
    let Statistics { center, offset, variance } =
        backward.saved().cloned().map_or_else(|| x.statistics(), Ok)?;
    let scale = (variance + eps)?.sqrt()?.recip()?;
    let (g, zero) = (widen(&backward.grad()?.moved(&x.spec)?.local)?, center.zeros_like()?);
    let g = Centered { planes: g, center: zero.local };
    let [of_bias, of_weight] = planes::moments(g.clone(), x.around(&center))?;
    let of_bias = x.summed(of_bias)?;
    let of_weight = x.summed(of_weight)?.sub(&offset.mul(&of_bias)?)?.mul(&scale)?;
    backward.each(|input| {
        if input > 0 {
            return [&of_weight, &of_bias][input - 1].sum(0)?.to_dtype(x.spec.dtype());
        }
        let weight = x.of_channels(backward.input(1)?)?;
        let tilt = x.mean(&weight.mul(&of_weight)?)?.mul(&scale.sqr()?)?.neg()?;
        let shift = x.mean(&weight.mul(&of_bias)?)?.mul(&scale)?.add(&offset.mul(&tilt)?)?.neg()?;
        x.mix(&shift, vec![(g.clone(), weight.mul(&scale)?.local), (x.around(&center), tilt.local)])
    })
}

fn composed_gradients(
    backward: &Backward,
    groups: Option<usize>,
    eps: f64,
) -> Result<Vec<Option<ShardTensor>>> {
    let (dims, dtype) = (backward.spec(0)?.dims(), backward.spec(0)?.dtype());
    // Channels become `[groups, channels of a group]`, where a batch norm has a group for each.
    let count = groups.unwrap_or(dims[1]);
    let channels = [count, dims[1] / count.max(1)];
    let grouped = |x: &ShardTensor, rest: &[usize], lead: usize| {
        x.reduced()?.to_dtype(accumulator(dtype))?.reshape([&[lead], &channels[..], rest].concat())
    };
    let x = grouped(backward.input(0)?, &dims[2..], dims[0])?;
    let g = grouped(&backward.grad()?, &dims[2..], dims[0])?;
    let weight = grouped(backward.input(1)?, &vec![1; dims.len() - 2], 1)?;
    let over =
        Vec::from_iter((0..x.rank()).filter(|&dim| dim > 1 || (dim == 0 && groups.is_none())));
    let standard = Standardized::new(&x, over, true, eps)?;
    backward.each(|input| {
        let gradient = match input {
            0 => standard.gradient(&g.broadcast_mul(&weight)?)?,
            1 => g.mul(&standard.values)?.sum_to(weight.dims())?,
            _ => g.sum_to(weight.dims())?,
        };
        gradient.reshape(backward.spec(input)?.shape())?.to_dtype(dtype)
    })
}

fn check_channels(op: &'static str, inputs: &[&Spec], eps: f64) -> Result<usize> {
    check_floats(op, inputs, 3)?;
    let [x, weight, bias] = [0, 1, 2].map(|input| inputs[input].dims());
    ensure!(
        x.get(1).is_some_and(|&channels| weight == [channels] && bias == [channels]),
        op,
        "the weight {weight:?} and the bias {bias:?} must each be as long as dim 1 of {x:?}"
    );
    ensure!(eps >= 0., op, "eps cannot be {eps}");
    Ok(x[1])
}

impl Op for GroupNorm {
    const NAME: &str = "group_norm";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        let (channels, groups) = (check_channels(Self::NAME, inputs, self.eps)?, self.groups);
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            Self::NAME,
            "{channels} channels do not make {groups} equal groups"
        );
        Ok(())
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        gradients(backward, Some(self.groups), self.eps)
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

impl Op for BatchNorm {
    const NAME: &str = "batch_norm";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        let channels = check_channels(Self::NAME, inputs, self.eps)?;
        ensure!(
            inputs[0].shape().elem_count() > channels,
            Self::NAME,
            "needs more than one value in each channel, but got shape {:?}",
            inputs[0].dims()
        );
        Ok(())
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        gradients(backward, None, self.eps)
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

fn by_groups(op: &GroupNorm, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (y, statistics) = normalize(inputs, Some(op.groups), op.eps)?;
    Ok(Outputs::from(y).save(statistics))
}

fn by_channels(op: &BatchNorm, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (y, statistics) = normalize(inputs, None, op.eps)?;
    let of_channels = |table: &ShardTensor| table.max(0)?.reduced()?.to_dtype(y.dtype());
    let mean = of_channels(&statistics.center.add(&statistics.offset)?)?;
    let variance = of_channels(&statistics.variance)?;
    Ok(Outputs::from([y, mean, variance]).save(statistics))
}

register!(Handler::new("moments", by_groups), Handler::new("moments", by_channels));

impl ShardTensor {
    /// Gives each group of channels in each sample of `[batch, channels, ..]` mean 0 and variance
    /// 1, multiplies each channel by `weight` and adds `bias`. Communicates three numbers for each
    /// channel of each sample.
    #[track_caller]
    pub fn group_norm(
        &self,
        groups: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let [weight, bias] = self.or_neutral(GroupNorm::NAME, weight, bias)?;
        call(GroupNorm { groups, eps }, &[self, &weight, &bias])
    }

    /// [`group_norm`](Self::group_norm) with a group for each channel. Communicates as that does.
    #[track_caller]
    pub fn instance_norm(
        &self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        self.group_norm(self.dims().get(1).map_or(1, |&channels| channels), weight, bias, eps)
    }

    /// Gives each channel of `[batch, channels, ..]` mean 0 and variance 1 over the whole batch,
    /// multiplies it by `weight` and adds `bias`. Communicates as [`group_norm`](Self::group_norm)
    /// does. [`nn::BatchNorm`](crate::nn::BatchNorm) also keeps running statistics.
    #[track_caller]
    pub fn batch_norm(&self, weight: Option<&Self>, bias: Option<&Self>, eps: f64) -> Result<Self> {
        let [weight, bias] = self.or_neutral(BatchNorm::NAME, weight, bias)?;
        let [y, ..] = self.batch_norm_with_statistics(&weight, &bias, eps)?;
        Ok(y)
    }

    /// The result, the mean and the biased variance.
    #[track_caller]
    pub(crate) fn batch_norm_with_statistics(
        &self,
        weight: &Self,
        bias: &Self,
        eps: f64,
    ) -> Result<[Self; 3]> {
        let outputs = call_many(BatchNorm { eps }, &[self, weight, bias])?;
        let [y, mean, variance] = <[Self; 3]>::try_from(outputs)
            .map_err(|_| Error::invalid(BatchNorm::NAME, "the handler must give three outputs"))?;
        Ok([y, mean.with_edge(None), variance.with_edge(None)])
    }

    pub(crate) fn or_neutral(
        &self,
        op: &'static str,
        weight: Option<&Self>,
        bias: Option<&Self>,
    ) -> Result<[Self; 2]> {
        ensure!(self.rank() > 1, op, "needs a batch and channels, but got shape {:?}", self.dims());
        let spec = Spec::new(self.dims()[1], self.dtype(), self.mesh(), self.mesh().replicated())?;
        let or =
            |given: Option<&Self>, value| given.cloned().map_or_else(|| spec.constant(value), Ok);
        Ok([or(weight, 1.)?, or(bias, 0.)?])
    }
}
