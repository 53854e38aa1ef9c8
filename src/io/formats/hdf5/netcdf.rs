//! NetCDF's variables and dimensions, among the datasets of an HDF5 file.

use std::collections::HashMap;
use std::io::Result;

use hdf5_reader::Dataset;

use super::dataset::{Stored, explain};
use super::masking::{Masking, numbers};
use crate::io::formats::Contents;
use crate::io::formats::messages::{left_out, listed};

/// Marks a variable that has the name of a dimension, and is not its coordinate.
const NOT_A_COORDINATE: &str = "_nc4_non_coord_";

pub fn contents(mut datasets: Vec<(String, Result<Dataset>)>) -> Result<Contents> {
    datasets.retain(|(_, found)| !found.as_ref().is_ok_and(is_bare_dimension));
    // A dimension that can grow is as long as its longest variable.
    let mut lengths = HashMap::<usize, u64>::new();
    for dataset in datasets.iter().flat_map(|(_, found)| found) {
        for (id, &length) in dimensions(dataset).into_iter().zip(dataset.shape()) {
            lengths.entry(id).and_modify(|most| *most = length.max(*most)).or_insert(length);
        }
    }
    let (mut arrays, mut unmasked, mut misfits) = (Vec::new(), Vec::new(), Vec::new());
    for (name, found) in datasets {
        let name = name.replace(NOT_A_COORDINATE, "");
        let array = found.and_then(|mut dataset| {
            let shape =
                Vec::from_iter(dimensions(&dataset).iter().filter_map(|id| lengths.get(id)));
            if shape.len() == dataset.ndim() {
                let shape = Vec::from_iter(shape.into_iter().copied());
                dataset = dataset.with_padded_shape(&shape).map_err(explain)?;
            }
            let stored = Stored::new(&name, dataset)?;
            let masking = Masking::of(&stored)?;
            unmasked.extend(masking.is_lost().then(|| name.clone()));
            misfits.extend(masking.misfits.iter().map(|key| format!("{name}:{key}")));
            Ok(masking.apply(stored))
        });
        arrays.push((name, array));
    }
    let mut contents = Contents::of_tensors(arrays)?;
    let note = "integers have no NaN, so missing values are as stored in";
    contents.notes.extend(listed(&unmasked).map(|names| format!("{note} {names}")));
    contents.notes.extend(left_out("attributes that do not fit their variable's type", &misfits));
    Ok(contents)
}

fn is_bare_dimension(dataset: &Dataset) -> bool {
    let name = dataset.attribute("NAME").and_then(|name| name.read_string());
    name.is_ok_and(|name| name.starts_with("This is a netCDF dimension but not a netCDF variable"))
}

/// The ids of a variable's dimensions, if the file has them.
fn dimensions(dataset: &Dataset) -> Vec<usize> {
    let is_coordinate = dataset.attribute("CLASS").is_ok();
    let ids = numbers(dataset, "_Netcdf4Coordinates")
        .or_else(|| numbers(dataset, "_Netcdf4Dimid").filter(|_| is_coordinate));
    ids.into_iter().flat_map(|(_, ids)| ids).filter_map(|id| id.int().ok()).collect()
}
