//! Checkpoints: what comes back, on which ranks, and what happens when things break.

mod crashes;
mod damage;
mod export;
mod layouts;
mod resuming;

use std::path::{Path, PathBuf};

use shardtensor::Placement::Shard;
use shardtensor::checkpoint::{self, Checkpoint};
use shardtensor::{Result, ShardTensor, World};

use crate::common::{assert_same, counting, on_threads};

const MANIFEST: &str = "shardtensor.manifest";

/// A folder's files, by name.
fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn part(folder: &Path, rank: usize) -> PathBuf {
    let end = format!(".{rank}.safetensors");
    files(folder).into_iter().find(|file| file.to_str().unwrap().ends_with(&end)).unwrap()
}

/// Saves `x`, which counts up from the step, in rows.
fn save_counting(folder: &Path, world: &World, step: usize, dims: &[usize]) -> Result<()> {
    let x = ShardTensor::from_full(&counting(step, dims), &world.mesh(), &[Shard(0)])?;
    checkpoint::save(folder, world, step, &[&("x", x)])
}

/// The step of what [`save_counting`] left, whose values must be that step's.
#[track_caller]
fn saved_step(folder: &Path, dims: &[usize]) -> usize {
    let step = std::sync::OnceLock::new();
    on_threads(2, |world| {
        let saved = Checkpoint::open(folder, world)?;
        let x = saved.load("x", &world.mesh(), &[Shard(0)])?;
        assert_same(&x.full_tensor()?, &counting(*step.get_or_init(|| saved.step()), dims));
        Ok(())
    });
    step.into_inner().unwrap()
}
