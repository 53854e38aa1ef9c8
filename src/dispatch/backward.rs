//! What a gradient rule gets to see.

use std::any::Any;

use crate::error::{Error, Result};
use crate::local::device::zeros;
use crate::tensor::{ShardTensor, Spec, tape};

/// One recorded call of an op, with the gradients of its outputs. No method communicates.
///
/// Under [`grad`](crate::grad) its tensors are on the tape, so a gradient that is written in
/// `ShardTensor` ops can be differentiated again.
pub struct Backward {
    pub(super) op: &'static str,
    pub(super) inputs: Vec<Kept>,
    pub(super) outputs: Vec<Kept>,
    pub(super) saved: Option<Box<dyn Any + Send>>,
    pub(super) gradients: Vec<Option<ShardTensor>>,
    pub(super) needed: Vec<bool>,
}

pub(super) struct Kept {
    pub(super) spec: Spec,
    pub(super) tensor: Option<ShardTensor>,
}

impl Backward {
    /// The gradient of the first output.
    pub fn grad(&self) -> Result<ShardTensor> {
        self.grad_of(0)
    }

    /// The gradient of an output: zeros if the loss does not depend on it. It is sharded like the
    /// output, but may be `Partial(Sum)` where that is replicated, and is replicated where that is
    /// partial.
    pub fn grad_of(&self, output: usize) -> Result<ShardTensor> {
        if let Some(Some(gradient)) = self.gradients.get(output) {
            return Ok(gradient.clone());
        }
        let spec = &self.entry(&self.outputs, "output", output)?.spec;
        let spec = spec.with_sharding(self.op, spec.sharding().reduced())?;
        ShardTensor::from_share(
            zeros(spec.local_shape(), spec.dtype(), spec.mesh().world().device())?,
            spec,
        )
    }

    /// An input, if [`Op::keep`](super::Op::keep) keeps it.
    pub fn input(&self, input: usize) -> Result<&ShardTensor> {
        self.kept(&self.inputs, "input", input)
    }

    /// An output, if [`Op::keep`](super::Op::keep) keeps it.
    pub fn output(&self, output: usize) -> Result<&ShardTensor> {
        self.kept(&self.outputs, "output", output)
    }

    /// The spec of an input.
    pub fn spec(&self, input: usize) -> Result<&Spec> {
        Ok(&self.entry(&self.inputs, "input", input)?.spec)
    }

    pub(crate) fn specs(&self) -> impl Iterator<Item = &Spec> {
        self.inputs.iter().map(|input| &input.spec)
    }

    /// What the handler [saved](super::Outputs::save), if it is a `T`. An override may have saved nothing.
    /// It is off the tape, so a gradient that takes it cannot be differentiated again.
    pub fn saved<T: Any>(&self) -> Option<&T> {
        let saved = self.saved.as_ref()?.downcast_ref()?;
        tape::leave();
        Some(saved)
    }

    /// Whether the gradient goes on the tape, as under [`grad`](crate::grad). A fused gradient then
    /// takes a form that is composed of ops.
    pub fn is_recorded(&self) -> bool {
        tape::is_recording()
    }

    /// Whether anybody wants the gradient of an input.
    pub fn needs(&self, input: usize) -> bool {
        self.needed.get(input) == Some(&true)
    }

    /// The result of [`Op::gradient`](super::Op::gradient), from a rule that is called for each input that needs one.
    pub fn each(
        &self,
        mut rule: impl FnMut(usize) -> Result<ShardTensor>,
    ) -> Result<Vec<Option<ShardTensor>>> {
        (0..self.inputs.len())
            .map(|input| self.needs(input).then(|| rule(input)).transpose())
            .collect()
    }

    fn entry<'a>(&self, list: &'a [Kept], what: &str, index: usize) -> Result<&'a Kept> {
        list.get(index).ok_or_else(|| {
            Error::invalid(
                self.op,
                format!("the gradient reads {what} {index}, but there are {}", list.len()),
            )
        })
    }

    fn kept<'a>(&self, list: &'a [Kept], what: &str, index: usize) -> Result<&'a ShardTensor> {
        let dropped = || {
            Error::invalid(
                self.op,
                format!("the gradient reads {what} {index}, which `Op::keep` does not keep"),
            )
        };
        self.entry(list, what, index)?.tensor.as_ref().ok_or_else(dropped)
    }
}
