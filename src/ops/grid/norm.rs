//! Group, instance and batch norm. Only tables with a number for each plane or channel travel.
//!
//! A first pass finds a center near the mean, and a second sums deviations from that. So the
//! statistics keep their digits however far from zero the values are.

use candle_core::Tensor;

use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call, call_many, check_floats};
use crate::error::{Error, Result, ensure};
use crate::local::binary::Binary;
use crate::local::cast::widen;
use crate::local::copy::contiguous;
use crate::local::number::accumulator;
use crate::local::planes::Planes;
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

/// An input, and the planes that share their statistics.
struct Input {
    spec: Spec,
    planes: Planes,
    /// The groups in a sample, or else each channel runs through the batch.
    groups: Option<usize>,
}

/// The tables of [`Planes`], summed over all that shares an entry's statistics.
#[derive(Clone)]
struct Statistics {
    /// The input's. An override may have handed its call on under another.
    spec: Spec,
    sums: ShardTensor,
    moments: ShardTensor,
}

impl Input {
    fn new(x: &ShardTensor, groups: Option<usize>, eps: f64) -> Result<Self> {
        let (x, dims) = (x.reduced()?, x.dims());
        let mut planes = Planes::new(&x.local, groups.is_none())?;
        let count =
            groups.map_or(dims[0], |groups| dims[1] / groups) * dims[2..].iter().product::<usize>();
        (planes.count, planes.eps) = (count.max(1) as f64, eps);
        Ok(Self { spec: x.spec, planes, groups })
    }

    /// Tables of sums over whole entries, from those over this rank's part of them.
    fn summed(&self, terms: Tensor) -> Result<ShardTensor> {
        let sharding = self.spec.sharding().map(|along| {
            let (dim, split) = along.sharded()?;
            let stays = dim == 1 || (dim == 0 && self.groups.is_some());
            Some(if stays { Along::shard(dim + 1, split.clone()) } else { Along::SUM })
        });
        let rows = if self.groups.is_some() { self.spec.dims()[0] } else { 1 };
        let dims = (terms.dims()[0], rows, self.spec.dims()[1]);
        let spec = Spec::new(dims, terms.dtype(), self.spec.mesh(), sharding)?;
        ShardTensor::from_share(terms, spec)?.reduced()
    }

    /// For each entry, the sum over its group.
    fn grouped(&self, tables: ShardTensor) -> Result<ShardTensor> {
        let (count, rows, channels) = tables.dims3()?;
        let sums = match self.groups {
            Some(groups) if groups < channels => {
                let parts = tables.reshape((count, rows, groups, channels / groups))?;
                let sums = parts.sum_keepdim(3)?.reduced()?.broadcast_as(parts.shape())?;
                sums.moved(parts.spec())?.reshape(tables.shape())?.moved(tables.spec())?
            }
            _ => tables,
        };
        ShardTensor::from_share(contiguous(&sums.local)?, sums.spec)
    }

    /// This rank's part of a number for each channel, in the dtype of the tables.
    fn of_channels(&self, vector: &ShardTensor) -> Result<Tensor> {
        let sharding = self.spec.sharding().map(|along| {
            let split =
                along.sharded().filter(|&(dim, _)| dim == 1).map(|(_, split)| split.clone());
            Some(split.map_or(Along::REPLICATE, |split| Along::shard(0, split)))
        });
        widen(&vector.redistribute(&sharding)?.local)
    }

    /// Works the statistics out, unless they were `saved`.
    fn measure(&mut self, saved: Option<&Statistics>) -> Result<Statistics> {
        let saved = saved.filter(|saved| saved.spec == self.spec);
        let sums = match saved {
            Some(saved) => saved.sums.clone(),
            None => self.grouped(self.summed(self.planes.total()?)?)?,
        };
        self.planes.sums = Some(sums.local.clone());
        let moments = match saved {
            Some(saved) => saved.moments.clone(),
            None => self.grouped(self.summed(self.planes.moments(None)?)?)?,
        };
        self.planes.moments = Some(moments.local.clone());
        Ok(Statistics { spec: self.spec.clone(), sums, moments })
    }

    fn normalize(
        &mut self,
        weight: &ShardTensor,
        bias: &ShardTensor,
    ) -> Result<(ShardTensor, Statistics)> {
        let statistics = self.measure(None)?;
        let y = self.planes.normalize(&self.of_channels(weight)?, &self.of_channels(bias)?)?;
        Ok((ShardTensor::from_share(y, self.spec.clone())?, statistics))
    }
}

fn gradients(
    backward: &Backward,
    groups: Option<usize>,
    eps: f64,
) -> Result<Vec<Option<ShardTensor>>> {
    if backward.is_recorded() {
        return composed_gradients(backward, groups, eps);
    }
    let mut x = Input::new(backward.input(0)?, groups, eps)?;
    x.measure(backward.saved())?;
    let g = contiguous(&backward.grad()?.moved(&x.spec)?.local)?;
    let moments = x.summed(x.planes.moments(Some(&g))?)?;
    let of_affine = if moments.dims()[1] == 1 { moments.squeeze(1)? } else { moments.sum(1)? };
    backward.each(|input| {
        if input > 0 {
            return of_affine.get(2 - input)?.to_dtype(x.spec.dtype());
        }
        let weight = x.of_channels(backward.input(1)?)?;
        let weighted =
            Binary::Mul.apply(&moments.local, &weight.broadcast_as(moments.local.shape())?)?;
        let sums = x.grouped(ShardTensor::from_share(weighted, moments.spec.clone())?)?;
        ShardTensor::from_share(x.planes.gradient(&g, &weight, &sums.local)?, x.spec.clone())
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
    let (y, statistics) =
        Input::new(inputs[0], Some(op.groups), op.eps)?.normalize(inputs[1], inputs[2])?;
    Ok(Outputs::from(y).save(statistics))
}

fn by_channels(op: &BatchNorm, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let mut x = Input::new(inputs[0], None, op.eps)?;
    let (y, statistics) = x.normalize(inputs[1], inputs[2])?;
    let [center, moments] =
        [&statistics.sums, &statistics.moments].map(|sums| sums.squeeze(1)? / x.planes.count);
    let (center, moments) = (center?.get(0)?, moments?);
    let offset = moments.get(0)?;
    let mean = center.add(&offset)?.to_dtype(y.dtype())?;
    let variance = moments.get(1)?.sub(&offset.sqr()?)?.relu()?.to_dtype(y.dtype())?;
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
