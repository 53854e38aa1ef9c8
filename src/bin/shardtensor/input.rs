//! How input files are read.

use std::path::Path;

use clap::{Args, ValueEnum};
use shardtensor::io::{DataFile, DecimalMark, ReadOptions};
use shardtensor::{Result, World};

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
}
