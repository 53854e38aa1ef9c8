//! From any sharding to any other.

use std::path::Path;

use rand::prelude::*;
use shardtensor::Placement::{Partial, Replicate, Shard};
use shardtensor::candle::{CpuStorage, DType, Device, Storage, Tensor};
use shardtensor::checkpoint::{self, Checkpoint};
use shardtensor::{Mesh, ReduceOp, Result, ShardTensor, Split};
use tempfile::tempdir;

use super::{files, part, save_counting, saved_step};
use crate::common::allocations::measure;
use crate::common::{
    assert_fails, assert_same, counting, mpi, on_host, on_ranks, on_threads, random,
};

/// Tensors of up to three dims, some of them empty, under names that would be bad paths.
fn samples(seed: u64) -> Result<Vec<(String, Tensor)>> {
    use DType::*;
    let rng = &mut StdRng::seed_from_u64(seed);
    let sample = |dtype: DType| {
        let dims: Vec<_> = (0..rng.random_range(0..4)).map(|_| rng.random_range(0..7)).collect();
        let len = dims.iter().product::<usize>();
        let values: Vec<f32> = (0..len).map(|_| rng.random_range(0..200) as f32).collect();
        let whole = Tensor::from_vec(values, dims, &Device::Cpu)?.to_dtype(dtype)?;
        Ok((format!("../{dtype:?}/\"\n"), whole))
    };
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3].into_iter().map(sample).collect()
}

fn reshard(folder: &Path, seed: u64, [before, after]: [usize; 2]) {
    let samples = samples(seed).unwrap();
    on_ranks(&[before], |world| {
        let (rng, mut state) = (&mut StdRng::seed_from_u64(!seed), Vec::new());
        for (name, whole) in &samples {
            let mesh = random::mesh(rng, world)?;
            let mut sharding = random::sharding(rng, whole.dims(), &mesh, ReduceOp::Sum)?;
            if whole.dtype() == DType::F8E4M3 {
                sharding = sharding.reduced();
            }
            state.push((name, ShardTensor::from_full(whole, &mesh, sharding)?));
        }
        checkpoint::save(folder, world, 0, &[&state])
    });
    on_ranks(&[after], |world| {
        let (rng, saved) =
            (&mut StdRng::seed_from_u64(seed << 8), Checkpoint::open(folder, world)?);
        for (name, whole) in &samples {
            let mesh = random::mesh(rng, world)?;
            let mut sharding = random::sharding(rng, whole.dims(), &mesh, ReduceOp::Sum)?;
            if whole.dtype() == DType::F8E4M3 {
                sharding = sharding.reduced();
            }
            let loaded = saved.load(name, &mesh, &sharding)?;
            assert_eq!(*loaded.sharding(), sharding, "seed {seed}");
            assert_same(&loaded.full_tensor()?, whole);
        }
        Ok(())
    });
}

#[test]
fn any_sharding_loads_as_any_other() {
    let folder = tempdir().unwrap();
    for seed in 0..36 {
        let counts = [seed % 6, seed / 6].map(|index| [1, 2, 3, 4, 6, 8][index]);
        reshard(folder.path(), seed as u64, counts);
        assert_eq!(files(folder.path()).len(), counts[0] + 1);
    }
}

#[test]
fn processes_save_and_load() {
    const FOLDER: &str = "SHARDTENSOR_TEST_FOLDER";
    if let Some(folder) = std::env::var_os(FOLDER) {
        let folder = Path::new(&folder);
        assert_eq!(saved_step(folder, &[5, 2]), 1);
        reshard(&folder.join("random"), 1, [3, 3]);
        return on_ranks(&[3], |world| {
            assert_ne!(world.transport(), "threads");
            let x = Checkpoint::open(folder, world)?.load("x", &world.mesh(), &[Shard(1)])?;
            checkpoint::save(folder, world, 2, &[&("x", (x + 1.)?)])
        });
    }
    for mpi in mpi::installed() {
        let folder = tempdir().unwrap();
        on_threads(2, |world| save_counting(folder.path(), world, 1, &[5, 2]));
        let mut command = mpi.command(3, std::env::current_exe().unwrap());
        command.arg("checkpoints::layouts::processes").env(FOLDER, folder.path());
        let output = command.output().unwrap();
        assert!(output.status.success(), "{mpi:?}: {output:?}");
        assert_eq!(saved_step(folder.path(), &[5, 2]), 2);
    }
}

#[test]
fn an_empty_share_loses_no_row() {
    let (folder, whole) = (tempdir().unwrap(), counting(7, &[2, 3]));
    on_threads(3, |world| {
        let x = ShardTensor::from_full(&whole, &world.mesh(), Split::from_shares(&[1, 0, 1]))?;
        checkpoint::save(&folder, world, 7, &[&("x", x)])
    });
    assert_eq!(saved_step(folder.path(), &[2, 3]), 7);
}

