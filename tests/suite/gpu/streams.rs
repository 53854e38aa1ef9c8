//! Communication in stream order: what it asks of the emulated driver, and how it fails.

use std::ffi::{CStr, c_char};
use std::process::Command;
use std::sync::Barrier;
use std::time::Duration;

use parking_lot::Mutex;
use shardtensor::Placement::{Partial, Replicate, Shard};
use shardtensor::ReduceOp::{Max, Sum};
use shardtensor::candle::{DType, Tensor};
use shardtensor::data::{Dataset, Loader};
use shardtensor::nn::{Mlp, Module, Weights};
use shardtensor::{DeviceKind, Launcher, Mesh, Result, ShardTensor, World, recompute};

use super::counts::Counts;
use crate::common::job::{Job, be_the_job};
use crate::common::{assert_close, assert_fails, assert_same, counting, launcher, values};

fn gpus(ranks: usize) -> Launcher {
    launcher(ranks).threads().ranks(ranks).device(DeviceKind::Cuda)
}

/// What `work` asks for once the ranks are connected.
fn second_time<T>(mut work: impl FnMut() -> Result<T>) -> Result<Counts> {
    work()?;
    Counts::of(work)
}

/// Makes the transfers that this thread starts from now on `stall`, or end in an `error`.
fn inject(fault: &CStr) {
    let this = libloading::os::unix::Library::this();
    // SAFETY: the emulator defines this function, and copies the string.
    let inject = unsafe { this.get::<extern "C" fn(*const c_char)>("emulator_nccl_fault") };
    inject.expect("this test needs the emulator")(fault.as_ptr());
}

#[test]
#[ignore = "needs the emulator, with 4 GPUs"]
fn no_collective_waits_for_the_device() -> Result<()> {
    gpus(3).run(|world| {
        let comm = world.comm();
        let x = Tensor::ones(5, DType::F32, world.device())?;
        let uneven: Vec<Tensor> =
            (0..3).map(|len| x.narrow(0, 0, len)).collect::<Result<_, _>>()?;
        let counts = second_time(|| {
            comm.broadcast(Some(&x), 1)?;
            comm.scatter(Some(&uneven), 2)?;
            comm.gather(&x, 0)?;
            comm.all_gather(&x)?;
            comm.all_gather(&uneven[world.rank()])?;
            comm.all_to_all(&uneven)?;
            comm.reduce(&x, Sum, 0)?;
            comm.all_reduce(&x, Sum)?;
            comm.all_reduce(&x, Max)?;
            comm.reduce_scatter(&uneven, Sum)?;
            comm.ring_shift(&uneven)?.wait()
        })?;
        assert_eq!((counts.waits, counts.downloads), (0, 0));
        assert!(counts.transfers >= 10, "{counts:?}");
        Ok(())
    })?;
    Ok(())
}

#[test]
#[ignore = "needs the emulator, with 4 GPUs"]
fn float_sums_are_nccls_own_and_in_f32() -> Result<()> {
    gpus(3).run(|world| {
        // Each 1 is lost if it is added to the large term in 16 bits.
        for (dtype, large) in [(DType::BF16, 256.), (DType::F16, 2048.), (DType::F64, 1e15)] {
            let full =
                |value: f64, dims: &[usize]| counting(0, dims).affine(0., value)?.to_dtype(dtype);
            let term = if world.rank() == 0 { large } else { 1. };
            let dims = [[7, 2], [0, 2], [1, 3]];
            let parts = dims.iter().map(|dims| full(term, dims)).collect::<Result<Vec<_>, _>>()?;
            let counts = second_time(|| {
                assert_same(
                    &world.comm().all_reduce(&parts[0], Sum)?,
                    &full(large + 2., &dims[0])?,
                );
                let mine = world.comm().reduce_scatter(&parts, Sum)?;
                assert_same(&mine, &full(large + 2., &dims[world.rank()])?);
                Ok(())
            })?;
            assert_eq!((counts.transfers, counts.reductions), (2, 2), "{dtype:?}");
        }
        Ok(())
    })?;
    Ok(())
}

