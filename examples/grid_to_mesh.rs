//! Encodes a field from a fine grid onto a coarse mesh and decodes it again, over two bipartite
//! graphs, as weather models do. The model learns to turn the field by a small angle.

mod common;

use std::f64::consts::PI;
use std::process::ExitCode;

use shardtensor::Placement::Shard;
use shardtensor::candle::DType;
use shardtensor::graph::Graph;
use shardtensor::nn::{AdamW, MeshGraphBlock, Mlp, Module, Optimizer, Weights, loss};
use shardtensor::{Mesh, Result, ShardTensor, World, partition};

const WIDTH: usize = 16;

/// Points on a sphere in a spiral, which spreads them evenly, each rank with a compact patch.
fn sphere(count: usize, mesh: &Mesh) -> Result<ShardTensor> {
    let turns = ShardTensor::arange(0.5, count as f64, mesh, &[Shard(0)])?;
    let (z, angle) = (turns.affine(2. / count as f64, -1.)?, (turns * (PI * (3. - 5f64.sqrt())))?);
    let radius = (1. - z.sqr()?)?.sqrt()?;
    let points = ShardTensor::stack(&[(&radius * angle.cos()?)?, (&radius * angle.sin()?)?, z], 1)?;
    points.redistribute(partition::bisect(&points)?)
}

/// Carries features from one set of points to another, each of which reads its nearest.
struct Transfer {
    graph: Graph,
    offsets: ShardTensor,
    encoder: Mlp,
    block: MeshGraphBlock,
}

impl Transfer {
    fn new(from: &ShardTensor, to: &ShardTensor, k: usize, weights: &Weights) -> Result<Self> {
        let split = |points: &ShardTensor| {
            points.sharding().split_of(0).expect("the rows are sharded").clone()
        };
        let graph = Graph::from_knn(&from.knn(to, k)?, (split(from), split(to)))?;
        Ok(Self {
            offsets: common::edge_features(&graph, from, to)?,
            graph,
            encoder: Mlp::new(&[4, WIDTH, WIDTH], &weights.pp("offsets"))?,
            block: MeshGraphBlock::new(WIDTH, &weights.pp("edges"), &weights.pp("nodes"))?,
        })
    }

    fn forward(&self, from: &ShardTensor, to: &ShardTensor) -> Result<ShardTensor> {
        let [nodes, _] =
            self.block.forward(&self.graph, from, to, &self.encoder.forward(&self.offsets)?)?;
        Ok(nodes)
    }
}

fn train(mesh: &Mesh) -> Result<Vec<f64>> {
    let (grid, coarse) = (sphere(2000, mesh)?, sphere(200, mesh)?);
    let axes = grid.to_dtype(DType::F32)?.chunk(3, 1)?;
    let wave =
        |angle: f64| ((&axes[0] * (4. * angle.cos()))? + (&axes[1] * (4. * angle.sin()))?)?.sin();
    let (now, later) = (ShardTensor::cat(&[&wave(0.)?, &axes[0], &axes[1]], 1)?, wave(0.3)?);

    let weights = Weights::seeded(3, mesh);
    let embed = Mlp::new(&[3, WIDTH, WIDTH], &weights.pp("embed"))?;
    let encode = Transfer::new(&grid, &coarse, 12, &weights.pp("encode"))?;
    let process = Transfer::new(&coarse, &coarse, 6, &weights.pp("process"))?;
    let decode = Transfer::new(&coarse, &grid, 3, &weights.pp("decode"))?;
    let read_out = Mlp::new(&[WIDTH, WIDTH, 1], &weights.pp("read_out"))?;
    let blank = ShardTensor::zeros((200, WIDTH), DType::F32, mesh, coarse.sharding())?;

    let mut optimizer = AdamW::new(weights.params(), 2e-3);
    let step = |_| {
        let on_grid = embed.forward(&now)?;
        let on_mesh = encode.forward(&on_grid, &blank)?;
        let on_grid = decode.forward(&process.forward(&on_mesh, &on_mesh)?, &on_grid)?;
        let loss = loss::mse(&read_out.forward(&on_grid)?, &later)?;
        optimizer.backward_step(&loss)?;
        Ok(f64::from(loss.to_scalar::<f32>()?))
    };
    (0..25).map(step).collect()
}

fn run(world: &World) -> Result<()> {
    let losses = train(&world.mesh())?;
    if world.rank() == 0 {
        common::compare_losses(&losses, &train(&world.mesh().slice("world", 0)?)?)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    common::main(run)
}
