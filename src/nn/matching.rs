//! Starts a model from the part of another's checkpoint that fits it.

use std::collections::BTreeMap;

use super::weights::Weights;
use crate::checkpoint::Checkpoint;
use crate::error::Result;

/// What [`Weights::load_matching`] did with each name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Matches {
    /// The parameters that were set.
    pub loaded: Vec<String>,
    /// Those that the checkpoint lacks.
    pub missing: Vec<String>,
    /// Those that it has in another shape or dtype.
    pub mismatched: Vec<String>,
    /// Its other tensors, but for the optimizers' state.
    pub unused: Vec<String>,
}

impl Weights<'_> {
    /// Sets each parameter that a checkpoint has under its name, in its shape and dtype, and reports
    /// the rest. Communicates over the world.
    pub fn load_matching(&self, saved: &Checkpoint) -> Result<Matches> {
        let mut stored =
            BTreeMap::from_iter(saved.tensors().map(|(name, dtype, dims)| (name, (dtype, dims))));
        let (mut matches, mut params) = (Matches::default(), Vec::new());
        for param in self.params() {
            let value = param.tensor();
            let list = match stored.remove(param.name()) {
                None => &mut matches.missing,
                Some((dtype, dims))
                    if (param.holds(dtype), dims) != (value.dtype(), value.dims()) =>
                {
                    &mut matches.mismatched
                }
                Some(_) => {
                    params.push(param.clone());
                    &mut matches.loaded
                }
            };
            list.push(param.name().into());
        }
        matches.unused = stored
            .into_keys()
            .filter(|name| !name.starts_with("optimizer."))
            .map(String::from)
            .collect();
        saved.restore(&mut [&mut params]).map(|()| matches)
    }
}
