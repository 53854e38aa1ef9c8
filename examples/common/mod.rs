//! The flags that every example takes.

use shardtensor::{DeviceKind, Launcher, Result};

/// Where an example runs.
#[derive(clap::Args)]
pub struct Job {
    /// The number of ranks [default: a few threads, or the processes of mpirun].
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// cpu or cuda [default: SHARDTENSOR_DEVICE, or cpu].
    #[arg(long)]
    device: Option<DeviceKind>,
}

impl Job {
    /// A launcher for these flags. Without `--ranks` or `mpirun`, it starts `threads` ranks.
    pub fn launcher(&self, threads: usize) -> Result<Launcher> {
        let probe = Launcher::new().device(DeviceKind::Cpu);
        let on_threads = probe.run(|world| Ok(world.transport() == "threads"))?[0];
        Ok(Launcher::new().ranks(self.ranks.or(on_threads.then_some(threads))).device(self.device))
    }
}
