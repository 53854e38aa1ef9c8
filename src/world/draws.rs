//! Counts random draws, so that every rank names the same stream for the same draw.

use std::collections::HashMap;

use super::mesh::Mesh;
use super::rank::World;
use crate::fingerprint::fingerprint;
use crate::local::generate::Stream;

#[derive(Clone, Default)]
pub(crate) struct Draws {
    /// For each source of random numbers, its seed and how often it has drawn.
    sources: HashMap<u64, (u64, u64)>,
    /// The last seed set, from which a mesh starts that has not drawn yet.
    seed: u64,
}

impl World {
    /// The next stream of a source, which starts from `seed` when it first draws.
    pub(crate) fn next_stream(&self, source: u64, seed: u64) -> Stream {
        let mut draws = self.draws();
        let (seed, count) = draws.sources.entry(source).or_insert((seed, 0));
        *count += 1;
        Stream(fingerprint((*seed, *count)))
    }

    /// Numbers the calls of a layer from 1. A call that is recomputed gets its old number.
    pub(crate) fn next_call(&self, source: u64) -> u64 {
        self.next_stream(source, 0);
        self.draws().sources[&source].1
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
        draws.sources.insert(self.source(), (seed, 0));
        draws.seed = seed;
    }

    pub(crate) fn next_stream(&self) -> Stream {
        let seed = self.world().draws().seed;
        self.world().next_stream(self.source(), seed)
    }

    fn source(&self) -> u64 {
        self.ranks().iter().fold(0, |source, rank| source ^ fingerprint(rank))
    }
}
