//! `doctor`, and the choice of a device.

use std::path::Path;
use std::process::Command;

use super::{BINARY, Outcome, run};
use crate::common::mpi;

#[test]
fn doctor_reports_every_rank_and_collective() {
    let under_mpi = mpi::installed().into_iter().map(|mpi| (true, mpi.command(3, BINARY)));
    for (under_mpi, command) in under_mpi.chain([(false, Command::new(BINARY))]) {
        let report =
            Outcome::of(command, Path::new("."), "doctor --ranks 3 --mib 1 --json").report();
        assert_eq!(report["checked"].as_array().unwrap().len(), 12, "{report}");
        assert_eq!(report["ranks"].as_array().unwrap().len(), 3, "{report}");
        let last = &report["ranks"][2];
        assert!(last["host"] != "" && last["threads"].as_u64() >= Some(1), "{report}");
        assert_eq!(last["libraries"].to_string().contains("MPI"), under_mpi, "{report}");
        assert!(report["timings"][2]["bytes_per_second"].as_f64() > Some(0.), "{report}");
    }
    let text = run(Path::new("."), "doctor --device cpu --mib 1").stdout;
    assert!(text.contains("rank 0: ") && text.contains(", cpu, threads: "), "{text}");
}

#[test]
fn a_device_that_is_missing_is_refused_with_advice() {
    let advice = if cfg!(feature = "cuda") { "nvidia-smi" } else { "--features cuda" };
    for (variable, arguments, words) in [
        ("cpu", "doctor --ranks 2 --device cuda", advice),
        ("cuda", "doctor", advice),
        ("tpu", "doctor", "must be cpu or cuda"),
        ("cpu", "doctor --device cuda:1", "CUDA_VISIBLE_DEVICES"),
    ] {
        let mut command = Command::new(BINARY);
        command.envs([("SHARDTENSOR_DEVICE", variable), ("CUDA_VISIBLE_DEVICES", "")]);
        let Outcome { status, stdout, stderr } = Outcome::of(command, Path::new("."), arguments);
        assert!(status != Some(0) && stdout.is_empty() && stderr.contains(words), "{stderr}");
    }
}
