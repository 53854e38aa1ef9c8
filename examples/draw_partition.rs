//! Bisects a mesh around an airfoil, and draws it: a color for each rank, and gray for the edges
//! that cross between ranks, whose sources are the halo.

mod common;

use std::collections::{BTreeMap, BTreeSet};
use std::f64::consts::TAU;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shardtensor::Placement::Shard;
use shardtensor::candle::{Device, Tensor};
use shardtensor::graph::Graph;
use shardtensor::{Error, Result, ShardTensor, World, partition};

const RINGS: usize = 13;
const SPOKES: usize = 64;
const COLORS: [&str; 6] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"];

#[derive(Parser)]
struct Arguments {
    /// Where to write the picture.
    #[arg(short, long, value_name = "OUT.svg", default_value = "partition.svg")]
    output: PathBuf,
    #[command(flatten)]
    job: common::Job,
}

/// Joukowsky's map `z + 1/z` turns circles into an airfoil and rings around it.
fn point(node: usize) -> [f64; 2] {
    let (radius, angle) =
        (1.13 * 1.06f64.powi((node / SPOKES) as i32), TAU * node as f64 / SPOKES as f64);
    let (x, y) = (radius * angle.cos() - 0.12, radius * angle.sin() + 0.12);
    let inverse = (x * x + y * y).recip();
    [x * (1. + inverse), y * (1. - inverse)]
}

/// The sides of the triangles, each once.
fn sides() -> Vec<[usize; 2]> {
    let next = |node: usize| node - node % SPOKES + (node + 1) % SPOKES;
    let from = |node| [next(node), node + SPOKES, next(node) + SPOKES].map(|other| [node, other]);
    (0..RINGS * SPOKES).flat_map(from).filter(|side| side[1] < RINGS * SPOKES).collect()
}

fn picture(owners: &[u32]) -> String {
    let mut paths = BTreeMap::<&str, String>::new();
    for [a, b] in sides() {
        let color =
            if owners[a] == owners[b] { COLORS[owners[a] as usize % COLORS.len()] } else { "#999" };
        let [[x1, y1], [x2, y2]] = [a, b].map(|node| point(node).map(|at| (200. * at).round()));
        *paths.entry(color).or_default() += &format!("M{x1} {} {x2} {}", -y1, -y2);
    }
    let draw = |(color, path)| format!("<path stroke=\"{color}\" d=\"{path}\"/>\n");
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"460\" height=\"320\" viewBox=\"-595 -410 1150 800\" \
         stroke-width=\"2\">\n{}</svg>\n",
        paths.into_iter().map(draw).collect::<String>()
    )
}

fn run(world: &World, arguments: &Arguments) -> Result<()> {
    let (mesh, nodes) = (world.mesh(), RINGS * SPOKES);
    let spread = |whole: Tensor| ShardTensor::from_full(&whole, &mesh, &[Shard(0)]);
    let points =
        Tensor::from_iter((0..nodes).flat_map(point), &Device::Cpu)?.reshape((nodes, 2))?;
    let edges: Vec<[usize; 2]> = sides().into_iter().flat_map(|[a, b]| [[a, b], [b, a]]).collect();
    let end = |end: usize| {
        spread(Tensor::from_iter(edges.iter().map(|edge| edge[end] as i64), &Device::Cpu)?)
    };
    let graph = Graph::from_edges(&end(0)?, &end(1)?, partition::bisect(&spread(points)?)?)?;

    let mine =
        Tensor::full(world.rank() as u32, graph.sources().shares()[world.rank()], &Device::Cpu)?;
    let owners =
        ShardTensor::from_local(mine, &mesh, graph.sources())?.full_tensor()?.to_vec1::<u32>()?;
    let crossing = edges.iter().filter(|&&[from, to]| owners[from] != owners[to]);
    let halo = crossing.map(|&[from, to]| (from, owners[to])).collect::<BTreeSet<_>>().len();
    if halo != graph.halo_rows() {
        return Err(Error::other(format!(
            "drew {halo} halo rows, but the graph has {}",
            graph.halo_rows()
        )));
    }
    if world.rank() == 0 {
        std::fs::write(&arguments.output, picture(&owners))?;
        println!(
            "{nodes} nodes on {} ranks, with {halo} halo rows: {}",
            world.size(),
            arguments.output.display()
        );
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    shardtensor::exit_code(arguments.job.launcher(6).run(|world| run(world, &arguments)))
}
