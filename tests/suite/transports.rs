//! Runs the suite under MPI.

use shardtensor::candle::{DType, Tensor};
use shardtensor::{Launcher, ReduceOp, Result, World};

use crate::common::{assert_fails, mpi, on_ranks};

/// The modules whose tests hold on any number of ranks.
const PORTABLE: &[&str] = &[
    "collectives::",
    "datasets::replicas::any",
    "faults::",
    "higher_order::",
    "jobs::",
    "laplacian::",
    "ops::sorting",
    "redistribution::",
    "search::properties",
    "search::bisection",
    "geometry::distance::it_is",
    "geometry::sampling::farthest",
    "grids::convolutions::any",
    "grids::fourier::transforms",
    "grids::pytorch",
];

#[test]
fn the_suite_passes_under_mpi() {
    mpi::installed().iter().for_each(|mpi| mpi.run_tests(3, PORTABLE));
}

#[test]
fn sub_meshes_work_under_mpi() {
    mpi::installed().iter().for_each(|mpi| mpi.run_tests(4, &["redistribution::between_random"]));
}

#[test]
fn training_and_graphs_work_under_mpi() {
    for mpi in mpi::installed() {
        mpi.run_tests(3, &["training::", "graphs::", "--skip", "training::a_chain"]);
        // These need just so many ranks, and would otherwise take threads.
        mpi.run_tests(4, &["training::training_gives", "training::gradients_pass"]);
        mpi.run_tests(2, &["graphs::building::bad_graphs"]);
    }
}

#[test]
fn windows_and_pipelines_work_under_mpi() {
    let mpich5 = ["libmpi_abi.so.1", "libmpi.so.12"].into_iter().filter_map(mpi::mpich5);
    mpi::installed().iter().for_each(|mpi| mpi.run_tests(4, &["windows::", "pipelines::"]));
    mpich5.for_each(|mpi| mpi.run_tests(2, &["windows::", "pipelines::"]));
}

#[test]
fn the_suite_passes_under_mpich_5_and_its_standard_abi() {
    for mpi in ["libmpi_abi.so.1", "libmpi.so.12"].into_iter().filter_map(mpi::mpich5) {
        mpi.run_tests(2, PORTABLE);
    }
}

#[test]
#[ignore = "needs 10 GiB of memory"]
fn messages_over_2_gib_arrive() {
    if mpi::size().is_none() {
        return mpi::installed()
            .iter()
            .for_each(|mpi| mpi.run_tests(2, &["--ignored", "messages_over_2_gib"]));
    }
    const LEN: usize = (1 << 28) + 1000;
    on_ranks(&[2], |world| {
        let (comm, sender) = (world.comm(), world.rank() == 0);
        let check = |got: &Tensor| -> Result<()> {
            assert_eq!(got.dims(), [LEN]);
            for at in [0, (1 << 27) - 1, 1 << 27, (1 << 28) - 1, 1 << 28, LEN - 1] {
                assert_eq!(got.get(at)?.to_scalar::<i64>()?, at as i64);
            }
            Ok(())
        };
        let nothing = Tensor::zeros(0, DType::I64, world.device())?;
        let mine = if sender {
            Tensor::from_iter(0..LEN as i64, world.device())?
        } else {
            nothing.clone()
        };
        if sender {
            comm.send(&mine, 1, 0)?
        } else {
            check(&comm.recv(0, 0)?)?
        }
        check(&comm.broadcast(Some(&mine), 0)?)?;
        check(&comm.all_gather(&mine)?[0])?;
        let window = comm.publish(0, &[(&world.rank().to_string(), &mine)])?;
        if !sender {
            check(&window.get("0", ..)?)?;
        }
        window.close()?;
        let term = if sender { mine } else { Tensor::zeros(LEN, DType::I64, world.device())? };
        check(&comm.all_reduce(&term, ReduceOp::Sum)?)
    });
}

#[test]
fn a_rank_count_that_is_not_the_launchers_is_refused() {
    match mpi::size() {
        None => {
            mpi::installed().iter().for_each(|mpi| mpi.run_tests(2, &["a_rank_count_that_is_not"]))
        }
        Some(_) => {
            assert_fails(Launcher::new().ranks(3).run(|_| Ok(())), &["3 ranks", "2 processes"]);
            let transport = |world: &World| Ok(world.transport());
            assert_eq!(Launcher::new().ranks(3).threads().run(transport).unwrap(), ["threads"; 3]);
            assert_eq!(Launcher::new().run(transport).unwrap(), ["mpi"]);
        }
    }
}

#[test]
fn a_library_that_is_missing_or_of_another_mpi_is_refused() {
    if mpi::size().is_some() {
        return assert_fails(Launcher::new().run(|_| Ok(())), &["SHARDTENSOR_MPI_LIB"]);
    }
    let launchers = mpi::installed();
    let Some(open_mpi) = launchers.first().filter(|_| launchers.len() == 2) else { return };
    for library in ["no-such-library.so", "libmpich.so.12"] {
        let mut command = open_mpi.command(2, std::env::current_exe().unwrap());
        command
            .arg("a_library_that_is_missing")
            .envs([("SHARDTENSOR_MPI_LIB", library), ("UCX_TLS", "self,sm")]);
        let output = command.output().unwrap();
        assert_eq!(
            String::from_utf8_lossy(&output.stdout).matches("1 passed").count(),
            2,
            "{output:?}"
        );
    }
}
