//! How much of a file each process reads, as Linux counts it.

use std::path::Path;

use serde_json::json;

use super::{BINARY, Outcome};
use crate::common::mpi::{self, Mpi};
use crate::files::{npy, peer};

const RANKS: usize = 4;

/// The bytes that each rank reads for `info`, and the report.
fn bytes_read(mpi: &Mpi, folder: &Path, name: &str) -> (Vec<f64>, serde_json::Value) {
    // A shell's count includes that of the children that it has waited for.
    let mut command = mpi.command(RANKS, "sh");
    command.args(["-c", r#""$0" "$@" && grep rchar /proc/$$/io >&2"#, BINARY]);
    let outcome = Outcome::of(command, folder, &format!("info {name} --json"));
    let counts = outcome.stderr.lines().filter_map(|line| line.strip_prefix("rchar: "));
    (counts.map(|count| count.parse().unwrap()).collect(), outcome.report())
}

fn size(path: &Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| size(&entry.unwrap().path())).sum(),
        Err(_) => path.metadata().unwrap().len(),
    }
}

#[test]
#[ignore = "needs SHARDTENSOR_TEST_PYTHON"]
fn each_of_four_ranks_reads_under_two_fifths() {
    let Some(mpi) = mpi::installed().into_iter().next() else { return };
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    peer("array_files", "large", folder);
    peer("vtk_files", "large", folder);
    std::fs::write(folder.join("tiny.npy"), npy("<f4", &[1, 1], &[0; 4])).unwrap();
    let idle = bytes_read(&mpi, folder, "tiny.npy").0.into_iter().fold(f64::INFINITY, f64::min);

    let mut names =
        vec!["a.npz", "a.pcd", "default.vtu", "inline.vtu", "plain.vtu", "a.pvtu", "a.vtk"];
    if cfg!(feature = "zarr") {
        names.extend(["2.zarr", "3.zarr", "shards.zarr"]);
    }
    if cfg!(feature = "hdf5") {
        names.extend(["plain.h5", "gzip.h5", "plain.nc", "zlib.nc"]);
    }
    for name in names {
        let (counts, report) = bytes_read(&mpi, folder, name);
        assert_eq!(
            [&report["min"], &report["max"]],
            [&json!([-1., -2., -3.]), &json!([4., 5., 6.])]
        );
        let whole = size(&folder.join(if name == "a.pvtu" { "pieces" } else { name })) as f64;
        let shares = Vec::from_iter(counts.iter().map(|count| (count - idle) / whole));
        println!("{name}: {shares:.3?} of {whole} bytes");
        // Reads that Linux does not count, as through a mapping, would show as too few.
        assert!(shares.len() == RANKS && shares.iter().sum::<f64>() > 0.95, "{name}: {shares:?}");
        assert!(shares.iter().all(|&share| share < 0.4), "{name}: {shares:?}");
    }
}
