//! Counts random draws, so that every rank names the same stream for the same draw.

use std::collections::HashMap;

use super::mesh::Mesh;
use super::rank::World;
use crate::fingerprint::fingerprint;
use crate::local::generate::Stream;

/// For each source of random numbers, its seed and how often it has drawn.
#[derive(Clone, Default)]
pub(crate) struct Draws(HashMap<u64, (u64, u64)>);

impl World {
    /// The next stream of a source, which starts from `seed` when it first draws.
    pub(crate) fn next_stream(&self, source: u64, seed: u64) -> Stream {
        let mut draws = self.draws();
        let (seed, count) = draws.0.entry(source).or_insert((seed, 0));
        *count += 1;
        Stream(fingerprint((*seed, *count)))
    }
}

impl Mesh {
    /// Restarts the random numbers of `rand`, `randn` and `dropout`, which start from seed 0.
    /// Meshes of the same ranks share them. Does not communicate, but every rank must call it.
    pub fn set_seed(&self, seed: u64) {
        self.world().draws().0.insert(self.source(), (seed, 0));
    }

    pub(crate) fn next_stream(&self) -> Stream {
        self.world().next_stream(self.source(), 0)
    }

    fn source(&self) -> u64 {
        self.ranks().iter().fold(0, |source, rank| source ^ fingerprint(rank))
    }
}
