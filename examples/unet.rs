//! Trains a U-Net to denoise one image that is split along its height, or along both its sides if
//! the ranks make a grid, and checks the losses against one rank's.

mod common;
#[path = "models/unet.rs"]
mod model;

use std::process::ExitCode;

use shardtensor::Placement::Shard;
use shardtensor::candle::DType;
use shardtensor::nn::{AdamW, Module, Optimizer, Weights, loss};
use shardtensor::{Mesh, Result, ShardTensor, World};

fn train(mesh: &Mesh) -> Result<Vec<f64>> {
    mesh.set_seed(1);
    // In f64, rounding does not flip a ReLU or a maximum, so any ranks take the same path.
    let coarse = ShardTensor::randn(0f64, 1., (1, 1, 7, 6), mesh, &[Shard(2), Shard(3)])?;
    let clean = coarse.upsample_bilinear2d(52, 44, false)?;
    let noisy = clean.add(&clean.randn_like(0., 0.5)?)?;

    let weights = Weights::seeded(2, mesh).to_dtype(DType::F64);
    let model = model::UNet::new(1, 8, 3, &weights)?;
    let mut optimizer = AdamW::new(weights.params(), 3e-3);
    let step = |_| {
        let loss = loss::mse(&model.forward(&noisy)?, &clean)?;
        optimizer.backward_step(&loss)?;
        loss.to_scalar::<f64>()
    };
    (0..12).map(step).collect()
}

fn run(world: &World) -> Result<()> {
    let columns = if world.size() > 2 && world.size().is_multiple_of(2) { 2 } else { 1 };
    let losses = train(&Mesh::new(world, &[("y", world.size() / columns), ("x", columns)])?)?;
    if world.rank() == 0 {
        let alone = train(&Mesh::from_ranks(world, &[0], &[("y", 1), ("x", 1)])?)?;
        common::compare_losses(&losses, &alone)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    common::main(run)
}
