//! Tells whether a launcher started this process, and finds the MPI library that goes with it.

use std::env;
use std::fmt;

use super::abi::{Api, fault};
use crate::error::{Error, Result};

const OPEN_MPI: &[&str] = &["libmpi.so.40", "libmpi.40.dylib"];
const MPICH: &[&str] = &["libmpi.so.12", "libmpich.so.12", "libmpi.12.dylib"];
/// Cray's MPICH is named after the compiler that built it.
const CRAY: &[&str] = &[
    "libmpi_cray.so.12",
    "libmpi_gnu.so.12",
    "libmpi_gnu_123.so.12",
    "libmpi_gnu_91.so.12",
    "libmpi_intel.so.12",
    "libmpi_nvidia.so.12",
    "libmpi_amd.so.12",
    "libmpi_aocc.so.12",
];
const STANDARD: &[&str] = &["libmpi_abi.so.1", "libmpi_abi.so.0", "libmpi_abi.so", "libmpi.so"];

/// What launchers that may start MPI set to the number of processes, and to each one's rank.
const SIZES: [&str; 4] =
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE"];
const RANKS: [&str; 6] =
    ["PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "JSM_NAMESPACE_RANK"];
/// The same pairs, of launchers whose processes MPI cannot join.
const FOREIGN: [[&str; 2]; 2] = [["WORLD_SIZE", "RANK"], ["HOROVOD_SIZE", "HOROVOD_RANK"]];

pub(crate) const TO_RUN_ALONE: &str =
    "to run each process as a job of its own, set SHARDTENSOR_TRANSPORT=threads";

/// The launcher that started this process.
pub(crate) struct MpiLauncher {
    /// The variable that shows it.
    sign: Option<Variable>,
    /// How many processes it started, if it says.
    pub size: Option<usize>,
    /// The least that it can have started.
    pub(super) least: usize,
    libraries: Vec<&'static str>,
}

#[derive(Clone, Copy)]
struct Variable(&'static str, usize);

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.0, self.1)
    }
}

impl MpiLauncher {
    /// Fails under a launcher whose job might not be joined, unless the user has `forced` MPI.
    pub fn detect(forced: bool) -> Result<Option<Self>> {
        Self::from_variables(|name| env::var(name).ok(), forced, || Self::running().is_some())
    }

    /// The MPI that has been started in this process.
    fn running() -> Option<Result<Api>> {
        Api::running(&[OPEN_MPI, MPICH, CRAY, STANDARD].concat())
    }

    fn from_variables(
        text: impl Fn(&str) -> Option<String>,
        forced: bool,
        is_running: impl Fn() -> bool,
    ) -> Result<Option<Self>> {
        let number = |name| Some(Variable(name, text(name)?.parse().ok()?));
        // A shell in a Slurm allocation is a step of one task, and may have no MPI at all.
        let tasks = number("SLURM_STEP_NUM_TASKS");
        let is_shell = tasks.is_some_and(|tasks| tasks.1 == 1)
            && text("PRTE_LAUNCHED").or(text("PMI_ID")).is_none();
        let of_mpi = SIZES.into_iter().find_map(number);
        let size = of_mpi.or(tasks.filter(|tasks| tasks.1 > 1));
        let rank = RANKS.into_iter().filter_map(number).find(|rank| rank.1 > 0 || !is_shell);
        // Some clusters set these for a whole container, in which `mpirun` may then be used.
        let is_inherited = of_mpi.is_some() && text("TORCHELASTIC_RUN_ID").is_none();
        let foreign = FOREIGN
            .into_iter()
            .find_map(|[size, rank]| number(rank).and(number(size)))
            .filter(|_| !is_inherited);
        // Its processes would each take the place of the one that a launcher of MPI started.
        if let Some(foreign) = foreign.filter(|foreign| foreign.1 > size.map_or(1, |size| size.1))
            && !forced
        {
            let reason = format!(
                "{foreign} shows a launcher such as torchrun, whose processes cannot be joined: \
                 start them with mpirun or srun; {TO_RUN_ALONE}"
            );
            return Err(Error::invalid("launch", reason));
        }
        match (size, rank) {
            (None, None) if !forced => return Ok(None),
            // With the wrong library, each process would be a job of one rank, and none could tell.
            // One that is running is the right one, and may have set the variable itself.
            (None, Some(rank)) if !forced && !is_running() => {
                let reason = format!(
                    "{rank} shows a launcher that does not say how many processes it started: \
                     to join them by MPI, set SHARDTENSOR_TRANSPORT=mpi; {TO_RUN_ALONE}"
                );
                return Err(Error::invalid("launch", reason));
            }
            _ => {}
        }
        let sign = size.or(rank);
        let libraries = match sign.map(|sign| sign.0) {
            Some("OMPI_COMM_WORLD_SIZE") => [OPEN_MPI, STANDARD].concat(),
            Some(name)
                if name != "PMI_SIZE"
                    && text("PMIX_RANK").is_some()
                    && text("PALS_RANKID").is_none() =>
            {
                [OPEN_MPI, MPICH, CRAY, STANDARD].concat()
            }
            _ => [MPICH, CRAY, STANDARD, OPEN_MPI].concat(),
        };
        let least = rank.map(|rank| rank.1.saturating_add(1)).max(foreign.map(|size| size.1));
        Ok(Some(Self { sign, size: size.map(|size| size.1), least: least.unwrap_or(1), libraries }))
    }

