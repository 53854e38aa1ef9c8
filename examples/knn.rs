//! Finds the nearest neighbors of every point on a generated surface, and checks a sample.
//!
//!     cargo run --release --example knn
//!     mpirun -n 4 target/release/examples/knn

mod common;

use std::f32::consts::TAU;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use rand::prelude::*;
use shardtensor::Placement::Shard;
use shardtensor::candle::Tensor;
use shardtensor::search::{Method, SearchOptions};
use shardtensor::{Error, Result, ShardTensor, Split, World};

/// How many of its queries each rank checks.
const SAMPLE: usize = 25;

/// Finds the nearest neighbors of every point on a generated surface.
#[derive(Parser)]
struct Arguments {
    /// The number of points.
    #[arg(long, default_value_t = 1_000_000)]
    points: usize,
    /// The neighbors of each.
    #[arg(short, default_value_t = 16)]
    k: usize,
    #[command(flatten)]
    job: common::Job,
    /// auto, ring or routed.
    #[arg(long, default_value_t)]
    method: Method,
}

fn main() -> ExitCode {
    shardtensor::exit_code(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<Vec<()>> {
    arguments.job.launcher(4).run(|world| search(world, arguments))
}

fn search(world: &World, arguments: &Arguments) -> Result<()> {
    // Each rank makes only its own rows.
    let own = Split::even(arguments.points, world.size()).range(world.rank()).unwrap_or_default();
    let share =
        Tensor::from_iter(own.clone().flat_map(point), world.device())?.reshape((own.len(), 3))?;
    let points = ShardTensor::from_local(share, &world.mesh(), &[Shard(0)])?;

    let start = Instant::now();
    let near =
        points.knn_with(&points, arguments.k, &SearchOptions::new().method(arguments.method))?;
    world.comm().barrier()?;
    let seconds = start.elapsed().as_secs_f64();

    let sample: Vec<usize> = own.clone().step_by(own.len().div_ceil(SAMPLE).max(1)).collect();
    for (&query, expected) in sample.iter().zip(brute_force(&sample, arguments)) {
        let found = near.indices.to_local()?.get(query - own.start)?.to_vec1::<i64>()?;
        if found != expected {
            return Err(Error::other(format!(
                "point {query} has the neighbors {expected:?}, not {found:?}"
            )));
        }
    }
    world.comm().barrier()?;
    if world.rank() == 0 {
        let (Arguments { points, k, .. }, ranks, transport) =
            (arguments, world.size(), world.transport());
        println!(
            "{k} nearest of {points} points in {seconds:.2} s ({ranks} ranks, {transport}, {})",
            near.method
        );
        println!("a sample on every rank equals brute force");
    }
    Ok(())
}

/// The point with this id, somewhere on a rippled torus.
fn point(id: usize) -> [f32; 3] {
    let [around, across] =
        SmallRng::seed_from_u64(id as u64).random::<[f32; 2]>().map(|turn| turn * TAU);
    let tube = 0.3 + 0.05 * (7. * around).sin();
    let reach = 1. + tube * across.cos();
    [reach * around.cos(), reach * around.sin(), tube * across.sin()]
}

/// The neighbors of some points, from their distances to all.
fn brute_force(queries: &[usize], arguments: &Arguments) -> Vec<Vec<i64>> {
    let mut lists: Vec<_> =
        queries.iter().map(|&id| (point(id), Vec::<(f32, i64)>::new())).collect();
    for id in 0..arguments.points {
        let other = point(id);
        for (query, best) in &mut lists {
            let squared: f32 = query.iter().zip(other).map(|(a, b)| (a - b) * (a - b)).sum();
            if best.get(arguments.k - 1).is_none_or(|last| squared < last.0) {
                best.insert(best.partition_point(|entry| entry.0 <= squared), (squared, id as i64));
                best.truncate(arguments.k);
            }
        }
    }
    lists.into_iter().map(|(_, best)| best.into_iter().map(|(_, id)| id).collect()).collect()
}
