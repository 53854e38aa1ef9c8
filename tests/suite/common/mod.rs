//! What the tests share.

pub mod allocations;
pub mod job;
pub mod mpi;
pub mod random;

use std::fmt::Debug;
use std::time::Duration;

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::dispatch::{self, OpInfo};
use shardtensor::{DeviceKind, Launcher, Result, World};

/// A launcher for so many thread ranks, or for all processes when the suite runs under `mpirun`.
pub fn launcher(ranks: usize) -> Launcher {
    Launcher::new().ranks(mpi::size().unwrap_or(ranks)).timeout(Duration::from_secs(120))
}

/// A launcher for exactly so many ranks: the processes of `mpirun` if it started as many, or threads.
pub fn exactly(ranks: usize) -> Launcher {
    let launcher = launcher(ranks).ranks(ranks);
    if mpi::size() == Some(ranks) { launcher } else { launcher.threads() }
}

/// Runs a job that must succeed on each number of ranks. Under `mpirun` it runs once, on all, and
/// `SHARDTENSOR_TEST_RANKS` replaces the numbers.
#[track_caller]
pub fn on_ranks(counts: &[usize], program: impl Fn(&World) -> Result<()> + Sync) {
    let forced = std::env::var("SHARDTENSOR_TEST_RANKS").ok().map(|ranks| [ranks.parse().unwrap()]);
    let counts = forced.as_ref().map_or(counts, |forced| forced);
    for &ranks in &counts[..if mpi::size().is_some() { 1 } else { counts.len() }] {
        if let Err(error) = launcher(ranks).run(&program) {
            panic!("on {ranks} ranks: {error}");
        }
    }
}

/// Runs a job on [`exactly`] so many ranks.
#[track_caller]
pub fn on_exactly(ranks: usize, program: impl Fn(&World) -> Result<()> + Sync) {
    exactly(ranks).run(program).unwrap();
}

/// Runs a job on so many threads, even under `mpirun`.
#[track_caller]
pub fn on_threads(ranks: usize, program: impl Fn(&World) -> Result<()> + Sync) {
    launcher(ranks).threads().ranks(ranks).run(program).unwrap();
}

/// [`on_threads`] for a job that is about host memory, whatever `SHARDTENSOR_DEVICE` says.
#[track_caller]
pub fn on_host(ranks: usize, program: impl Fn(&World) -> Result<()> + Sync) {
    launcher(ranks).threads().ranks(ranks).device(DeviceKind::Cpu).run(program).unwrap();
}

pub fn built_in_ops() -> impl Iterator<Item = OpInfo> {
    dispatch::ops().unwrap().into_iter().filter(|op| op.type_name.starts_with("shardtensor::"))
}

/// Asserts an error whose message has all these parts.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.expect_err("this should fail").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not all in: {message}");
}

/// The elements of a tensor, flat and as f64.
pub fn values(tensor: &Tensor) -> Vec<f64> {
    if tensor.elem_count() == 0 {
        return Vec::new();
    }
    let mut on_host = tensor.to_device(&Device::Cpu).unwrap();
    if on_host.dtype() == DType::F8E4M3 {
        // candle never returns from converting it straight to f64.
        on_host = on_host.to_dtype(DType::F32).unwrap();
    }
    on_host.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

/// Asserts equal shapes, dtypes and values.
#[track_caller]
pub fn assert_same(got: &Tensor, expected: &Tensor) {
    assert_eq!((got.dims(), got.dtype()), (expected.dims(), expected.dtype()));
    assert_eq!(values(got), values(expected));
}

/// An f64 tensor that counts up from `start`.
pub fn counting(start: usize, dims: &[usize]) -> Tensor {
    let len: usize = dims.iter().product();
    Tensor::from_vec((start..start + len).map(|value| value as f64).collect(), dims, &Device::Cpu)
        .unwrap()
}

/// A file of the shared test data.
pub fn shared(name: &str) -> std::path::PathBuf {
    let root = std::env::var_os("SHARDTENSOR_TEST_DATA").expect("SHARDTENSOR_TEST_DATA is not set");
    std::path::Path::new(&root).join(name)
}

/// Asserts that the difference is at most `tolerance` times the expected values, in the L2 norm.
#[track_caller]
pub fn assert_close(got: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(got.len(), expected.len());
    let difference = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    let size = expected.iter().map(|value| value * value).sum::<f64>().sqrt();
    let head = |values: &[f64]| values[..values.len().min(12)].to_vec();
    assert!(
        difference <= tolerance * size,
        "off by {:e}: {:?} {:?}",
        difference / size,
        head(got),
        head(expected)
    );
}

/// The payload that all ranks together send during `f`.
pub fn bytes_moved<T>(world: &World, f: impl FnOnce() -> Result<T>) -> Result<usize> {
    let before = world.traffic();
    f()?;
    let mine = Tensor::new((world.traffic() - before).bytes() as i64, world.device())?;
    Ok(world.comm().all_reduce(&mine, shardtensor::ReduceOp::Sum)?.to_scalar::<i64>()? as usize)
}

/// Runs `test` on so many cases, the same every time, and shrinks one that panics.
#[track_caller]
pub fn for_all<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::default()));
    let passes = |case| {
        test(case);
        Ok(())
    };
    runner.run(&strategy, passes).unwrap_or_else(|error| panic!("{error}"));
}
