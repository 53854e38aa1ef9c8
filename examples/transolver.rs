//! Trains a Transolver to predict a field from the geometry, on many meshes of different sizes, and
//! writes a prediction for ParaView. The losses are the same on any replicas and ranks.

mod common;
#[path = "models/transolver.rs"]
mod model;

use std::f64::consts::PI;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use shardtensor::candle::DType;
use shardtensor::data::{Dataset, Loader};
use shardtensor::io::{self, Cells, DataFile};
use shardtensor::nn::{AdamW, Module, Optimizer, Schedule, Weights, clip_grad_norm, loss};
use shardtensor::{Error, Mesh, Precision, Result, ShardTensor, World, checkpoint, no_grad};

#[derive(Parser)]
struct Arguments {
    /// A folder of VTK or PLY meshes [default: generated channels]. The last fifth is held out.
    #[arg(long, value_name = "DIR", requires = "field")]
    data: Option<PathBuf>,
    /// The point field or cell field of those meshes to predict.
    #[arg(long, value_name = "NAME", requires = "data")]
    field: Option<String>,
    /// The samples of a step, over all replicas.
    #[arg(long, value_name = "B", default_value_t = 4)]
    batch: usize,
    /// The groups of ranks that take different samples.
    #[arg(long, value_name = "R", default_value_t = 1)]
    replicas: usize,
    /// The training steps, counted from the start of training.
    #[arg(long, default_value_t = 120)]
    steps: usize,
    /// That of the products: f32, bf16 or f16.
    #[arg(long, default_value = "f32")]
    precision: Precision,
    /// A folder to save in at the end, and to resume from if it holds a checkpoint.
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Also saves after every N steps.
    #[arg(long, value_name = "N", requires = "checkpoint")]
    save_every: Option<NonZeroUsize>,
    /// Where to write a held-out sample's prediction [default: prediction.vtu, or nowhere with --json].
    #[arg(short, long, value_name = "OUT.vtu")]
    output: Option<PathBuf>,
    /// Prints only one line of JSON, with the loss of each step that was run.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: common::Job,
}

/// A mesh with a `[rows, components]` field on its points, or on its cells.
struct Sample {
    points: ShardTensor,
    /// Where each row of the field lies.
    positions: ShardTensor,
    field: ShardTensor,
    is_on_cells: bool,
    /// Unless they have not been read.
    cells: Option<Cells>,
}

impl Sample {
    /// The velocity in a channel, which narrows by an amount of its own.
    fn generate(index: usize, mesh: &Mesh) -> Result<Self> {
        let (square, cells) = common::square(14 + index * 7 % 11, mesh)?;
        let (x, up) = (square.i((.., 0))?, square.i((.., 1))?);
        let narrowing = ShardTensor::rand(0.1f64, 0.6, (), mesh, mesh.replicated())?;
        let floor = (&x * PI)?.sin()?.sqr()?.broadcast_mul(&narrowing)?;
        let slope = (&x * (2. * PI))?.sin()?.broadcast_mul(&(narrowing * PI)?)?;
        let (height, down) = ((1. - &floor)?, (1. - &up)?);
        let along = ((&up * &down)? * 6. / &height)?;
        let field = ShardTensor::stack(&[&along, &(&along * slope * down)?], 1)?;
        let points = ShardTensor::stack(&[(x * 3.)?, (floor + up * height)?], 1)?;
        Ok(Self {
            positions: points.clone(),
            points,
            field,
            is_on_cells: false,
            cells: Some(cells),
        })
    }

    fn read(file: &DataFile, name: &str) -> Result<Self> {
        let is_on_cells =
            !file.field_names().contains(&name) && file.cell_field_names().contains(&name);
        let (points, cells) = (file.points()?, is_on_cells.then(|| file.cells()).transpose()?);
        let (positions, field) = match &cells {
            Some(cells) => (cells.centers(&points)?, file.cell_field(name)?),
            None => (points.clone(), file.field(name)?),
        };
        let field = if field.rank() == 1 { field.unsqueeze(1)? } else { field.flatten_from(1)? };
        Ok(Self { points, positions, field, is_on_cells, cells })
    }

    fn write(self, path: &Path, source: Option<&Path>, prediction: &ShardTensor) -> Result<()> {
        let read = |source| DataFile::open(source, self.points.mesh())?.cells();
        let cells = self.cells.clone().map(Ok).or_else(|| source.map(read)).transpose()?;
        let fields = [("prediction", prediction), ("target", &self.field)];
        match cells.filter(|cells| cells.count() > 0) {
            Some(cells) if self.is_on_cells => {
                let cells =
                    fields.iter().fold(cells, |cells, (name, field)| cells.with_field(name, field));
                io::write_vtu(path, &self.points, Some(&cells), &[])
            }
            cells => io::write_vtu(path, &self.points, cells.as_ref(), &fields),
        }
    }
}

