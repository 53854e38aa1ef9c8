//! What a steady step of the benchmarks' small jobs may ask of the driver.

use shardtensor::candle::DType;
use shardtensor::graph::Aggregation;
use shardtensor::nn::{LayerNorm, Linear, Module, Weights};
use shardtensor::{DeviceKind, Mesh, Result, ShardTensor};

use super::counts::Counts;
use crate::common::{assert_close, launcher, values};
use crate::workloads::jobs::{self, Job, Size, Step};

const MB: u64 = 1_000_000;

/// The counts of the second step, with the reading of its loss. The first makes what the later ones
/// keep, such as the optimizer's state.
fn steady_on(ranks: usize, prepare: impl Fn(&Mesh) -> Result<Step> + Sync) -> Vec<Counts> {
    let run = launcher(ranks).device(DeviceKind::Cuda).run(|world| {
        let mut step = prepare(&world.mesh())?;
        let mut step = || {
            assert!(step()?.to_dtype(DType::F32)?.to_scalar::<f32>()?.is_finite());
            Ok(())
        };
        step()?;
        Counts::of(step)
    });
    run.unwrap()
}

fn steady(name: &str, prepare: impl Fn(&Mesh) -> Result<Step> + Sync) -> Counts {
    let counts = steady_on(1, prepare)[0];
    println!("{name}: {counts:?}");
    // Nothing compares candle's kernels with the CPU's, and they index in 32 bits.
    assert_eq!((counts.candle_launches, counts.events), (0, 0));
    counts
}

#[track_caller]
fn assert_within(budgets: [(&str, u64, u64); 4]) {
    let excesses: Vec<_> = budgets
        .iter()
        .filter(|(_, used, most)| used > most)
        .map(|(what, used, most)| format!("{used} {what}, and the budget is {most}"))
        .collect();
    assert!(excesses.is_empty(), "{}", excesses.join("; "));
}

#[track_caller]
fn assert_within_meshgraphnets_budget(counts: Counts, bytes: u64) {
    assert_within([
        ("launches", counts.launches, 1245),
        ("bytes allocated", counts.allocated, bytes),
        ("uploads", counts.uploads, 10),
        ("downloads", counts.downloads, 2),
    ]);
}

#[test]
#[ignore = "needs the emulator"]
fn meshgraphnet_keeps_its_budget() {
    let prepare = |mesh: &Mesh| Job::MeshGraphNet.prepare(Size::Small, DType::F32, mesh);
    assert_within_meshgraphnets_budget(steady("meshgraphnet", prepare), 64 * MB);
}

#[test]
#[ignore = "needs the emulator"]
fn meshgraphnet_keeps_its_budget_in_bf16() {
    let prepare = |mesh: &Mesh| Job::MeshGraphNet.prepare(Size::Small, DType::BF16, mesh);
    assert_within_meshgraphnets_budget(steady("meshgraphnet in bf16", prepare), 32 * MB);
}

/// It joins the features of each edge. PyTorch allocates 77.3 MB for the same program, and our
/// clipping and optimizer, which change nothing in place, 2.5 MB more.
#[test]
#[ignore = "needs the emulator"]
fn a_users_meshgraphnet_keeps_its_budget() {
    assert_within_meshgraphnets_budget(
        steady("a user's meshgraphnet", users_meshgraphnet),
        80 * MB,
    );
}

#[test]
#[ignore = "needs the emulator"]
fn neighbors_keeps_its_budget() {
    let counts = steady("neighbors", |mesh| Job::Neighbors.prepare(Size::Small, DType::F32, mesh));
    assert_within([
        ("launches", counts.launches, 100),
        ("bytes allocated", counts.allocated, 20 * MB),
        ("uploads", counts.uploads, 10),
        ("bytes downloaded", counts.downloaded, 1000),
    ]);
}

#[test]
#[ignore = "needs the emulator"]
fn grids_and_sequences_keep_their_budgets() {
    let budgets = [
        (Job::UNet, 270, 6_600_000),
        (Job::Transolver, 205, 21 * MB),
        (Job::Attention, 20, 5_200_000),
    ];
    for (job, launches, bytes) in budgets {
        let counts = steady(&format!("{job:?}"), |mesh| job.prepare(Size::Small, DType::F32, mesh));
        assert_within([
            ("launches", counts.launches, launches),
            ("bytes allocated", counts.allocated, bytes),
            ("uploads", counts.uploads, 10),
            ("downloads", counts.downloads, 2),
        ]);
        assert_eq!(counts.plans, 0);
    }
}

