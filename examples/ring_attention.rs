//! Trains a causal transformer block to predict the next token of one sequence that is split over
//! the ranks, and checks the losses against one rank's.

mod common;

use std::process::ExitCode;

use shardtensor::Placement::Shard;
use shardtensor::nn::{
    AdamW, LayerNorm, Linear, Module, Optimizer, SelfAttention, Sequential, Weights, loss,
};
use shardtensor::{Mesh, Result, ShardTensor, World};

const TOKENS: usize = 301;
const WIDTH: usize = 32;

fn train(mesh: &Mesh) -> Result<Vec<f64>> {
    mesh.set_seed(1);
    // Each token is a wave at a later time.
    let times = ShardTensor::arange(0f32, TOKENS as f32 + 1., mesh, &[Shard(0)])?;
    let pitches = ShardTensor::rand(0f32, 0.5, (1, 1, WIDTH), mesh, mesh.replicated())?;
    let waves = times.unsqueeze(0)?.unsqueeze(2)?.broadcast_mul(&pitches)?.sin()?;
    let (x, next) = (waves.narrow(1, 0, TOKENS)?, waves.narrow(1, 1, TOKENS)?);

    let weights = Weights::seeded(2, mesh);
    let attend = Sequential::new()
        .add(LayerNorm::new(WIDTH, 1e-5, &weights.pp("norm"))?)
        .add(SelfAttention::grouped(WIDTH, 4, 2, &weights.pp("attention"))?.causal(true));
    let mix = Sequential::new()
        .add(Linear::new(WIDTH, 64, &weights.pp("up"))?)
        .add(ShardTensor::gelu)
        .add(Linear::new(64, WIDTH, &weights.pp("down"))?);

    let mut optimizer = AdamW::new(weights.params(), 3e-3);
    let step = |_| {
        let hidden = x.add(&attend.forward(&x)?)?;
        let loss = loss::mse(&hidden.add(&mix.forward(&hidden)?)?, &next)?;
        optimizer.backward_step(&loss)?;
        Ok(f64::from(loss.to_scalar::<f32>()?))
    };
    (0..20).map(step).collect()
}

fn run(world: &World) -> Result<()> {
    let losses = train(&world.mesh())?;
    if world.rank() == 0 {
        let alone = train(&Mesh::from_ranks(world, &[0], &[("tokens", 1)])?)?;
        common::compare_losses(&losses, &alone)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    common::main(run)
}
