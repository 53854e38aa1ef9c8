//! What the examples share.

#![allow(dead_code, reason = "each example uses only some of it")]

use std::process::ExitCode;

use clap::Parser;
use shardtensor::candle::DType;
use shardtensor::graph::Graph;
use shardtensor::{DeviceKind, Error, Launcher, Result, ShardTensor, World};

// Where an example runs. A doc comment would become its help.
#[derive(Parser)]
pub struct Job {
    /// The number of ranks [default: a few threads, or the processes of mpirun].
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// cpu or cuda [default: SHARDTENSOR_DEVICE, or cpu].
    #[arg(long)]
    device: Option<DeviceKind>,
}

impl Job {
    /// A launcher for these flags. Without `--ranks` or `mpirun`, it starts `threads` ranks.
    pub fn launcher(&self, threads: usize) -> Launcher {
        Launcher::new().ranks(self.ranks).default_ranks(threads).device(self.device)
    }
}

/// The `main` of an example that has no flags of its own.
pub fn main(program: fn(&World) -> Result<()>) -> ExitCode {
    shardtensor::exit_code(Job::parse().launcher(4).run(program))
}

/// Prints the first and the last loss, and fails unless they fell and all are those of one rank.
pub fn compare_losses(losses: &[f64], alone: &[f64]) -> Result<()> {
    let errors: Vec<f64> =
        losses.iter().zip(alone).map(|(loss, alone)| (loss / alone - 1.).abs()).collect();
    let (first, last) = (losses[0], losses[losses.len() - 1]);
    let worst = errors.iter().copied().fold(0., f64::max);
    println!(
        "loss {first:.6} -> {last:.6} in {} steps, within {worst:.1e} of one rank's",
        losses.len()
    );
    if last < first && errors.iter().all(|&error| error < 1e-3) {
        return Ok(());
    }
    Err(Error::other(format!("the losses are {losses:?}, but on one rank {alone:?}")))
}

/// Each column with mean 0 and variance 1, in f32. A constant one becomes 0.
pub fn standardize(x: &ShardTensor) -> Result<ShardTensor> {
    let x = x.to_dtype(DType::F64)?;
    let spread = x.var_keepdim(0)?.sqrt()?.maximum(1e-100)?;
    x.broadcast_sub(&x.mean_keepdim(0)?)?.broadcast_div(&spread)?.to_dtype(DType::F32)
}

/// Each edge's offset and length, in f32 and in units of the mean length.
pub fn edge_features(
    graph: &Graph,
    sources: &ShardTensor,
    destinations: &ShardTensor,
) -> Result<ShardTensor> {
    let offsets = (graph.gather_sources(sources)? - graph.gather_destinations(destinations)?)?;
    let lengths = offsets.sqr()?.sum_keepdim(1)?.sqrt()?;
    ShardTensor::cat(&[&offsets, &lengths], 1)?
        .broadcast_div(&lengths.mean_all()?)?
        .to_dtype(DType::F32)
}

/// The points and the triangles of a unit square, with so many points along each side.
#[cfg(feature = "formats")]
pub fn square(
    side: usize,
    mesh: &shardtensor::Mesh,
) -> Result<(ShardTensor, shardtensor::io::Cells)> {
    use shardtensor::{Placement::Shard, candle::Tensor, io::Cells};

    let count = |len: usize| ShardTensor::arange(0, len as i64, mesh, &[Shard(0)]);
    let (nodes, squares) = (count(side * side)?, count((side - 1).pow(2))?);
    let row = (&nodes / side as f64)?;
    let points = ShardTensor::stack(&[(&nodes - (&row * side as f64)?)?, row], 1)?;
    let points = (points.to_dtype(DType::F64)? / (side - 1) as f64)?;

    let corners = Tensor::new(
        &[0, 1, side + 1, 0, side + 1, side].map(|offset| offset as i64),
        mesh.world().device(),
    )?;
    let first = (&squares + (&squares / (side - 1) as f64)?)?.unsqueeze(1)?;
    let triangles =
        first.broadcast_add(&ShardTensor::from_full(&corners, mesh, mesh.replicated())?)?;
    Ok((points, Cells::polygons(&triangles.reshape(((), 3))?, side * side)?))
}
