//! The formats that are written: safetensors and VTU.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::Path;

use candle_core::DType;
use safetensors::tensor::{Metadata, TensorInfo};

use super::cells::{Cells, Polyhedra};
use super::formats::{safetensors_dtype, xml_type};
use super::output::{Piece, write_pieces};
use super::team::{even_share, join_rows};
use crate::error::ensure;
use crate::local::copy;
use crate::local::device::zeros;
use crate::{Error, Result, ShardTensor};

/// Writes named tensors to one safetensors file, each rank its part. Communicates.
///
/// The file appears whole or not at all, and its bytes do not depend on the ranks, the shardings or
/// the order of `tensors`.
#[track_caller]
pub fn write_safetensors(path: impl AsRef<Path>, tensors: &[(&str, &ShardTensor)]) -> Result<()> {
    const OP: &str = "write_safetensors";
    ensure!(!tensors.is_empty(), OP, "there are no tensors to write");
    check_names(OP, tensors, |name| name != "__metadata__")?;
    // The widest first, so that every tensor is aligned.
    let mut tensors = tensors.to_vec();
    tensors.sort_by_key(|&(name, tensor)| (Reverse(tensor.dtype().size_in_bytes()), name));

    let (mut infos, mut pieces, mut end) = (Vec::new(), Vec::new(), 0);
    for &(name, tensor) in &tensors {
        let dtype =
            safetensors_dtype(tensor.dtype()).ok_or_else(|| unsupported(OP, name, tensor))?;
        let (piece, start) = (Piece::Tensor(tensor), end);
        end += piece.size();
        infos.push((
            name.to_owned(),
            TensorInfo { dtype, shape: tensor.dims().to_vec(), data_offsets: (start, end) },
        ));
        pieces.push(piece);
    }
    let mut header = serde_json::to_vec(&Metadata::new(None, infos).map_err(Error::other)?)
        .map_err(Error::other)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    pieces.splice(0..0, [size_of_next(header.len()), Piece::Bytes(header)]);
    write_pieces(OP, path.as_ref(), tensors[0].1.mesh(), &pieces)
}

/// Writes points, with their fields and cells, to a VTU file for ParaView. Communicates.
///
/// `points` has up to three coordinates, and each field one row a point. Both are written in their
/// global order, whatever their split. Without `cells`, each point is a cell. Fields of the cells
/// come by [`Cells::with_field`]. The file appears whole or not at all, and its bytes do not depend
/// on the ranks or the shardings.
#[track_caller]
pub fn write_vtu(
    path: impl AsRef<Path>,
    points: &ShardTensor,
    cells: Option<&Cells>,
    fields: &[(&str, &ShardTensor)],
) -> Result<()> {
    const OP: &str = "write_vtu";
    let dims = points.dims();
    ensure!(matches!(dims, [_, 1..=3]), OP, "points need the shape [points, 1 to 3], not {dims:?}");
    let count = dims[0];
    let point_data = vtk_fields(OP, fields, count, "points")?;
    let cells =
        cells.map_or_else(|| Cells::vertices(points.mesh(), count), |cells| Ok(cells.clone()))?;
    ensure!(
        cells.point_count == count,
        OP,
        "the cells are among {} points, but there are {count}",
        cells.point_count
    );

    let cell_fields = Vec::from_iter(cells.fields.iter().map(|(name, field)| (&**name, field)));
    let cell_data = vtk_fields(OP, &cell_fields, cells.count(), "cells")?;

    let mut lists = vec![
        ("connectivity", cells.corners.clone()),
        ("offsets", cells.ends.clone()),
        ("types", cells.kinds.clone()),
    ];
    // The layout from before VTK 9.4, which every version reads.
    if let Some(Polyhedra { faces, ends }) = cells.polyhedra.clone() {
        lists.extend([("faces", faces), ("faceoffsets", ends)]);
    }
    let mut sections = vec![("PointData", point_data)];
    sections.extend((!cell_data.is_empty()).then_some(("CellData", cell_data)));
    sections.extend([("Points", vec![("Points", for_vtk(points, Some(3))?)]), ("Cells", lists)]);
    let mut xml = format!(
        "<?xml version=\"1.0\"?>\n\
         <VTKFile type=\"UnstructuredGrid\" version=\"1.0\" byte_order=\"LittleEndian\" header_type=\"UInt64\">\n\
         <UnstructuredGrid>\n<Piece NumberOfPoints=\"{count}\" NumberOfCells=\"{}\">\n",
        cells.count()
    );
    let mut pieces = Vec::new();
    for (section, arrays) in &sections {
        xml += &format!("<{section}>\n");
        for (name, tensor) in arrays {
            xml += &format!(
                "<DataArray type=\"{}\" Name=\"{}\" NumberOfComponents=\"{}\" format=\"appended\" offset=\"{}\"/>\n",
                xml_type(tensor.dtype()).ok_or_else(|| unsupported(OP, name, tensor))?,
                quick_xml::escape::escape(*name),
                tensor.dims()[1..].iter().product::<usize>(),
                pieces.iter().map(Piece::size).sum::<usize>(),
            );
            pieces.extend([size_of_next(Piece::Tensor(tensor).size()), Piece::Tensor(tensor)]);
        }
        xml += &format!("</{section}>\n");
    }
    xml += "</Piece>\n</UnstructuredGrid>\n<AppendedData encoding=\"raw\">\n_";
    pieces.insert(0, Piece::Bytes(xml.into()));
    pieces.push(Piece::Bytes("\n</AppendedData>\n</VTKFile>\n".into()));
    write_pieces(OP, path.as_ref(), points.mesh(), &pieces)
}