    pub(super) fn load(&self) -> Result<Api> {
        if let Some(api) = Self::running() {
            return api;
        }
        let reason = |error: Error| error.to_string().trim_start_matches("MPI: ").to_owned();
        if let Some(name) = env::var_os("SHARDTENSOR_MPI_LIB") {
            let explain = |error| {
                fault(format!(
                    "cannot use SHARDTENSOR_MPI_LIB={}: {}",
                    name.display(),
                    reason(error)
                ))
            };
            return Api::load(&name).map_err(explain);
        }
        let mut reasons = Vec::new();
        for name in &self.libraries {
            match Api::load(name.as_ref()).map_err(reason) {
                Ok(api) => return Ok(api),
                // Of the many that are not there, the first stands for all.
                Err(reason) if reasons.is_empty() || !reason.starts_with(name) => {
                    reasons.push(reason)
                }
                Err(_) => {}
            }
        }
        let cause =
            self.sign.map_or("MPI was asked for".into(), |sign| format!("{sign} shows a launcher"));
        Err(fault(format!(
            "{cause}, but none of {} could be loaded ({}): set SHARDTENSOR_MPI_LIB to the path of \
             the launcher's library; {TO_RUN_ALONE}",
            self.libraries.join(", "),
            reasons.join("; ")
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::MpiLauncher;

    /// The size and the first library, or the start of the refusal.
    fn detect(variables: &str, forced: bool) -> String {
        let value = |name: &str| {
            let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.into_iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        match MpiLauncher::from_variables(value, forced, || variables.contains("running")) {
            Ok(None) => "threads".into(),
            Ok(Some(found)) => format!("{:?} by {}", found.size, found.libraries[0]),
            Err(error) => error.to_string().split(' ').take(2).collect::<Vec<_>>().join(" "),
        }
    }

    #[test]
    fn each_launcher_leads_to_its_library_or_to_a_refusal() {
        for (variables, expected) in [
            ("", "threads"),
            ("SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", "threads"),
            ("RANK=0 WORLD_SIZE=1", "threads"),
            ("SLURM_STEP_NUM_TASKS=8 OMPI_COMM_WORLD_SIZE=3", "Some(3) by libmpi.so.40"),
            ("PMI_SIZE=2 RANK=1 WORLD_SIZE=2", "Some(2) by libmpi.so.12"),
            ("SLURM_STEP_NUM_TASKS=8 PMIX_RANK=0", "Some(8) by libmpi.so.40"),
            ("SLURM_STEP_NUM_TASKS=8", "Some(8) by libmpi.so.12"),
            ("PRTE_LAUNCHED=1 PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1", "launch: PMIX_RANK=0"),
            ("PMIX_RANK=0 running", "None by libmpi.so.40"),
            ("PMI_PORT=a:1 PMI_ID=1", "launch: PMI_ID=1"),
            ("PMI_PORT=a:1 PMI_ID=0 SLURM_STEP_NUM_TASKS=1", "launch: PMI_ID=0"),
            ("OMPI_COMM_WORLD_SIZE=2 RANK=0 WORLD_SIZE=4", "Some(2) by libmpi.so.40"),
            ("PMI_SIZE=2 RANK=0 WORLD_SIZE=4 TORCHELASTIC_RUN_ID=a", "launch: WORLD_SIZE=4"),
            ("PALS_APID=a PALS_RANKID=1", "launch: PALS_RANKID=1"),
            ("RANK=0 WORLD_SIZE=2", "launch: WORLD_SIZE=2"),
            ("SLURM_STEP_NUM_TASKS=2 RANK=0 WORLD_SIZE=16", "launch: WORLD_SIZE=16"),
        ] {
            assert_eq!(detect(variables, false), expected, "{variables}");
        }
        assert_eq!(detect("PRTE_LAUNCHED=1 PMIX_RANK=1", true), "None by libmpi.so.40");
        assert_eq!(detect("PALS_RANKID=1 PMIX_RANK=1", true), "None by libmpi.so.12");
    }
}
