//! One way to run an op.

use std::any::Any;

use candle_core::Tensor;
use smallvec::{SmallVec, smallvec};

use super::backward::Backward;
use super::op::Op;
use crate::error::Result;
use crate::tensor::{ShardTensor, Spec};

/// One way to run an op, with the condition under which it applies. Submit it with
/// [`register!`](crate::register).
///
/// A call goes to the handler of highest priority that accepts it; two such are an error.
/// Handlers run off the tape, on every rank of the mesh, and may communicate.
#[must_use = "a handler does nothing until it is registered"]
pub struct Handler<O: Op> {
    pub(super) name: &'static str,
    pub(super) priority: i32,
    pub(super) accepts: fn(&O, &[&Spec]) -> bool,
    pub(super) run: Run<O>,
    pub(super) gradient: Option<Gradient<O>>,
}

pub(super) type Gradient<O> = fn(&O, &Backward) -> Result<Vec<Option<ShardTensor>>>;

pub(super) enum Run<O> {
    Sharded(fn(&O, &[&ShardTensor]) -> Result<Outputs>),
    Whole(fn(&O, &[&Tensor]) -> Result<Vec<Tensor>>),
}

impl<O: Op> Handler<O> {
    /// A handler that accepts every call, with priority 0. No built-in handler has more.
    pub const fn new(name: &'static str, run: fn(&O, &[&ShardTensor]) -> Result<Outputs>) -> Self {
        Self { name, priority: 0, accepts: |_, _| true, run: Run::Sharded(run), gradient: None }
    }

    /// A last resort that needs its inputs whole, and whose results are replicated. Sharded inputs
    /// are gathered with one warning; in [strict](crate::Launcher::strict) mode that is an error.
    pub const fn whole(run: fn(&O, &[&Tensor]) -> Result<Vec<Tensor>>) -> Self {
        Self {
            name: "whole",
            priority: i32::MIN,
            accepts: |_, _| true,
            run: Run::Whole(run),
            gradient: None,
        }
    }

    /// Accepts only calls whose attributes and specs meet a condition.
    pub const fn when(mut self, accepts: fn(&O, &[&Spec]) -> bool) -> Self {
        self.accepts = accepts;
        self
    }

    /// Sets the priority. Any above 0 overrides the built-in handlers.
    pub const fn priority(mut self, priority: i32) -> Self {
        self.priority = priority;
        self
    }

    /// Replaces [`Op::gradient`] for the calls that this handler runs, which then keep all their
    /// tensors. On a handler that is [`call_next`](super::call_next), it overrides backward alone.
    pub const fn gradient(
        mut self,
        gradient: fn(&O, &Backward) -> Result<Vec<Option<ShardTensor>>>,
    ) -> Self {
        self.gradient = Some(gradient);
        self
    }
}

/// What a handler returns. One tensor, an array or a `Vec` of them converts to it.
pub struct Outputs {
    pub(super) tensors: SmallVec<[ShardTensor; 1]>,
    pub(super) saved: Option<Box<dyn Any + Send>>,
    /// The handler whose gradient replaces the op's.
    pub(super) handler: Option<&'static (dyn Any + Sync)>,
}

impl Outputs {
    /// The tensors.
    pub fn tensors(&self) -> &[ShardTensor] {
        &self.tensors
    }

    /// Hands something to the op's gradient, such as tensors or a route, which finds it with
    /// [`Backward::saved`](super::Backward::saved).
    #[must_use]
    pub fn save(self, saved: impl Any + Send) -> Self {
        Self { saved: Some(Box::new(saved)), ..self }
    }
}

impl From<ShardTensor> for Outputs {
    fn from(tensor: ShardTensor) -> Self {
        Self { tensors: smallvec![tensor], saved: None, handler: None }
    }
}

impl From<Vec<ShardTensor>> for Outputs {
    fn from(tensors: Vec<ShardTensor>) -> Self {
        Self { tensors: tensors.into(), saved: None, handler: None }
    }
}

impl<const N: usize> From<[ShardTensor; N]> for Outputs {
    fn from(tensors: [ShardTensor; N]) -> Self {
        Self { tensors: tensors.into_iter().collect(), saved: None, handler: None }
    }
}
