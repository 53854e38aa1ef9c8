//! Our side of `benches/grid/run`. Takes a model, the divisor of its size and a number of steps.
//! Rank 0 prints the best step's seconds, and the highest peak memory above idle of any rank.

#[path = "../memory.rs"]
mod memory;
#[path = "../../examples/models/unet.rs"]
mod model;

use std::time::Instant;

use shardtensor::Placement::Shard;
use shardtensor::candle::Tensor;
use shardtensor::nn::{AdamW, Module, Optimizer, Weights, loss};
use shardtensor::{Error, Launcher, Mesh, ReduceOp, Result, ShardTensor, World};

type Step = Box<dyn FnMut() -> Result<()>>;

fn random(dims: [usize; 4], mesh: &Mesh) -> Result<ShardTensor> {
    ShardTensor::randn(0f32, 1., &dims, mesh, &[Shard(2)])
}

/// A smaller job has fewer rows.
fn unet(divisor: usize, mesh: &Mesh) -> Result<Step> {
    let (image, target) =
        (random([1, 3, 512 / divisor, 512], mesh)?, random([1, 1, 512 / divisor, 512], mesh)?);
    let weights = Weights::seeded(0, mesh);
    let model = model::UNet::new(3, 32, 4, &weights)?;
    let mut optimizer = AdamW::new(weights.params(), 1e-3);
    Ok(Box::new(move || optimizer.backward_step(&loss::mse(&model.forward(&image)?, &target)?)))
}

/// A smaller job has fewer heads.
fn attention(divisor: usize, mesh: &Mesh) -> Result<Step> {
    let input = || random([1, 8 / divisor, 8192, 64], mesh);
    let ([q, k, v], gradient) =
        ([input()?, input()?, input()?].map(|x| x.requires_grad()), input()?);
    Ok(Box::new(move || {
        q.scaled_dot_product_attention(&k, &v, true, None)?.backward_with(&gradient).map(drop)
    }))
}

/// The most memory that this process has held, in MiB.
fn peak() -> Result<f64> {
    let bytes = memory::peak_memory().ok_or_else(|| Error::other("the peak memory is unknown"))?;
    Ok(bytes as f64 / f64::from(1 << 20))
}

fn run(world: &World) -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [name, divisor, steps] = &arguments[..] else {
        return Err(Error::other("run benches/grid/run"));
    };
    let number = |text: &String| text.parse::<usize>().map_err(Error::other);
    let (idle, model) = (peak()?, if name == "unet" { unet } else { attention });
    let (mut step, mut seconds) = (model(number(divisor)?, &world.mesh())?, f64::INFINITY);
    for _ in 0..number(steps)? {
        world.comm().barrier()?;
        let start = Instant::now();
        step()?;
        world.comm().barrier()?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
    }
    let memory =
        world.comm().all_reduce(&Tensor::new(peak()? - idle, world.device())?, ReduceOp::Max)?;
    if world.rank() == 0 {
        println!(
            "{}",
            serde_json::json!({"seconds": seconds, "memory": memory.to_scalar::<f64>()?})
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    Launcher::new().default_ranks(1).run(run).map(drop)
}
