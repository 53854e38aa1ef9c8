//! Trains GraphSAGE on sampled mini-batches. The graph and its features are sharded, and each rank
//! fetches what its own samples need from row stores, without the owners' help. The rows are
//! checked against the table, and the losses against one rank's.
//!
//!     cargo run --release --example feature_store
//!     mpirun -n 4 target/release/examples/feature_store

mod common;

use std::ops::Range;
use std::process::ExitCode;

use rand::prelude::*;
use shardtensor::Placement::Shard;
use shardtensor::candle::Tensor;
use shardtensor::nn::{AdamW, Linear, Module, Optimizer, Weights, loss};
use shardtensor::{Error, Mesh, Result, RowStore, ShardTensor, Split, World};

const NODES: usize = 20_000;
const CLASSES: usize = 5;
const FEATURES: usize = 16;
const DEGREE: usize = 12;
/// The neighbors sampled for a node, at each of two hops.
const FAN_OUT: usize = 5;
const BATCH: usize = 128;
const STEPS: usize = 30;

fn main() -> ExitCode {
    common::main(run)
}

fn run(world: &World) -> Result<()> {
    let losses = train(&world.mesh())?;
    if world.rank() == 0 {
        println!("every fetched row equals the table's");
        common::compare_losses(&losses, &train(&Mesh::from_ranks(world, &[0], &[("data", 1)])?)?)?;
    }
    Ok(())
}

fn train(mesh: &Mesh) -> Result<Vec<f64>> {
    let (table, neighbors) = generate(mesh)?;
    let (features, neighbors) = (RowStore::new(&table)?, RowStore::new(&neighbors)?);
    let weights = Weights::seeded(3, mesh);
    let inner = Sage::new(FEATURES, 32, &weights.pp("inner"))?;
    let outer = Sage::new(32, CLASSES, &weights.pp("outer"))?;
    let mut optimizer = AdamW::new(weights.params(), 0.01);

    let mut losses = Vec::new();
    for step in 0..STEPS {
        // A generator for each place in the batch makes it the same on any number of ranks.
        let generator = |place| StdRng::seed_from_u64((step * BATCH + place) as u64);
        let mut rngs: Vec<StdRng> = own(BATCH, mesh)?.map(generator).collect();
        let seeds: Vec<usize> = rngs.iter_mut().map(|rng| rng.random_range(0..NODES)).collect();
        let near = sample(&neighbors, &seeds, &mut rngs)?;
        let far = sample(&neighbors, &near, &mut rngs)?;

        let rows = |ids: &[usize]| -> Result<ShardTensor> {
            let rows = ShardTensor::from_local(features.fetch(ids)?, mesh, &[Shard(0)])?;
            let expected = table.index_select(&integers(ids.iter().copied(), mesh)?, 0)?;
            match rows.sub(&expected)?.abs()?.sum_all()?.to_scalar::<f32>()? {
                0. => Ok(rows),
                _ => {
                    Err(Error::other(format!("step {step} fetched rows that are not the table's")))
                }
            }
        };
        let hops = [rows(&seeds)?, rows(&near)?, rows(&far)?];
        let hidden = |hop: usize| inner.forward(&hops[hop], &hops[hop + 1])?.relu();
        let classes = integers(seeds.iter().map(|node| node % CLASSES), mesh)?;
        let loss = loss::cross_entropy(&outer.forward(&hidden(0)?, &hidden(1)?)?, &classes)?;
        optimizer.backward_step(&loss)?;
        losses.push(f64::from(loss.to_scalar::<f32>()?));
    }
    Ok(losses)
}

/// A GraphSAGE layer that takes the mean of the neighbors.
struct Sage {
    own: Linear,
    around: Linear,
}

impl Sage {
    fn new(inputs: usize, outputs: usize, weights: &Weights) -> Result<Self> {
        Ok(Self {
            own: Linear::new(inputs, outputs, &weights.pp("own"))?,
            around: Linear::without_bias(inputs, outputs, &weights.pp("around"))?,
        })
    }

    /// `sampled` has `FAN_OUT` consecutive rows for each row of `nodes`.
    fn forward(&self, nodes: &ShardTensor, sampled: &ShardTensor) -> Result<ShardTensor> {
        let mean = sampled.reshape((nodes.dim(0)?, FAN_OUT, nodes.dim(1)?))?.mean(1)?;
        self.own.forward(nodes)? + self.around.forward(&mean)?
    }
}

/// `FAN_OUT` neighbors of each node. Each generator serves an equal run of the nodes.
fn sample(neighbors: &RowStore, nodes: &[usize], rngs: &mut [StdRng]) -> Result<Vec<usize>> {
    let lists = neighbors.fetch(nodes)?.flatten_all()?.to_vec1::<i64>()?;
    let mut sampled = Vec::new();
    for (at, list) in lists.chunks(DEGREE).enumerate() {
        let rng = &mut rngs[at * rngs.len() / nodes.len()];
        sampled.extend(list.choose_multiple(rng, FAN_OUT).map(|&node| node as usize));
    }
    Ok(sampled)
}

/// The features and the neighbors of every node. A node's class is its id modulo `CLASSES`. Its
/// features hint at that faintly, and most of its neighbors share it.
fn generate(mesh: &Mesh) -> Result<(ShardTensor, ShardTensor)> {
    let (mut features, mut neighbors, nodes) = (Vec::new(), Vec::new(), own(NODES, mesh)?);
    for node in nodes.clone() {
        let (class, mut rng) = (node % CLASSES, StdRng::seed_from_u64(!(node as u64)));
        let hint = |feature| if feature % CLASSES == class { 0.3f32 } else { 0. };
        features.extend((0..FEATURES).map(|feature| hint(feature) + rng.random_range(-1.0..1.0)));
        neighbors.extend((0..DEGREE).map(|_| {
            let other = rng.random_range(0..NODES);
            (if rng.random_bool(0.7) { other - other % CLASSES + class } else { other }) as i64
        }));
    }
    let device = mesh.world().device();
    let features = Tensor::from_vec(features, (nodes.len(), FEATURES), device)?;
    let neighbors = Tensor::from_vec(neighbors, (nodes.len(), DEGREE), device)?;
    let sharded = |share| ShardTensor::from_local(share, mesh, &[Shard(0)]);
    Ok((sharded(features)?, sharded(neighbors)?))
}

/// This rank's even share of `0..len`.
fn own(len: usize, mesh: &Mesh) -> Result<Range<usize>> {
    Ok(Split::even(len, mesh.size()).range(mesh.comm()?.rank()).unwrap_or_default())
}

/// The ranks' lists, end to end.
fn integers(mine: impl Iterator<Item = usize>, mesh: &Mesh) -> Result<ShardTensor> {
    let share = Tensor::from_iter(mine.map(|value| value as i64), mesh.world().device())?;
    ShardTensor::from_local(share, mesh, &[Shard(0)])
}