/// The gradients of six layers of 64 KiB, the last of which is also the first, and what backward
/// asks for.
fn deep_gradients(world: &World, recomputed: bool) -> Result<(Vec<f64>, Option<Counts>)> {
    let weights = Weights::seeded(0, &world.mesh());
    let layers = (0..6).map(|layer| Mlp::new(&[128, 128], &weights.pp(layer)));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let x = ShardTensor::randn(0f32, 1., (5, 128), &world.mesh(), &[Shard(0)])?;
    let loss = || {
        let through = |x: ShardTensor, layer: Mlp| match recomputed {
            true => recompute([&x], move |[x]| Ok([layer.forward(x)?])).map(|[y]| y),
            false => layer.forward(&x),
        };
        layers.iter().cloned().cycle().take(7).try_fold(x.clone(), through)?.sqr()?.sum_all()
    };
    let gradients = loss()?.backward()?;
    let mut all = Vec::new();
    for param in weights.params() {
        all.extend(values(&gradients.get(&param).expect("a gradient").full_tensor()?));
    }
    let loss = loss()?;
    Ok((all, world.device().is_cuda().then(|| Counts::of(|| loss.backward())).transpose()?))
}

#[test]
#[ignore = "needs the emulator, with 4 GPUs"]
fn buckets_are_summed_while_backward_runs() -> Result<()> {
    let on_cpu = gpus(1).device(DeviceKind::Cpu).run(|world| deep_gradients(world, false))?;
    for recomputed in [false, true] {
        let ranks = gpus(3).run(|world| deep_gradients(world, recomputed))?;
        for (gradients, counts) in &ranks {
            assert_close(gradients, &on_cpu[0].0, 1e-5);
            assert!(*gradients == ranks[0].0);
            // The first bucket starts after four layers of seven.
            let counts = counts.unwrap();
            assert_eq!(counts.reductions, 2);
            assert!(4 * counts.overlapped > counts.launches, "{counts:?}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator, with 4 GPUs"]
fn tensors_between_stages_stay_on_the_gpus() -> Result<()> {
    gpus(4).run(|world| {
        let stages = Mesh::new(world, &[("stage", 2), ("data", 2)])?;
        let [first, second] = [0, 1].map(|at| stages.slice("stage", at).unwrap().flatten());
        let whole = counting(1, &[9, 5]);
        if second.coordinate().is_some() {
            let counts = second_time(|| {
                let [a, b] = [(); 2].map(|()| ShardTensor::recv_from(&first, &second));
                (b? * 3.)?.backward()?;
                a?.sqr()?.backward()
            })?;
            assert_eq!(counts.downloads, 0);
            return Ok(());
        }
        let x = ShardTensor::from_full(&whole, &first, &[Shard(0)])?.requires_grad();
        let mut gradient = None;
        let counts = second_time(|| {
            let (a, b) = (x.send_to(&second, &[Replicate])?, x.send_to(&second, &[Shard(1)])?);
            let mut gradients = a.backward()?;
            gradients.accumulate(b.backward()?)?;
            gradient = gradients.get(&x).cloned();
            Ok(())
        })?;
        // Each token's backward reads its weight, to see that it is 1.
        assert_eq!((counts.downloads, counts.downloaded), (2, 2 * 8));
        assert_same(&gradient.unwrap().full_tensor()?, &whole.affine(2., 3.)?);
        Ok(())
    })?;
    Ok(())
}

#[test]
#[ignore = "needs the emulator, with 4 GPUs"]
fn sends_do_not_wait_and_are_received_in_any_order() -> Result<()> {
    for checks in [true, false] {
        let away = Barrier::new(2);
        gpus(2).checks(checks).run(|world| {
            let (comm, other) = (world.comm(), 1 - world.rank());
            let of =
                |rank: usize, tag: u32| counting(100 * rank + tag as usize, &[tag as usize, 3]);
            let send = |tag| comm.send(&of(world.rank(), tag), other, tag);
            let mut got = Vec::new();
            let mut recv = |tag| comm.recv(other, tag).map(|tensor| got.push((tag, tensor)));
            let counts = Counts::of(|| {
                // A collective that has yet to connect, behind a send and before its receive.
                if world.rank() == 0 { send(9) } else { recv(9) }?;
                comm.all_reduce(&of(0, 1), Sum)?;
                // Both ways at once, and in reverse.
                (1..4).try_for_each(send)?;
                (1..4).rev().try_for_each(&mut recv)?;
                // The sender makes no call until the tensor has been received.
                if world.rank() == 0 { send(7) } else { recv(7) }?;
                Ok(away.wait())
            })?;
            assert_eq!(counts.downloads, 0);
            got.iter().for_each(|(tag, tensor)| assert_same(tensor, &of(other, *tag)));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator, with 4 GPUs"]
fn ranks_may_all_fetch_from_each_other_at_once() -> Result<()> {
    gpus(4).run(|world| {
        let (comm, me) = (world.comm(), world.rank());
        for round in 0..20 {
            let (to, from) = ((me + 1 + round % 3) % 4, (me + 3 - round % 3) % 4);
            (0..2).try_for_each(|tag| comm.send(&counting(me + round, &[3]), to, tag))?;
            for tag in 0..2 {
                assert_same(&comm.recv(from, tag)?, &counting(from + round, &[3]));
            }
        }
        Ok(())
    })?;
    Ok(())
}

/// A sum of ones, in which rank 1 has this fault.
fn faulty_sum(world: &World, fault: &CStr) -> Result<ShardTensor> {
    let one = Tensor::ones((), DType::F32, world.device())?;
    let one = ShardTensor::from_local(one, &world.mesh(), &[Partial(Sum)])?;
    assert_eq!(one.redistribute(&[Replicate])?.to_scalar::<f32>()?, world.size() as f32);
    if world.rank() == 1 {
        inject(fault);
    }
    one.redistribute(&[Replicate])
}

#[test]
#[ignore = "needs the emulator, with 4 GPUs"]
fn a_failed_transfer_is_the_error_of_the_next_read_or_of_the_job() {
    let faults = [
        (c"stall", "NCCL: timed out after 3 s in redistribute"),
        (c"error", "rank 1: NCCL: system error"),
    ];
    for (fault, words) in faults {
        let launcher = gpus(3).timeout(Duration::from_secs(3));
        let reads = Mutex::new(Vec::new());
        let job = launcher.run(|world| {
            let read = faulty_sum(world, fault).and_then(|sum| sum.to_scalar::<f32>());
            reads.lock().push(read);
            Ok(())
        });
        assert_fails(job, &[words]);
        reads.into_inner().into_iter().for_each(|read| assert_fails(read, &[words]));

        // An op that reads a number on the way.
        let job = launcher.run(|world| {
            let index = faulty_sum(world, fault)?.to_dtype(DType::I64)?.unsqueeze(0)?;
            ShardTensor::zeros(9, DType::F32, &world.mesh(), &[Replicate])?.index_select(&index, 0)
        });
        assert_fails(job, &[words]);

        // Nothing reads the sum during the job, and what is kept of it cannot be read afterwards.
        let kept = Mutex::new(Vec::new());
        let job = launcher.run(|world| faulty_sum(world, fault).map(|sum| kept.lock().push(sum)));
        assert_fails(job, &[words]);
        kept.into_inner().iter().for_each(|sum| assert_fails(sum.to_scalar::<f32>(), &[words]));
    }
}

#[test]
#[ignore = "needs the emulator, with 4 GPUs"]
fn a_download_by_candle_never_gets_past_a_failed_transfer() {
    be_the_job(|world, files| {
        let sum = faulty_sum(world, c"error")?.to_local()?.to_scalar::<f32>()?;
        Ok(std::fs::write(files.join("sum"), sum.to_string())?)
    });
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env("SHARDTENSOR_DEVICE", "cuda");
    let ending = Job::start(command).end();
    ending.assert_one_error(&["rank 1: NCCL: system error"]);
    assert!(ending.files().is_empty());
}

#[test]
#[ignore = "needs the emulator, with 4 GPUs"]
fn replicas_average_while_the_backward_of_their_last_sample_runs() -> Result<()> {
    let run = |world: &World| {
        let mesh = world.replicas(world.size().min(2))?;
        let weights = Weights::seeded(0, &mesh);
        let model = Mlp::new(&[128; 8], &weights)?;
        let rows =
            |index, mesh: &Mesh| ShardTensor::randn(0f32, 1., (4 + index, 128), mesh, &[Shard(0)]);
        let mut loader = Loader::new(Dataset::from_fn(6, &mesh, rows), 3)?;
        let (mut all, mut counts) = (Vec::new(), None);
        for _ in 0..2 {
            // One weight is used first and last, so its bucket must wait.
            let tied = |x: &ShardTensor| x.matmul(&weights.params()[4].tensor());
            let mut step = || {
                let batch = loader
                    .backward(&weights.params(), |x| model.forward(&tied(&x)?)?.sqr()?.sum_all())?;
                let whole = |param| batch.gradients.get(param).unwrap().to_local();
                weights.params().iter().try_for_each(|param| whole(param).map(|x| all.push(x)))
            };
            if world.device().is_cuda() { counts = Some(Counts::of(step)?) } else { step()? }
        }
        Ok((Vec::from_iter(all.iter().flat_map(values)), counts))
    };
    let on_cpu = gpus(1).device(DeviceKind::Cpu).run(run)?;
    for (gradients, counts) in gpus(2).run(run)?.into_iter().chain(gpus(4).run(run)?) {
        assert_close(&gradients, &on_cpu[0].0, 1e-5);
        assert!(counts.unwrap().overlapped > 0, "{counts:?}");
    }
    Ok(())
}
