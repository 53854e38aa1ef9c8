//! Files that must not outlive the process.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::{Mutex, MutexGuard};

use crate::error::say;

static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// A file that is removed when this is dropped, or before that if a job ends the process.
pub(crate) struct TempFile(PathBuf);

impl TempFile {
    /// Looks after the file that `make` gives, which no removal can come between.
    pub fn new(make: impl FnOnce() -> io::Result<PathBuf>) -> io::Result<Self> {
        let mut paths = PATHS.lock();
        Ok(Self(paths.push_mut(make()?).clone()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
        PATHS.lock().retain(|path| *path != self.0);
    }
}

/// Removes them all. There are no more for as long as the result lives.
pub(super) fn remove_all() -> MutexGuard<'static, Vec<PathBuf>> {
    let paths = PATHS.lock();
    paths.iter().for_each(|path| drop(std::fs::remove_file(path)));
    paths
}

/// What comes before a job ends its process. The files go first, as printing may block.
pub(crate) fn report_fatal(error: impl Display) {
    drop(remove_all());
    say!("error: {error}");
}
