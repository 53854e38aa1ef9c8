//! The readers. They know no ranks.
//!
//! Opening a file checks its header against its length and gives its [`Contents`]: shapes, with a
//! way to read any range of rows later.

/// Returns an error that says what is wrong with the file.
macro_rules! refuse {
    ($($reason:tt)+) => {
        return Err($crate::io::formats::fault(format!($($reason)+)))
    };
}

mod array;
mod contents;
mod data_array;
mod input;
mod las;
mod matrix_market;
mod messages;
mod npy;
mod obj;
mod ply;
mod python;
mod records;
mod safetensors;
mod scalar;
mod stl;
mod table;
mod vtk;

use std::io::Result;
use std::path::Path;

pub(super) use array::Array;
pub(super) use contents::{CellRun, CellSink, Contents, EdgeRows};
use input::Source;
pub(super) use messages::fault;
use messages::{left_out, quoted, without_z};
pub(super) use safetensors::safetensors_dtype;
pub(super) use vtk::xml_type;

use super::ReadOptions;
use super::cell_kind::CellKind;

/// Opens a file in the format that its extension names.
pub(super) fn open(path: &Path, options: &ReadOptions) -> Result<Contents> {
    let source = Source::new(path)?;
    let extension = path.extension().unwrap_or_default();
    let extension = extension.to_string_lossy().to_ascii_lowercase();
    let open = match &*extension {
        "pts" => return table::open(source, options, table::Kind::CountedPoints),
        "csv" | "tsv" | "txt" | "xyz" if !options.edge_list => {
            return table::open(source, options, table::Kind::Points);
        }
        "csv" | "tsv" | "txt" | "edges" | "edgelist" | "el" | "cites" => {
            return table::open(source, options, table::Kind::Edges);
        }
        "npy" => npy::open,
        "safetensors" => safetensors::open,
        "ply" => ply::open,
        "las" | "laz" => las::open,
        "obj" => obj::open,
        "stl" => stl::open,
        "vtk" => vtk::open_legacy,
        "vtu" | "vtp" | "vti" | "vtr" | "vts" => vtk::open_xml,
        "pvtu" | "pvtp" | "pvti" | "pvtr" | "pvts" => vtk::open_xml,
        "mtx" => matrix_market::open,
        _ => refuse!(
            "unknown format: the extension is none of .npy, .safetensors, .ply, .las, .laz, .csv, \
             .tsv, .txt, .xyz, .pts, .vtu, .vtp, .vtk, .obj, .stl, .mtx, .edges, .edgelist, .el and .cites"
        ),
    };
    if !options.columns.is_empty() {
        refuse!("columns can be chosen in delimited text only");
    }
    open(source)
}
