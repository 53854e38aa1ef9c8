//! Times the search of a cloud against itself, and prints one line of JSON. `run` drives it.

#[path = "../memory.rs"]
mod memory;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use rand::prelude::*;
use shardtensor::Placement::Shard;
use shardtensor::candle::Tensor;
use shardtensor::partition::bisect;
use shardtensor::search::{Method, SearchOptions};
use shardtensor::{Launcher, Mesh, Result, ShardTensor, Split, World};

#[derive(Parser)]
struct Arguments {
    /// An .npy file, or a number of uniform 3-D points.
    #[arg(default_value = "1000000")]
    points: String,
    #[arg(short, default_value_t = 16)]
    k: usize,
    /// Searches within this radius instead.
    #[arg(long)]
    radius: Option<f64>,
    #[arg(long)]
    ranks: Option<usize>,
    /// The threads of each rank.
    #[arg(long)]
    threads: Option<usize>,
    #[arg(long, default_value_t)]
    method: Method,
    /// Divides the points in space before the clock starts.
    #[arg(long)]
    bisected: bool,
    /// Lets each rank search only its own points, as a job of its own would.
    #[arg(long)]
    independent: bool,
    /// Reports the best of so many runs.
    #[arg(long, default_value_t = 1)]
    repeat: usize,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let launcher = Launcher::new().ranks(arguments.ranks);
    let launcher = arguments.threads.into_iter().fold(launcher, Launcher::threads_per_rank);
    shardtensor::exit_code(launcher.run(|world| measure(world, &arguments)))
}

fn load(world: &World, arguments: &Arguments) -> Result<ShardTensor> {
    let Ok(len) = arguments.points.parse() else {
        return ShardTensor::from_full(
            &Tensor::read_npy(&arguments.points)?,
            &world.mesh(),
            &[Shard(0)],
        );
    };
    let rows = Split::even(len, world.size()).shares()[world.rank()];
    let values = StdRng::seed_from_u64(world.rank() as u64).random_iter::<f32>().take(3 * rows);
    ShardTensor::from_local(
        Tensor::from_vec(values.collect(), (rows, 3), world.device())?,
        &world.mesh(),
        &[Shard(0)],
    )
}

fn measure(world: &World, arguments: &Arguments) -> Result<()> {
    let mut points = load(world, arguments)?;
    if arguments.bisected {
        points = points.redistribute(bisect(&points)?)?;
    }
    if arguments.independent {
        let alone = Mesh::from_ranks(world, &[world.rank()], &[("alone", 1)])?;
        points = ShardTensor::from_local(points.to_local()?, &alone, &[Shard(0)])?;
    }
    let options = SearchOptions::new().method(arguments.method);
    let (mut seconds, mut bytes, mut method, mut neighbors) = (f64::INFINITY, 0, "", 0);
    for _ in 0..arguments.repeat {
        world.comm().barrier()?;
        let (start, before) = (Instant::now(), world.traffic());
        let result;
        (method, result) = match arguments.radius {
            Some(radius) => points
                .radius_with(&points, radius, &options)
                .map(|near| (near.method, [near.indices, near.distances]))?,
            None => points
                .knn_with(&points, arguments.k, &options)
                .map(|near| (near.method, [near.indices, near.distances]))?,
        };
        world.device().synchronize()?;
        world.comm().barrier()?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
        (bytes, neighbors) = ((world.traffic() - before).bytes(), result[0].elem_count());
    }
    let all = |own: u64| -> Result<Vec<i64>> {
        let ranks = world.comm().all_gather(&Tensor::new(own as i64, world.device())?)?;
        ranks.iter().map(|value| Ok(value.to_scalar()?)).collect()
    };
    let (bytes, peak) = (all(bytes)?, all(memory::peak_memory().unwrap_or_default())?);
    if world.rank() == 0 {
        let report = serde_json::json!({"seconds": seconds, "method": method, "neighbors": neighbors, "bytes": bytes, "peak": peak});
        println!("{report}");
    }
    Ok(())
}