#[test]
fn terms_blocks_of_ids_and_raw_bytes_come_back() {
    let folder = tempdir().unwrap();
    let flat = |whole: &Tensor, mesh: &Mesh, ids: Vec<usize>| {
        ShardTensor::from_full(whole, mesh, Split::scattered(mesh.comm()?, ids)?)?.flatten_all()
    };
    on_host(3, |world| {
        let (mesh, rank) = (world.mesh(), world.rank());
        let sum = ShardTensor::from_local(counting(rank, &[2]), &mesh, &[Partial(ReduceOp::Sum)])?;
        let blocks = flat(&counting(0, &[6, 2]), &mesh, vec![5 - rank, rank])?;
        let byte =
            Tensor::from_raw_buffer(&[[1, 2, 255][rank]], DType::F8E8M0, &[1], &Device::Cpu)?;
        let scales = ShardTensor::from_local(byte, &mesh, &[Shard(0)])?;
        checkpoint::save(&folder, world, 0, &[&("sum", sum), &("blocks", blocks), &("e", scales)])
    });
    on_host(2, |world| {
        let (mesh, saved) = (world.mesh(), Checkpoint::open(&folder, world)?);
        assert_eq!(saved.load("sum", &mesh, &[Replicate])?.to_vec1::<f64>()?, [3., 6.]);
        let ids = vec![3 - world.rank(), world.rank()];
        let mut blocks = ("blocks", flat(&counting(50, &[4, 3]), &mesh, ids)?);
        saved.restore(&mut [&mut blocks])?;
        assert!(blocks.1.sharding().split_of(0).unwrap().is_scattered());
        assert_same(&blocks.1.full_tensor()?, &counting(0, &[12]));
        let scales = saved.load("e", &mesh, &[Replicate])?.to_local()?;
        let (storage, _) = scales.storage_and_layout();
        assert!(matches!(&*storage, Storage::Cpu(CpuStorage::F8E8M0(all)) if *all == [1, 2, 255]));
        Ok(())
    });
}

#[test]
fn stages_save_their_own_tensors() {
    let folder = tempdir().unwrap();
    let stage = |world: &shardtensor::World| {
        let grid = Mesh::new(world, &[("stage", 2), ("rows", world.size() / 2)])?;
        Result::<_>::Ok((grid.coordinate().unwrap()[0], grid.sub_mesh(&["rows"])?))
    };
    on_threads(4, |world| {
        let (stage, mesh) = stage(world)?;
        let x = ShardTensor::from_full(&counting(stage, &[5]), &mesh, &[Shard(0)])?;
        assert_fails(checkpoint::save(&folder, world, 0, &[&("x", x.clone())]), &["meshes"]);
        checkpoint::save(&folder, world, 0, &[&(format!("x{stage}"), x)])
    });
    on_threads(6, |world| {
        let (stage, mesh) = stage(world)?;
        let mut x =
            (format!("x{}", 1 - stage), ShardTensor::zeros(5, DType::F64, &mesh, &[Shard(0)])?);
        checkpoint::resume(&folder, world, &mut [&mut x])?;
        assert_same(&x.1.full_tensor()?, &counting(1 - stage, &[5]));
        Ok(())
    });
}

#[test]
fn replicas_are_stored_once() {
    let folder = tempdir().unwrap();
    on_threads(4, |world| {
        let (mesh, whole) = (Mesh::new(world, &[("a", 2), ("b", 2)])?, counting(0, &[1000]));
        let all = ShardTensor::from_full(&whole, &mesh, &[Replicate, Replicate])?;
        let half = all.redistribute(&[Replicate, Shard(0)])?;
        checkpoint::save(&folder, world, 0, &[&("all", all), &("half", half)])
    });
    let stored = (0..4).flat_map(|rank| {
        shardtensor::candle::safetensors::load(part(folder.path(), rank), &Device::Cpu).unwrap()
    });
    assert_eq!(stored.map(|(_, piece)| piece.elem_count()).sum::<usize>(), 2000);
}

#[test]
fn a_rank_holds_and_reads_little_more_than_its_share() {
    const DIMS: [usize; 2] = [1 << 18, 8];
    const BYTES: usize = 16 << 20;
    let (folder, whole) = (tempdir().unwrap(), counting(0, &DIMS));
    let bytes_read = || {
        let counts = std::fs::read_to_string("/proc/thread-self/io").ok()?;
        counts.lines().next()?.strip_prefix("rchar: ")?.parse::<usize>().ok()
    };
    on_host(3, |world| {
        let x = ShardTensor::from_full(&whole, &world.mesh(), &[Shard(0)])?;
        let (saved, allocated) = measure(|| checkpoint::save(&folder, world, 0, &[&("x", x)]));
        assert!(allocated.peak < 1 << 20, "{}", allocated.peak);
        saved
    });
    on_host(8, |world| {
        let (mesh, saved) = (world.mesh(), Checkpoint::open(&folder, world)?);
        for (dim, len) in DIMS.into_iter().enumerate() {
            let before = bytes_read();
            let (x, allocated) = measure(|| saved.load("x", &mesh, &[Shard(dim)]));
            let read = bytes_read().zip(before).map_or(0, |(after, before)| after - before);
            assert!(
                read < BYTES / 4 && allocated.peak < BYTES as isize / 2,
                "{read} {}",
                allocated.peak
            );
            let share = len / 8;
            assert_same(&x?.to_local()?, &whole.narrow(dim, share * world.rank(), share)?);
        }
        Ok(())
    });
}

#[test]
fn ranks_that_save_different_things_get_an_error() {
    let folder = tempdir().unwrap();
    on_threads(2, |world| {
        let (mesh, rank) = (world.mesh(), world.rank());
        let make = |start| ShardTensor::from_full(&counting(start, &[3]), &mesh, &[Replicate]);
        let save = |step, state: Vec<(&str, _)>| checkpoint::save(&folder, world, step, &[&state]);
        assert_fails(save(rank, vec![]), &["0 on rank 0", "1 on rank 1"]);
        assert_fails(save(0, vec![("x", make(rank)?)]), &["different tensors as \"x\""]);
        assert_fails(save(0, vec![("x", make(0)?); rank]), &["only 1 saved"]);
        assert_fails(save(0, vec![("x", make(0)?); 1 + rank]), &["two things are named"]);
        assert_fails(save(0, vec![("__metadata__", make(0)?)]), &["does not allow"]);
        let apart = checkpoint::save(folder.path().join(rank.to_string()), world, 0, &[]);
        assert_fails(apart, &["rank 1 does not see"]);
        Ok(())
    });
    assert!(files(&folder.path().join("0")).is_empty());
}
