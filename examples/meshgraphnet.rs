//! Trains MeshGraphNet to predict a field on a mesh from the mesh's geometry, and writes the
//! prediction for ParaView. The losses are the same on any ranks and any partition.

mod common;

use std::f64::consts::TAU;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};

use shardtensor::candle::{DType, Tensor};
use shardtensor::graph::Graph;
use shardtensor::io::{self, Cells, DataFile};
use shardtensor::nn::{AdamW, MeshGraphNet, Optimizer, Weights};
use shardtensor::{
    Error, Mesh, ReduceOp, Result, ShardTensor, World, checkpoint, no_grad, partition,
};

#[derive(Parser)]
struct Arguments {
    /// A mesh file to train on.
    #[arg(long, value_name = "FILE", requires = "field", conflicts_with = "grid")]
    mesh: Option<PathBuf>,
    /// The point field of that mesh to predict.
    #[arg(long, value_name = "NAME", requires = "mesh")]
    field: Option<String>,
    /// The number of nodes along each side of the generated square.
    #[arg(long, value_name = "SIDE", default_value_t = 48, value_parser = clap::value_parser!(u32).range(4..))]
    grid: u32,
    /// How nodes are given to ranks.
    #[arg(long, value_enum, default_value_t = Partition::Bisection)]
    partition: Partition,
    /// The width of the hidden features.
    #[arg(long, default_value_t = 32)]
    hidden: usize,
    /// The rounds of message passing.
    #[arg(long, default_value_t = 3)]
    layers: usize,
    /// The training steps, counted from the start of training.
    #[arg(long, default_value_t = 200)]
    steps: usize,
    /// A folder to save in at the end, and to resume from if it holds a checkpoint.
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Also saves after every N steps.
    #[arg(long, value_name = "N", requires = "checkpoint")]
    save_every: Option<NonZeroUsize>,
    /// Recomputes each round in backward, to save memory.
    #[arg(long)]
    recompute: bool,
    /// Where to write the prediction [default: prediction.vtu, or nowhere with --json].
    #[arg(short, long, value_name = "OUT.vtu")]
    output: Option<PathBuf>,
    /// Prints only one line of JSON, with the loss and time of each step that was run.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: common::Job,
}

#[derive(Clone, Copy, ValueEnum)]
enum Partition {
    Ranges,
    Bisection,
    Metis,
}

/// A mesh with a `[nodes, components]` field.
struct Sample {
    points: ShardTensor,
    cells: Cells,
    field: ShardTensor,
}

impl Sample {
    /// A triangulated unit square, with a wave on it.
    fn generate(side: usize, mesh: &Mesh) -> Result<Self> {
        let (points, cells) = common::square(side, mesh)?;
        let angles = (&points * TAU)?.chunk(2, 1)?;
        Ok(Self { field: (angles[0].sin()? * angles[1].cos()?)?, points, cells })
    }

    fn read(file: &DataFile, field: &str) -> Result<Self> {
        let (points, cells) = (file.points()?, file.cells()?);
        if cells.count() == 0 {
            return Err(Error::invalid(
                "mesh",
                "the file has no cells; the point_cloud example trains on a scan",
            ));
        }
        let field = file.field(field)?.to_dtype(DType::F64)?.reshape((points.dim(0)?, ()))?;
        Ok(Self { points, cells, field })
    }

    fn graph(&self, method: Partition) -> Result<Graph> {
        let (edges, nodes) = (self.cells.edges()?, self.points.dim(0)?);
        let split = match method {
            Partition::Ranges => partition::ranges(nodes, self.points.mesh().size()),
            Partition::Bisection => partition::bisect(&self.points)?,
            Partition::Metis => partition::metis(&edges.sources, &edges.destinations, nodes)?,
        };
        Graph::from_edges(&edges.sources, &edges.destinations, split)
    }
}

