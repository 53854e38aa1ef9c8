//! Counts random draws.

use std::collections::HashMap;

/// A seed, and how often it has drawn. Checkpoints hold these, so their streams must never change.
pub(super) type Counter = (u64, u64);

/// A random layer's first seed, and its id.
pub(crate) type LayerKey = (u64, u64);

/// Stands for the seed until a program sets one. Checkpoints hold it too.
pub(super) const UNSEEDED: u64 = 0xa6c5_3f1d_97e2_48b3;

#[derive(Clone)]
pub(crate) struct Draws {
    /// By the mesh's ranks in ascending order. No ranks stand for all, however many those are.
    pub meshes: HashMap<Vec<usize>, Counter>,
    /// Where a mesh starts that has not drawn yet.
    pub start: Counter,
    pub layers: HashMap<LayerKey, Counter>,
    pub(super) calls: HashMap<u64, u64>,
    /// What changes the seed of every layer, for one sample.
    pub(super) salt: u64,
}

impl Default for Draws {
    fn default() -> Self {
        let (meshes, layers, calls) = Default::default();
        Self { meshes, start: (UNSEEDED, 0), layers, calls, salt: 0 }
    }
}
