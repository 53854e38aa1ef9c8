//! Convolutions, attention and transforms: what they ask of a GPU, and TF32.

use shardtensor::Placement::Shard;
use shardtensor::candle::DType;
use shardtensor::testing::sample;
use shardtensor::{DeviceKind, Result, ShardTensor, World};

use super::counts::Counts;
use crate::common::{assert_close, launcher, values};
use crate::workloads::jobs::{Job, Size};

fn input(world: &World, dims: &[usize], dtype: DType) -> Result<ShardTensor> {
    Ok(ShardTensor::from_full(
        &sample(dims, dims[0] as u64).to_dtype(dtype)?,
        &world.mesh(),
        &[Shard(2)],
    )?
    .requires_grad())
}

/// The second loss also shows that the gradients agree.
#[test]
fn the_unet_and_the_transolver_have_the_losses_of_the_cpu() {
    let cases = [
        (Job::UNet, DType::F32, 3, 1e-3),
        (Job::UNet, DType::BF16, 1, 5e-2),
        (Job::Transolver, DType::F32, 2, 1e-3),
    ];
    for (job, dtype, ranks, tolerance) in cases {
        let losses = |device, ranks| {
            let run = launcher(ranks).device(device).run(|world| {
                let mut step = job.prepare(Size::Small, dtype, &world.mesh())?;
                Ok([values(&step()?.full_tensor()?), values(&step()?.full_tensor()?)].concat())
            });
            run.unwrap().swap_remove(0)
        };
        assert_close(&losses(DeviceKind::Cuda, ranks), &losses(DeviceKind::Cpu, 1), tolerance);
    }
}

#[test]
fn tf32_is_off_unless_it_is_asked_for() {
    let results = |launcher: shardtensor::Launcher| {
        let run = launcher.run(|world| {
            let (x, weight) = (
                input(world, &[1, 64, 32, 32], DType::F32)?,
                input(world, &[64, 64, 3, 3], DType::F32)?,
            );
            let (rows, columns) = (x.reshape((256, 256))?, weight.reshape((256, 144))?);
            Ok([x.conv2d(&weight, 1, 1, 1, 1)?, rows.matmul(&columns)?]
                .map(|y| values(&y.full_tensor().unwrap())))
        });
        run.unwrap().swap_remove(0)
    };
    let on_gpu = || launcher(1).device(DeviceKind::Cuda);
    let [exact, plain, rounded] =
        [launcher(1).device(DeviceKind::Cpu), on_gpu(), on_gpu().tf32(true)].map(results);
    let error =
        |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0., f64::max);
    for op in 0..2 {
        let [plain, rounded] = [&plain, &rounded].map(|found| error(&found[op], &exact[op]));
        assert!(plain < 2e-4 && (1e-3..0.1).contains(&rounded), "{plain} {rounded}");
    }
}

#[test]
#[ignore = "needs the emulator"]
fn attention_is_one_launch_and_three_back_and_plans_are_kept() -> Result<()> {
    launcher(1).device(DeviceKind::Cuda).run(|world| {
        let [q, k, v, g] = [(); 4].map(|()| input(world, &[1, 2, 70, 16], DType::BF16).unwrap());
        let mut y = None;
        let forward = Counts::of(|| {
            q.scaled_dot_product_attention(&k, &v, true, None).map(|found| y = Some(found))
        })?;
        let backward = Counts::of(|| y.unwrap().backward_with(&g))?;
        assert_eq!((forward.launches, backward.launches), (1, 3));
        // The results, and three numbers for each query.
        assert_eq!(forward.allocated + backward.allocated, 2 * 70 * (4 * 16 * 2 + 3 * 4));

        let (x, weight) =
            (input(world, &[1, 2, 13, 11], DType::F32)?, input(world, &[2, 2, 3, 3], DType::F32)?);
        let step = || x.conv2d(&weight, 1, 1, 1, 1)?.rfft(3)?.sum_all()?.backward();
        assert_eq!((Counts::of(step)?.plans, Counts::of(step)?.plans), (4, 0));
        Ok(())
    })?;
    Ok(())
}

#[test]
#[cfg(feature = "nccl")]
#[ignore = "needs the emulator, with 3 GPUs"]
fn a_convolution_works_on_its_interior_while_the_halo_travels() -> Result<()> {
    launcher(3).device(DeviceKind::Cuda).run(|world| {
        let x = input(world, &[1, 4, 30, 8], DType::F32)?;
        let weight =
            input(world, &[4, 4, 3, 3], DType::F32)?.redistribute(world.mesh().replicated())?;
        let step = || x.conv2d(&weight, 1, 1, 1, 1);
        step()?;
        let counts = Counts::of(step)?;
        assert!(counts.transfers == 1 && counts.overlapped >= 1, "{counts:?}");
        assert_eq!((counts.uploads, counts.waits), (0, 0));
        Ok(())
    })?;
    Ok(())
}
