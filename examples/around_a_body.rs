//! From a body's surface to points in the volume around it, to their distance features, to a network that
//! learns a boundary layer from those, to a file for ParaView.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shardtensor::Placement::Shard;
use shardtensor::candle::DType;
use shardtensor::geometry::{Distances, Surface, surface_points};
use shardtensor::io::{DataFile, write_vtu};
use shardtensor::nn::{Activation, AdamW, Mlp, Module, Optimizer, Weights, loss};
use shardtensor::{Mesh, Result, ShardTensor, World};

#[derive(Parser)]
struct Arguments {
    /// A surface, such as an STL file [default: a generated ring].
    body: Option<PathBuf>,
    /// The points to draw, of which those inside the body are dropped.
    #[arg(long, default_value_t = 4000, value_parser = clap::value_parser!(u32).range(100..))]
    points: u32,
    /// The training steps.
    #[arg(long, default_value_t = 80, value_parser = clap::value_parser!(u32).range(10..))]
    steps: u32,
    /// Where to write the points with their features and the prediction.
    #[arg(short, long, value_name = "OUT.vtu", default_value = "volume.vtu")]
    output: PathBuf,
    #[command(flatten)]
    job: common::Job,
}

/// The vertices and the triangles.
fn body(arguments: &Arguments, mesh: &Mesh) -> Result<[ShardTensor; 2]> {
    let (vertices, cells) = match &arguments.body {
        Some(path) => {
            DataFile::open(path, mesh).and_then(|file| Ok((file.points()?, file.cells()?)))?
        }
        None => {
            let (square, cells) = common::square(25, mesh)?;
            let angle = |axis| square.get_on_dim(1, axis)? * std::f64::consts::TAU;
            let (along, around) = (angle(0)?, angle(1)?);
            let radius = (around.cos()? + 3.)?;
            (
                ShardTensor::stack(
                    &[(&radius * along.cos()?)?, (&radius * along.sin()?)?, around.sin()?],
                    1,
                )?,
                cells,
            )
        }
    };
    Ok([vertices.to_dtype(DType::F64)?, cells.triangles(&vertices)?.faces])
}

/// Half fill a box around the body, and half crowd near it, as the cells of a simulation do.
fn volume([vertices, faces]: &[ShardTensor; 2], count: usize, size: f64) -> Result<ShardTensor> {
    let (low, high, mesh) = (vertices.min(0)?, vertices.max(0)?, vertices.mesh());
    let shares = ShardTensor::rand(0f64, 1., (count / 2, 3), mesh, &[Shard(0)])?;
    let far = shares
        .broadcast_mul(&((high - &low)? + 0.4 * size)?)?
        .broadcast_add(&(low - 0.2 * size)?)?;
    let wall = surface_points(vertices, faces, count - count / 2)?;
    let heights = ShardTensor::rand(0f64, 0.1 * size, (count - count / 2, 1), mesh, &[Shard(0)])?;
    ShardTensor::cat(&[far, (wall.points + wall.normals.broadcast_mul(&heights)?)?], 0)
}

fn train(mesh: &Mesh, arguments: &Arguments, writes: bool) -> Result<Vec<f64>> {
    mesh.set_seed(1);
    let body = body(arguments, mesh)?;
    let surface = Surface::new(&body[0], &body[1])?;
    let size = (body[0].max(0)? - body[0].min(0)?)?.max_all()?.to_scalar::<f64>()?;
    let points = volume(&body, arguments.points as usize, size)?;
    let Distances { distance, closest, .. } = surface.signed_distance(&points)?;
    let outside = distance.gt(0.)?.nonzero()?.squeeze(1)?.rebalance()?;
    let keep = |x: &ShardTensor| x.index_select(&outside, 0);
    let (points, distance, closest) =
        (keep(&points)?, keep(&distance)?.unsqueeze(1)?, keep(&closest)?);

    // A stand-in for a solver: a wind along x that turns to follow the wall, and stops at it.
    let away = (&points - &closest)?.broadcast_div(&distance)?;
    let fade = |share: f64| (&distance / (-share * size))?.exp();
    let wind = ShardTensor::eye(3, DType::F64, mesh, mesh.replicated())?.get(0)?;
    let into_wall = away.broadcast_mul(&(away.narrow(1, 0, 1)? * fade(0.15)?)?)?;
    let velocity = wind
        .broadcast_sub(&into_wall)?
        .broadcast_mul(&(1. - fade(0.03)?)?)?
        .to_dtype(DType::F32)?;

    let features = common::standardize(&ShardTensor::cat(&[&distance, &away], 1)?)?;
    let weights = Weights::seeded(2, mesh);
    let model = Mlp::new(&[4, 32, 32, 3], &weights)?.activation(Activation::Gelu);
    let mut optimizer = AdamW::new(weights.params(), 1e-2);
    let step = |_| {
        let loss = loss::mse(&model.forward(&features)?, &velocity)?;
        optimizer.backward_step(&loss)?;
        Ok(f64::from(loss.to_scalar::<f32>()?))
    };
    let losses = (0..arguments.steps).map(step).collect::<Result<_>>()?;
    if writes {
        let prediction = model.forward(&features)?.detach();
        let fields = [
            ("distance", &distance),
            ("closest", &closest),
            ("velocity", &velocity),
            ("prediction", &prediction),
        ];
        write_vtu(&arguments.output, &points, None, &fields)?;
    }
    Ok(losses)
}

fn run(world: &World, arguments: &Arguments) -> Result<()> {
    let losses = train(&world.mesh(), arguments, true)?;
    if world.rank() == 0 {
        common::compare_losses(
            &losses,
            &train(&world.mesh().slice("world", 0)?, arguments, false)?,
        )?;
        println!("wrote {}", arguments.output.display());
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    shardtensor::exit_code(arguments.job.launcher(4).run(|world| run(world, &arguments)))
}
