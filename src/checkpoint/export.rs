//! Joins a checkpoint's pieces into one plain safetensors file.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::blocks::{bands, volume};
use super::fault::{At, agree, fault, on_root};
use super::folder::{is_reserved, sync_folder};
use super::load::Checkpoint;
use super::part::{file_order, header};
use crate::error::Result;

/// The bytes that a rank holds at a time.
const BAND: usize = 16 << 20;

impl Checkpoint {
    /// Writes every tensor, whole, to one safetensors file. Communicates over the world, whose
    /// ranks divide the work and hold 16 MiB each at a time.
    ///
    /// The file appears whole or not at all, and its bytes do not depend on any ranks or shardings.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, comm) = (path.as_ref(), self.world.comm());
        let draft = on_root(comm, path, || create_draft(path))?;
        let name = draft.as_ref().map(|(draft, _)| draft.as_os_str().to_owned());
        let name = comm.share("export", &name)?.swap_remove(0).unwrap_or_default();
        let file = File::options().write(true).open(name).at(path);
        agree(comm, path, file.and_then(|file| self.write_bands(&file, path)))?;
        let published = draft.map_or(Ok(()), |(draft, target)| {
            draft.persist(&target).map_err(|error| fault(path, error.error))?;
            target.parent().map_or(Ok(()), sync_folder)
        });
        agree(comm, path, published)
    }

    /// The ranks take the bands in turn.
    fn write_bands(&self, file: &File, path: &Path) -> Result<()> {
        let mut tensors: Vec<_> = self.tensors().collect();
        tensors.sort_by_cached_key(|&(name, dtype, _)| file_order(name, dtype));
        let listed = tensors.iter().map(|&(name, dtype, dims)| (name, dtype, dims.to_vec()));
        let header = header(self.step(), listed)?;
        if self.world.rank() == 0 {
            file.write_all_at(&header, 0).at(path)?;
        }
        let (mut offset, mut turn, mut buffer) = (header.len(), 0, Vec::new());
        for (name, dtype, dims) in tensors {
            for band in bands(dims, BAND / dtype.size_in_bytes()) {
                let bytes = volume(&band) * dtype.size_in_bytes();
                if turn % self.world.size() == self.world.rank() {
                    buffer.resize(bytes, 0);
                    self.read_block(self.entry(name)?, &band, &mut buffer)?;
                    file.write_all_at(&buffer, offset as u64).at(path)?;
                }
                (offset, turn) = (offset + bytes, turn + 1);
            }
        }
        file.sync_all().at(path)
    }
}

/// A file that is removed unless it is renamed, and the name that it is to get.
fn create_draft(path: &Path) -> Result<(TempPath, PathBuf)> {
    let old = path.metadata().ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Err(fault(path, "exists, and is not a regular file"));
    }
    // A link stays a link.
    let target = path.canonicalize().or_else(|_| std::path::absolute(path)).at(path)?;
    if target.file_name().is_some_and(is_reserved) {
        return Err(fault(path, "is the name of a checkpoint's own file"));
    }
    let folder = target.parent().unwrap_or(&target);
    let draft = tempfile::Builder::new()
        .prefix(".shardtensor-")
        .suffix(".part")
        .permissions(old.map_or(Permissions::from_mode(0o666), |old| old.permissions()))
        .tempfile_in(folder)
        .map_err(|error| {
            fault(path, format!("cannot write in {}: {}", folder.display(), error.kind()))
        })?;
    Ok((draft.into_temp_path(), target))
}
