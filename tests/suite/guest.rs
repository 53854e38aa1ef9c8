//! A program that hosts jobs keeps its process: its life, its signals, its malloc and its MPI.

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use shardtensor::Placement::Shard;
use shardtensor::{Error, Launcher, Result, ShardTensor, World};

use crate::common::{assert_fails, job, mpi};

/// Runs `host` in processes of its own: under each MPI, and if `plainly`, also without. Gives what
/// each job printed.
fn as_host(plainly: bool, host: impl FnOnce() -> Result<()>) -> Vec<String> {
    const IS_HOST: &str = "SHARDTENSOR_TEST_HOST";
    if std::env::var_os(IS_HOST).is_some() {
        host().unwrap();
        return Vec::new();
    }
    let (test, mut commands) = (std::thread::current().name().unwrap().to_owned(), job::commands());
    commands.truncate(commands.len() - usize::from(!plainly));
    std::thread::scope(|scope| {
        let run = |command: &mut std::process::Command| {
            let output =
                command.args([&test, "--exact", "--nocapture"]).env(IS_HOST, "1").output().unwrap();
            let [stdout, stderr] =
                [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
            assert!(
                output.status.success() && stdout.contains("1 passed"),
                "{command:?}\n{stdout}\n{stderr}"
            );
            stderr.into_owned()
        };
        let running =
            Vec::from_iter(commands.iter_mut().map(|command| scope.spawn(move || run(command))));
        running.into_iter().map(|job| job.join().unwrap()).collect()
    })
}

fn total(world: &World) -> Result<f32> {
    ShardTensor::arange(0f32, 5., &world.mesh(), &[Shard(0)])?.sum_all()?.to_scalar()
}

/// The handler of each signal, and whether it takes a `siginfo_t`.
fn handlers() -> Vec<(usize, c_int)> {
    // SAFETY: a zeroed action is valid, and with no new one the call only reads.
    let read = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        (action.sa_sigaction, action.sa_flags & libc::SA_SIGINFO)
    };
    (1..32).map(read).collect()
}

/// Whether malloc maps a large block by itself, as it does until it is tuned.
fn malloc_is_untouched() -> bool {
    // SAFETY: the block is only freed.
    unsafe {
        let (before, block) =
            (libc::mallinfo2().hblks, std::hint::black_box(libc::malloc(40 << 20)));
        let is_mapped = libc::mallinfo2().hblks > before;
        libc::free(block);
        is_mapped
    }
}

fn has_monitor() -> bool {
    let mut threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.any(|thread| {
        std::fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"monitor\n")
    })
}

