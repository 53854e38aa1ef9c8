//! Our side of `benches/training/run`. Prints the best seconds of each case in a group, as JSON.

use std::hint::black_box;
use std::time::Instant;

use serde_json::{Value, json};
use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::{DType, Tensor};
use shardtensor::graph::Graph;
use shardtensor::partition::{self, Bounds};
use shardtensor::{Mesh, Result, ShardTensor};

fn best<T>(repeats: usize, mut run: impl FnMut() -> Result<T>) -> Result<f64> {
    (0..repeats).try_fold(f64::INFINITY, |best, _| {
        let start = Instant::now();
        black_box(run()?);
        Ok(best.min(start.elapsed().as_secs_f64()))
    })
}

/// An add of 64 elements, by candle alone and through the registry.
fn dispatch(mesh: &Mesh) -> Result<Value> {
    const CALLS: usize = 2000;
    let ones = |dims: &[usize]| ShardTensor::ones(dims, DType::F32, mesh, &[Shard(0)]);
    let each = |seconds: f64| seconds / CALLS as f64;
    let (x, mut clock) = (ones(&[8, 8])?, f64::INFINITY);
    let plain = x.to_local()?;
    let candle = best(50, || {
        (0..CALLS).try_for_each(|_| black_box(&plain).add(&plain).map(drop)).map_err(Into::into)
    })?;
    let ours = best(50, || (0..CALLS).try_for_each(|_| black_box(&x).add(&x).map(drop)))?;
    // A shape is new only once, so each is timed alone: 64 elements in 4 dims, in every way.
    let exponents = (0..7 * 7 * 7)
        .map(|at| [at % 7, at / 7 % 7, at / 49])
        .filter(|powers| powers.iter().sum::<usize>() <= 6);
    let (mut first, mut in_candle) = (Vec::new(), Vec::new());
    for [a, b, c] in exponents {
        let x = ones(&[1 << a, 1 << b, 1 << c, 64 >> (a + b + c)])?;
        let plain = x.to_local()?;
        first.push(best(1, || x.add(&x))?);
        in_candle.push(best(1, || Ok(plain.add(&plain)?))?);
        clock = clock.min(best(20, || Ok(()))?);
    }
    let median = |mut times: Vec<f64>| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2] - clock
    };
    Ok(json!({
        "same shape": each(ours),
        "same shape in candle": each(candle),
        "new shape": median(first),
        "new shape in candle": median(in_candle),
    }))
}

/// Forward and backward on 50,000 rows of 128, under a given gradient.
fn rows(mesh: &Mesh) -> Result<Value> {
    let random = |dims: &[usize], placement| ShardTensor::randn(0f32, 1., dims, mesh, &[placement]);
    let (x, gradient) =
        (random(&[50_000, 128], Shard(0))?.requires_grad(), random(&[50_000, 128], Shard(0))?);
    let (weight, bias) =
        (random(&[128], Replicate)?.requires_grad(), random(&[128], Replicate)?.requires_grad());
    let time = |forward: &dyn Fn() -> Result<ShardTensor>| {
        best(15, || forward()?.backward_with(&gradient))
    };
    Ok(json!({
        "layer norm": time(&|| x.layer_norm(&weight, &bias, 1e-5))?,
        "gelu": time(&|| x.gelu_erf())?,
        "gelu, tanh form": time(&|| x.gelu())?,
        "softmax": time(&|| x.softmax(1))?,
    }))
}

/// CSC arrays in which each node has 12 sources, scattered within 1,000 ids of it.
fn banded(nodes: usize, mesh: &Mesh) -> Result<[ShardTensor; 2]> {
    let source = |edge: usize| ((edge / 12 + edge * 7919 % 2001 + nodes - 1000) % nodes) as i64;
    let indices = Tensor::from_iter((0..12 * nodes).map(source), mesh.world().device())?;
    let offsets = ShardTensor::arange_step(0, 12 * nodes as i64 + 1, 12, mesh, &[Replicate])?;
    Ok([offsets, ShardTensor::from_full(&indices, mesh, &[Replicate])?])
}

/// From whole arrays on every rank, as PhysicsNeMo takes them, to a graph with its halo plan.
fn boxes(mesh: &Mesh) -> Result<Value> {
    let [offsets, indices] = banded(1_000_000, mesh)?;
    let points = ShardTensor::rand(0f32, 1., (1_000_000, 3), mesh, &[Replicate])?;
    let halves = [(None, Some(0.5)), (Some(0.5), None)]
        .map(|(min, max)| Bounds::new(&[min, None, None], &[max, None, None]));
    Ok(
        json!({"boxes": best(5, || Graph::from_csc(&offsets, &indices, partition::boxes(&points, &halves)?))?}),
    )
}

fn product(mesh: &Mesh) -> Result<Value> {
    let [offsets, indices] = banded(200_000, mesh)?;
    let graph = Graph::from_csc(&offsets, &indices, 200_000)?;
    let x = ShardTensor::randn(0f32, 1., (200_000, 64), mesh, graph.sources())?;
    let weights = ShardTensor::randn(0f32, 1., graph.edges().len(), mesh, graph.edges())?;
    Ok(json!({"weighted sum": best(15, || graph.sum_sources(&x, Some(&weights)))?}))
}

fn main() -> Result<()> {
    let (group, ranks): (fn(&Mesh) -> Result<Value>, _) = match std::env::args().nth(1).as_deref() {
        Some("dispatch") => (dispatch, 1),
        Some("rows") => (rows, 1),
        Some("boxes") => (boxes, 2),
        Some("product") => (product, 1),
        _ => return Err(shardtensor::Error::other("run benches/training/run")),
    };
    println!("{}", shardtensor::Launcher::new().ranks(ranks).run(|world| group(&world.mesh()))?[0]);
    Ok(())
}
