//! Solves a Poisson problem on the unit square from its residual alone, on points that are split
//! over the ranks. Checks the result against the exact one, and the losses against one rank's.

mod common;

use std::f64::consts::PI;
use std::process::ExitCode;

use shardtensor::Placement::Shard;
use shardtensor::candle::DType;
use shardtensor::nn::{AdamW, Linear, Module, Optimizer, Sequential, Weights, loss};
use shardtensor::{Error, Mesh, Result, ShardTensor, World, grad};

const STEPS: usize = 400;

/// `sin(πx) sin(πy)`, which is zero on the boundary, and whose Laplacian is `-2π²` times itself.
fn exact(points: &ShardTensor) -> Result<ShardTensor> {
    let waves = (points * PI)?.sin()?;
    waves.i((.., 0))? * waves.i((.., 1))?
}

/// The network's answer, times a factor that is zero on the boundary.
fn solution(network: &Sequential, points: &ShardTensor) -> Result<ShardTensor> {
    let bumps = (points * (4. - (points * 4.)?)?)?;
    network.forward(&points.affine(2., -1.)?)?.squeeze(1)? * bumps.i((.., 0))? * bumps.i((.., 1))?
}

/// Each value depends on its own point alone, so the gradient of their sum has each one's slopes.
fn laplacian(u: &ShardTensor, points: &ShardTensor) -> Result<ShardTensor> {
    let slopes = grad(u, &[points])?.remove(0);
    let second = |axis: usize| grad(&slopes.i((.., axis))?, &[points])?[0].i((.., axis));
    second(0)? + second(1)?
}

/// The losses, and the largest error on new points as a fraction of the largest value.
fn train(mesh: &Mesh) -> Result<(Vec<f64>, f64)> {
    mesh.set_seed(1);
    let random = |count: usize| ShardTensor::rand(0f64, 1., (count, 2), mesh, &[Shard(0)]);
    let weights = Weights::seeded(2, mesh).to_dtype(DType::F64);
    let network = Sequential::new()
        .add(Linear::new(2, 24, &weights.pp(0))?)
        .add(ShardTensor::tanh)
        .add(Linear::new(24, 24, &weights.pp(2))?)
        .add(ShardTensor::tanh)
        .add(Linear::new(24, 1, &weights.pp(4))?);
    let mut optimizer = AdamW::new(weights.params(), 0.).weight_decay(0.);
    let step = |step: usize| {
        let points = random(500)?;
        let source = (exact(&points)? * (-2. * PI * PI))?;
        let points = points.requires_grad();
        let loss = loss::mse(&laplacian(&solution(&network, &points)?, &points)?, &source)?;
        optimizer.set_learning_rate(0.01 * (1. - step as f64 / STEPS as f64));
        optimizer.backward_step(&loss)?;
        loss.to_scalar::<f64>()
    };
    let losses = (0..STEPS).map(step).collect::<Result<_>>()?;
    let points = random(10_000)?;
    let errors = (solution(&network, &points)? - exact(&points)?)?;
    Ok((losses, errors.abs()?.max_all()?.to_scalar()?))
}

fn run(world: &World) -> Result<()> {
    let (losses, error) = train(&world.mesh())?;
    if world.rank() == 0 {
        println!("within {:.2}% of the exact solution", 100. * error);
        common::compare_losses(
            &losses,
            &train(&Mesh::from_ranks(world, &[0], &[("points", 1)])?)?.0,
        )?;
    }
    if error < 0.01 { Ok(()) } else { Err(Error::other(format!("the largest error is {error}"))) }
}

fn main() -> ExitCode {
    common::main(run)
}
