//! Learning rates that follow the step.

use std::f64::consts::PI;

/// A learning rate for each step. It has no state, so a checkpoint needs only the step.
///
/// ```
/// let schedule = shardtensor::nn::Schedule::constant(0.8).warm_up(4).cosine(14, 0.2);
/// assert_eq!([0, 3, 4, 9, 14, 99].map(|step| schedule.rate(step) as f32), [0.2, 0.8, 0.8, 0.5, 0.2, 0.2]);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Schedule {
    peak: f64,
    warm_up: usize,
    /// The step at which the decay ends, and the rate from then on.
    end: Option<(usize, f64)>,
}

impl Schedule {
    /// One rate at every step.
    pub fn constant(rate: f64) -> Self {
        Self { peak: rate, warm_up: 0, end: None }
    }

    /// Rises to the rate in a line, over the first steps.
    pub fn warm_up(self, steps: usize) -> Self {
        Self { warm_up: steps, ..self }
    }

    /// After the warm-up, falls along half a cosine to `least` at the step `end`.
    pub fn cosine(self, end: usize, least: f64) -> Self {
        Self { end: Some((end, least)), ..self }
    }

    /// The rate of a step, which counts from 0.
    pub fn rate(&self, step: usize) -> f64 {
        match self.end {
            _ if step < self.warm_up => self.peak * (step + 1) as f64 / self.warm_up as f64,
            None => self.peak,
            Some((end, least)) if step >= end => least,
            Some((end, least)) => {
                let angle = PI * (step - self.warm_up) as f64 / (end - self.warm_up) as f64;
                // libm has the same bits on every rank's machine.
                least + (self.peak - least) * (1. + libm::cos(angle)) / 2.
            }
        }
    }
}
