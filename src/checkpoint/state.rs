//! What a checkpoint can hold.

use std::collections::BTreeMap;

use super::load::Checkpoint;
use crate::error::Result;
use crate::tensor::{ShardTensor, Spec};

/// Something that [`save`](super::save) stores and [`resume`](super::resume) puts back.
///
/// | type | what is stored |
/// |---|---|
/// | `Weights` | every parameter, running statistics included, and the count of each `Dropout` |
/// | `Param` | its value |
/// | `Sgd`, `AdamW` | the moments, step counts and learning rate |
/// | `Loader` | its place in the data, and its loss scale |
/// | `LossScaler` | the scale |
/// | `(name, ShardTensor)` | the tensor, which comes back off the tape, in the sharding that it has then |
/// | a `Vec` of these | each of them |
///
/// Other crates cannot implement it: they keep their state in named tensors.
#[diagnostic::on_unimplemented(
    message = "a checkpoint cannot hold `{Self}`",
    note = "it holds `Weights`, `Param`, `Sgd`, `AdamW`, `Loader`, `LossScaler`, `(name, ShardTensor)` and vectors of them",
    note = "candle's optimizers keep their state private, so a `CandleOptimizer` cannot be saved"
)]
pub trait State: Stored {}

/// The working side of [`State`]. No method communicates.
pub trait Stored {
    /// Adds what is to be saved.
    fn list_state(&self, contents: &mut Contents);

    /// The tensors to load. Whatever can be wrong with a checkpoint is found here or in loading.
    fn wanted_state(&self, saved: &Checkpoint) -> Result<Vec<(String, Spec)>>;

    /// Takes the tensors that it wanted.
    fn put_state(&mut self, saved: &Checkpoint, loaded: &Loaded) -> Result<()>;
}

/// What one rank has to save.
#[derive(Default)]
pub struct Contents {
    pub(crate) tensors: Vec<(String, ShardTensor)>,
    pub(crate) numbers: Vec<(String, u64)>,
}

pub(crate) type Loaded = BTreeMap<String, ShardTensor>;

impl<N: AsRef<str>> State for (N, ShardTensor) {}

impl<N: AsRef<str>> Stored for (N, ShardTensor) {
    fn list_state(&self, contents: &mut Contents) {
        contents.tensors.push((self.0.as_ref().into(), self.1.clone()));
    }

    fn wanted_state(&self, _: &Checkpoint) -> Result<Vec<(String, Spec)>> {
        Ok(vec![(self.0.as_ref().into(), self.1.spec().clone())])
    }

    fn put_state(&mut self, _: &Checkpoint, loaded: &Loaded) -> Result<()> {
        self.1 = loaded[self.0.as_ref()].clone();
        Ok(())
    }
}

impl<T: State> State for Vec<T> {}

impl<T: State> Stored for Vec<T> {
    fn list_state(&self, contents: &mut Contents) {
        self.iter().for_each(|item| item.list_state(contents));
    }

    fn wanted_state(&self, saved: &Checkpoint) -> Result<Vec<(String, Spec)>> {
        let each = self.iter().map(|item| item.wanted_state(saved));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }

    fn put_state(&mut self, saved: &Checkpoint, loaded: &Loaded) -> Result<()> {
        self.iter_mut().try_for_each(|item| item.put_state(saved, loaded))
    }
}