/// The second loss also shows that the gradients agree.
#[test]
fn a_users_meshgraphnet_has_the_losses_of_ours_on_the_cpu() {
    let losses = |device, prepare: fn(&Mesh) -> Result<Step>| {
        let run = launcher(1).device(device).run(|world| {
            let mut step = prepare(&world.mesh())?;
            Ok([values(&step()?.full_tensor()?), values(&step()?.full_tensor()?)].concat())
        });
        run.unwrap().swap_remove(0)
    };
    let ours = |mesh: &Mesh| Job::MeshGraphNet.prepare(Size::Small, DType::F32, mesh);
    let expected = losses(DeviceKind::Cpu, ours);
    assert_close(&losses(DeviceKind::Cuda, users_meshgraphnet), &expected, 1e-3);
}

/// The small job's model as the paper gives it, from public layers and with no thought for speed.
/// Its weights have the names of ours, and so their values.
fn users_meshgraphnet(mesh: &Mesh) -> Result<Step> {
    const WIDTH: usize = 32;
    let (graph, [nodes, edges]) = jobs::square(16, DType::F32, mesh)?;
    let weights = Weights::seeded(0, mesh);
    let mlp = |inputs, outputs, name: &str| {
        let weights = weights.pp(name);
        let first = Linear::new(inputs, WIDTH, &weights.pp(0))?;
        let second = Linear::new(WIDTH, WIDTH, &weights.pp(2))?;
        let third = Linear::new(WIDTH, outputs, &weights.pp(4))?;
        let norm =
            (outputs > 1).then(|| LayerNorm::new(WIDTH, 1e-5, &weights.pp(5))).transpose()?;
        Result::<_>::Ok(move |x: &ShardTensor| {
            let y = third.forward(&second.forward(&first.forward(x)?.relu()?)?.relu()?)?;
            norm.as_ref().map_or(Ok(y.clone()), |norm| norm.forward(&y))
        })
    };
    let (encode_nodes, encode_edges) = (mlp(3, WIDTH, "node_enc")?, mlp(4, WIDTH, "edge_enc")?);
    let mut blocks = Vec::new();
    for layer in 0..15 {
        let on_edges = mlp(3 * WIDTH, WIDTH, &format!("edge.{layer}"))?;
        blocks.push((on_edges, mlp(2 * WIDTH, WIDTH, &format!("node.{layer}"))?));
    }
    let decode = mlp(WIDTH, 1, "dec")?;
    Ok(jobs::training(&weights, move || {
        let (mut x, mut e) = (encode_nodes(&nodes)?, encode_edges(&edges)?);
        for (on_edges, on_nodes) in &blocks {
            let (sources, destinations) =
                (graph.gather_sources(&x)?, graph.gather_destinations(&x)?);
            e = (&e + on_edges(&ShardTensor::cat(&[&e, &sources, &destinations], 1)?)?)?;
            let incoming = graph.aggregate(&e, Aggregation::Sum)?;
            x = (&x + on_nodes(&ShardTensor::cat(&[&x, &incoming], 1)?)?)?;
        }
        decode(&x)
    }))
}

#[test]
#[cfg(feature = "nccl")]
#[ignore = "needs the emulator, with 4 GPUs"]
fn a_step_on_several_gpus_keeps_its_data_there_and_seldom_waits() {
    let ours: fn(&Mesh) -> _ = |mesh| Job::MeshGraphNet.prepare(Size::Small, DType::F32, mesh);
    for (ranks, prepare) in [(2, ours), (4, ours), (2, users_meshgraphnet)] {
        for counts in steady_on(ranks, prepare) {
            println!("meshgraphnet on {ranks} GPUs: {counts:?}");
            // The gradient norm and the loss come down. One row of features has 128 bytes.
            assert_within([
                ("waits", counts.waits, 4),
                ("downloads", counts.downloads, 2),
                ("bytes downloaded", counts.downloaded, 16),
                ("bytes uploaded", counts.uploaded, 16),
            ]);
            assert!(counts.transfers >= 2 * 15 && counts.overlapped >= 15, "{counts:?}");
        }
    }
}
