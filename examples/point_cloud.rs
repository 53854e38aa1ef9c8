//! From a scan to its nearest neighbors, to a graph, to a network that removes noise from it.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shardtensor::Placement::Shard;
use shardtensor::candle::DType;
use shardtensor::graph::{Aggregation, Graph};
use shardtensor::io::DataFile;
use shardtensor::nn::{AdamW, Mlp, Module, Optimizer, Weights, loss};
use shardtensor::search::SearchOptions;
use shardtensor::{Mesh, Result, ShardTensor, World, partition};

#[derive(Parser)]
struct Arguments {
    /// A point cloud [default: a generated sphere].
    scan: Option<PathBuf>,
    /// The training steps.
    #[arg(long, default_value_t = 40, value_parser = clap::value_parser!(u32).range(10..))]
    steps: u32,
    #[command(flatten)]
    job: common::Job,
}

/// The rows of a scan whose coordinates are all finite.
fn finite_points(file: &DataFile, mesh: &Mesh) -> Result<ShardTensor> {
    let mut rows = file.points()?.to_dtype(DType::F64)?.to_local()?.to_vec2::<f64>()?;
    rows.retain(|row| row.iter().all(|x| x.is_finite()));
    let shape = (rows.len(), file.points()?.dim(1)?);
    let mine = shardtensor::candle::Tensor::from_vec(rows.concat(), shape, mesh.world().device())?;
    ShardTensor::from_local(mine, mesh, &[Shard(0)])
}

fn train(mesh: &Mesh, arguments: &Arguments) -> Result<Vec<f64>> {
    mesh.set_seed(1);
    let clean = match &arguments.scan {
        Some(path) => finite_points(&DataFile::open(path, mesh)?, mesh)?,
        None => {
            let directions = ShardTensor::randn(0f64, 1., (3000, 3), mesh, &[Shard(0)])?;
            directions.broadcast_div(&directions.sqr()?.sum_keepdim(1)?.sqrt()?)?
        }
    };
    let clean = clean.redistribute(partition::bisect(&clean)?)?;
    let others = SearchOptions::new().exclude_self(true);
    let spacing = clean.knn_with(&clean, 8, &others)?.distances.mean_all()?.to_scalar::<f64>()?;
    let noise = clean.randn_like(0., 1.)?;
    let noisy = (&clean + (&noise * (0.5 * spacing))?)?;

    let split = noisy.sharding().split_of(0).expect("the rows are sharded").clone();
    let graph = Graph::from_knn(&noisy.knn_with(&noisy, 8, &others)?, split)?;
    let (offsets, noise) =
        (common::edge_features(&graph, &noisy, &noisy)?, noise.to_dtype(DType::F32)?);

    // Each point guesses its own noise from where its neighbors lie.
    let weights = Weights::seeded(2, mesh);
    let on_edges = Mlp::new(&[offsets.dim(1)?, 32, 32], &weights.pp("edges"))?;
    let on_points = Mlp::new(&[32, 32, noise.dim(1)?], &weights.pp("points"))?;
    let mut optimizer = AdamW::new(weights.params(), 5e-3);
    let step = |_| {
        let guess =
            graph.aggregate(&on_edges.forward(&offsets)?, Aggregation::Mean)?.apply(&on_points)?;
        let loss = loss::mse(&guess, &noise)?;
        optimizer.backward_step(&loss)?;
        Ok(f64::from(loss.to_scalar::<f32>()?))
    };
    (0..arguments.steps).map(step).collect()
}

fn run(world: &World, arguments: &Arguments) -> Result<()> {
    let losses = train(&world.mesh(), arguments)?;
    if world.rank() == 0 {
        common::compare_losses(&losses, &train(&world.mesh().slice("world", 0)?, arguments)?)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    shardtensor::exit_code(arguments.job.launcher(4).run(|world| run(world, &arguments)))
}
