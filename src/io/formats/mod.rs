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
mod chunks;
mod contents;
mod data_array;
#[cfg(feature = "hdf5")]
mod hdf5;
mod input;
mod las;
mod lzf;
mod matrix_market;
mod messages;
mod npy;
mod npz;
mod obj;
mod pcd;
mod ply;
mod python;
mod records;
mod safetensors;
mod scalar;
mod stl;
mod table;
mod values;
mod vtk;
#[cfg(feature = "zarr")]
mod zarr;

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
    let extension = path.extension().unwrap_or_default();
    let extension = extension.to_string_lossy().to_ascii_lowercase();
    let check_options = || match options.columns.is_empty() {
        true => Ok(()),
        false => Err(fault("columns can be chosen in delimited text only")),
    };
    // A group or an array inside a store has no extension.
    let marks = ["zarr.json", ".zarray", ".zgroup"];
    if extension == "zarr" || marks.iter().any(|mark| path.join(mark).is_file()) {
        check_options()?;
        #[cfg(feature = "zarr")]
        return zarr::open(path);
        #[cfg(not(feature = "zarr"))]
        return Err(needs_feature("Zarr", "zarr"));
    }
    let source = Source::new(path)?;
    let open = match &*extension {
        "pts" => return table::open(source, options, table::Kind::CountedPoints),
        "csv" | "tsv" | "txt" | "xyz" if !options.edge_list => {
            return table::open(source, options, table::Kind::Points);
        }
        "csv" | "tsv" | "txt" | "edges" | "edgelist" | "el" | "cites" => {
            return table::open(source, options, table::Kind::Edges);
        }
        "npy" => npy::open,
        "npz" => npz::open,
        "safetensors" => safetensors::open,
        #[cfg(feature = "hdf5")]
        "h5" | "hdf5" | "hdf" | "he5" | "nc" | "nc4" => hdf5::open,
        #[cfg(not(feature = "hdf5"))]
        "h5" | "hdf5" | "hdf" | "he5" | "nc" | "nc4" => {
            return Err(needs_feature("HDF5 and NetCDF-4", "hdf5"));
        }
        "ply" => ply::open,
        "pcd" => pcd::open,
        "las" | "laz" => las::open,
        "obj" => obj::open,
        "stl" => stl::open,
        "vtk" => vtk::open_legacy,
        "vtu" | "vtp" | "vti" | "vtr" | "vts" => vtk::open_xml,
        "pvtu" | "pvtp" | "pvti" | "pvtr" | "pvts" => vtk::open_xml,
        "mtx" => matrix_market::open,
        _ => refuse!(
            "unknown format: the extension is none of .npy, .npz, .safetensors, .zarr, .h5, .hdf5, \
             .nc, .ply, .pcd, .las, .laz, .csv, .tsv, .txt, .xyz, .pts, .vtu, .vtp, .vti, .vtr, .vts, \
             .pvtu and the like, .vtk, .obj, .stl, .mtx, .edges, .edgelist, .el and .cites"
        ),
    };
    check_options()?;
    open(source)
}

#[cfg(not(all(feature = "hdf5", feature = "zarr")))]
fn needs_feature(formats: &str, feature: &str) -> std::io::Error {
    fault(format!(
        "this build does not read {formats}: add shardtensor's feature `{feature}`, as by \
         `cargo add shardtensor --features {feature}` or `cargo install --features {feature}`"
    ))
}
