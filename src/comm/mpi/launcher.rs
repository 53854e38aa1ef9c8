//! Tells whether `mpirun` or `srun` started this process, and finds the library that goes with it.

use std::env;

use super::abi::{Api, fault};
use crate::error::Result;

const OPEN_MPI: &[&str] = &["libmpi.so.40", "libmpi.40.dylib"];
const MPICH: &[&str] = &["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12", "libmpi.12.dylib"];
const STANDARD: &[&str] = &["libmpi_abi.so.1", "libmpi_abi.so.0", "libmpi_abi.so", "libmpi.so"];

/// The launcher that started this process.
pub(crate) struct MpiLauncher {
    /// How many processes it started.
    pub size: usize,
    libraries: Vec<&'static str>,
}

impl MpiLauncher {
    pub fn detect() -> Option<Self> {
        Self::from_variables(|name| env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name| variable(name)?.parse::<usize>().ok();
        // A shell in a Slurm allocation is a step of one task, and may have no MPI at all.
        let srun = number("SLURM_STEP_NUM_TASKS").filter(|&tasks| tasks > 1);
        let (size, libraries) = match (number("OMPI_COMM_WORLD_SIZE"), number("PMI_SIZE"), srun) {
            (Some(size), ..) => (size, [OPEN_MPI, STANDARD].concat()),
            (_, Some(size), _) => (size, [MPICH, STANDARD, OPEN_MPI].concat()),
            (.., Some(size)) if variable("PMIX_RANK").is_some() => {
                (size, [OPEN_MPI, MPICH, STANDARD].concat())
            }
            (.., Some(size)) => (size, [MPICH, STANDARD, OPEN_MPI].concat()),
            _ => return None,
        };
        Some(Self { size, libraries })
    }

    pub(super) fn load(&self) -> Result<Api> {
        if let Some(name) = env::var_os("SHARDTENSOR_MPI_LIB") {
            let explain = |error| {
                fault(format!("cannot use SHARDTENSOR_MPI_LIB={}: {error}", name.display()))
            };
            return Api::load(&name).map_err(explain);
        }
        let found = self.libraries.iter().find_map(|name| Api::load(name.as_ref()).ok());
        found.ok_or_else(|| {
            fault(format!(
                "a launcher started this process, but none of {} could be loaded; \
                 set SHARDTENSOR_MPI_LIB to the path of the launcher's library",
                self.libraries.join(", ")
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::MpiLauncher;

    fn detect(variables: &[(&str, &str)]) -> Option<(usize, &'static str)> {
        let variable =
            |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_owned());
        MpiLauncher::from_variables(variable).map(|found| (found.size, found.libraries[0]))
    }

    #[test]
    fn each_launcher_leads_to_its_library() {
        let srun = ("SLURM_STEP_NUM_TASKS", "8");
        assert_eq!(detect(&[]), None);
        assert_eq!(detect(&[("SLURM_STEP_NUM_TASKS", "1")]), None);
        assert_eq!(detect(&[srun, ("OMPI_COMM_WORLD_SIZE", "3")]), Some((3, "libmpi.so.40")));
        assert_eq!(detect(&[("PMI_SIZE", "2")]), Some((2, "libmpi.so.12")));
        assert_eq!(detect(&[srun, ("PMIX_RANK", "0")]), Some((8, "libmpi.so.40")));
        assert_eq!(detect(&[srun]), Some((8, "libmpi.so.12")));
    }
}