/// Checks the fields of `count` points or cells, and gives them dtypes that VTK has.
#[track_caller]
fn vtk_fields<'a>(
    op: &'static str,
    fields: &[(&'a str, &ShardTensor)],
    count: usize,
    owners: &str,
) -> Result<Vec<(&'a str, ShardTensor)>> {
    check_names(op, fields, |name| !name.is_empty() && !name.contains(char::is_control))?;
    for (name, field) in fields {
        let dims = field.dims();
        ensure!(
            dims.split_first().is_some_and(|(&rows, rest)| rows == count && !rest.contains(&0)),
            op,
            "the field {name:?} has the shape {dims:?}, but there are {count} {owners}"
        );
    }
    fields.iter().map(|&(name, field)| Ok((name, for_vtk(field, None)?))).collect()
}

/// VTK has no floats below 32 bits, and its points have three coordinates.
fn for_vtk(tensor: &ShardTensor, width: Option<usize>) -> Result<ShardTensor> {
    let narrow = tensor.dtype().is_float() && tensor.dtype().size_in_bytes() < 4;
    let missing = width.map_or(0, |width| width - tensor.dims()[1]);
    if !narrow && missing == 0 {
        return Ok(tensor.clone());
    }
    let mut mine = even_share(tensor)?;
    if narrow {
        mine = mine.to_dtype(DType::F32)?;
    }
    if missing > 0 {
        let zeros = zeros((mine.dims()[0], missing), mine.dtype(), mine.device())?;
        mine = copy::join(&[mine, zeros], 1)?;
    }
    join_rows(tensor.mesh(), mine)
}

fn size_of_next(size: usize) -> Piece<'static> {
    Piece::Bytes((size as u64).to_le_bytes().into())
}

fn check_names(
    op: &'static str,
    tensors: &[(&str, &ShardTensor)],
    allowed: fn(&str) -> bool,
) -> Result<()> {
    let mut seen = HashSet::new();
    for (name, _) in tensors {
        ensure!(allowed(name), op, "the format does not allow the name {name:?}");
        ensure!(seen.insert(name), op, "two tensors are named {name:?}");
    }
    Ok(())
}

fn unsupported(op: &'static str, name: &str, tensor: &ShardTensor) -> Error {
    Error::invalid(op, format!("the format has no {:?}, the dtype of {name:?}", tensor.dtype()))
}
