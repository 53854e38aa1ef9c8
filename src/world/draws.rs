//! Counts random draws, so that every rank names the same stream for the same draw.

use std::collections::HashMap;

use super::mesh::Mesh;
use super::rank::World;
use crate::fingerprint::fingerprint;
use crate::local::generate::Stream;

/// A seed, and how often it has drawn. Checkpoints hold these, so their streams must never change.
type Counter = (u64, u64);

/// A random layer's first seed, and its id.
pub(crate) type LayerKey = (u64, u64);

#[derive(Clone, Default)]
pub(crate) struct Draws {
    /// By the mesh's ranks in ascending order. No ranks stand for all, however many those are.
    pub meshes: HashMap<Vec<usize>, Counter>,
    /// Where a mesh starts that has not drawn yet.
    pub start: Counter,
    pub layers: HashMap<LayerKey, Counter>,
    calls: HashMap<u64, u64>,
}

fn advance((seed, count): &mut Counter) -> Stream {
    *count = count.wrapping_add(1);
    Stream(fingerprint((*seed, *count)))
}

impl World {
    pub(crate) fn next_stream(&self, layer: LayerKey) -> Stream {
        advance(self.draws().layers.entry(layer).or_insert((layer.0, 0)))
    }

    /// Numbers the calls of a layer from 1. A call that is recomputed gets its old number.
    pub(crate) fn next_call(&self, source: u64) -> u64 {
        *self.draws().calls.entry(source).and_modify(|count| *count += 1).or_insert(1)
    }
}

impl Mesh {
    /// Restarts the random numbers of `rand`, `randn` and `dropout`, which start from seed 0.
    /// Does not communicate, but every rank must call it.
    ///
    /// Draws are counted for each set of ranks. A sub-mesh so counts apart from its mesh, unless
    /// it is all of it; seed it before it draws to get the same numbers in both cases.
    pub fn set_seed(&self, seed: u64) {
        let mut draws = self.world().draws();
        draws.meshes.insert(self.source(), (seed, 0));
        draws.start = (seed, 0);
    }

    pub(crate) fn next_stream(&self) -> Stream {
        let mut draws = self.world().draws();
        let start = draws.start;
        advance(draws.meshes.entry(self.source()).or_insert(start))
    }

    fn source(&self) -> Vec<usize> {
        let whole = self.size() == self.world().size();
        let mut ranks = if whole { Vec::new() } else { self.ranks().to_vec() };
        ranks.sort_unstable();
        ranks
    }
}
