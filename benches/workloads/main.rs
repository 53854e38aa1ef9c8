//! Our side of `benches/workloads/run`. Prints one line of JSON: the seconds of the best step, and
//! the MiB by which the host memory of rank 0's process rose.

mod jobs;
#[path = "../memory.rs"]
mod memory;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use jobs::{Job, Size, Step};
use shardtensor::Placement::Replicate;
use shardtensor::candle::DType;
use shardtensor::{
    DeviceKind, Error, Launcher, Mesh, Precision, Result, ShardTensor, World, autocast,
};

#[derive(Parser)]
struct Arguments {
    #[arg(value_enum, default_value_t = Job::MeshGraphNet)]
    job: Job,
    #[arg(long, value_enum, default_value_t = Size::Full)]
    size: Size,
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Runs products in bf16, under `autocast`.
    #[arg(long)]
    mixed: bool,
    /// Times one product in place of the job: of a linear layer, or one of its gradients.
    #[arg(long, value_enum, requires = "layer")]
    product: Option<Product>,
    /// The rows, inputs and outputs of that layer.
    #[arg(long, num_args = 3)]
    layer: Vec<usize>,
    #[arg(long)]
    device: Option<DeviceKind>,
    #[arg(long)]
    ranks: Option<usize>,
    #[arg(long, default_value = "5")]
    steps: NonZeroUsize,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Product {
    Forward,
    Input,
    Weight,
}

impl Product {
    fn prepare(self, layer: &[usize], dtype: DType, mesh: &Mesh) -> Result<Step> {
        let random = |dims: [usize; 2]| {
            let dims = (layer[dims[0]], layer[dims[1]]);
            ShardTensor::randn(0f32, 1., dims, mesh, &[Replicate])?.to_dtype(dtype)
        };
        let (a, b) = match self {
            Self::Forward => (random([0, 1])?, random([2, 1])?.t()?),
            Self::Input => (random([0, 2])?, random([2, 1])?),
            Self::Weight => (random([0, 2])?.t()?, random([0, 1])?),
        };
        Ok(Box::new(move || a.matmul(&b)?.get(0)?.get(0)))
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let launcher = Launcher::new().default_ranks(1).ranks(arguments.ranks).device(arguments.device);
    shardtensor::exit_code(launcher.run(|world| measure(world, &arguments)))
}

fn measure(world: &World, arguments: &Arguments) -> Result<()> {
    let peak = || memory::peak_memory().unwrap_or_default() as f64 / f64::from(1 << 20);
    let settle = || {
        world.device().synchronize()?;
        world.comm().barrier()
    };
    let (idle, mut seconds) = (peak(), f64::INFINITY);
    let precision = if arguments.mixed { Precision::BF16 } else { Precision::F32 };
    let mut step = match arguments.product {
        None => arguments.job.prepare(arguments.size, arguments.dtype, &world.mesh())?,
        Some(product) => product.prepare(&arguments.layer, arguments.dtype, &world.mesh())?,
    };
    for _ in 0..arguments.steps.get() {
        settle()?;
        let start = Instant::now();
        let loss = autocast(precision, &mut step)?;
        settle()?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
        let loss = loss.to_dtype(DType::F32)?.to_scalar::<f32>()?;
        if !loss.is_finite() {
            return Err(Error::other(format!("the loss is {loss}")));
        }
    }
    if world.rank() == 0 {
        println!("{}", serde_json::json!({"seconds": seconds, "memory": peak() - idle}));
    }
    Ok(())
}
