//! Names the stream of each random draw, alike on every rank.

use super::draws::{Counter, Draws, LayerKey, UNSEEDED};
use super::mesh::Mesh;
use super::view::World;
use crate::fingerprint::fingerprint;
use crate::local::generate::Stream;

/// `default` is the seed if none was set.
fn advance((seed, count): &mut Counter, default: u64) -> Stream {
    *count = count.wrapping_add(1);
    Stream(fingerprint((if *seed == UNSEEDED { default } else { *seed }, *count)))
}

/// The seed of an unseeded mesh. That of a row or a column of the world does not depend on its
/// length, so that a stage draws the same numbers on any ranks. The first row has the world's, as
/// which it may resume.
fn own_seed(ranks: &[usize], world: usize) -> u64 {
    let Some(&first) = ranks.first() else { return 0 };
    let (len, count) = (ranks.len(), world / ranks.len());
    let steps_by = |step| len * count == world && ranks.array_windows().all(|[a, b]| b - a == step);
    if steps_by(1) && first % len == 0 {
        if first == 0 { 0 } else { fingerprint(("row", count, first / len)) }
    } else if steps_by(count) {
        fingerprint(("column", count, first))
    } else {
        fingerprint(ranks)
    }
}

impl World {
    pub(crate) fn next_stream(&self, layer: LayerKey) -> Stream {
        let mut draws = self.draws();
        let seed = layer.0 ^ draws.salt;
        advance(draws.layers.entry(layer).or_insert((seed, 0)), 0)
    }

    /// Runs `f` with random numbers that follow from `seed`, and neither from nor into other draws.
    pub(crate) fn with_seed<T>(&self, seed: u64, f: impl FnOnce() -> T) -> T {
        let swap = |other: Draws| {
            let mut draws = self.draws();
            let calls = std::mem::take(&mut draws.calls);
            std::mem::replace(&mut *draws, Draws { calls, ..other })
        };
        let outer = swap(Draws { start: (seed, 0), salt: seed, ..Draws::default() });
        let result = f();
        swap(outer);
        result
    }

    /// Numbers the calls of a layer from 1. A call that is recomputed gets its old number.
    pub(crate) fn next_call(&self, source: u64) -> u64 {
        *self.draws().calls.entry(source).and_modify(|count| *count += 1).or_insert(1)
    }
}

impl Mesh {
    /// Restarts the random numbers of `rand`, `randn` and `dropout`. Does not communicate, but
    /// every rank must call it.
    ///
    /// Draws are counted for each set of ranks, and the seed also holds for those that have not drawn
    /// yet. Until one is set, a mesh of all ranks has seed 0, and sub-meshes that share no rank
    /// have different seeds.
    pub fn set_seed(&self, seed: u64) {
        let mut draws = self.world().draws();
        draws.meshes.insert(self.source(), (seed, 0));
        draws.start = (seed, 0);
    }

    pub(crate) fn next_stream(&self) -> Stream {
        let mut draws = self.world().draws();
        let (start, ranks) = (draws.start, self.source());
        let default = own_seed(&ranks, self.world().size());
        advance(draws.meshes.entry(ranks).or_insert(start), default)
    }

    /// The stream of a layer that was given no seed. It differs between unseeded sub-meshes.
    pub(crate) fn own_stream(&self, stream: Stream) -> Stream {
        let (draws, ranks) = (self.world().draws(), self.source());
        let is_seeded = draws.meshes.get(&ranks).unwrap_or(&draws.start).0 != UNSEEDED;
        if is_seeded { stream } else { Stream(stream.0 ^ own_seed(&ranks, self.world().size())) }
    }

    fn source(&self) -> Vec<usize> {
        let whole = self.size() == self.world().size();
        let mut ranks = if whole { Vec::new() } else { self.ranks().to_vec() };
        ranks.sort_unstable();
        ranks
    }
}
