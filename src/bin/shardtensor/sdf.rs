//! `shardtensor sdf`.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use shardtensor::candle::DType;
use shardtensor::geometry::signed_distance;
use shardtensor::{Result, World, io};

use crate::Job;
use crate::input::Input;
use crate::output::{check_output, is_vtu};
use crate::progress::stage;

#[derive(clap::Args)]
pub struct Sdf {
    /// A surface of triangles or polygons, in any format that `info` reads
    mesh: PathBuf,
    /// The points whose distance is wanted; the input options are for these
    #[arg(long, value_name = "POINTS")]
    at: PathBuf,
    /// A .safetensors or .vtu file, for each point's `distance`, `closest` and `face`
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    job: Job,
    #[command(flatten)]
    input: Input,
}

#[derive(Serialize)]
struct Report {
    points: usize,
    triangles: usize,
    inside: i64,
    ranks: usize,
    transport: &'static str,
    seconds: Seconds,
}

#[derive(Serialize)]
struct Seconds {
    read: f64,
    search: f64,
    write: f64,
}

impl Sdf {
    pub fn run(&self) -> Result<()> {
        check_output(&self.output, [&self.mesh, &self.at])?;
        let as_vtu = is_vtu(&self.output)?;
        self.job.run(|world| self.measure(world, as_vtu))
    }

    fn measure(&self, world: &World, as_vtu: bool) -> Result<Report> {
        let read = || {
            Ok((
                Input::surface(&self.mesh, world)?,
                self.input.cloud(&self.at, world, "they get NaN and the face -1")?,
            ))
        };
        let (((vertices, triangles), (file, points)), read) = stage(world, "reading", read)?;
        let points =
            if points.dtype() == DType::F64 { points } else { points.to_dtype(DType::F32)? };
        let (found, search) =
            stage(world, "searching", || signed_distance(&points, &vertices, &triangles.faces))?;
        // The file's own numbers of its faces.
        let face = triangles
            .cells
            .index_select(&found.face.relu()?, 0)?
            .masked_fill(&found.face.lt(0)?, -1)?;
        let fields = [("distance", &found.distance), ("closest", &found.closest), ("face", &face)];
        let ((), write) = stage(world, "writing", || {
            if !as_vtu {
                return io::write_safetensors(&self.output, &fields);
            }
            let cells = (file.has_edges() && self.input.tensor.is_none())
                .then(|| file.cells())
                .transpose()?;
            io::write_vtu(&self.output, &points, cells.as_ref(), &fields)
        })?;
        Ok(Report {
            points: points.dim(0)?,
            triangles: triangles.faces.dim(0)?,
            inside: found.distance.lt(0.)?.to_dtype(DType::I64)?.sum_all()?.to_scalar()?,
            ranks: world.size(),
            transport: world.transport(),
            seconds: Seconds { read, search, write },
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { points, triangles, inside, seconds: Seconds { read, search, write }, .. } = self;
        writeln!(f, "{inside} of {points} points are inside a surface of {triangles} triangles")?;
        write!(f, "read {read:.3} s, search {search:.3} s, write {write:.3} s")
    }
}
