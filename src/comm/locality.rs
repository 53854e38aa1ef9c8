//! How the ranks on one machine share it.

use std::collections::HashMap;
use std::num::NonZero;

use candle_core::DeviceLocation;
use serde::{Deserialize, Serialize};

use super::communicator::Communicator;
use super::settings::Settings;
use super::watchdog::Watchdog;
use crate::error::{Error, Result, ensure};
use crate::local::device::DeviceKind;

/// Where a rank runs.
#[derive(Serialize, Deserialize)]
pub(crate) struct Locality {
    host: String,
    /// The CPUs that the rank is allowed on.
    cpus: Vec<usize>,
    /// How many it may keep busy, which a container's quota makes fewer.
    quota: usize,
    device: DeviceKind,
}

impl Locality {
    /// Gives the caller its device, and returns the number of threads that is its fair part of the
    /// machine. Collective.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn bind(world: &Communicator, watchdog: &mut Option<Watchdog>) -> Result<usize> {
        let device = world.endpoint.settings.device;
        let all = world.all_gather_object(Communicator::START, &Self::here(device))?;
        for (rank, other) in all.iter().enumerate() {
            let (first, other) = (all[0].device, other.device);
            ensure!(first == other, "launch", "rank 0 runs on {first}, but rank {rank} on {other}");
        }
        let mine = &all[world.rank()];
        let slot = all[..world.rank()].iter().filter(|other| other.host == mine.host).count();
        let Settings { gpu, choices, .. } = world.endpoint.settings;
        let device = device.open(gpu.unwrap_or(slot), choices)?;
        if let (Some(gpu), DeviceLocation::Cuda { gpu_id }) = (gpu, device.location())
            && gpu != gpu_id
        {
            return Err(Error::other(format!("there is no GPU {gpu} in this process")));
        }
        world.endpoint.device.get_or_init(|| device);
        #[cfg(feature = "cuda")]
        if world.device().is_cuda() {
            world.connect_gpus(&mine.host, watchdog)?;
        }
        Ok(mine.threads_among(&all))
    }

    fn here(device: DeviceKind) -> Self {
        let quota = std::thread::available_parallelism().map_or(1, NonZero::get);
        let cpus = allowed_cpus().unwrap_or_else(|| (0..quota).collect());
        Self { host: host_name(), cpus, quota, device }
    }

    /// Each CPU is divided among the ranks that are allowed on it.
    fn threads_among(&self, all: &[Self]) -> usize {
        let neighbors: Vec<&Self> = all.iter().filter(|other| other.host == self.host).collect();
        let mut claims = HashMap::<usize, f64>::new();
        for &cpu in neighbors.iter().flat_map(|other| &other.cpus) {
            *claims.entry(cpu).or_default() += 1.;
        }
        let fair: f64 = self.cpus.iter().map(|cpu| 1. / claims[cpu]).sum();
        let limit =
            if self.quota < self.cpus.len() { self.quota / neighbors.len() } else { self.quota };
        // Thirds must add up to one.
        ((fair + 1e-6) as usize).min(limit).max(1)
    }
}

pub(crate) fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the length given is less than the buffer's, so a NUL remains.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    let len = name.iter().position(|&byte| byte == 0).unwrap_or_default();
    String::from_utf8_lossy(&name[..len]).into_owned()
}

#[cfg(target_os = "linux")]
fn allowed_cpus() -> Option<Vec<usize>> {
    // SAFETY: a zeroed set is valid, the size given is its own, and every CPU asked for is in it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        let known = libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0;
        known.then(|| {
            (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
        })
    }
}

#[cfg(not(target_os = "linux"))]
fn allowed_cpus() -> Option<Vec<usize>> {
    None
}

#[cfg(test)]
mod tests {
    use super::DeviceKind::Cpu;
    use super::Locality;

    fn threads(all: &[(&str, std::ops::Range<usize>, usize)]) -> Vec<usize> {
        let all: Vec<Locality> = (all.iter().cloned())
            .map(|(host, cpus, quota)| Locality {
                host: host.into(),
                cpus: cpus.collect(),
                quota,
                device: Cpu,
            })
            .collect();
        all.iter().map(|other| other.threads_among(&all)).collect()
    }

    #[test]
    fn ranks_share_the_cpus_of_their_own_machine() {
        assert_eq!(
            threads(&[("a", 0..9, 9), ("a", 0..9, 9), ("a", 0..9, 9), ("b", 0..9, 9)]),
            [3, 3, 3, 9]
        );
        assert_eq!(threads(&[("a", 0..4, 4), ("a", 0..4, 4), ("a", 4..8, 4)]), [2, 2, 4]);
        assert_eq!(threads(&[("a", 0..64, 4), ("a", 0..64, 4)]), [2, 2]);
        assert_eq!(threads(&[("a", 0..1, 1), ("a", 0..1, 1)]), [1, 1]);
    }
}
