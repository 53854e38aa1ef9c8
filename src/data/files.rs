//! A file for each sample.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::dataset::{Dataset, Loading, Part, in_background};
use crate::disk::{At, fault, on_root, refresh};
use crate::error::Result;
use crate::io::{DataFile, ReadAhead, ReadOptions, Requests};
use crate::world::Mesh;

impl<'a, S: 'a> Dataset<'a, S> {
    /// A sample for each file, which `make` reads. Whatever it took from the file before is read from
    /// the next one while this one trains. Does not communicate.
    pub fn from_files(
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
        mesh: &Mesh,
        make: impl Fn(&DataFile) -> Result<S> + Send + Sync + 'a,
    ) -> Self {
        let paths: Arc<[PathBuf]> = paths.into_iter().map(Into::into).collect();
        let (all, shared) =
            (paths.clone(), Arc::new((make, mesh.clone(), Mutex::new(Requests::default()))));
        let start = move |id: usize| -> Loading<'a, S> {
            let (path, shared) = (all[id].clone(), shared.clone());
            let (Part { index, count }, requests) = (Part::of(&shared.1), shared.2.lock().clone());
            let wait = in_background(move || {
                ReadAhead::new(&path, &ReadOptions::new(), &requests, index, count)
            });
            Box::new(move || {
                let (make, mesh, requests) = &*shared;
                let file = DataFile::open_ahead(wait()?, mesh)?;
                make(&file).inspect(|_| *requests.lock() = file.requests())
            })
        };
        Self::new(paths.len(), mesh, paths, Arc::new(start))
    }

    /// [`from_files`](Self::from_files) for what a folder has with extensions such as `"vtu"`, in
    /// the order of the names. Those that start with a dot are left out. Communicates over all replicas.
    pub fn from_folder(
        folder: impl AsRef<Path>,
        extensions: &[&str],
        mesh: &Mesh,
        make: impl Fn(&DataFile) -> Result<S> + Send + Sync + 'a,
    ) -> Result<Self> {
        let (folder, comm) = (folder.as_ref(), mesh.comm_of_replicas()?);
        let names = on_root(&comm, folder, || list(folder, extensions))?;
        let names = comm.all_gather_object("dataset", &names.unwrap_or_default())?.swap_remove(0);
        Ok(Self::from_files(names.iter().map(|name| folder.join(name)), mesh, make))
    }
}

fn list(folder: &Path, extensions: &[&str]) -> Result<Vec<OsString>> {
    refresh(folder);
    let entries = folder.read_dir().at(folder)?.map(|entry| Ok(entry.at(folder)?.file_name()));
    let mut names = entries.collect::<Result<Vec<_>>>()?;
    names.retain(|name| {
        let own = Path::new(name).extension().unwrap_or_default();
        extensions
            .iter()
            .any(|extension| own.eq_ignore_ascii_case(extension.trim_start_matches('.')))
            && !name.as_encoded_bytes().starts_with(b".")
    });
    names.sort_unstable();
    if names.is_empty() {
        Err(fault(folder, format!("no file here has an extension of {extensions:?}")))
    } else {
        Ok(names)
    }
}
