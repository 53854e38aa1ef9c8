//! What an optimizer does to many tensors at once. The tensors of a call have one mesh and dtype.

use std::hash::Hasher;

use candle_core::DType;

use super::overrides::is_arithmetic_overridden;
use crate::dispatch::{Cast, Handler, Op, Outputs, call, call_many, check_count};
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::number::accumulator;
use crate::local::optimizer::{self as local, Direction};
use crate::register;
use crate::tensor::{ShardTensor, Spec};

/// Whether the kernels may replace the ops that a step is otherwise made of.
fn fuses<O>(_: &O, specs: &[&Spec]) -> bool {
    specs[0].dtype().size_in_bytes() > 1 && !is_arithmetic_overridden()
}

fn check_alike(op: &'static str, inputs: &[&Spec]) -> Result<()> {
    let is_alike = |x: &&Spec| x.dtype().is_float() && x.dtype() == inputs[0].dtype();
    ensure!(
        !inputs.is_empty() && inputs.iter().all(is_alike),
        op,
        "needs floats of one dtype, not {inputs:?}"
    );
    Ok(())
}

/// One parameter in a step. All its tensors are sharded alike.
pub(crate) struct Slot {
    pub value: ShardTensor,
    pub gradient: ShardTensor,
    /// None before the first step.
    pub moments: Vec<ShardTensor>,
    pub rate: f64,
    /// What Adam multiplies the root of its second moment by.
    pub unbias: f64,
}

/// For each slot, `kept * value - rate * direction`, and then its new moments.
pub(crate) fn update(
    slots: &[Slot],
    direction: Direction,
    kept: f64,
) -> Result<Vec<Vec<ShardTensor>>> {
    let tensors =
        slots.iter().map(|slot| [&slot.value, &slot.gradient].into_iter().chain(&slot.moments));
    let tensors: Vec<Vec<_>> = tensors.map(Iterator::collect).collect();
    let numbers = slots.iter().map(|slot| (slot.moments.len(), slot.rate, slot.unbias)).collect();
    let mut outputs =
        call_many(OptimizerStep { direction, kept, numbers }, &tensors.concat())?.into_iter();
    // Ranks may step different sets of parameters, so a result follows from its own slot alone.
    let settings = fingerprint(format!("{direction:?} {kept}"));
    let results = slots.iter().zip(tensors).map(|(slot, inputs)| {
        let inputs: Vec<u64> = inputs.iter().map(|input| input.lineage).collect();
        let lineage = fingerprint((settings, slot.rate.to_bits(), slot.unbias.to_bits(), inputs));
        let outputs = (0..=direction.moments()).zip(outputs.by_ref());
        outputs.map(|(index, output)| output.with_lineage(fingerprint((lineage, index)))).collect()
    });
    Ok(results.collect())
}

/// One step of an optimizer. Its inputs are each parameter's value, gradient and moments in turn, all
/// sharded alike, and its outputs each one's new value and moments.
#[derive(Debug)]
#[non_exhaustive]
pub struct OptimizerStep {
    direction: Direction,
    kept: f64,
    /// Of each slot: how many moments it has, its rate and its `unbias`.
    numbers: Vec<(usize, f64, f64)>,
}

impl Op for OptimizerStep {
    const NAME: &str = "optimizer_step";

    fn cast(&self) -> Cast {
        Cast::Never
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        let counts = self.numbers.iter().map(|(moments, ..)| 2 + moments);
        check_count(Self::NAME, inputs, counts.clone().sum())?;
        let mut inputs = inputs.iter();
        for count in counts {
            let slot = Vec::from_iter(inputs.by_ref().take(count));
            let is_alike =
                |x: &&&Spec| x.dims() == slot[0].dims() && x.sharding() == slot[0].sharding();
            ensure!(slot.iter().all(is_alike), Self::NAME, "{slot:?} are not sharded alike");
        }
        Ok(())
    }

    fn hash_attributes(&self, _: &mut dyn Hasher) {}
}

impl OptimizerStep {
    fn slots(&self, mut inputs: &[&ShardTensor]) -> impl Iterator<Item = Slot> {
        self.numbers.iter().map(move |&(moments, rate, unbias)| {
            let own;
            (own, inputs) = inputs.split_at(2 + moments);
            let moments = own[2..].iter().copied().cloned().collect();
            Slot { value: own[0].clone(), gradient: own[1].clone(), moments, rate, unbias }
        })
    }

    fn fused(&self, inputs: &[&ShardTensor]) -> Result<Outputs> {
        let (mut specs, mut shares) = (Vec::new(), Vec::new());
        for Slot { value, gradient, moments, rate, unbias } in self.slots(inputs) {
            let wide = match moments.first() {
                Some(moment) => moment.spec.clone(),
                None => Spec::new(
                    value.shape(),
                    accumulator(value.dtype()),
                    value.mesh(),
                    value.sharding(),
                )?,
            };
            specs.push(value.spec);
            specs.extend(std::iter::repeat_n(wide, self.direction.moments()));
            let moments = moments.into_iter().map(|moment| moment.local).collect();
            shares.push(local::Slot {
                value: value.local,
                gradient: gradient.local,
                moments,
                rate,
                unbias,
            });
        }
        let results = local::update(shares, self.direction, self.kept)?.into_iter().flatten();
        let results = results.zip(specs).map(|(share, spec)| ShardTensor::from_share(share, spec));
        Ok(results.collect::<Result<Vec<_>>>()?.into())
    }

