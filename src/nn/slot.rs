//! An optimizer's state for one parameter, and the step that changes it.

use std::collections::{BTreeMap, HashMap};

use super::batches::batches;
use super::param::{Param, distinct};
use super::sharded_state::{divide, gather, part_of};
use crate::autograd::Gradients;
use crate::checkpoint::{Checkpoint, Contents, Loaded};
use crate::error::Result;
use crate::fingerprint::fingerprint;
use crate::local::number::accumulator;
use crate::local::optimizer::Direction;
use crate::ops::optimizer as ops;
use crate::tensor::{ShardTensor, Spec};

/// A parameter with its running averages.
pub(super) struct Slot {
    param: Param,
    pub steps: i32,
    moments: Vec<ShardTensor>,
    /// The settings of its group.
    pub rate_factor: f64,
    pub weight_decay: Option<f64>,
}

/// An optimizer's parameters, each once.
#[derive(Default)]
pub(super) struct Slots {
    pub all: Vec<Slot>,
    /// Whether the ranks that hold the same share divide its state and its step.
    pub is_sharded: bool,
}

/// A step sets a parameter to `kept * value - rate * direction`.
pub(super) struct Numbers {
    pub kept: f64,
    pub rate: f64,
    /// What Adam multiplies the root of its second moment by.
    pub unbias: f64,
}

impl Slots {
    pub fn new(params: &[Param]) -> Self {
        let mut slots = Self::default();
        slots.group(params, 1., None);
        slots
    }

    /// Gives some parameters their settings, and adds those that are new.
    pub fn group(&mut self, params: &[Param], rate_factor: f64, weight_decay: Option<f64>) {
        let places =
            HashMap::<_, _>::from_iter(self.all.iter().map(|slot| slot.param.id()).zip(0..));
        for param in distinct(params) {
            let new = Slot {
                param: param.clone(),
                steps: 0,
                moments: Vec::new(),
                rate_factor,
                weight_decay,
            };
            match places.get(&param.id()).map(|&place: &usize| &mut self.all[place]) {
                Some(slot) => (slot.rate_factor, slot.weight_decay) = (rate_factor, weight_decay),
                None => self.all.push(new),
            }
        }
    }

    /// Steps each parameter that has a gradient.
    pub fn step(
        &mut self,
        gradients: &Gradients,
        direction: Direction,
        numbers: impl Fn(&Slot) -> Numbers,
    ) -> Result<()> {
        let mut by_decay = BTreeMap::<u64, Vec<_>>::new();
        for slot in &mut self.all {
            if let Some(gradient) = slot.param.gradient(gradients)? {
                let spec = slot.param.tensor().spec;
                let spec = if self.is_sharded { divide(&spec)? } else { spec };
                by_decay
                    .entry(numbers(slot).kept.to_bits())
                    .or_default()
                    .push(((slot, gradient), spec));
            }
        }
        for (kept, due) in by_decay {
            let (due, specs): (Vec<_>, Vec<_>) = due.into_iter().unzip();
            for batch in batches(
                due.into_iter().zip(&specs).map(|(due, spec)| ((due, spec), spec)),
                |_, _| true,
            ) {
                let inputs = batch.iter().map(|((slot, gradient), spec)| {
                    slot.inputs(gradient, direction, numbers(slot), self.is_sharded.then_some(spec))
                });
                let mut results = ops::update(
                    &inputs.collect::<Result<Vec<_>>>()?,
                    direction,
                    f64::from_bits(kept),
                )?;
                let mut values =
                    Vec::from_iter(results.iter_mut().map(|results| results.remove(0)));
                if self.is_sharded {
                    values =
                        gather(&values, batch.iter().map(|((slot, _), _)| slot.param.tensor()))?;
                }
                for ((((slot, _), _), value), moments) in batch.into_iter().zip(values).zip(results)
                {
                    slot.param.set(&value)?;
                    slot.steps = slot.steps.saturating_add(1);
                    if !moments.is_empty() {
                        slot.moments = moments;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Slot {
    /// What the op of a step takes: whole, or this rank's `part`.
    fn inputs(
        &self,
        gradient: &ShardTensor,
        direction: Direction,
        numbers: Numbers,
        part: Option<&Spec>,
    ) -> Result<ops::Slot> {
        let own = |x: &ShardTensor| match part {
            Some(part) => part_of(x, part, fingerprint((self.param.name(), self.steps))),
            None => Ok(x.detach()),
        };
        // A state that was loaded may have more moments than this direction keeps.
        let moments =
            self.moments.iter().take(direction.moments()).map(own).collect::<Result<_>>()?;
        let (value, gradient) = (own(&self.param.tensor())?, own(gradient)?);
        Ok(ops::Slot { value, gradient, moments, rate: numbers.rate, unbias: numbers.unbias })
    }
}

/// The names under which checkpoints hold an optimizer's state. They are part of the format.
pub(super) struct Names {
    pub optimizer: &'static str,
    pub moments: &'static [&'static str],
}

impl Names {
    fn of(&self, what: &str, slot: &Slot) -> String {
        format!("optimizer.{}.{what}.{}", self.optimizer, slot.param.name())
    }

    fn moments(&self, slot: &Slot) -> Vec<String> {
        self.moments.iter().map(|moment| self.of(moment, slot)).collect()
    }

    /// The rate goes with each parameter, so that several optimizers can share a checkpoint.
    pub fn list(&self, slots: &Slots, rate: f64, contents: &mut Contents) {
        for slot in &slots.all {
            contents.numbers.push((self.of("step", slot), slot.steps as u64));
            contents.numbers.push((self.of("lr", slot), rate.to_bits()));
            contents.tensors.extend(self.moments(slot).into_iter().zip(slot.moments.clone()));
        }
    }

    pub fn wanted(&self, slots: &Slots, saved: &Checkpoint) -> Result<Vec<(String, Spec)>> {
        let mut wanted = Vec::new();
        for slot in &slots.all {
            saved.number(&self.of("step", slot)).and(saved.number(&self.of("lr", slot)))?;
            // A parameter that has had no gradient has no moments.
            if self.moments(slot).iter().any(|name| saved.has_tensor(name)) {
                let value = slot.param.tensor();
                let wide = accumulator(value.dtype());
                let mut spec = Spec::new(value.shape(), wide, value.mesh(), value.sharding())?;
                if slots.is_sharded {
                    spec = divide(&spec)?;
                }
                wanted.extend(self.moments(slot).into_iter().map(|name| (name, spec.clone())));
            }
        }
        Ok(wanted)
    }

    pub fn put(
        &self,
        slots: &mut Slots,
        rate: &mut f64,
        saved: &Checkpoint,
        loaded: &Loaded,
    ) -> Result<()> {
        for slot in &mut slots.all {
            *rate = f64::from_bits(saved.number(&self.of("lr", slot))?);
            slot.steps = saved.number(&self.of("step", slot))?.try_into().unwrap_or(i32::MAX);
            slot.moments =
                self.moments(slot).iter().filter_map(|name| loaded.get(name).cloned()).collect();
        }
        Ok(())
    }
}
