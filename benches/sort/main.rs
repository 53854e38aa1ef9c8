//! Our side of `benches/sort/run`: the best of five calls, and the bytes that all ranks send in one.

use std::time::Instant;

use shardtensor::Placement::Shard;
use shardtensor::candle::Tensor;
use shardtensor::{Launcher, ReduceOp, Result, ShardTensor, World};

const LEN: usize = 10_000_000;

fn time<T>(world: &World, name: &str, call: impl Fn() -> Result<T>) -> Result<()> {
    let (mut seconds, mut bytes) = (f64::INFINITY, 0.);
    for _ in 0..5 {
        world.comm().barrier()?;
        let (start, before) = (Instant::now(), world.traffic());
        call()?;
        bytes = (world.traffic() - before).bytes() as f64;
        world.comm().barrier()?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
    }
    let bytes = world.comm().all_reduce(&Tensor::new(bytes, world.device())?, ReduceOp::Sum)?;
    if world.rank() == 0 {
        let each = bytes.to_scalar::<f64>()? / LEN as f64;
        println!("{} ranks, {name}: {seconds:.3} s, {each:.3} bytes for each value", world.size());
    }
    Ok(())
}

fn run(world: &World) -> Result<()> {
    let x = ShardTensor::randn(0f32, 1., LEN, &world.mesh(), &[Shard(0)])?;
    time(world, "stable sort", || x.sort_last_dim(true))?;
    time(world, "top 100", || x.topk(100, 0))
}

fn main() -> Result<()> {
    Launcher::new().default_ranks(2).run(run).map(drop)
}