#[test]
fn a_host_outlives_a_failed_job_with_its_signals_and_malloc_untouched() {
    extern "C" fn ignore(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {}
    // Longer than a failed job waits before it exits.
    const STUCK: Duration = Duration::from_secs(7);

    let logs = as_host(true, || {
        // SAFETY: takes no pointer. A shell's background jobs ignore Ctrl-C.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        for signal in [libc::SIGTERM, libc::SIGABRT] {
            // SAFETY: the handler does nothing.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                (action.sa_sigaction, action.sa_flags) =
                    (ignore as *const () as usize, libc::SA_SIGINFO);
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
        let (before, launcher, start) =
            (handlers(), Launcher::new().ranks(3).embedded(), Instant::now());
        let failed = launcher.run(|world| match world.rank() {
            0 => total(world).map(drop),
            1 => Err(Error::other("out of paper")),
            _ => {
                std::thread::sleep(STUCK);
                Ok(())
            }
        });
        assert_fails(failed, &["rank 1: out of paper"]);
        assert!(start.elapsed() >= STUCK);
        let second = launcher.run(|world| {
            assert_eq!(handlers(), before);
            #[cfg(feature = "metis")]
            {
                world.comm().barrier()?;
                let nodes = ShardTensor::arange(0i64, 30, &world.mesh(), &[Shard(0)])?;
                shardtensor::partition::metis(&nodes, &nodes.roll(1, 0)?, 30)?;
            }
            total(world)
        });
        assert_eq!(second?[0], 10.);
        assert_eq!(
            (handlers(), malloc_is_untouched(), has_monitor()),
            (before.clone(), true, false)
        );

        // The defaults do all three.
        let during = Launcher::new().ranks(3).run(|_| Ok(handlers()))?;
        assert_eq!(
            (during[0] == before, malloc_is_untouched(), has_monitor()),
            (false, false, true)
        );
        Ok(())
    });
    for log in logs {
        assert!(log.contains("warning: rank 1: out of paper; the job may not exit"), "{log}");
    }
}

#[test]
fn a_job_adopts_the_mpi_of_its_host_and_leaves_it_running() {
    as_host(false, || {
        let is_open_mpi = std::env::var_os("OMPI_COMM_WORLD_SIZE").is_some();
        let name = if is_open_mpi { "libmpi.so.40" } else { "libmpich.so.12" };
        // SAFETY: the signatures and the constants are those of the two libraries' `mpi.h`.
        unsafe {
            let library =
                Box::leak(Box::new(Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL).unwrap()));
            let call = |name: &str, [a, b, c, d]: [usize; 4]| {
                let function =
                    library.get::<unsafe extern "C" fn(usize, usize, usize, usize) -> c_int>(name);
                assert_eq!(function.unwrap()(a, b, c, d), 0, "{name}");
            };
            let all =
                library.get::<usize>("ompi_mpi_comm_world").map_or(0x4400_0000, |symbol| *symbol);
            let mut level: c_int = 0;
            call("MPI_Init_thread", [0, 0, 2, (&raw mut level).expose_provenance()]);

            let launcher = Launcher::new().mpi().embedded();
            let mut job = launcher.start()?;
            for _ in 0..20 {
                assert_eq!(
                    job.run(|world| Ok((Some(world.size()), total(world)?)))?,
                    [(mpi::size(), 10.)]
                );
                call("MPI_Barrier", [all, 0, 0, 0]);
            }
            assert_fails(
                launcher.run::<()>(|_| Err(Error::other("out of paper"))),
                &["out of paper"],
            );
            call("MPI_Barrier", [all, 0, 0, 0]);
            call("MPI_Finalize", [0; 4]);
            assert_fails(job.run(total), &["has called MPI_Finalize"]);
            assert_fails(launcher.run(total), &["has called MPI_Finalize"]);
        }
        Ok(())
    });
}

#[test]
fn a_process_may_exit_between_the_runs_of_a_job() {
    as_host(false, || {
        let mut job = Launcher::new().embedded().start()?;
        let _windows = job.run(|world| world.comm().publish(0, &[]))?;
        if job.run(|world| Ok(world.rank()))? == [1] {
            std::mem::forget(job);
        } else {
            assert_fails(job.run(total), &["another process has exited"]);
        }
        Ok(())
    });
}

#[test]
fn a_run_that_another_process_never_begins_times_out() {
    const IS_HOST: &str = "SHARDTENSOR_TEST_LATE";
    if std::env::var_os(IS_HOST).is_some() {
        let timeout = Duration::from_secs(5);
        let mut job = Launcher::new().embedded().timeout(timeout).start().unwrap();
        if job.run(|world| Ok(world.rank())).unwrap() == [1] {
            job::stall().unwrap();
        }
        println!("{:?}\n{:?}", job.run(total), Launcher::new().run(total));
        std::process::exit(1);
    }
    for mpi in mpi::installed().iter().take(1) {
        let mut command = mpi.command(2, std::env::current_exe().unwrap());
        let output =
            command.args(["a_run_that_another", "--nocapture"]).env(IS_HOST, "1").output().unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(
            stdout.contains("timed out after 5 s") && stdout.contains("in an earlier job"),
            "{output:?}"
        );
    }
}
