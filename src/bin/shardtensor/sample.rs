//! `shardtensor sample`.

use std::fmt;
use std::path::PathBuf;

use clap::ValueEnum;
use serde::Serialize;
use shardtensor::geometry::{FarthestOptions, farthest_points, surface_points, voxel_points};
use shardtensor::{Error, Result, ShardTensor, World, io};

use crate::Job;
use crate::input::Input;
use crate::output::{check_output, is_vtu};
use crate::progress::stage;

#[derive(clap::Args)]
pub struct Sample {
    /// A cloud, or for `surface` a mesh, in any format that `info` reads
    points: PathBuf,
    /// How many samples, for `farthest` and `surface`
    #[arg(short)]
    n: Option<usize>,
    /// How to choose them
    #[arg(long, default_value = "farthest")]
    method: Method,
    /// The point that `farthest` starts at [default: 0, or the first that is finite]
    #[arg(long, value_name = "ROW")]
    first: Option<usize>,
    /// The side of a voxel
    #[arg(long)]
    size: Option<f64>,
    /// The seed of `surface` [default: 0]
    #[arg(long)]
    seed: Option<u64>,
    /// A .safetensors or .vtu file
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    job: Job,
    #[command(flatten)]
    input: Input,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Method {
    /// Each point the farthest from all before it; writes `indices`
    Farthest,
    /// The first point of each voxel; writes `indices`
    Voxel,
    /// Random points by area; writes `points`, `normals` and `face`
    Surface,
}

#[derive(Serialize)]
struct Report {
    points: usize,
    samples: usize,
    ranks: usize,
    transport: &'static str,
    seconds: Seconds,
}

#[derive(Serialize)]
struct Seconds {
    read: f64,
    sample: f64,
    write: f64,
}

impl Sample {
    pub fn run(&self) -> Result<()> {
        check_output(&self.output, [&self.points])?;
        let as_vtu = is_vtu(&self.output)?;
        let fits = match (self.method, self.n, self.size) {
            (Method::Farthest, Some(_), None) => self.seed.is_none(),
            (Method::Voxel, None, Some(_)) => self.seed.is_none() && self.first.is_none(),
            (Method::Surface, Some(_), None) => self.first.is_none(),
            _ => false,
        };
        if !fits {
            let usage = "`farthest` takes -n and perhaps --first, `voxel` takes --size, and `surface` takes -n and perhaps --seed";
            return Err(Error::invalid("sample", usage));
        }
        self.job.run(|world| self.sample(world, as_vtu))
    }

    fn sample(&self, world: &World, as_vtu: bool) -> Result<Report> {
        let ((points, triangles), read) = stage(world, "reading", || match self.method {
            Method::Surface => Input::surface(&self.points, world)
                .map(|(vertices, triangles)| (vertices, Some(triangles))),
            _ => Ok((self.input.cloud(&self.points, world, "they are never picked")?.1, None)),
        })?;
        let count = self.n.unwrap_or_default();
        let (mut fields, sample) = stage(world, "sampling", || {
            if let Some(triangles) = &triangles {
                points.mesh().set_seed(self.seed.unwrap_or_default());
                let drawn = surface_points(&points, &triangles.faces, count)?;
                let face = triangles.cells.index_select(&drawn.face, 0)?;
                return Ok(vec![
                    ("normals", drawn.normals),
                    ("face", face),
                    ("points", drawn.points),
                ]);
            }
            let options =
                self.first.into_iter().fold(FarthestOptions::new(), FarthestOptions::first);
            let indices = self.size.map_or_else(
                || farthest_points(&points, count, &options),
                |size| voxel_points(&points, size),
            )?;
            let picked = as_vtu.then(|| points.index_select(&indices, 0)).transpose()?;
            Ok(Vec::from_iter(
                [("indices", indices)].into_iter().chain(picked.map(|picked| ("points", picked))),
            ))
        })?;
        let samples = fields[0].1.dim(0)?;
        let picked = fields.pop_if(|_| as_vtu);
        let fields: Vec<(&str, &ShardTensor)> =
            fields.iter().map(|(name, values)| (*name, values)).collect();
        let ((), write) = stage(world, "writing", || match &picked {
            Some((_, picked)) => io::write_vtu(&self.output, picked, None, &fields),
            None => io::write_safetensors(&self.output, &fields),
        })?;
        let (ranks, transport, seconds) =
            (world.size(), world.transport(), Seconds { read, sample, write });
        Ok(Report { points: points.dim(0)?, samples, ranks, transport, seconds })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { points, samples, seconds: Seconds { read, sample, write }, .. } = self;
        writeln!(f, "{samples} samples from {points} points")?;
        write!(f, "read {read:.3} s, sample {sample:.3} s, write {write:.3} s")
    }
}
