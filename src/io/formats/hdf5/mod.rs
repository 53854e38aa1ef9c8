//! HDF5, and NetCDF-4, which is HDF5 with conventions.

mod dataset;
mod masking;
mod netcdf;

use std::collections::BTreeSet;
use std::io::{Read, Result};
use std::sync::Arc;

use hdf5_reader::error::Result as Decoded;
use hdf5_reader::group::Group;
use hdf5_reader::{Dataset, ExternalLinkResolver, Hdf5File, OpenOptions};
use parking_lot::Mutex;

use super::input::Source;
use super::messages::{guarded, packing_note};
use super::{Contents, fault, left_out};
use dataset::{explain, filters};

/// Links can make a small file stand for any number of members.
const MAX_MEMBERS: usize = 1 << 20;
const MAX_DEPTH: usize = 64;

/// Follows no link to another file, and keeps the names of those files.
#[derive(Default)]
struct OtherFiles(Mutex<BTreeSet<String>>);

impl ExternalLinkResolver for OtherFiles {
    fn resolve_external_link(&self, name: &str) -> Decoded<Option<Hdf5File>> {
        self.0.lock().insert(name.into());
        Ok(None)
    }
}

/// What has been found in a file.
#[derive(Default)]
struct Walk {
    datasets: Vec<(String, Result<Dataset>)>,
    /// The addresses of the groups that lead here.
    path: Vec<u64>,
    members: usize,
}

pub fn open(source: Source) -> Result<Contents> {
    let mut start = Vec::new();
    source.briefly_at(0)?.take(3).read_to_end(&mut start)?;
    if start == b"CDF" {
        refuse!("classic NetCDF is not supported: convert it by `nccopy -k nc4`");
    }
    guarded("the file is damaged", || contents(&source))
}

fn contents(source: &Source) -> Result<Contents> {
    let others = Arc::new(OtherFiles::default());
    // A rank reads each chunk once, so a cache would only hold memory.
    let options = OpenOptions::default()
        .with_chunk_cache_bytes(0)
        .with_max_chunk_bytes(usize::MAX)
        .with_filter_registry(filters())
        .with_external_link_resolver(others.clone());
    let file = Hdf5File::open_with_options(&source.path, options).map_err(explain)?;
    source.end_of(0, file.superblock().eof_address as usize, 1, "bytes")?;
    let (root, mut walk) = (file.root_group().map_err(explain)?, Walk::default());
    walk.group(&root, "")?;

    let has_suffix =
        |suffix| source.path.extension().is_some_and(|e| e.eq_ignore_ascii_case(suffix));
    let is_netcdf =
        has_suffix("nc") || has_suffix("nc4") || root.attribute("_NCProperties").is_ok();
    let mut contents =
        if is_netcdf { netcdf::contents(walk.datasets) } else { plain(walk.datasets) }?;
    let others = Vec::from_iter(others.0.lock().iter().cloned());
    contents.notes.extend(left_out("links to other files", &others));
    Ok(contents)
}

/// The values as they are stored, as h5py gives them.
fn plain(datasets: Vec<(String, Result<Dataset>)>) -> Result<Contents> {
    let (mut arrays, mut packed) = (Vec::new(), Vec::new());
    for (name, found) in datasets {
        let has = |key| found.as_ref().is_ok_and(|found| found.attribute(key).is_ok());
        packed.extend((has("scale_factor") || has("add_offset")).then(|| name.clone()));
        let array = found.and_then(|found| Ok(dataset::Stored::new(&name, found)?.into_array()));
        arrays.push((name, array));
    }
    let mut contents = Contents::of_tensors(arrays)?;
    contents.notes.extend(packing_note(&packed));
    Ok(contents)
}

impl Walk {
    fn group(&mut self, group: &Group, prefix: &str) -> Result<()> {
        if self.path.contains(&group.address()) {
            refuse!("it is a link to a group that holds it");
        }
        if self.path.len() == MAX_DEPTH {
            refuse!("groups are nested more than {MAX_DEPTH} deep");
        }
        let (groups, datasets) = group.member_names().map_err(explain)?;
        self.members += groups.len() + datasets.len();
        if self.members > MAX_MEMBERS {
            return Err(fault(format!("the file has more than {MAX_MEMBERS} groups and datasets")));
        }
        for name in datasets {
            self.datasets.push((format!("{prefix}{name}"), group.dataset(&name).map_err(explain)));
        }
        self.path.push(group.address());
        for name in groups {
            let inner = group.group(&name).map_err(explain);
            match inner.and_then(|inner| self.group(&inner, &format!("{prefix}{name}/"))) {
                Err(error) if self.members > MAX_MEMBERS => return Err(error),
                Err(error) => self.datasets.push((format!("{prefix}{name}"), Err(error))),
                Ok(()) => {}
            }
        }
        self.path.pop();
        Ok(())
    }
}
