//! The CUDA path. These tests need a GPU, or the emulator of `kernels/host`.

mod budgets;
mod counts;
mod grids;
mod kernels;
mod rows;
mod search;
#[cfg(feature = "nccl")]
mod streams;
#[cfg(all(feature = "formats", feature = "metis"))]
mod training;
mod users;

use rand::prelude::*;
use shardtensor::Placement::Shard;
use shardtensor::candle::{DType, Device, DeviceLocation, Tensor, Var};
use shardtensor::{DeviceKind, Result, ShardTensor, Split, World, local_map};

use crate::common::{assert_fails, counting, launcher, values};

/// Asserts that a program gives the same bits on both devices.
#[track_caller]
fn assert_twins(ranks: usize, case: &str, program: impl Fn(&World) -> Result<Vec<Tensor>> + Sync) {
    let bits = |tensor: &Tensor| values(tensor).into_iter().map(f64::to_bits).collect::<Vec<_>>();
    let [cpu, cuda] = [DeviceKind::Cpu, DeviceKind::Cuda].map(|device| {
        let outputs = launcher(ranks).device(device).run(|world| {
            let outputs = program(world)?;
            assert!(outputs.iter().all(|output| output.device().same_device(world.device())));
            Ok(outputs.iter().map(bits).collect::<Vec<_>>())
        });
        outputs.unwrap_or_else(|error| panic!("{case}, on {device}: {error}"))
    });
    assert!(cpu == cuda, "{case}: the devices differ");
}

/// Random values below `scale`, half of them on a coarse grid, which makes ties.
fn random(
    world: &World,
    seed: u64,
    dims: &[usize],
    scale: f64,
    dtype: DType,
) -> Result<ShardTensor> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut value = |at: usize| match rng.random::<f64>() {
        x if (at / dims[1]).is_multiple_of(2) => scale * x,
        x => scale * (x * 4.).floor() / 4.,
    };
    let whole = (0..dims.iter().product()).map(&mut value).collect();
    let whole = Tensor::from_vec(whole, dims, &Device::Cpu)?.to_dtype(dtype)?;
    ShardTensor::from_full(&whole, &world.mesh(), &[Shard(0)])
}

#[test]
fn candles_kernels_get_no_share_that_they_cannot_count() {
    let job = launcher(1).device(DeviceKind::Cuda).run(|world| {
        let one = Tensor::new(&[[1u8]], world.device())?;
        let view = one.broadcast_as((1 << 16, 1 << 16))?;
        let huge = ShardTensor::from_local(view, &world.mesh(), &[Shard(0)])?;
        local_map(&[&huge], &[], &[Shard(0)], |x, _| x[0].sqr()).map(drop)
    });
    assert_fails(job, &["local_map", "under 2^32 elements", "[65536, 65536]"]);
}

#[test]
fn a_scattered_split_serves_a_later_job_on_another_device() -> Result<()> {
    let job = |device| launcher(2).threads().ranks(2).device(device);
    let (cpu, cuda) = (DeviceKind::Cpu, DeviceKind::Cuda);
    for (first, second) in [(cpu, cuda), (cuda, cpu), (cuda, cuda)] {
        let reversed = |world: &World, split: &Split| {
            let x = ShardTensor::from_full(&counting(0, &[4, 1]), &world.mesh(), split.clone())?;
            let ids = ShardTensor::arange_step(3i64, -1, -1, &world.mesh(), &[Shard(0)])?;
            assert_eq!(values(&x.index_select(&ids, 0)?.full_tensor()?), [3., 2., 1., 0.]);
            Ok(())
        };
        let splits = job(first).run(|world| {
            let split =
                Split::scattered(world.comm(), [vec![3, 0], vec![1, 2]][world.rank()].clone())?;
            reversed(world, &split).map(|()| split)
        })?;
        job(second).run(|world| reversed(world, &splits[world.rank()]))?;
    }
    Ok(())
}

#[test]
fn a_tensor_of_another_stream_is_whole_when_it_is_copied() -> Result<()> {
    launcher(2).device(DeviceKind::Cuda).run(|world| {
        let DeviceLocation::Cuda { gpu_id } = world.device().location() else { panic!("a GPU") };
        let whole = counting(0, &[5, 3]);
        let elsewhere =
            Var::from_tensor(&whole.to_device(&Device::new_cuda_with_stream(gpu_id)?)?)?;
        let x = ShardTensor::from_local(elsewhere.into_inner(), &world.mesh(), &[Shard(0)])?;
        assert_eq!(values(&x.to_local()?), values(&whole));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn ranks_get_the_gpus_in_turn_and_nccl_if_they_share_none() -> Result<()> {
    let gpus = (0..).take_while(|&gpu| Device::new_cuda_with_stream(gpu).is_ok()).count();
    for ranks in [2, 3] {
        launcher(ranks).threads().ranks(ranks).device(DeviceKind::Cuda).run(|world| {
            assert_eq!(
                world.device().location(),
                DeviceLocation::Cuda { gpu_id: world.rank() % gpus }
            );
            assert_eq!(world.transport() == "nccl", ranks <= gpus && cfg!(feature = "nccl"));
            Ok(())
        })?;
    }
    Ok(())
}
