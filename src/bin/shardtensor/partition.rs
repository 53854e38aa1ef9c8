//! `shardtensor partition`.

use std::fmt;
use std::path::PathBuf;

use clap::ValueEnum;
use serde::Serialize;
use shardtensor::Placement::Shard;
use shardtensor::io::{self, DataFile, Edges, ReadOptions};
use shardtensor::{Error, Result, ShardTensor, World, partition};

use crate::Job;
use crate::input::Input;
use crate::output::{check_output, is_vtu};
use crate::progress::{stage, tell};

#[derive(clap::Args)]
pub struct Partition {
    /// A mesh or a graph
    file: PathBuf,
    /// The number of parts
    #[arg(long, value_name = "P", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    parts: u32,
    /// How to divide the nodes
    #[arg(long)]
    method: Method,
    /// A .safetensors or .vtu file, for each node's `owner`
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    job: Job,
    #[command(flatten)]
    input: Input,
}

#[derive(Clone, Copy, ValueEnum)]
enum Method {
    /// Equal ranges of ids
    Ranges,
    /// Recursive coordinate bisection, for a mesh
    Bisection,
    /// METIS, which needs the whole graph on one rank
    Metis,
}

#[derive(Serialize)]
struct Report {
    nodes: usize,
    edges: usize,
    cut_edges: usize,
    halo_rows: usize,
    imbalance: f64,
}

impl Partition {
    pub fn run(&self) -> Result<()> {
        check_output(&self.output, [&self.file])?;
        let as_vtu = is_vtu(&self.output)?;
        self.job.run(|world| self.divide(world, as_vtu))
    }

    fn divide(&self, world: &World, as_vtu: bool) -> Result<Report> {
        let file = self.input.open(&self.file, world, ReadOptions::new().edge_list())?;
        let (edges, _) = stage(world, "reading", || file.edges())?;
        let nodes = edges.destination_count;
        if edges.source_count != nodes {
            let reason = format!(
                "{}: the graph is not square: it has {} sources and {nodes} destinations",
                self.file.display(),
                edges.source_count
            );
            return Err(Error::invalid("partition", reason));
        }
        let points = as_vtu.then(|| file.points()).transpose()?;
        let (owners, _) = stage(world, "partitioning", || self.owners(world, &file, &edges))?;
        let quality =
            partition::quality(&edges.sources, &edges.destinations, &owners, self.parts as usize)?;
        let ids = edges.ids.iter().map(|ids| ("id", ids));
        let names = edges.names.iter().map(|names| ("name", names));
        let fields: Vec<_> = [("owner", &owners)].into_iter().chain(ids).chain(names).collect();
        match points {
            Some(points) => io::write_vtu(&self.output, &points, Some(&file.cells()?), &fields)?,
            None => io::write_safetensors(&self.output, &fields)?,
        }
        let (cut_edges, halo_rows, imbalance) =
            (quality.cut_edges, quality.halo_rows, quality.imbalance);
        Ok(Report { nodes, edges: edges.sources.elem_count(), cut_edges, halo_rows, imbalance })
    }

    fn owners(&self, world: &World, file: &DataFile, edges: &Edges) -> Result<ShardTensor> {
        let (nodes, parts) = (edges.destination_count, self.parts as usize);
        match self.method {
            Method::Ranges => {
                ShardTensor::arange(0, nodes as i64, &world.mesh(), &[Shard(0)])?
                    / nodes.div_ceil(parts).max(1) as f64
            }
            Method::Bisection => partition::bisect_owners(&file.points()?, parts),
            Method::Metis => {
                if world.size() > 1 {
                    tell(world, format_args!("note: METIS needs the whole graph on rank 0"));
                }
                partition::metis_owners(&edges.sources, &edges.destinations, nodes, parts)
            }
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { nodes, edges, cut_edges, halo_rows, imbalance } = self;
        write!(
            f,
            "{nodes} nodes, {edges} edges: {cut_edges} cut, {halo_rows} halo rows, largest part {imbalance:.3} times the mean"
        )
    }
}
