//! The `shardtensor` binary, as a user runs it.

mod doctor;
mod geometry;
mod launchers;
mod limits;
mod scans;
mod shares;
mod small;

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use shardtensor::candle::{Device, safetensors};

use crate::common::{mpi, values};

const BINARY: &str = env!("CARGO_BIN_EXE_shardtensor");

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Outcome {
    /// Runs a command in a folder, with arguments that have no spaces in them.
    fn of(mut command: Command, folder: &Path, arguments: &str) -> Self {
        let output = command.args(arguments.split(' ')).current_dir(folder).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// The one line that a run with `--json` prints.
    #[track_caller]
    fn report(&self) -> Value {
        assert_eq!((self.status, self.stdout.lines().count()), (Some(0), 1), "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }
}

fn run(folder: &Path, arguments: &str) -> Outcome {
    Outcome::of(Command::new(BINARY), folder, arguments)
}

fn load(path: &Path) -> HashMap<String, Vec<f64>> {
    let tensors = safetensors::load(path, &Device::Cpu).unwrap();
    tensors.into_iter().map(|(name, tensor)| (name, values(&tensor))).collect()
}

/// Runs a search on each number of ranks and each transport, by each method. Every run must write
/// the same bytes to `out.safetensors`.
fn assert_one_result(folder: &Path, search: &str, counts: &[usize], methods: &[&str]) {
    let (launchers, output, mut first) = (mpi::installed(), folder.join("out.safetensors"), None);
    for (&ranks, method) in
        counts.iter().flat_map(|ranks| methods.iter().map(move |method| (ranks, method)))
    {
        let under_mpi = launchers.iter().map(|launcher| ("mpi", launcher.command(ranks, BINARY)));
        for (transport, command) in [("threads", Command::new(BINARY))].into_iter().chain(under_mpi)
        {
            let what =
                format!("{search} --ranks {ranks} --method {method} -o out.safetensors --json");
            std::fs::write(&output, "").unwrap();
            let report = Outcome::of(command, folder, &what).report();
            let on_nccl = search.contains("cuda") && report["transport"] == "nccl";
            assert!(
                report["ranks"] == ranks && (report["transport"] == transport || on_nccl),
                "{what}: {report}"
            );
            assert!(
                ranks == 1 || *method == "auto" || report["method"] == *method,
                "{what}: {report}"
            );
            assert_eq!(report["bytes_sent"] == 0, ranks == 1, "{what}: {report}");
            let bytes = std::fs::read(&output).unwrap();
            assert!(
                bytes == **first.get_or_insert_with(|| bytes.clone()),
                "{what} differs on {transport}"
            );
        }
    }
}
