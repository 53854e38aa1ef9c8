//! Optimizers. Their state is sharded like the parameters, so a step need not communicate.

use super::param::Param;
use super::slot::{Names, Numbers, Slot, Slots};
use crate::autograd::Gradients;
use crate::checkpoint::{Checkpoint, Contents, Loaded, State, Stored};
use crate::error::{Result, ensure};
use crate::local::optimizer::Direction;
use crate::tensor::{ShardTensor, Spec};

/// Changes parameters by their gradients.
pub trait Optimizer {
    /// Updates each parameter that has a gradient. Ours fail, and change nothing, if a setting is
    /// out of range or the loss was computed from a parameter's old value.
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

/// Refuses a setting that is not from 0 up to, but without, `end`.
fn check_setting(name: &str, value: f64, end: f64) -> Result<()> {
    let bound = if end.is_finite() { format!("below {end}") } else { "finite".into() };
    ensure!(
        (0. ..end).contains(&value),
        "step",
        "{name} must be at least 0 and {bound}, not {value}"
    );
    Ok(())
}

fn check_groups(slots: &Slots) -> Result<()> {
    slots.all.iter().try_for_each(|slot| {
        check_setting("a group's factor on the learning rate", slot.rate_factor, f64::INFINITY)?;
        check_setting("a group's weight decay", slot.weight_decay.unwrap_or(0.), f64::INFINITY)
    })
}

/// Stochastic gradient descent, as in PyTorch.
pub struct Sgd {
    slots: Slots,
    rate: f64,
    momentum: f64,
}

impl Sgd {
    /// Without momentum.
    pub fn new(params: Vec<Param>, learning_rate: f64) -> Self {
        Self { slots: Slots::new(&params), rate: learning_rate, momentum: 0. }
    }

    /// Sets the momentum.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Gives some parameters `rate_factor` times the learning rate, also as that changes. It adds
    /// those that are new.
    #[must_use]
    pub fn group(mut self, params: &[Param], rate_factor: f64) -> Self {
        self.slots.group(params, rate_factor, None);
        self
    }

    /// Divides the state of each parameter, and its step, among the ranks that hold the same share of
    /// it, in all replicas. A step then communicates the new values.
    #[must_use]
    pub fn shard_state(mut self) -> Self {
        self.slots.is_sharded = true;
        self
    }
}

impl Optimizer for Sgd {
    fn step(&mut self, gradients: &Gradients) -> Result<()> {
        check_setting("the learning rate", self.rate, f64::INFINITY)?;
        check_setting("the momentum", self.momentum, f64::INFINITY)?;
        let direction = if self.momentum == 0. {
            Direction::Gradient
        } else {
            Direction::Momentum(self.momentum)
        };
        check_groups(&self.slots)?;
        let numbers =
            |slot: &Slot| Numbers { kept: 1., rate: self.rate * slot.rate_factor, unbias: 1. };
        self.slots.step(gradients, direction, numbers)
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
    slots: Slots,
    rate: f64,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
}

impl AdamW {
    /// With betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of 0.01.
    pub fn new(params: Vec<Param>, learning_rate: f64) -> Self {
        Self {
            slots: Slots::new(&params),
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

    /// Gives some parameters `rate_factor` times the learning rate, also as that changes, and a weight
    /// decay of their own. It adds those that are new.
    #[must_use]
    pub fn group(mut self, params: &[Param], rate_factor: f64, weight_decay: f64) -> Self {
        self.slots.group(params, rate_factor, Some(weight_decay));
        self
    }

    /// Divides the state of each parameter, and its step, among the ranks that hold the same share of
    /// it, in all replicas. A step then communicates the new values.
    #[must_use]
    pub fn shard_state(mut self) -> Self {
        self.slots.is_sharded = true;
        self
    }
}

impl Optimizer for AdamW {
    fn step(&mut self, gradients: &Gradients) -> Result<()> {
        let Self { rate, betas, eps, weight_decay, .. } = *self;
        check_setting("the learning rate", rate, f64::INFINITY)?;
        betas.iter().try_for_each(|&beta| check_setting("a beta", beta, 1.))?;
        check_setting("eps", eps, f64::INFINITY)?;
        check_setting("the weight decay", weight_decay, f64::INFINITY)?;
        check_groups(&self.slots)?;
        self.slots.step(gradients, Direction::Adam { betas, eps }, |slot| {
            let rate = rate * slot.rate_factor;
            let filled = betas.map(|beta| 1. - beta.powi(slot.steps.saturating_add(1)));
            let kept = 1. - rate * slot.weight_decay.unwrap_or(weight_decay);
            Numbers { kept, rate: rate / filled[0], unbias: filled[1].sqrt().recip() }
        })
    }

    fn learning_rate(&self) -> f64 {
        self.rate
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.rate = rate;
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
