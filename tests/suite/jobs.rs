//! Jobs that last beyond one closure.

use shardtensor::Placement::Shard;
use shardtensor::candle::{DType, Tensor};
use shardtensor::{Error, Result, ShardTensor, World};

use crate::common::{assert_fails, launcher, mpi, values};

fn counting(world: &World) -> Result<ShardTensor> {
    ShardTensor::arange(0f32, 5., &world.mesh(), &[Shard(0)])
}

fn total(_: &World, x: &ShardTensor) -> Result<f32> {
    x.sum_all()?.to_scalar()
}

#[test]
fn tensors_and_their_tape_last_from_run_to_run() -> Result<()> {
    let mut job = launcher(3).start()?;
    let x = job.run(|world| Ok(counting(world)?.requires_grad()))?;
    let losses = job.run_each(&x, |_, x| x.sqr()?.sum_all())?;
    // Another thread takes the job over.
    let gradients = std::thread::scope(|scope| {
        let backward = |_: &World, (x, loss): (&ShardTensor, ShardTensor)| {
            loss.backward()?.get(x).unwrap().full_tensor()
        };
        let (job, items) = (&mut job, x.iter().zip(losses));
        scope.spawn(move || job.run_each(items, backward)).join().unwrap()
    });
    assert_eq!(values(&gradients?[0]), [0., 2., 4., 6., 8.]);
    assert_fails(x[0].full_tensor(), &["only within `Job::run`"]);
    job.finish()?;
    assert_fails(x[0].full_tensor(), &["job has ended"]);
    Ok(())
}

#[test]
fn sends_and_windows_last_too_and_what_is_never_received_is_an_error() -> Result<()> {
    let mut job = launcher(2).start()?;
    let mut windows = job.run(|world| {
        let mine = Tensor::full(world.rank() as f32, 100_000, world.device())?;
        for tag in [1, 2] {
            world.comm().send(&mine, (world.rank() + 1) % world.size(), tag)?;
        }
        world.comm().publish(0, &[(&world.rank().to_string(), &mine)])
    })?;
    job.run_each(&mut windows, |world, window| {
        let before = (world.rank() + world.size() - 1) % world.size();
        assert_eq!(values(&world.comm().recv(before, 1)?), [before as f64; 100_000]);
        assert_eq!(values(&window.get("1", 0..2)?), [1.; 2]);
        window.fence()
    })?;
    assert_fails(job.finish(), &["never received", "tag 2"]);
    Ok(())
}

#[test]
fn a_job_goes_on_after_an_error_that_all_ranks_return() -> Result<()> {
    let mut job = launcher(3).start()?;
    let x = job.run(counting)?;
    let refused = job.run_each(&x, |_, x| x.narrow(0, 4, 2));
    assert!(matches!(refused, Err(Error::Invalid { op: "narrow", .. })), "{refused:?}");
    assert_fails(job.run_each(&x[1..], total), &["one item for each"]);
    assert_fails(job.run_each(std::iter::repeat(&x[0]), total), &["one item for each"]);
    assert!(job.is_running());
    assert_eq!(job.run_each(&x, total)?[0], 10.);
    job.finish()
}

#[test]
fn any_other_error_ends_the_job_on_all_ranks() -> Result<()> {
    let faults: [fn() -> Result<f32>; 3] = [
        || Err(Error::invalid("only_here", "out of paper")),
        || Err(Error::other("out of paper")),
        || panic!("out of paper"),
    ];
    for fault in faults {
        let mut job = launcher(3).start()?;
        let x = job.run(counting)?;
        let program = |world: &World, x| if world.rank() == 1 { fault() } else { total(world, x) };
        assert_fails(job.run_each(&x, program), &["rank 1", "out of paper"]);
        assert!(!job.is_running());
        assert_fails(job.run_each(&x, total), &["start another", "out of paper"]);
    }
    Ok(())
}

#[test]
fn a_tensor_that_a_refused_run_has_sent_never_reaches_the_next() -> Result<()> {
    let mut job = launcher(2).start()?;
    let refused = job.run(|world| {
        world.comm().send(
            &Tensor::new(1f32, world.device())?,
            (world.rank() + 1) % world.size(),
            1,
        )?;
        counting(world)?.narrow(0, 4, 2)
    });
    assert_fails(refused, &["narrow"]);
    assert!(!job.is_running());
    Ok(())
}

#[test]
fn jobs_take_turns() -> Result<()> {
    let mut jobs = [launcher(2).start()?, launcher(2).start()?];
    let x = jobs[0].run(counting)?;
    let y = jobs[1].run(|world| ShardTensor::ones(7, DType::F32, &world.mesh(), &[Shard(0)]))?;
    assert_eq!(launcher(2).run(|world| total(world, &counting(world)?))?[0], 10.);
    assert_eq!((jobs[0].run_each(&x, total)?[0], jobs[1].run_each(&y, total)?[0]), (10., 7.));
    assert_fails(jobs[0].run_each(&y, total), &["only within `Job::run`"]);
    if mpi::size().is_some() {
        let [first, second] = &mut jobs;
        first.run_each([second], |_, second| {
            assert_fails(second.run(|_| Ok(())), &["another job of this process is running"]);
            Ok(())
        })?;
        assert_eq!(jobs[1].run_each(&y, total)?, [7.]);
        let other = usize::from(x[0].mesh().world().rank() == 0);
        assert_fails(jobs[other].run(|_| Ok(())), &["a different job"]);
    }
    Ok(())
}
