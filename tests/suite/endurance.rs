//! Long jobs, and many ranks.

use std::process::Command;

use shardtensor::Placement::Shard;
use shardtensor::graph::Graph;
use shardtensor::nn::{AdamW, Dropout, MeshGraphNet, Module, Optimizer, Weights, loss};
use shardtensor::{Result, ShardTensor, World};

use crate::common::allocations::held;
use crate::common::job::{Job, be_the_job, commands};
use crate::common::{assert_close, launcher};

/// A graph network on the neighbors of random points. Each call takes a step, and gives its loss.
fn training(world: &World, nodes: usize) -> Result<impl FnMut() -> Result<f64>> {
    let mesh = world.mesh();
    let points = ShardTensor::rand(0f64, 1., (nodes, 2), &mesh, &[Shard(0)])?;
    let graph =
        Graph::from_knn(&points.knn(&points, 3)?, shardtensor::partition::bisect(&points)?)?;
    let edges = (graph.gather_sources(&points)? - graph.gather_destinations(&points)?)?;
    let weights = Weights::seeded(0, &mesh).to_dtype(points.dtype());
    let model = MeshGraphNet::new(2, 2, 2, 4, 1, &weights)?.recompute(true);
    let (dropout, mut optimizer) =
        (Dropout::new(0.1, &weights), AdamW::new(weights.params(), 1e-3));
    Ok(move || {
        let loss = loss::mse(&model.forward(&graph, &dropout.forward(&points)?, &edges)?, &points)?;
        optimizer.backward_step(&loss)?;
        loss.to_scalar()
    })
}

fn resident_kib() -> Result<usize> {
    let pages = std::fs::read_to_string("/proc/self/statm")?;
    Ok(4 * pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap())
}

#[test]
#[ignore = "takes a minute"]
fn memory_does_not_grow_over_2000_steps() {
    be_the_job(|world, _| {
        let mut step = training(world, 60)?;
        let mut after = |steps| {
            (0..steps).try_for_each(|_| step().map(drop))?;
            world.comm().barrier()?;
            let memory = (held(), resident_kib()?);
            world.comm().barrier().map(|()| memory)
        };
        let (early, late) = (after(100)?, after(2000)?);
        println!("(bytes held, KiB resident): {early:?}, then {late:?}");
        // The first would show 8 bytes a step. The second also sees MPI's own memory.
        assert!(late.0 < early.0 + 16_000 && late.1 < early.1 + 1024);
        Ok(())
    });
    // MPICH spins while it waits, which takes too long with more ranks than cores.
    for command in
        commands().into_iter().filter(|command| !format!("{command:?}").contains("-launcher"))
    {
        let ending = Job::start(command).end();
        assert!(ending.status.success(), "{}", ending.log);
        println!("{}", ending.log);
    }
}

#[test]
fn a_graph_network_on_64_ranks_has_the_losses_of_one() {
    let losses = |ranks| {
        let job = launcher(ranks).run(|world| {
            let mut step = training(world, 500)?;
            [step(), step(), step()].into_iter().collect::<Result<Vec<_>>>()
        });
        job.unwrap().swap_remove(0)
    };
    assert_close(&losses(64), &losses(1), 1e-12);
}

#[test]
#[ignore = "takes a minute"]
fn the_search_and_graph_tests_pass_on_64_ranks() {
    let mut suite = Command::new(std::env::current_exe().unwrap());
    let output =
        suite.args(["search::", "graphs::"]).env("SHARDTENSOR_TEST_RANKS", "64").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    let ran = ["knn_equals_brute_force ... ok", "the_same_graph_on_any_splits ... ok"];
    assert!(output.status.success() && ran.iter().all(|line| report.contains(line)), "{report}");
}
