//! Keeps small gradients within the range of f16.

use crate::autograd::Gradients;
use crate::checkpoint::{Checkpoint, Contents, Loaded, State, Stored};
use crate::error::{Result, ensure};
use crate::local::number::accumulator;
use crate::tensor::{ShardTensor, Spec};

/// The scale doubles after so many steps without an overflow.
const PATIENCE: u64 = 2000;
/// In a checkpoint.
const NAMES: [&str; 2] = ["loss_scaler.scale", "loss_scaler.steps"];

/// Multiplies the loss by a scale before backward, and divides the gradients by it after.
///
/// The scale starts at 2¹⁶. If a gradient overflows on any rank, all skip the step, and the scale
/// halves. A [`Loader`](crate::data::Loader) in f16 has one of its own.
#[derive(Clone, Debug)]
pub struct LossScaler {
    scale: f64,
    /// Since it last changed.
    steps: u64,
}

impl Default for LossScaler {
    fn default() -> Self {
        Self { scale: 65536., steps: 0 }
    }
}

impl LossScaler {
    /// A scaler at its first step.
    pub fn new() -> Self {
        Self::default()
    }

    /// The scale of the next step.
    pub fn scale(&self) -> f64 {
        self.scale
    }

    /// The gradients of a loss, or `None` if the step is to be skipped. Communicates.
    #[track_caller]
    pub fn backward(&mut self, loss: &ShardTensor) -> Result<Option<Gradients>> {
        let scaled = loss.to_dtype(accumulator(loss.dtype()))?.affine(self.scale, 0.)?;
        self.unscale(scaled.backward()?)
    }

    #[track_caller]
    pub(crate) fn unscale(&mut self, mut gradients: Gradients) -> Result<Option<Gradients>> {
        let squares = gradients.squares(&Vec::from_iter(gradients.by_id.keys().copied()))?;
        if !squares.iter().map(ShardTensor::to_scalar::<f64>).sum::<Result<f64>>()?.is_finite() {
            let reason =
                "the gradients are not finite at any scale: the loss itself overflows, or is NaN";
            ensure!(self.scale > 2f64.powi(-16), "loss scaling", "{reason}");
            *self = Self { scale: self.scale / 2., steps: 0 };
            return Ok(None);
        }
        gradients.scale(self.scale.recip())?;
        self.steps += 1;
        if self.steps >= PATIENCE {
            *self = Self { scale: self.scale * 2., steps: 0 };
        }
        Ok(Some(gradients))
    }
}

impl State for LossScaler {}

impl Stored for LossScaler {
    fn list_state(&self, contents: &mut Contents) {
        contents
            .numbers
            .extend(NAMES.map(String::from).into_iter().zip([self.scale.to_bits(), self.steps]));
    }

    fn wanted_state(&self, _: &Checkpoint) -> Result<Vec<(String, Spec)>> {
        Ok(Vec::new())
    }

    /// A run that was in another precision has none, and this one then starts anew.
    fn put_state(&mut self, saved: &Checkpoint, _: &Loaded) -> Result<()> {
        if let [Ok(scale), Ok(steps)] = NAMES.map(|name| saved.number(name)) {
            *self = Self { scale: f64::from_bits(scale), steps };
        }
        Ok(())
    }
}
