//! Optimizers. Their state is sharded like the parameters, so a step does not communicate.

use candle_core::DType;

use super::param::Param;
use crate::autograd::{Gradients, finish_sums};
use crate::checkpoint::{Checkpoint, Contents, Loaded, State, Stored};
use crate::error::Result;
use crate::local::number::accumulator;
use crate::tensor::{ShardTensor, Spec};
use crate::trace::Span;

/// Changes parameters by their gradients.
pub trait Optimizer {
    /// Updates each parameter that has a gradient.
    fn step(&mut self, gradients: &Gradients) -> Result<()>;

    /// The learning rate.
    fn learning_rate(&self) -> f64;

    /// Changes the learning rate, as a schedule does.
    fn set_learning_rate(&mut self, rate: f64);

    /// Runs backward, which communicates, and then a step.
    #[track_caller]
    fn backward_step(&mut self, loss: &ShardTensor) -> Result<()> {
        self.step(&loss.backward()?)
    }
}

/// A parameter with its running averages.
struct Slot {
    param: Param,
    steps: i32,
    moments: Vec<ShardTensor>,
}

impl Slot {
    fn all(params: Vec<Param>) -> Vec<Self> {
        params.into_iter().map(|param| Self { param, steps: 0, moments: Vec::new() }).collect()
    }

    /// Sets the parameter to what `rule` makes of its value and gradient, in at least f32.
    fn step(
        &mut self,
        gradients: &Gradients,
        rule: impl FnOnce(&mut Self, ShardTensor, ShardTensor) -> Result<ShardTensor>,
    ) -> Result<()> {
        let Some(gradient) = gradients.get(&self.param) else { return Ok(()) };
        let (value, wide) = (self.param.tensor().detach(), accumulator(gradient.dtype()));
        self.steps = self.steps.saturating_add(1);
        let new = rule(self, value.to_dtype(wide)?, gradient.to_dtype(wide)?)?;
        self.param.set(&new.to_dtype(value.dtype())?)
    }

    /// Decays a moment, adds `term`, and gives the result.
    fn blend(&mut self, index: usize, decay: f64, term: ShardTensor) -> Result<ShardTensor> {
        match self.moments.get_mut(index) {
            Some(moment) => *moment = ((&*moment * decay)? + term)?,
            None => self.moments.push(term),
        }
        Ok(self.moments[index].clone())
    }
}

/// Stochastic gradient descent, as in PyTorch.
pub struct Sgd {
    slots: Vec<Slot>,
    rate: f64,
    momentum: f64,
}

impl Sgd {
    /// Without momentum.
    pub fn new(params: Vec<Param>, learning_rate: f64) -> Self {
        Self { slots: Slot::all(params), rate: learning_rate, momentum: 0. }
    }

    /// Sets the momentum.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }
}

impl Optimizer for Sgd {
    fn step(&mut self, gradients: &Gradients) -> Result<()> {
        self.slots.iter_mut().try_for_each(|slot| {
            slot.step(gradients, |slot, value, gradient| {
                let direction = if self.momentum == 0. {
                    gradient
                } else {
                    slot.blend(0, self.momentum, gradient)?
                };
                value - (direction * self.rate)?
            })
        })
    }

    fn learning_rate(&self) -> f64 {
        self.rate
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.rate = rate;
    }
}

/// Adam with decoupled weight decay, as in PyTorch.
pub struct AdamW {
    slots: Vec<Slot>,
    rate: f64,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
}

impl AdamW {
    /// With betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of 0.01.
    pub fn new(params: Vec<Param>, learning_rate: f64) -> Self {
        Self {
            slots: Slot::all(params),
            rate: learning_rate,
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.01,
        }
    }

    /// Sets how slowly the averages of the gradient and of its square decay.
    #[must_use]
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// Sets what is added to the denominator.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Sets the weight decay. With 0 this is plain Adam.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Optimizer for AdamW {
    fn step(&mut self, gradients: &Gradients) -> Result<()> {
        let Self { rate, betas, eps, weight_decay, .. } = *self;
        self.slots.iter_mut().try_for_each(|slot| {
            slot.step(gradients, |slot, value, gradient| {
                let mean = slot.blend(0, betas[0], (&gradient * (1. - betas[0]))?)?;
                let square = slot.blend(1, betas[1], (gradient.sqr()? * (1. - betas[1]))?)?;
                let filled = betas.map(|beta| 1. - beta.powi(slot.steps));
                let direction = (mean / square.sqrt()?.affine(filled[1].sqrt().recip(), eps)?)?;
                (value * (1. - rate * weight_decay))? - (direction * (rate / filled[0]))?
            })
        })
    }

