//! Edits gradients between backward and the step.

use super::batches::batches;
use crate::autograd::{Gradients, finish_sums};
use crate::error::{Error, Result, ensure};
use crate::ops::optimizer::{scale, sum_of_squares};
use crate::tensor::ShardTensor;

impl Gradients {
    /// Sets the gradient of a [`Param`](super::Param), or of a tensor that came from
    /// [`requires_grad`](ShardTensor::requires_grad). Communicates if it is sharded otherwise.
    #[track_caller]
    pub fn insert(&mut self, of: impl Into<ShardTensor>, gradient: &ShardTensor) -> Result<()> {
        const OP: &str = "Gradients::insert";
        let of = of.into();
        let no_leaf = || {
            Error::invalid(
                OP,
                format!("{of} is frozen, or neither a parameter nor from `requires_grad`"),
            )
        };
        let id = of.leaf_id().ok_or_else(no_leaf)?;
        let fits = (gradient.dims(), gradient.dtype(), gradient.mesh())
            == (of.dims(), of.dtype(), of.mesh());
        ensure!(fits, OP, "{gradient} cannot be the gradient of {of}");
        self.by_id.insert(id, gradient.detach().redistribute(of.sharding().reduced())?);
        Ok(())
    }

    /// Takes a gradient out, so that a step leaves its parameter alone. Does not communicate.
    pub fn remove(&mut self, of: impl Into<ShardTensor>) -> Option<ShardTensor> {
        self.by_id.remove(&of.into().leaf_id()?)
    }

    /// Multiplies every gradient by a number. Does not communicate.
    #[track_caller]
    pub fn scale(&mut self, factor: f64) -> Result<()> {
        self.scale_some(&Vec::from_iter(self.by_id.keys().copied()), factor)
    }

    #[track_caller]
    pub(super) fn scale_some(&mut self, ids: &[u64], factor: f64) -> Result<()> {
        for ids in self.batches(ids) {
            let scaled = scale(&self.of(&ids), factor)?;
            self.by_id.extend(ids.into_iter().zip(scaled));
        }
        Ok(())
    }

    /// Replicated scalars that add up to the sum of the squares of some gradients.
    #[track_caller]
    pub(super) fn squares(&self, ids: &[u64]) -> Result<Vec<ShardTensor>> {
        let squares = self.batches(ids).into_iter().map(|ids| sum_of_squares(&self.of(&ids)));
        let mut squares = squares.collect::<Result<Vec<_>>>()?;
        finish_sums(squares.iter_mut()).map(|()| squares)
    }

    /// Those of `ids` that have a gradient.
    fn batches(&self, ids: &[u64]) -> Vec<Vec<u64>> {
        let found = ids.iter().filter_map(|id| Some((*id, self.by_id.get(id)?.spec())));
        batches(found, |a, b| a.sharding().terms() == b.sharding().terms())
    }

    fn of(&self, ids: &[u64]) -> Vec<&ShardTensor> {
        ids.iter().map(|id| &self.by_id[id]).collect()
    }
}
