//! Ranks fail together: with an error that names the cause, and never with a hang.

use std::time::Duration;

use shardtensor::Placement::{Partial, Replicate, Shard};
use shardtensor::ReduceOp::{Max, Sum};
use shardtensor::candle::DType;
use shardtensor::{Error, Launcher, Result, ShardTensor, World};

use crate::common::{assert_fails, counting, launcher, on_ranks};

/// Asserts that a job fails with these words, and that no rank gets through `program` and a barrier.
#[track_caller]
fn assert_job_fails<T>(parts: &[&str], program: impl Fn(&World) -> Result<T> + Sync) {
    let survivors = std::sync::atomic::AtomicUsize::new(0);
    let result = launcher(3).run(|world| {
        program(world)?;
        world.comm().barrier()?;
        Ok(survivors.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
    });
    assert_fails(result, parts);
    assert_eq!(survivors.into_inner(), 0);
}

#[test]
fn an_error_or_panic_on_one_rank_reaches_all() {
    assert_job_fails(&["rank 1: no ink"], |world| {
        if world.rank() == 1 { Err(Error::other("no ink")) } else { Ok(()) }
    });
    assert_job_fails(&["rank 1: panicked: no ink"], |world| {
        assert!(world.rank() != 1, "no ink");
        world.comm().recv(1, 0)
    });
}

#[test]
fn collectives_that_differ_are_caught() {
    let first = |world: &World| world.rank() == 0;
    let x = || counting(0, &[4]);
    assert_job_fails(&["by sum", "by max"], |world| {
        world.comm().all_reduce(&x(), if first(world) { Sum } else { Max })
    });
    assert_job_fails(&["F32", "I32"], |world| {
        world
            .comm()
            .all_reduce(&x().to_dtype(if first(world) { DType::F32 } else { DType::I32 })?, Sum)
    });
    assert_job_fails(&["[4]", "[5]"], |world| {
        world.comm().all_reduce(&counting(0, &[4 + world.rank().min(1)]), Sum)
    });
    assert_job_fails(&["root is 0 on rank 0"], |world| {
        world.comm().broadcast(Some(&x()), world.rank())
    });
    assert_job_fails(&["all_reduce", "barrier"], |world| {
        if first(world) { Ok(x()) } else { world.comm().all_reduce(&x(), Sum) }
    });
}

#[test]
fn ending_the_job_is_a_collective() {
    let early =
        launcher(3).run(|world| if world.rank() == 1 { Ok(()) } else { world.comm().barrier() });
    assert_fails(early, &["rank 0 is at barrier", "rank 1 is at the end of the job"]);
    let unread = launcher(3).run(|world| {
        if world.rank() == 0 { world.comm().send(&counting(0, &[1]), 1, 5) } else { Ok(()) }
    });
    if crate::common::mpi::size().is_none() || unread.is_err() {
        assert_fails(unread, &["rank 1 never received", "tag 5"]);
    }
}

#[test]
fn ranks_that_wait_for_each_other_are_told_so() {
    assert_job_fails(&["rank 0 waits for rank 1 in recv with tag 3"], |world| {
        world.comm().recv((world.rank() + 1) % world.size(), 3)
    });
    let result = launcher(3)
        .run(|world| if world.rank() == 0 { world.comm().recv(1, 0).map(drop) } else { Ok(()) });
    assert_fails(result, &["rank 1 waits for rank 0 in the end of the job"]);
}

#[test]
fn a_slow_rank_is_no_deadlock_but_is_named_at_the_timeout() {
    let slow = |seconds: f64| {
        move |world: &World| {
            if world.rank() == world.size() - 1 {
                std::thread::sleep(Duration::from_secs_f64(seconds));
            }
            world.comm().barrier()
        }
    };
    on_ranks(&[3], slow(0.5));
    let last = crate::common::mpi::size().unwrap_or(3) - 1;
    let result = launcher(3).timeout(Duration::from_secs(1)).run(slow(2.5));
    assert_fails(result, &["timed out after 1 s in barrier", &format!("waiting for rank {last}")]);
}

#[test]
fn two_sums_in_swapped_order_are_caught() {
    assert_job_fails(&["different tensors"], |world| {
        let term =
            |start| ShardTensor::from_local(counting(start, &[2]), &world.mesh(), &[Partial(Sum)]);
        let mut terms = [term(0)?, term(10)?];
        terms.rotate_left(world.rank().min(1));
        terms.iter().try_for_each(|term| term.full_tensor().map(drop))
    });
}

#[test]
fn replicas_that_differ_are_caught() {
    for placement in [Shard(0), Replicate] {
        assert_job_fails(&["full_tensor", "replicated data that differs"], |world| {
            ShardTensor::from_full(&counting(world.rank(), &[6]), &world.mesh(), &[placement])?
                .full_tensor()
        });
    }
    assert_job_fails(&["ranks 0 and 1 are replicas"], |world| {
        ShardTensor::from_local(counting(world.rank(), &[6]), &world.mesh(), &[Replicate])
    });
}

#[test]
fn bad_data_poisons_the_world_even_if_the_error_is_ignored() {
    assert_job_fails(&["rank 1: all_to_all: got 0 parts"], |world| {
        let parts = vec![counting(0, &[1]); if world.rank() == 1 { 0 } else { world.size() }];
        assert!(world.comm().all_to_all(&parts).is_err());
        Ok(())
    });
}

#[test]
fn checks_can_be_turned_off() {
    let headers = |checks| {
        let run = launcher(2).checks(checks).run(|world| {
            let before = world.traffic();
            let total = world.comm().all_reduce(&counting(1, &[]), Sum)?;
            assert_eq!(total.to_scalar::<f64>()?, world.size() as f64);
            Ok((world.traffic() - before).calls_of(shardtensor::comm::Kind::Header))
        });
        run.unwrap()[0]
    };
    assert_eq!([headers(true), headers(false)], [1, 0]);
}

#[test]
fn only_the_ranks_thread_communicates_and_only_during_the_job() {
    let kept = launcher(2).run(|world| {
        let foreign =
            std::thread::scope(|scope| scope.spawn(|| world.comm().barrier()).join().unwrap());
        assert_fails(foreign, &["only the thread that runs the rank"]);
        ShardTensor::from_full(&counting(0, &[4]), &world.mesh(), &[Shard(0)])
    });
    assert_fails(kept.unwrap()[0].full_tensor(), &["job has ended"]);
}

#[test]
fn bad_settings_are_refused() {
    assert_fails(Launcher::new().threads().ranks(0).run(|_| Ok(())), &["ranks must be from 1"]);
    assert_fails(Launcher::new().timeout(Duration::ZERO).run(|_| Ok(())), &["timeout"]);
}
