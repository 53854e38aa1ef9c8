//! Whatever is wrong with the files, every rank gets the same error and may go on.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use shardtensor::Placement::Shard;
use shardtensor::checkpoint;
use shardtensor::{Error, Result, ShardTensor, World};
use tempfile::{TempDir, tempdir};

use super::{MANIFEST, files, save_counting, saved_step};
use crate::common::allocations::measure;
use crate::common::{assert_fails, assert_same, counting, on_threads};

const DIMS: [usize; 2] = [3, 2];

fn saved() -> TempDir {
    let folder = tempdir().unwrap();
    on_threads(3, |world| save_counting(folder.path(), world, 1, &DIMS));
    folder
}

/// Gives a file these bytes, or removes it, and gives the error of a resume, which must name it.
fn resume_with(world: &World, file: &Path, bytes: Option<&[u8]>) -> Result<Error> {
    world.comm().barrier()?;
    match bytes.filter(|_| world.rank() == 0) {
        Some(bytes) => fs::write(file, bytes)?,
        None if world.rank() == 0 => fs::remove_file(file)?,
        None => {}
    }
    let before = counting(100, &DIMS);
    let mut x = ("x", ShardTensor::from_full(&before, &world.mesh(), &[Shard(0)])?);
    let folder = file.parent().unwrap();
    let (outcome, allocated) = measure(|| checkpoint::resume(folder, world, &mut [&mut x]));
    let error = outcome.expect_err("the damage went unseen");
    assert!(matches!(&error, Error::File { path, .. } if path == file), "{file:?}: {error}");
    assert!(allocated.largest < 1 << 16);
    assert_same(&x.1.full_tensor()?, &before);
    Ok(error)
}

#[test]
fn every_flip_cut_and_loss_is_found() {
    let folder = saved();
    for file in files(folder.path()) {
        let good = fs::read(&file).unwrap();
        on_threads(2, |world| {
            for at in 0..good.len() {
                let mut flipped = good.clone();
                flipped[at] ^= 1 << (at % 8);
                resume_with(world, &file, Some(&flipped))?;
                resume_with(world, &file, Some(&good[..at]))?;
            }
            resume_with(world, &file, Some(&[&good[..], &[0; 1 << 17]].concat()))?;
            assert_fails(Err::<(), _>(resume_with(world, &file, None)?), &["missing"]);
            Ok(())
        });
        fs::write(&file, good).unwrap();
    }
    assert_eq!(saved_step(folder.path(), &DIMS), 1);
}

#[test]
fn nonsense_under_a_right_checksum_is_found() {
    let folder = saved();
    let file = folder.path().join(MANIFEST);
    let text = fs::read_to_string(&file).unwrap();
    let good: Value = serde_json::from_str(text.split_once('\n').unwrap().1).unwrap();
    on_threads(2, |world| {
        for (pointer, value) in [
            ("/tensors/x/shape/0", json!(1u64 << 40)),
            ("/tensors/x/shape", json!([u64::MAX, u64::MAX])),
            ("/tensors/x/cuts/0", json!([2, 1])),
            ("/tensors/x/cuts/0", json!([u64::MAX, 2, 2])),
            ("/tensors/x/dtype", json!("F4")),
            ("/tensors/x/dtype", json!("F32")),
            ("/tensors/x/pieces/0/rank", json!(3)),
            ("/tensors/x/pieces/0/offset", json!(u64::MAX)),
            ("/tensors/x/pieces/0/checksums", json!([])),
            ("/parts/0/header/bytes", json!(1u64 << 40)),
            ("/random/starts", json!([])),
            ("/step", json!(-1)),
        ] {
            let mut manifest = good.clone();
            *manifest.pointer_mut(pointer).unwrap() = value;
            let body = manifest.to_string();
            let sum = xxhash_rust::xxh3::xxh3_64(body.as_bytes());
            let text = format!("shardtensor checkpoint 1 {} {sum:016x}\n{body}", body.len());
            let error = resume_with(world, &file, Some(text.as_bytes()))?.to_string();
            assert!(error.contains("damaged") && !error.contains("checksum"), "{error}");
        }
        // A damaged checkpoint does not stand in the way of a new one.
        save_counting(folder.path(), world, 2, &DIMS)
    });
    assert_eq!((saved_step(folder.path(), &DIMS), files(folder.path()).len()), (2, 3));
}

#[test]
fn a_newer_version_is_neither_read_nor_replaced() {
    let folder = saved();
    let before = files(folder.path());
    on_threads(2, |world| {
        let newer = b"shardtensor checkpoint 2\nanything";
        let error = resume_with(world, &folder.path().join(MANIFEST), Some(newer))?;
        for outcome in [Err(error), save_counting(folder.path(), world, 2, &DIMS)] {
            assert_fails(outcome, &["version 2", "newer shardtensor"]);
        }
        Ok(())
    });
    assert_eq!(files(folder.path()), before);
}
