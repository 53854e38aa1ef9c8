//! One plain safetensors file from a checkpoint.

use std::fs;

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::{DType, Device, Tensor, safetensors};
use shardtensor::checkpoint::{self, Checkpoint};
use shardtensor::{Mesh, ShardTensor};
use tempfile::tempdir;

use super::{MANIFEST, files, part, save_counting};
use crate::common::allocations::measure;
use crate::common::{assert_fails, assert_same, counting, on_threads};

#[test]
fn the_file_has_whole_tensors_and_the_same_bytes_from_any_ranks() {
    let folder = tempdir().unwrap();
    let (output, mut exports) = (folder.path().join("out.safetensors"), Vec::new());
    let wholes = [
        ("grid", counting(0, &[3, 4, 5]), [Shard(2), Shard(0)]),
        ("bytes", counting(0, &[3]).to_dtype(DType::U8).unwrap(), [Replicate, Shard(0)]),
        ("empty", counting(0, &[0, 2]), [Shard(0), Shard(1)]),
        ("scalar", counting(9, &[]), [Replicate, Replicate]),
    ];
    for side in [1, 2] {
        on_threads(side * side, |world| {
            let (mesh, mut state) = (Mesh::new(world, &[("a", side), ("b", side)])?, Vec::new());
            for (name, whole, placements) in &wholes {
                state.push((name, ShardTensor::from_full(whole, &mesh, placements)?));
            }
            checkpoint::save(&folder, world, 4, &[&state])?;
            Checkpoint::open(&folder, world)?.export(&output)
        });
        exports.push(fs::read(&output).unwrap());
    }
    assert_eq!(exports[0], exports[1]);
    let loaded = safetensors::load(&output, &Device::Cpu).unwrap();
    assert_eq!(loaded.len(), wholes.len());
    wholes.iter().for_each(|(name, whole, _)| assert_same(&loaded[*name], whole));
}

#[test]
fn a_large_tensor_is_streamed() {
    let folder = tempdir().unwrap();
    let output = folder.path().join("out.safetensors");
    // One row is larger than what a rank holds at a time.
    let whole = Tensor::arange(0, 10_000_000u32, &Device::Cpu).unwrap().reshape((2, 5000, 1000));
    let whole = whole.unwrap();
    on_threads(3, |world| {
        let x = ShardTensor::from_full(&whole, &world.mesh(), &[Shard(2)])?;
        checkpoint::save(&folder, world, 0, &[&("x", x)])?;
        let saved = Checkpoint::open(&folder, world)?;
        let (exported, allocated) = measure(|| saved.export(&output));
        assert!(allocated.peak < 18 << 20, "{}", allocated.peak);
        exported
    });
    let x = &safetensors::load(&output, &Device::Cpu).unwrap()["x"];
    assert!(x.flatten_all().unwrap().to_vec1::<u32>().unwrap().into_iter().eq(0..10_000_000));
}

#[test]
fn a_failed_export_changes_nothing() {
    let folder = tempdir().unwrap();
    on_threads(2, |world| save_counting(folder.path(), world, 1, &[4]));
    let (output, damaged) = (folder.path().join("out"), part(folder.path(), 1));
    let mut bytes = fs::read(&damaged).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&damaged, bytes).and_then(|()| fs::write(&output, "old")).unwrap();
    on_threads(2, |world| {
        let saved = Checkpoint::open(&folder, world)?;
        assert_fails(saved.export(&output), &[".1.safetensors", "checksum"]);
        assert_fails(saved.export(folder.path().join(MANIFEST)), &["checkpoint's own file"]);
        assert_fails(saved.export(&folder), &["not a regular file"]);
        Ok(())
    });
    assert_eq!((fs::read(&output).unwrap(), files(folder.path()).len()), (b"old".into(), 4));
}

#[cfg(feature = "cli")]
#[test]
fn the_command_exports() {
    let folder = tempdir().unwrap();
    let run = || {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_shardtensor"));
        command.args(["export", "run", "-o", "out.safetensors", "--json"]);
        command.current_dir(&folder).output().unwrap()
    };
    let failed = run();
    assert_eq!(failed.status.code(), Some(1));
    assert_eq!(failed.stderr, b"error: run: there is no checkpoint here\n");
    on_threads(3, |world| save_counting(&folder.path().join("run"), world, 7, &[4, 2]));
    assert_eq!(run().stdout, b"{\"step\":7,\"tensors\":1,\"bytes\":64}\n");
    let loaded = safetensors::load(folder.path().join("out.safetensors"), &Device::Cpu).unwrap();
    assert_same(&loaded["x"], &counting(7, &[4, 2]));
}
