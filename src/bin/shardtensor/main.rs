//! The `shardtensor` command: arguments, progress and printing.

mod doctor;
mod export;
mod extent;
mod info;
mod input;
mod knn;
mod output;
mod partition;
mod progress;
mod radius;
mod sample;
mod sdf;
mod search;

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::{Args, Parser};
use serde::Serialize;
use shardtensor::{DeviceKind, Error, Launcher, Result, World};

/// Works on point clouds, meshes and graphs too big for one device, on threads or under mpirun.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Shows what each rank runs on, checks every collective, and times some
    Doctor(doctor::Doctor),
    /// Joins a checkpoint into one safetensors file
    Export(export::Export),
    /// Shows what is read from a file
    Info(info::Info),
    /// Finds the exact k nearest neighbors of each query
    Knn(knn::Knn),
    /// Divides the nodes of a mesh or graph into parts
    Partition(partition::Partition),
    /// Finds all neighbors within a distance of each query
    Radius(radius::Radius),
    /// Picks points of a cloud, or draws points on a surface
    Sample(sample::Sample),
    /// Finds the signed distance of each point from a surface
    Sdf(sdf::Sdf),
}

/// The options of every subcommand.
#[derive(Args)]
struct Job {
    /// Run N ranks as threads [default: 1, or one for each process of mpirun]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// cpu or cuda [default: SHARDTENSOR_DEVICE, or cpu]
    #[arg(long)]
    device: Option<DeviceKind>,
    /// Print the report as one line of JSON
    #[arg(long)]
    json: bool,
}

impl Job {
    /// Runs `program` on every rank, and prints rank 0's report if all of them succeed.
    fn run<R: Serialize + Display + Send>(
        &self,
        program: impl Fn(&World) -> Result<R> + Sync,
    ) -> Result<()> {
        let outcomes = Launcher::new().ranks(self.ranks).device(self.device).run(|world| {
            match program(world) {
                // Every rank has these alike, so no rank is to blame.
                outcome @ (Ok(_) | Err(Error::File { .. } | Error::Invalid { .. })) => {
                    Ok((world.rank() == 0).then_some(outcome))
                }
                Err(error) => Err(error),
            }
        })?;
        let Some(report) = outcomes.into_iter().flatten().next().transpose()? else {
            return Ok(());
        };
        let text = match self.json {
            true => serde_json::to_string(&report).map_err(Error::other)?,
            false => report.to_string(),
        };
        match writeln!(std::io::stdout(), "{text}") {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn main() -> ExitCode {
    shardtensor::exit_code(match Command::parse() {
        Command::Doctor(command) => command.run(),
        Command::Export(command) => command.run(),
        Command::Info(command) => command.run(),
        Command::Knn(command) => command.run(),
        Command::Partition(command) => command.run(),
        Command::Radius(command) => command.run(),
        Command::Sample(command) => command.run(),
        Command::Sdf(command) => command.run(),
    })
}
