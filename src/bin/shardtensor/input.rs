//! How input files are read.

use std::path::Path;

use clap::{Args, ValueEnum};
use shardtensor::io::{DataFile, DecimalMark, ReadOptions, Triangles};
use shardtensor::{Error, Result, ShardTensor, World};

use crate::extent::Extent;
use crate::progress::tell;

#[derive(Args, Clone)]
#[command(next_help_heading = "Input")]
pub struct Input {
    /// The columns to take from delimited text: names, or numbers from 1
    #[arg(long, value_name = "A,B,C", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// The decimal mark of delimited text, where its numbers leave it open
    #[arg(long, value_name = "MARK")]
    pub decimal_mark: Option<Mark>,
    /// The tensor, array or field that holds the points; in a group, by its path
    #[arg(long, value_name = "NAME")]
    pub tensor: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Mark {
    Point,
    Comma,
}

impl Input {
    /// Opens a file on all ranks, and prints what had to be assumed.
    pub fn open(&self, path: &Path, world: &World, mut options: ReadOptions) -> Result<DataFile> {
        options = match self.decimal_mark {
            Some(Mark::Point) => options.decimal_mark(DecimalMark::Point),
            Some(Mark::Comma) => options.decimal_mark(DecimalMark::Comma),
            None => options,
        };
        let file = DataFile::open_with(path, &world.mesh(), &options.columns(&self.columns))?;
        for note in file.notes() {
            tell(world, format_args!("note: {}: {note}", path.display()));
        }
        Ok(file)
    }

    /// A file with its points. If some are not finite, it warns of what becomes of them.
    pub fn cloud(&self, path: &Path, world: &World, fate: &str) -> Result<(DataFile, ShardTensor)> {
        let file = self.open(path, world, ReadOptions::new())?;
        let cloud =
            self.tensor.as_ref().map_or_else(|| file.points(), |name| file.points_named(name))?;
        let (count, all, path) = (Extent::of(&cloud)?.non_finite, cloud.dim(0)?, path.display());
        if count > 0 {
            tell(
                world,
                format_args!("warning: {path}: {count} of {all} rows are non-finite; {fate}"),
            );
        }
        Ok((file, cloud))
    }

    /// The vertices and the triangles of a surface.
    pub fn surface(path: &Path, world: &World) -> Result<(ShardTensor, Triangles)> {
        let plain = Self { columns: Vec::new(), decimal_mark: None, tensor: None };
        let (file, name) = (plain.open(path, world, ReadOptions::new())?, path.display());
        let vertices = file.points()?;
        let triangles = file.cells()?.triangles(&vertices).map_err(|error| match error {
            Error::Invalid { .. } => Error::invalid("mesh", format!("{name}: {error}")),
            other => other,
        })?;
        if triangles.cells.elem_count() == 0 {
            return Err(Error::invalid("mesh", format!("{name}: there are no faces")));
        }
        if triangles.skipped > 0 {
            tell(
                world,
                format_args!(
                    "note: {name}: {} cells are points or lines, and are left out",
                    triangles.skipped
                ),
            );
        }
        Ok((vertices, triangles))
    }
}
