//! Saves that are killed, or run out of room.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use rand::prelude::*;
use shardtensor::checkpoint::{self, Checkpoint};
use shardtensor::{Error, ShardTensor};
use tempfile::tempdir;

use super::{MANIFEST, files, part, save_counting, saved_step};
use crate::common::{assert_fails, on_threads};

/// Set when a test runs again as its own child.
const FOLDER: &str = "SHARDTENSOR_TEST_FOLDER";

const DIMS: [usize; 2] = [300, 50];

fn child(test: &str, folder: &std::path::Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&format!("checkpoints::crashes::{test}"), "--nocapture"]).env(FOLDER, folder);
    command
}

#[test]
fn fifty_kills_lose_nothing() {
    if let Some(folder) = env::var_os(FOLDER).map(PathBuf::from) {
        return on_threads(3, |world| {
            let first = Checkpoint::open(&folder, world)?.step() + 1;
            (first..first + 1000).try_for_each(|step| {
                save_counting(&folder, world, step, &DIMS)?;
                if world.rank() == 0 {
                    println!("\nsaved {step}");
                }
                Ok(())
            })
        });
    }
    let (folder, mut rng, mut interrupted) = (tempdir().unwrap(), StdRng::seed_from_u64(0), 0);
    on_threads(2, |world| save_counting(folder.path(), world, 0, &DIMS));
    for _ in 0..50 {
        let mut child = child("fifty_kills", folder.path()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut steps = lines.filter_map(|line| line.ok()?.strip_prefix("saved ")?.parse().ok());
        // The second save shows how long one takes here.
        let start = steps.next().map(|_: usize| Instant::now());
        let second = steps.next();
        std::thread::sleep(start.unwrap().elapsed().mul_f64(rng.random_range(0. ..2.)));
        child.kill().unwrap();
        child.wait().unwrap();
        let (last, step) = (steps.last().or(second).unwrap(), saved_step(folder.path(), &DIMS));
        assert!(step == last || step == last + 1, "{last} was saved, but {step} is there");
        let count = files(folder.path()).len();
        assert!(count <= 8, "leftovers pile up: {:?}", files(folder.path()));
        interrupted += usize::from(count > 4);
    }
    assert!(interrupted >= 10, "only {interrupted} kills hit a save");
}

#[test]
fn a_full_disk_leaves_the_last_checkpoint() {
    if let Some(folder) = env::var_os(FOLDER).map(PathBuf::from) {
        let limit = libc::rlimit { rlim_cur: 4096, rlim_max: 4096 };
        // SAFETY: ignoring a signal runs no code, and the limit outlives the call.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
        }
        return on_threads(3, |world| {
            // The first fills one rank's part, and the second the manifest.
            let one_part = save_counting(&folder, world, 2, &[1, 1000]);
            assert!(matches!(one_part, Err(Error::File { .. })));
            assert_fails(one_part, &[".0.safetensors", "too large"]);
            let small = ShardTensor::arange(0u8, 3, &world.mesh(), shardtensor::Split::even(3, 3))?;
            let many: Vec<_> = (0..30).map(|name| (name.to_string(), small.clone())).collect();
            assert_fails(checkpoint::save(&folder, world, 2, &[&many]), &[".draft", "too large"]);
            let export = Checkpoint::open(&folder, world)?.export(folder.join("out"));
            assert_fails(export, &["out", "too large"]);
            Ok(())
        });
    }
    let folder = tempdir().unwrap();
    on_threads(2, |world| save_counting(folder.path(), world, 1, &DIMS));
    let (before, output) = (files(folder.path()), child("a_full", folder.path()).output().unwrap());
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    assert_eq!((files(folder.path()), saved_step(folder.path(), &DIMS)), (before, 1));
}

#[test]
fn a_killed_first_save_is_no_checkpoint_but_a_lost_manifest_is_an_error() {
    let folder = tempdir().unwrap();
    on_threads(2, |world| save_counting(folder.path(), world, 1, &DIMS));
    fs::remove_file(folder.path().join(MANIFEST)).unwrap();
    on_threads(2, |world| {
        assert_fails(checkpoint::resume(&folder, world, &mut []), &[MANIFEST, "is missing"]);
        Ok(())
    });
    fs::write(part(folder.path(), 0).with_extension("").with_extension("draft"), "").unwrap();
    on_threads(2, |world| {
        assert_eq!(checkpoint::resume(&folder, world, &mut [])?, None);
        assert_eq!(checkpoint::resume(folder.path().join("new"), world, &mut [])?, None);
        assert_fails(Checkpoint::open(&folder, world), &["no checkpoint"]);
        save_counting(folder.path(), world, 2, &DIMS)
    });
    assert_eq!(files(folder.path()).len(), 3);
}

#[test]
fn a_save_removes_only_its_own_files() {
    let folder = tempdir().unwrap();
    on_threads(2, |world| save_counting(folder.path(), world, 1, &DIMS));
    let others = [
        part(folder.path(), 0).with_extension("safetensors.bak"),
        folder.path().join("shardtensor-0123456789abcdef01234567.0.safetensors"),
        folder.path().join("model.safetensors"),
    ];
    others.iter().for_each(|file| fs::write(file, "mine").unwrap());
    on_threads(1, |world| save_counting(folder.path(), world, 2, &DIMS));
    assert!(others.iter().all(|file| file.exists()));
    assert_eq!(files(folder.path()).len(), others.len() + 2);
}

#[test]
fn two_jobs_do_not_save_at_once() {
    let folder = tempdir().unwrap();
    let other = fs::File::open(&folder).unwrap();
    other.lock().unwrap();
    on_threads(2, |world| {
        assert_fails(save_counting(folder.path(), world, 1, &DIMS), &["another job"]);
        Ok(())
    });
}
