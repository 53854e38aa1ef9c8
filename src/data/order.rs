//! Which samples make each batch.

use std::sync::Arc;

use crate::fingerprint::fingerprint;
use crate::local::generate::Stream;

/// A place in the endless run of batches. Checkpoints hold it, so the shuffle must never change.
#[derive(Clone)]
pub(super) struct Order {
    pub seed: u64,
    pub step: usize,
    pub epoch: usize,
    /// The samples of the epoch, and how many have been taken.
    indices: Arc<[usize]>,
    pub taken: usize,
}

impl Order {
    pub fn new(len: usize, seed: u64, [step, epoch, taken]: [usize; 3]) -> Self {
        let (stream, mut indices) = (Stream(fingerprint((seed, epoch))), Vec::from_iter(0..len));
        indices.sort_by_cached_key(|&index| stream.bits(index as u64));
        Self { seed, step, epoch, indices: indices.into(), taken }
    }

    /// The next batch, which is short if the epoch ends.
    pub fn take(&mut self, size: usize) -> Vec<usize> {
        let batch = Vec::from_iter(self.indices[self.taken..].iter().take(size).copied());
        (self.step, self.taken) = (self.step + 1, self.taken + batch.len());
        if self.taken == self.indices.len() {
            *self = Self::new(self.taken, self.seed, [self.step, self.epoch + 1, 0]);
        }
        batch
    }
}
