//! Trains on a 2-D mesh, with rows split along one axis and the hidden layer along the other, and
//! checks the losses against one rank's.

mod common;

use std::process::ExitCode;

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::nn::{AdamW, Linear, Module, Optimizer, Sequential, Weights, loss};
use shardtensor::{Mesh, Result, ShardTensor, World};

fn train(mesh: &Mesh) -> Result<Vec<f64>> {
    mesh.set_seed(1);
    let x = ShardTensor::randn(0f32, 1., (510, 16), mesh, &[Shard(0), Replicate])?;
    let y = x.sin()?.mean_keepdim(1)?;

    // The first layer is split by outputs and the second by inputs, so one sum joins them.
    let weights = Weights::seeded(2, mesh);
    let model = Sequential::new()
        .add(Linear::new(16, 130, &weights.pp("up").sharded(&[Replicate, Shard(0)]))?)
        .add(ShardTensor::gelu)
        .add(Linear::new(130, 1, &weights.pp("down").sharded(&[Replicate, Shard(1)]))?);

    let mut optimizer = AdamW::new(weights.params(), 3e-3);
    let step = |_| {
        let loss = loss::mse(&model.forward(&x)?, &y)?;
        optimizer.backward_step(&loss)?;
        Ok(f64::from(loss.to_scalar::<f32>()?))
    };
    (0..50).map(step).collect()
}

fn run(world: &World) -> Result<()> {
    let model = if world.size().is_multiple_of(2) { 2 } else { 1 };
    let losses = train(&Mesh::new(world, &[("data", world.size() / model), ("model", model)])?)?;
    if world.rank() == 0 {
        let alone = train(&Mesh::from_ranks(world, &[0], &[("data", 1), ("model", 1)])?)?;
        common::compare_losses(&losses, &alone)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    common::main(run)
}
