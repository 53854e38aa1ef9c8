//! Trains a model in two stages, each on half of the ranks, and checks the losses against one
//! rank's. The first stage splits a micro-batch by rows, and the second its hidden layer.
//!
//!     cargo run --release --example pipeline
//!     mpirun -n 4 target/release/examples/pipeline

mod common;

use std::process::ExitCode;

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::nn::{AdamW, Linear, Mlp, Module, Optimizer, Sequential, Weights, loss};
use shardtensor::{Gradients, Mesh, Result, ShardTensor, World};

const STEPS: usize = 40;
const MICRO_BATCHES: usize = 4;
const RATE: f64 = 3e-3;

fn main() -> ExitCode {
    common::main(run)
}

fn run(world: &World) -> Result<()> {
    // A single rank plays both stages.
    let (ranks, half) = (Vec::from_iter(0..world.size()), world.size() / 2);
    let line = |ranks: &[usize]| Mesh::from_ranks(world, ranks, &[("stage", ranks.len())]);
    let losses = train_in_stages(&line(&ranks[..half.max(1)])?, &line(&ranks[half..])?)?;
    if world.rank() == world.size() - 1 {
        common::compare_losses(&losses, &train_whole(&line(&[world.rank()])?)?)?;
    }
    Ok(())
}

/// One stage's part of the model and of the data.
struct Stage {
    model: Sequential,
    optimizer: AdamW,
    /// The inputs of each micro-batch for the first stage, and its targets for the second.
    data: Vec<ShardTensor>,
}

impl Stage {
    fn first(mesh: &Mesh) -> Result<Self> {
        let weights = Weights::seeded(2, mesh).pp("first");
        let model = Sequential::new().add(Mlp::new(&[8, 32, 24], &weights)?).add(ShardTensor::tanh);
        Ok(Self { model, optimizer: AdamW::new(weights.params(), RATE), data: inputs(mesh)? })
    }

    fn second(mesh: &Mesh) -> Result<Self> {
        let weights = Weights::seeded(2, mesh).pp("second");
        let model = Sequential::new()
            .add(Linear::new(24, 65, &weights.pp("up").sharded(&[Shard(0)]))?)
            .add(ShardTensor::gelu)
            .add(Linear::new(65, 1, &weights.pp("down").sharded(&[Shard(1)]))?);
        let target = |x: &ShardTensor| x.sin()?.mean_keepdim(1)?.redistribute(&[Replicate]);
        let data = inputs(mesh)?.iter().map(target).collect::<Result<_>>()?;
        Ok(Self { model, optimizer: AdamW::new(weights.params(), RATE), data })
    }
}

/// The same on any mesh.
fn inputs(mesh: &Mesh) -> Result<Vec<ShardTensor>> {
    mesh.set_seed(1);
    (0..MICRO_BATCHES).map(|_| ShardTensor::randn(0f32, 1., (125, 8), mesh, &[Shard(0)])).collect()
}

/// Gives the losses on the ranks of the second stage.
fn train_in_stages(first: &Mesh, second: &Mesh) -> Result<Vec<f64>> {
    let mut front = first.coordinate().map(|_| Stage::first(first)).transpose()?;
    let mut back = second.coordinate().map(|_| Stage::second(second)).transpose()?;
    let mut losses = Vec::new();
    for _ in 0..STEPS {
        // Sending does not wait, so the second stage works on one micro-batch while the first
        // works on the next.
        let mut tokens = Vec::new();
        if let Some(stage) = &front {
            for x in &stage.data {
                tokens.push(stage.model.forward(x)?.send_to(second, &[Replicate])?);
            }
        }
        if let Some(stage) = &mut back {
            let (mut gradients, mut total) = (Gradients::default(), 0.);
            for y in &stage.data {
                let prediction = stage.model.forward(&ShardTensor::recv_from(first, second)?)?;
                let loss = (loss::mse(&prediction, y)? / MICRO_BATCHES as f64)?;
                gradients.accumulate(loss.backward()?)?;
                total += f64::from(loss.to_scalar::<f32>()?);
            }
            stage.optimizer.step(&gradients)?;
            losses.push(total);
        }
        if let Some(stage) = &mut front {
            let mut gradients = Gradients::default();
            tokens.iter().try_for_each(|token| gradients.accumulate(token.backward()?))?;
            stage.optimizer.step(&gradients)?;
        }
    }
    Ok(losses)
}

/// The same model and data in one piece, with nothing sent.
fn train_whole(mesh: &Mesh) -> Result<Vec<f64>> {
    let (mut front, mut back) = (Stage::first(mesh)?, Stage::second(mesh)?);
    let (x, y) = (ShardTensor::cat(&front.data, 0)?, ShardTensor::cat(&back.data, 0)?);
    let step = |_| {
        let loss = loss::mse(&x.apply(&front.model)?.apply(&back.model)?, &y)?;
        let gradients = loss.backward()?;
        front.optimizer.step(&gradients)?;
        back.optimizer.step(&gradients)?;
        Ok(f64::from(loss.to_scalar::<f32>()?))
    };
    (0..STEPS).map(step).collect()
}