    fn composed(&self, inputs: &[&ShardTensor]) -> Result<Outputs> {
        let mut outputs = Vec::new();
        for Slot { value, gradient, moments, rate, unbias } in self.slots(inputs) {
            let wide = accumulator(value.dtype());
            let blend = |index: usize, decay: f64, term: ShardTensor| match moments.get(index) {
                Some(moment) => (moment * decay)? + term,
                None => Ok(term),
            };
            let (g, old) = (gradient.to_dtype(wide)?, value.to_dtype(wide)?);
            let (old, direction, moments) = match self.direction {
                Direction::Gradient => (old, g, Vec::new()),
                Direction::Momentum(decay) => {
                    let speed = blend(0, decay, g)?;
                    (old, speed.clone(), vec![speed])
                }
                Direction::Adam { betas, eps } => {
                    let mean = blend(0, betas[0], (&g * (1. - betas[0]))?)?;
                    let square = blend(1, betas[1], (g.sqr()? * (1. - betas[1]))?)?;
                    let direction = (&mean / square.sqrt()?.affine(unbias, eps)?)?;
                    ((old * self.kept)?, direction, vec![mean, square])
                }
            };
            outputs.push((old - (direction * rate)?)?.to_dtype(value.dtype())?);
            outputs.extend(moments);
        }
        Ok(outputs.into())
    }
}

/// The sum of all squares as an f64 scalar. The tensors are sharded along the same mesh axes, and
/// the sum over those is left pending.
pub(crate) fn sum_of_squares(tensors: &[&ShardTensor]) -> Result<ShardTensor> {
    call(SumOfSquares, tensors)
}

/// The sum of the squares of all its inputs, as an f64 scalar, for clipping.
#[derive(Debug)]
#[non_exhaustive]
pub struct SumOfSquares;

impl Op for SumOfSquares {
    const NAME: &str = "sum_of_squares";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_alike(Self::NAME, inputs)?;
        let fits = |x: &&Spec| {
            !x.sharding().is_partial() && x.sharding().terms() == inputs[0].sharding().terms()
        };
        ensure!(
            inputs.iter().all(fits),
            Self::NAME,
            "{inputs:?} are not sharded along the same axes"
        );
        Ok(())
    }
}

impl SumOfSquares {
    fn fused(&self, inputs: &[&ShardTensor]) -> Result<Outputs> {
        let spec = Spec::new((), DType::F64, inputs[0].mesh(), inputs[0].sharding().terms())?;
        let shares: Vec<_> = inputs.iter().map(|input| &input.local).collect();
        Ok(ShardTensor::from_share(local::sum_of_squares(&shares)?, spec)?.into())
    }

    fn composed(&self, inputs: &[&ShardTensor]) -> Result<Outputs> {
        let term = |x: &ShardTensor| x.to_dtype(DType::F64)?.sqr()?.sum_to(&[]);
        Ok(inputs[1..].iter().try_fold(term(inputs[0])?, |total, x| total + term(x)?)?.into())
    }
}

/// Each tensor times a number.
pub(crate) fn scale(tensors: &[&ShardTensor], factor: f64) -> Result<Vec<ShardTensor>> {
    let results = call_many(Scale { factor }, tensors)?.into_iter().zip(tensors);
    Ok(results.map(|(y, x)| y.with_lineage(fingerprint((x.lineage, factor.to_bits())))).collect())
}

/// Multiplies each of its inputs by a number, for clipping.
#[derive(Debug)]
#[non_exhaustive]
pub struct Scale {
    /// The number.
    pub factor: f64,
}

impl Op for Scale {
    const NAME: &str = "scale";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_alike(Self::NAME, inputs)
    }
}

impl Scale {
    fn fused(&self, inputs: &[&ShardTensor]) -> Result<Outputs> {
        let shares: Vec<_> = inputs.iter().map(|input| &input.local).collect();
        let results = local::scale(&shares, self.factor)?.into_iter().zip(inputs);
        let results = results.map(|(share, x)| ShardTensor::from_share(share, x.spec.clone()));
        Ok(results.collect::<Result<Vec<_>>>()?.into())
    }

    fn composed(&self, inputs: &[&ShardTensor]) -> Result<Outputs> {
        Ok(inputs.iter().map(|&x| x * self.factor).collect::<Result<Vec<_>>>()?.into())
    }
}

register!(
    Handler::new("shares", OptimizerStep::fused).when(fuses),
    Handler::new("composed", OptimizerStep::composed).priority(-1),
    Handler::new("shares", SumOfSquares::fused).when(fuses),
    Handler::new("composed", SumOfSquares::composed).priority(-1),
    Handler::new("shares", Scale::fused).when(fuses),
    Handler::new("composed", Scale::composed).priority(-1),
);
