//! The state of the random generator, in terms that outlast a change of ranks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure};
use crate::world::World;

/// Each pair is a seed and a count of draws.
#[derive(Serialize, Deserialize)]
pub(super) struct Random {
    /// Of the meshes that have all ranks, however many those are.
    world: Option<(u64, u64)>,
    /// Of the others, by their ranks.
    sub_meshes: Vec<(Vec<usize>, (u64, u64))>,
    /// For each rank, where a mesh starts that has not drawn yet.
    starts: Vec<(u64, u64)>,
}

impl Random {
    /// Communicates.
    pub fn gather(op: &'static str, world: &World) -> Result<Self> {
        let draws = world.draws().clone();
        let member = |ranks: &[usize]| ranks.is_empty() || ranks.contains(&world.rank());
        let mine: Vec<_> = draws.meshes.into_iter().filter(|(ranks, _)| member(ranks)).collect();
        let (mut meshes, mut starts) = (BTreeMap::new(), Vec::new());
        for (counters, start) in world.comm().all_gather_object(op, &(mine, draws.start))? {
            starts.push(start);
            for (ranks, counter) in counters {
                let first = *meshes.entry(ranks).or_insert(counter);
                ensure!(
                    first == counter,
                    op,
                    "the ranks of a mesh differ in their random draws: (seed, count) is {first:?} on one, but {counter:?} on rank {}",
                    starts.len() - 1
                );
            }
        }
        let whole = meshes.remove(&Vec::new());
        Ok(Self { world: whole, sub_meshes: meshes.into_iter().collect(), starts })
    }

    /// How many saved it.
    pub fn ranks(&self) -> usize {
        self.starts.len()
    }

    /// Whether sub-meshes have drawn that a world of this size cannot be matched with.
    pub fn is_ambiguous_for(&self, world: &World) -> bool {
        self.ranks() != world.size()
            && self.sub_meshes.windows(2).any(|pair| pair[0].1 != pair[1].1)
    }

    /// Does not communicate.
    pub fn restore(&self, world: &World) {
        let mut draws = world.draws();
        draws.meshes.clear();
        let mut whole = self.world;
        if self.ranks() == world.size() {
            draws.meshes.extend(self.sub_meshes.iter().cloned());
            draws.start = self.starts[world.rank()];
        } else {
            // The old sub-meshes are gone. New ones go on from the furthest, and repeat no draw.
            // One may have been the whole world then, or be it now.
            let furthest = |size: Option<usize>| {
                let alike = self
                    .sub_meshes
                    .iter()
                    .filter(|(ranks, _)| size.is_none_or(|size| size == ranks.len()));
                alike.map(|&(_, counter)| counter).max_by_key(|&(_, count)| count)
            };
            draws.start = furthest(None).or(whole).unwrap_or(self.starts[0]);
            if draws.start != self.starts[0] {
                whole = whole.or(furthest(Some(world.size()))).or(Some(self.starts[0]));
            }
        }
        draws.meshes.extend(whole.map(|counter| (Vec::new(), counter)));
    }
}
