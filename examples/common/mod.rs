//! What the examples share.

use shardtensor::{DeviceKind, Error, Launcher, Result};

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
    pub fn launcher(&self, threads: usize) -> Launcher {
        Launcher::new().ranks(self.ranks).default_ranks(threads).device(self.device)
    }
}

/// Prints the first and the last loss, and fails unless they fell and all are those of one rank.
#[allow(dead_code, reason = "not every example trains")]
pub fn compare_losses(losses: &[f64], alone: &[f64]) -> Result<()> {
    let errors: Vec<f64> =
        losses.iter().zip(alone).map(|(loss, alone)| (loss / alone - 1.).abs()).collect();
    let (first, last) = (losses[0], losses[losses.len() - 1]);
    let worst = errors.iter().copied().fold(0., f64::max);
    println!(
        "loss {first:.6} -> {last:.6} in {} steps, within {worst:.1e} of one rank's",
        losses.len()
    );
    if last < first && errors.iter().all(|&error| error < 1e-3) {
        return Ok(());
    }
    Err(Error::other(format!("the losses are {losses:?}, but on one rank {alone:?}")))
}
