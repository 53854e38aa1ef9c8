//! A rank's rows of a file.

use std::path::PathBuf;

use pyo3::prelude::*;
use shardtensor::Error;
use shardtensor::candle::Tensor;
use shardtensor::io::{DataFile, ReadOptions};

use crate::array::Array;
use crate::call::Arguments;

/// It also gives what the user should be told.
#[pyfunction]
pub fn read(
    arguments: Arguments,
    path: PathBuf,
    field: Option<String>,
    kind: String,
    columns: Option<Vec<String>>,
    nodes: Option<usize>,
) -> PyResult<(Vec<Array>, Vec<String>)> {
    let ((arrays, _), notes) = arguments.call_for(move |call| {
        let options = columns.into_iter().fold(ReadOptions::new(), ReadOptions::columns);
        let options = if kind == "edges" { options.edge_list() } else { options };
 let options = nodes.into_iter().fold(options, ReadOptions::node_count);
        let file = DataFile::open_with(path, &call.world.mesh(), &options)?;
        let mut notes = file.notes().to_vec();
        match (kind.as_str(), field) {
            ("points", None) => call.give(&file.points()?)?,
            ("points" | "edges", Some(name)) => call.give(&file.field(&name)?)?,
            ("cells", Some(name)) => call.give(&file.cell_field(&name)?)?,
            ("edges", None) => {
                let edges = file.edges()?;
                if edges.ids.is_some() || edges.names.is_some() {
                    notes.push("the nodes are numbered anew, in ascending order; num_nodes keeps their ids".into());
                }
                let ends = [edges.sources.to_local()?, edges.destinations.to_local()?];
                call.give_local(Tensor::stack(&ends, 0)?);
            }
            ("triangles", None) => {
                let triangles = file.cells()?.triangles(&file.points()?)?;
                if triangles.skipped > 0 {
                    notes.push(format!("{} cells have no area, and are left out", triangles.skipped));
                }
                call.give(&triangles.faces)?;
            }
            _ => {
                let reason = "the kind is points or edges, cells with a field, or triangles without one";
                return Err(Error::invalid("read", reason));
            }
        }
        Ok(notes)
    })?;
    Ok((arrays, notes))
}
