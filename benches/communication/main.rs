//! Times transfers between two ranks as `peer.c` does. `run` starts both and compares them.
//!
//! Each line of output is a call, the bytes that one rank moves in it, and its time in seconds.

use std::process::ExitCode;
use std::time::Instant;

use shardtensor::candle::{DType, Tensor};
use shardtensor::{Error, Launcher, ReduceOp, Result, World};

const BATCHES: usize = 9;

fn main() -> ExitCode {
    let sizes: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    let job = |world: &World| sizes.iter().try_for_each(|&bytes| measure(world, bytes));
    shardtensor::exit_code(Launcher::new().ranks(2).threads_per_rank(1).run(job))
}

fn measure(world: &World, bytes: usize) -> Result<()> {
    let (comm, origin) = (world.comm(), world.rank() == 0);
    let data = Tensor::ones(bytes / size_of::<f32>(), DType::F32, world.device())?;
    let window = comm.publish(0, &[(&world.rank().to_string(), &data)])?;
    time(world, "get", bytes, || if origin { window.get("1", ..).map(drop) } else { Ok(()) })?;
    time(world, "put", bytes, || if origin { window.put("1", 0, &data) } else { Ok(()) })?;
    window.close()?;
    time(world, "all_reduce", bytes, || comm.all_reduce(&data, ReduceOp::Sum).map(drop))?;
    let parts = [data.clone(), data.clone()];
    time(world, "all_to_all", bytes, || comm.all_to_all(&parts).map(drop))?;

    let total = comm.all_reduce(&data, ReduceOp::Sum)?.min(0)?.to_scalar::<f32>()?;
    if total == 2. { Ok(()) } else { Err(Error::other(format!("1 + 1 gave {total}"))) }
}

/// Prints the median over some batches of the time of one call.
fn time(world: &World, name: &str, bytes: usize, call: impl Fn() -> Result<()>) -> Result<()> {
    let calls = ((32 << 20) / bytes).clamp(1, 500);
    let mut times = Vec::new();
    for _ in 0..BATCHES {
        world.comm().barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        times.push(start.elapsed().as_secs_f64() / calls as f64);
    }
    times.sort_by(f64::total_cmp);
    if world.rank() == 0 {
        println!("{name} {bytes} {:e}", times[BATCHES / 2]);
    }
    Ok(())
}
