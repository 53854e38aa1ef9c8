//! What an op means, apart from how it runs.

use std::fmt::Debug;
use std::hash::Hasher;

use candle_core::{DType, Shape};

use super::autocast::Cast;
use super::backward::Backward;
use crate::error::{Error, Result};
use crate::fingerprint::hash_debug;
use crate::tensor::{ShardTensor, Spec};

/// A named operation on global tensors. The value holds its attributes, and the type owns its
/// gradient, whichever [`Handler`](super::Handler) ran it.
pub trait Op: Debug + Send + Sync + Sized + 'static {
    /// What errors and profiles call it. Handlers are registered by type, so any name will do.
    const NAME: &'static str;

    /// Refuses inputs for which the op means nothing, with [`Error::invalid`]. It runs before a
    /// handler is chosen.
    fn check(&self, _inputs: &[&Spec]) -> Result<()> {
        Ok(())
    }

    /// The shape and dtype of each output, for inputs that passed `check`. If they are declared, a
    /// handler that returns others fails the job.
    fn outputs(&self, _inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        None
    }

    /// The gradient of each input, written in `ShardTensor` ops on what `backward` holds, under
    /// any sharding. `None` is zero, and does for inputs that need none.
    fn gradient(&self, _backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        Err(Error::invalid(Self::NAME, "this op has no gradient; detach its inputs or its result"))
    }

    /// The tensors that `gradient` reads, which the tape keeps alive until then.
    fn keep(&self) -> Keep {
        Keep::All
    }

    /// How its inputs are converted under [`autocast`](crate::autocast), before `check` sees them.
    fn cast(&self) -> Cast {
        Cast::Promote
    }

    /// Hashes the attributes, so that ranks which disagree on them are caught. The default hashes
    /// the `Debug` text; override it if that is slow, or shows anything that differs by rank.
    fn hash_attributes(&self, hasher: &mut dyn Hasher) {
        hash_debug(self, hasher);
    }
}

/// What the tape keeps of a call for its gradient. Specs are always kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keep {
    /// Inputs and outputs.
    All,
    /// The inputs.
    Inputs,
    /// One input.
    Input(usize),
    /// The outputs.
    Outputs,
    /// No tensor.
    Nothing,
}