fn train(world: &World, arguments: &Arguments) -> Result<()> {
    let mesh = world.mesh();
    let sample = match arguments.mesh.as_ref().zip(arguments.field.as_ref()) {
        Some((path, field)) => Sample::read(&DataFile::open(path, &mesh)?, field)?,
        None => Sample::generate(arguments.grid as usize, &mesh)?,
    };
    let graph = sample.graph(arguments.partition)?;
    let say = |line: String| (world.rank() == 0 && !arguments.json).then(|| println!("{line}"));
    let [nodes, edges] = [graph.destinations().len(), graph.edges().len()];
    say(format!(
        "{nodes} nodes and {edges} edges on {} ranks, with {} halo rows",
        world.size(),
        graph.halo_rows()
    ));

    let (points, field) = (
        sample.points.redistribute(graph.destinations())?,
        sample.field.redistribute(graph.destinations())?,
    );
    let (x, y, e) = (
        common::standardize(&points)?,
        common::standardize(&field)?,
        common::edge_features(&graph, &points, &points)?,
    );
    let held_out = y.get_on_dim(1, 0)?.rand_like(0., 1.)?.lt(0.2)?.to_dtype(DType::F32)?;
    let training = (1. - &held_out)?;
    let error = |output: &ShardTensor, nodes: &ShardTensor| {
        ((output - &y)?.sqr()?.mean(1)? * nodes)?.sum_all()? / nodes.sum_all()?.maximum(1.)?
    };

    let mut weights = Weights::seeded(0, &mesh);
    let model = MeshGraphNet::new(
        x.dim(1)?,
        e.dim(1)?,
        y.dim(1)?,
        arguments.hidden,
        arguments.layers,
        &weights,
    )?
    .recompute(arguments.recompute);
    let mut optimizer = AdamW::new(weights.params(), 0.).weight_decay(0.);
    let mut saved = None;
    if let Some(folder) = &arguments.checkpoint
        && let Some(step) = checkpoint::resume(folder, world, &mut [&mut weights, &mut optimizer])?
    {
        say(format!("resuming from step {step} in {}", folder.display()));
        saved = Some(step);
    }
    let first = saved.unwrap_or(0);
    let (mut losses, mut seconds, before) = (Vec::new(), Vec::new(), world.traffic());
    for step in first..arguments.steps {
        let start = Instant::now();
        optimizer.set_learning_rate(
            0.1 / arguments.hidden.max(32) as f64 * (1. - step as f64 / 1000.).max(0.1),
        );
        let output = model.forward(&graph, &x, &e)?;
        let loss = error(&output, &training)?;
        optimizer.backward_step(&loss)?;
        losses.push(loss.to_scalar::<f32>()?);
        seconds.push(start.elapsed().as_secs_f64());
        if !arguments.json && step % arguments.steps.div_ceil(10) == 0 {
            let held_out = error(&output.detach(), &held_out)?.to_scalar::<f32>()?;
            say(format!(
                "step {step:5}  loss {:.5}  held-out error {held_out:.5}  {:.3} s",
                losses[step - first],
                seconds[step - first]
            ));
        }
        if let Some(folder) = &arguments.checkpoint
            && arguments.save_every.is_some_and(|every| (step + 1) % every == 0)
        {
            checkpoint::save(folder, world, step + 1, &[&weights, &optimizer])?;
            saved = Some(step + 1);
        }
    }
    if let Some(folder) = &arguments.checkpoint
        && saved.is_none_or(|step| step < arguments.steps)
    {
        checkpoint::save(folder, world, arguments.steps, &[&weights, &optimizer])?;
    }
    let sent = Tensor::new((world.traffic() - before).bytes() as i64, world.device())?;
    let bytes_per_step = world.comm().all_reduce(&sent, ReduceOp::Sum)?.to_scalar::<i64>()?
        / losses.len().max(1) as i64;

    let output = no_grad(|| model.forward(&graph, &x, &e))?;
    let held_out = error(&output, &held_out)?.to_scalar::<f32>()?;
    say(format!("held-out error {held_out:.5}, where always predicting the mean gives 1"));
    if let Some(path) =
        arguments.output.clone().or((!arguments.json).then(|| "prediction.vtu".into()))
    {
        let prediction = output
            .to_dtype(DType::F64)?
            .broadcast_mul(&field.var_keepdim(0)?.sqrt()?)?
            .broadcast_add(&field.mean_keepdim(0)?)?;
        let mine = Tensor::full(
            world.rank() as u32,
            graph.destinations().shares()[world.rank()],
            world.device(),
        )?;
        let rank = ShardTensor::from_local(mine, &mesh, graph.destinations())?;
        io::write_vtu(
            &path,
            &points,
            Some(&sample.cells),
            &[("prediction", &prediction), ("target", &field), ("rank", &rank)],
        )?;
        say(format!("wrote {}", path.display()));
    }
    if arguments.json && world.rank() == 0 {
        println!(
            "{}",
            serde_json::json!({"losses": losses, "step_seconds": seconds, "bytes_per_step": bytes_per_step})
        );
    }
    // A few steps need not have learned anything yet.
    let limit = if arguments.steps >= 100 { 1. } else { f32::INFINITY };
    if held_out < limit {
        Ok(())
    } else {
        Err(Error::invalid("training", format!("the held-out error is {held_out}")))
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    shardtensor::exit_code(arguments.job.launcher(4).run(|world| train(world, &arguments)))
}
