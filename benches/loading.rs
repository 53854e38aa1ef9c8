//! What loading adds to a step, on one rank with one thread, and so with a core to spare.
//!
//! Each sample is a text file of points. The model is as wide as makes reading take half a step.

use std::io::Write;
use std::time::Instant;

use shardtensor::data::{Dataset, Loader};
use shardtensor::io::DataFile;
use shardtensor::nn::{AdamW, Mlp, Module, Optimizer, Weights, loss};
use shardtensor::{Launcher, Result, ShardTensor, World};

const POINTS: usize = 200_000;
const FILES: usize = 6;
const STEPS: usize = 20;

fn median(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut seconds = Vec::new();
    for _ in 0..STEPS {
        let start = Instant::now();
        call()?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[STEPS / 2])
}

fn run(world: &World) -> Result<()> {
    let (mesh, folder) = (world.mesh(), tempfile::tempdir()?);
    let paths = Vec::from_iter((0..FILES).map(|index| folder.path().join(format!("{index}.xyz"))));
    for path in &paths {
        let mut file = std::io::BufWriter::new(std::fs::File::create(path)?);
        for _ in 0..POINTS {
            let [x, y, z] = rand::random::<[f64; 3]>();
            writeln!(file, "{x} {y} {z}")?;
        }
        file.flush()?;
    }
    let make = |file: &DataFile| file.points()?.to_dtype(shardtensor::candle::DType::F32);
    let read = |index: usize| make(&DataFile::open(&paths[index], &mesh)?);
    let samples = (0..FILES).map(read).collect::<Result<Vec<ShardTensor>>>()?;
    let step = |dataset: Dataset<ShardTensor>, width: usize| {
        let weights = Weights::seeded(0, &mesh);
        let model = Mlp::new(&[3, width, width, 3], &weights)?;
        let (mut loader, mut optimizer) =
            (Loader::new(dataset, 1)?, AdamW::new(weights.params(), 1e-3));
        median(|| {
            let batch =
                loader.backward(&weights.params(), |x| loss::mse(&model.forward(&x)?, &x))?;
            optimizer.step(&batch.gradients)
        })
    };
    let in_memory = Dataset::from_fn(FILES, &mesh, |index, _| Ok(samples[index].clone()));
    let (reading, mut width) = (median(|| read(0).map(drop))?, 8);
    while step(in_memory.clone(), width + 8)? < 2. * reading {
        width += 8;
    }
    for _ in 0..3 {
        let alone = step(in_memory.clone(), width)?;
        let ahead = step(Dataset::from_files(&paths, &mesh, make), width)?;
        let in_turn = step(Dataset::from_fn(FILES, &mesh, |index, _| read(index)), width)?;
        let [ahead, in_turn] = [ahead, in_turn].map(|seconds| 100. * (seconds / alone - 1.));
        let [reading, alone] = [reading, alone].map(|seconds| 1e3 * seconds);
        println!(
            "reading {reading:.0} ms, a step {alone:.0} ms: loading adds {ahead:.1}%, and {in_turn:.1}% without reading ahead"
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    Launcher::new().ranks(1).threads_per_rank(1).run(run).map(drop)
}
