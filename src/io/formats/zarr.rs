//! Zarr 2 and 3, in a folder: one array, or a group of them.

use std::collections::HashSet;
use std::io::Result;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use zarrs::array::{ArrayBytes, ArrayShardedExt, ArraySubset, DataType, data_type};
use zarrs::filesystem::FilesystemStore;

use super::array::Array;
use super::chunks::checked_sides;
use super::messages::{guarded, packing_note};
use super::scalar::{Order, Scalar};
use super::values::element_count;
use super::{Contents, fault};
use crate::disk::refresh;
use crate::local::memory::check_allocation;

const TYPES: [(fn() -> DataType, Scalar); 13] = [
    (data_type::bool, Scalar::U8),
    (data_type::int8, Scalar::I8),
    (data_type::uint8, Scalar::U8),
    (data_type::int16, Scalar::I16),
    (data_type::uint16, Scalar::U16),
    (data_type::int32, Scalar::I32),
    (data_type::uint32, Scalar::U32),
    (data_type::int64, Scalar::I64),
    (data_type::uint64, Scalar::U64),
    (data_type::float16, Scalar::F16),
    (data_type::bfloat16, Scalar::BF16),
    (data_type::float32, Scalar::F32),
    (data_type::float64, Scalar::F64),
];

/// What has been found in a store.
#[derive(Default)]
struct Walk {
    arrays: Vec<(String, Result<Array>)>,
    /// Those with attributes that say how to unpack or mask them.
    packed: Vec<String>,
    /// The groups, to which links may lead again.
    seen: HashSet<PathBuf>,
}

pub fn open(path: &Path) -> Result<Contents> {
    if !path.metadata()?.is_dir() {
        refuse!("not a Zarr store, which is a folder: unpack it, if it is an archive");
    }
    let mut walk = Walk::default();
    let mut contents = if is_group(path)? {
        walk.group(path, "")?;
        Contents::of_tensors(walk.arrays)?
    } else {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Contents { points: Some(walk.array(path, &name)?), ..Contents::default() }
    };
    contents.notes.extend(packing_note(&walk.packed));
    Ok(contents)
}

/// Whether a folder is a group, and not an array.
fn is_group(folder: &Path) -> Result<bool> {
    refresh(folder);
    if folder.join("zarr.json").is_file() {
        let text = std::fs::read(folder.join("zarr.json"))?;
        let node: serde_json::Value = serde_json::from_slice(&text)
            .map_err(|error| fault(format!("zarr.json is damaged: {error}")))?;
        return Ok(node["node_type"] == "group");
    }
    match [".zarray", ".zgroup"].map(|name| folder.join(name).is_file()) {
        [false, false] => refuse!("not a Zarr array or group: no zarr.json, .zarray or .zgroup"),
        [is_array, _] => Ok(!is_array),
    }
}

impl Walk {
    fn group(&mut self, folder: &Path, prefix: &str) -> Result<()> {
        if !self.seen.insert(folder.canonicalize()?) {
            refuse!("it is a link to a group that has another name");
        }
        let mut paths =
            folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.sort();
        for path in paths.iter().filter(|path| path.is_dir()) {
            let name = format!("{prefix}{}", path.file_name().unwrap_or_default().display());
            let found = is_group(path).and_then(|is_group| match is_group {
                true => self.group(path, &format!("{name}/")).map(|()| None),
                false => self.array(path, &name).map(Some),
            });
            self.arrays.extend(found.transpose().map(|array| (name, array)));
        }
        Ok(())
    }

    fn array(&mut self, folder: &Path, name: &str) -> Result<Array> {
        let store = Arc::new(FilesystemStore::new(folder).map_err(fault)?);
        let stored = guarded("the metadata is damaged", || {
            zarrs::array::Array::open(store, "/").map_err(fault)
        })?;
        let Some(&(_, scalar)) = TYPES.iter().find(|(known, _)| known() == *stored.data_type())
        else {
            refuse!("the dtype {} is not supported", stored.data_type());
        };
        let shape = Vec::from_iter(stored.shape().iter().map(|&dim| dim as usize));
        let mut sides = None;
        if element_count(&shape)? > 0 {
            let chunk = match stored.effective_subchunk_shape() {
                Some(inner) => Vec::from_iter(inner.iter().map(|side| side.get() as usize)),
                None => stored.chunk_shape_usize(&vec![0; shape.len()]).map_err(fault)?,
            };
            sides = Some(checked_sides(chunk, scalar)?);
        }
        let attributes = stored.attributes();
        if ["scale_factor", "add_offset"].iter().any(|key| attributes.contains_key(*key)) {
            self.packed.push(name.into());
        }
        let name = name.to_owned();
        Ok(Array::of_blocks(shape, scalar.dtype(), sides, move |block, values| {
            let ranges = Vec::from_iter(block.iter().map(|dim| dim.start as u64..dim.end as u64));
            check_allocation(values.bytes.capacity()).map_err(fault)?;
            let read = guarded("the decoder failed", || {
                let subset = ArraySubset::new_with_ranges(&ranges);
                let bytes: ArrayBytes = stored.retrieve_array_subset(&subset).map_err(fault)?;
                bytes.into_fixed().map_err(fault)
            });
            let damaged = |error| fault(format!("a chunk of {name:?} cannot be read: {error}"));
            values.extend(&read.map_err(damaged)?, scalar, Order::Little)
        }))
    }
}
