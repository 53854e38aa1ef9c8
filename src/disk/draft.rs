//! A file that all ranks write into, and that appears whole or not at all.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, linkat};

use super::edges::Edges;
use super::fault::{At, agree, on_root};
use super::folder::{refresh, sync_folder};
use crate::comm::{Communicator, TempFile, host_name};
use crate::error::Result;

/// A file that vanishes unless it is published.
///
/// Where the ranks share a host it has no name, so that even `SIGKILL` leaves nothing. Otherwise it
/// is hidden beside its target, and whichever rank outlives a failure removes it.
pub(crate) struct Draft {
    file: File,
    /// Unless the ranks are known to write through one cache.
    edges: Option<Edges>,
    name: Option<TempFile>,
    /// Known to the first rank.
    target: Option<Target>,
}

struct Target {
    path: PathBuf,
    mode: u32,
}

impl Draft {
    /// Communicates.
    pub fn begin(comm: &Communicator, path: &Path) -> Result<Self> {
        let target = on_root(comm, path, || Target::of(path).at(path))?;
        if let Some(file) = share_nameless(comm, target.as_ref().and_then(Target::nameless))? {
            return Ok(Self { file, edges: None, name: None, target });
        }
        let name = agree(comm, path, target.as_ref().map(Target::named).transpose().at(path))?;
        let text = name.as_ref().map(|name| OsString::from(name.path()));
        let text = comm.all_gather_object("file", &text)?.swap_remove(0).unwrap_or_default();
        let name = name.map_or_else(|| TempFile::new(|| Ok(text.into())), Ok)?;
        let unseen = |error| {
            io::Error::other(format!(
                "rank {} cannot open the file that rank 0 made: {error}",
                comm.rank()
            ))
        };
        let file = agree(
            comm,
            path,
            File::options().write(true).open(name.path()).map_err(unseen).at(path),
        )?;
        let edges = (comm.size() > 1).then(|| Edges::new(comm.size()));
        Ok(Self { file, edges, name: Some(name), target })
    }

    /// No other write, of any rank, may overlap this one.
    pub fn write_at(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (bytes, offset) =
            self.edges.as_mut().map_or(Ok((bytes, offset)), |edges| edges.trim(bytes, offset))?;
        self.file.write_all_at(bytes, offset)
    }

    /// Gives the file its name once every rank has its part on disk. Communicates.
    pub fn publish(mut self, comm: &Communicator, path: &Path) -> Result<()> {
        let written =
            self.edges.take().map_or(Ok(Ok(())), |edges| edges.write(comm, &self.file))?;
        agree(comm, path, written.and_then(|()| self.file.sync_data()).at(path))?;
        let rename = |target: &Target| match &self.name {
            Some(name) => std::fs::rename(name.path(), &target.path),
            None => {
                let link = |name: &Path| {
                    Ok(linkat(CWD, address(&self.file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
                };
                std::fs::rename(target.beside(link)?.path(), &target.path)
            }
        };
        let finish =
            |target: &Target| rename(target).at(path).and_then(|()| sync_folder(target.folder()));
        agree(comm, path, self.target.as_ref().map_or(Ok(()), finish))?;
        if self.name.is_some() {
            refresh(path);
        }
        Ok(())
    }
}

impl Target {
    fn of(path: &Path) -> io::Result<Self> {
        let old = path.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(io::Error::other("exists, and is not a regular file"));
        }
        // A link stays a link.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        Ok(Self { path, mode: old.map_or(0o666, |old| old.mode() & 0o7777) })
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn nameless(&self) -> Option<File> {
        #[cfg(target_os = "linux")]
        return File::options()
            .write(true)
            .mode(self.mode)
            .custom_flags(libc::O_TMPFILE)
            .open(self.folder())
            .ok();
        #[cfg(not(target_os = "linux"))]
        None
    }

    fn named(&self) -> io::Result<TempFile> {
        self.beside(|name| {
            File::options().write(true).mode(self.mode).create_new(true).open(name).map(drop)
        })
    }

    /// A fresh hidden name, which `make` gives to a file.
    fn beside(&self, make: impl Fn(&Path) -> io::Result<()>) -> io::Result<TempFile> {
        let unfit = |error: io::Error| {
            io::Error::other(format!(
                "cannot write in {}: {}",
                self.folder().display(),
                error.kind()
            ))
        };
        let mut names = tempfile::Builder::new();
        names.prefix(".shardtensor-").suffix(".part");
        TempFile::new(|| {
            Ok(names.make_in(self.folder(), make).map_err(unfit)?.into_temp_path().keep()?)
        })
    }
}

/// The path by which the processes of a host reach an open file.
fn address(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// Opens the first rank's nameless file on every rank, if all can reach it. Communicates.
fn share_nameless(comm: &Communicator, first: Option<File>) -> Result<Option<File>> {
    let identity =
        |file: io::Result<Metadata>| file.ok().map(|file| (host_name(), file.dev(), file.ino()));
    let offer = first.as_ref().and_then(|file| Some((identity(file.metadata())?, address(file))));
    let mine = comm.all_gather_object("file", &offer)?.swap_remove(0).and_then(|(theirs, path)| {
        identity(std::fs::metadata(&path)).filter(|mine| *mine == theirs)?;
        File::options().write(true).open(path).ok()
    });
    let reached = comm.all_gather_object("file", &mine.is_some())?;
    Ok(mine.filter(|_| !reached.contains(&false)))
}