fn dataset<'a>(arguments: &'a Arguments, mesh: &Mesh) -> Result<Dataset<'a, Sample>> {
    let Some((folder, field)) = arguments.data.as_ref().zip(arguments.field.as_ref()) else {
        return Ok(Dataset::from_fn(28, mesh, Sample::generate));
    };
    let of = |extensions| {
        Dataset::from_folder(folder, extensions, mesh, |file| Sample::read(file, field))
    };
    // Beside a `.pvtu`, a `.vtu` is one of its pieces.
    of(&["pvtu", "pvtp", "pvts", "pvtr", "pvti"])
        .or_else(|_| of(&["vtu", "vtp", "vtk", "vts", "vtr", "vti", "ply"]))
}

fn train(world: &World, arguments: &Arguments) -> Result<()> {
    let say = |line: String| (world.rank() == 0 && !arguments.json).then(|| println!("{line}"));
    let mesh = world.replicas(arguments.replicas)?;
    let all = dataset(arguments, &mesh)?;
    if all.len() < 2 {
        return Err(Error::invalid("data", "one mesh is too few, as some are held out"));
    }
    let cut = all.len() - (all.len() / 5).max(1);
    let (training, held_out) = (all.subset(0..cut)?, all.subset(cut..all.len())?);
    say(format!(
        "{cut} samples and {} held out, on {} x {} ranks",
        held_out.len(),
        mesh.replica_count(),
        mesh.size()
    ));
    if let Some((first, last)) = all.path(0).zip(all.path(all.len() - 1)) {
        say(format!("from {} to {}", first.display(), last.display()));
        for note in DataFile::open(first, &mesh)?.notes() {
            say(format!("note: {note}"));
        }
    }
    let [inputs, outputs] = training.statistics(|sample| Ok([sample.positions, sample.field]))?;

    let mut weights = Weights::seeded(0, &mesh);
    let size = model::Size { width: 32, slices: 16, layers: 2, dropout: 0.1 };
    let model = model::Transolver::new(
        inputs.mean.elem_count(),
        outputs.mean.elem_count(),
        size,
        &weights,
    )?;
    let predict = |sample: &Sample| model.forward(&inputs.standardize(&sample.positions)?);
    let error =
        |sample: Sample| loss::mse(&predict(&sample)?, &outputs.standardize(&sample.field)?);
    let evaluate = |weights: &Weights| {
        weights.set_training(false);
        no_grad(|| held_out.mean(error)).inspect(|_| weights.set_training(true))
    };
    let (params, schedule) =
        (weights.params(), Schedule::constant(1e-3).warm_up(10).cosine(120, 1e-4));
    let mut optimizer = AdamW::new(params.clone(), 0.).shard_state();
    let mut loader = Loader::new(training, arguments.batch)?.precision(arguments.precision);

    let resume = |folder| {
        checkpoint::resume(folder, world, &mut [&mut weights, &mut optimizer, &mut loader])
    };
    let first = arguments.checkpoint.as_ref().map(resume).transpose()?.flatten().unwrap_or(0);
    if first > 0 {
        say(format!("resuming from step {first}"));
    }
    let (mut losses, start) = (Vec::new(), Instant::now());
    for step in first..arguments.steps {
        let mut batch = loader.backward(&params, error)?;
        clip_grad_norm(&mut batch.gradients, &params, 1.)?;
        optimizer.set_learning_rate(schedule.rate(step));
        optimizer.step(&batch.gradients)?;
        losses.push(batch.loss);
        let done = step + 1;
        if let Some(folder) = &arguments.checkpoint
            && (done == arguments.steps
                || arguments.save_every.is_some_and(|every| done % every == 0))
        {
            checkpoint::save(folder, world, done, &[&weights, &optimizer, &loader])?;
        }
        if !arguments.json && step % arguments.steps.div_ceil(10) == 0 {
            let (held_out, seconds) = (evaluate(&weights)?, start.elapsed().as_secs_f64());
            say(format!(
                "step {step:5}  epoch {:3}  loss {:.5}  held-out error {held_out:.5}  {seconds:.1} s",
                batch.epoch, batch.loss
            ));
        }
    }

    let error = evaluate(&weights)?;
    say(format!("held-out error {error:.5}, where always predicting the mean gives about 1"));
    let output = arguments.output.clone().or((!arguments.json).then(|| "prediction.vtu".into()));
    if let Some(path) = output.filter(|_| mesh.replica_index() == 0) {
        weights.set_training(false);
        let sample = held_out.get(0)?;
        let prediction = outputs.restore(&no_grad(|| predict(&sample))?)?.to_dtype(DType::F32)?;
        sample.write(&path, held_out.path(0), &prediction)?;
        say(format!("wrote {}", path.display()));
    }
    if arguments.json && world.rank() == 0 {
        println!("{}", serde_json::json!({"losses": losses, "held_out_error": error}));
    }
    // A few steps need not have learned anything yet, and nor need any data allow it.
    let limit =
        if arguments.steps >= 100 && arguments.data.is_none() { 0.5 } else { f64::INFINITY };
    if error < limit {
        Ok(())
    } else {
        Err(Error::invalid("training", format!("the held-out error is {error}")))
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    shardtensor::exit_code(arguments.job.launcher(4).run(|world| train(world, &arguments)))
}