    fn learning_rate(&self) -> f64 {
        self.rate
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.rate = rate;
    }
}

/// The names under which checkpoints hold an optimizer's state. They are part of the format.
struct Names {
    optimizer: &'static str,
    moments: &'static [&'static str],
}

impl Names {
    fn of(&self, what: &str, slot: &Slot) -> String {
        format!("optimizer.{}.{what}.{}", self.optimizer, slot.param.name())
    }

    fn moments(&self, slot: &Slot) -> Vec<String> {
        self.moments.iter().map(|moment| self.of(moment, slot)).collect()
    }

    /// The rate goes with each parameter, so that several optimizers can share a checkpoint.
    fn list(&self, slots: &[Slot], rate: f64, contents: &mut Contents) {
        for slot in slots {
            contents.numbers.push((self.of("step", slot), slot.steps as u64));
            contents.numbers.push((self.of("lr", slot), rate.to_bits()));
            contents.tensors.extend(self.moments(slot).into_iter().zip(slot.moments.clone()));
        }
    }

    fn wanted(&self, slots: &[Slot], saved: &Checkpoint) -> Result<Vec<(String, Spec)>> {
        let mut wanted = Vec::new();
        for slot in slots {
            saved.number(&self.of("step", slot)).and(saved.number(&self.of("lr", slot)))?;
            // A parameter that has had no gradient has no moments.
            if self.moments(slot).iter().any(|name| saved.has_tensor(name)) {
                let value = slot.param.tensor();
                let wide = accumulator(value.dtype());
                let spec = Spec::new(value.shape(), wide, value.mesh(), value.sharding())?;
                wanted.extend(self.moments(slot).into_iter().map(|name| (name, spec.clone())));
            }
        }
        Ok(wanted)
    }

    fn put(
        &self,
        slots: &mut [Slot],
        rate: &mut f64,
        saved: &Checkpoint,
        loaded: &Loaded,
    ) -> Result<()> {
        for slot in slots {
            *rate = f64::from_bits(saved.number(&self.of("lr", slot))?);
            slot.steps = saved.number(&self.of("step", slot))?.try_into().unwrap_or(i32::MAX);
            slot.moments =
                self.moments(slot).iter().filter_map(|name| loaded.get(name).cloned()).collect();
        }
        Ok(())
    }
}

macro_rules! stored_as {
    ($type:ty, $names:expr) => {
        impl State for $type {}

        impl Stored for $type {
            fn list_state(&self, contents: &mut Contents) {
                $names.list(&self.slots, self.rate, contents);
            }

            fn wanted_state(&self, saved: &Checkpoint) -> Result<Vec<(String, Spec)>> {
                $names.wanted(&self.slots, saved)
            }

            fn put_state(&mut self, saved: &Checkpoint, loaded: &Loaded) -> Result<()> {
                $names.put(&mut self.slots, &mut self.rate, saved, loaded)
            }
        }
    };
}
stored_as!(Sgd, Names { optimizer: "sgd", moments: &["momentum_buffer"] });
stored_as!(AdamW, Names { optimizer: "adamw", moments: &["exp_avg", "exp_avg_sq"] });

/// Scales the gradients of these parameters so that together their norm is at most `max_norm`,
/// and gives the norm that they had. Communicates one number if any is sharded.
#[track_caller]
pub fn clip_grad_norm(gradients: &mut Gradients, params: &[Param], max_norm: f64) -> Result<f64> {
    let _span = Span::op("clip_grad_norm", None);
    let found: Vec<&Param> =
        params.iter().filter(|&param| gradients.get(param).is_some()).collect();
    let square =
        |&param: &&Param| gradients.0[&param.id()].to_dtype(DType::F64)?.sqr()?.sum_to(&[]);
    let mut squares = found.iter().map(square).collect::<Result<Vec<_>>>()?;
    finish_sums(squares.iter_mut())?;
    let norm = squares.iter().map(ShardTensor::to_scalar::<f64>).sum::<Result<f64>>()?.sqrt();
    if norm > max_norm {
        for param in found {
            let clipped = (&gradients.0[&param.id()] * (max_norm / (norm + 1e-6)))?;
            gradients.0.insert(param.id(), clipped);
        }
    }
    Ok(norm)
}
