//! What `knn` and `radius` share: read, search, write and report.

use std::fmt;
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use shardtensor::candle::{DType, Tensor};
use shardtensor::io::write_safetensors;
use shardtensor::search::{Method, SearchOptions};
use shardtensor::{ReduceOp, Result, ShardTensor, World};

use crate::Job;
use crate::input::Input;
use crate::output::{check_output, check_safetensors};
use crate::progress::{advance, stage};

#[derive(clap::Args)]
pub struct Search {
    /// The cloud to search, in any format that `info` reads
    points: PathBuf,
    /// The points whose neighbors are wanted [default: POINTS]
    #[arg(long, value_name = "FILE")]
    queries: Option<PathBuf>,
    /// Leave point i out of the neighbors of query i
    #[arg(long)]
    exclude_self: bool,
    /// How the ranks work together; the result is the same
    #[arg(long, default_value = "auto", value_parser = PossibleValuesParser::new(["auto", "ring", "routed"]).try_map(|name| name.parse::<Method>()))]
    method: Method,
    /// The file to write
    #[arg(short, long, value_name = "OUT.safetensors")]
    output: PathBuf,
    #[command(flatten)]
    job: Job,
    #[command(flatten)]
    input: Input,
    /// The columns of the queries [default: as for POINTS, if the extension is the same]
    #[arg(long, value_name = "A,B,C", value_delimiter = ',', requires = "queries")]
    query_columns: Vec<String>,
    /// The tensor that holds the queries [default: likewise]
    #[arg(long, value_name = "NAME", requires = "queries")]
    query_tensor: Option<String>,
}

/// The tensors to write, and the handler that made them.
pub struct Found {
    pub tensors: Vec<(&'static str, ShardTensor)>,
    pub method: &'static str,
}

#[derive(Serialize)]
struct Summary {
    points: usize,
    ranks: usize,
    transport: &'static str,
    method: &'static str,
    bytes_sent: i64,
    seconds: Seconds,
}

#[derive(Serialize)]
struct Seconds {
    read: f64,
    search: f64,
    write: f64,
}

impl Search {
    /// `find` takes the points and the queries.
    pub fn run(
        &self,
        find: impl Fn(&ShardTensor, &ShardTensor, SearchOptions) -> Result<Found> + Sync,
    ) -> Result<()> {
        self.job.run(|world| {
            check_output(&self.output, [&self.points].into_iter().chain(&self.queries))?;
            check_safetensors(&self.output)?;
            let ((points, queries), read) = stage(world, "reading", || self.read(world))?;

            let mut options =
                SearchOptions::new().exclude_self(self.exclude_self).method(self.method);
            if world.rank() == 0 {
                options = options.on_progress(advance);
            }
            let before = world.traffic().bytes();
            let (Found { tensors, method }, search) =
                stage(world, "searching", || find(&points, &queries, options))?;
            let sent = Tensor::new((world.traffic().bytes() - before) as i64, world.device())?;
            let bytes_sent = world.comm().all_reduce(&sent, ReduceOp::Sum)?.to_scalar()?;

            let named: Vec<_> = tensors.iter().map(|(name, tensor)| (*name, tensor)).collect();
            let ((), write) = stage(world, "writing", || write_safetensors(&self.output, &named))?;
            Ok(Summary {
                points: points.dim(0)?,
                ranks: world.size(),
                transport: world.transport(),
                method,
                bytes_sent,
                seconds: Seconds { read, search, write },
            })
        })
    }

    fn read(&self, world: &World) -> Result<(ShardTensor, ShardTensor)> {
        const UNUSED: &str = "they have no neighbors and are nobody's";
        let points = self.input.cloud(&self.points, world, UNUSED)?.1;
        let Some(path) = &self.queries else { return Ok((points.clone(), points)) };
        let queries = self.query_input(path).cloud(path, world, UNUSED)?.1;
        if points.dtype() == queries.dtype() {
            return Ok((points, queries));
        }
        let exact = if [&points, &queries].iter().any(|cloud| cloud.dtype() == DType::F64) {
            DType::F64
        } else {
            DType::F32
        };
        Ok((points.to_dtype(exact)?, queries.to_dtype(exact)?))
    }

    fn query_input(&self, path: &Path) -> Input {
        let extension = |path: &Path| path.extension().map(|text| text.to_ascii_lowercase());
        let mut input = self.input.clone();
        if extension(path) != extension(&self.points) {
            (input.columns, input.tensor) = (Vec::new(), None);
        }
        if !self.query_columns.is_empty() {
            input.columns.clone_from(&self.query_columns);
        }
        input.tensor = self.query_tensor.clone().or(input.tensor);
        input
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { points, ranks, transport, method, bytes_sent, seconds } = self;
        let (Seconds { read, search, write }, plural) =
            (seconds, if *ranks == 1 { "" } else { "s" });
        writeln!(
            f,
            "searched {points} points on {ranks} rank{plural} ({transport}, {method}), sending {bytes_sent} bytes"
        )?;
        write!(f, "read {read:.3} s, search {search:.3} s, write {write:.3} s")
    }
}
