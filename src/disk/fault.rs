//! Faults in files, and how all ranks come to share them.

use std::path::Path;

use crate::comm::Communicator;
use crate::error::{Error, Result};

pub(crate) fn fault(path: &Path, reason: impl ToString) -> Error {
    Error::File { path: path.into(), reason: reason.to_string() }
}

/// Names the file of an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for std::io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| fault(path, error))
    }
}

/// Gives every rank the fault of the lowest rank that has one. One without a file is put on `path`.
pub(crate) fn agree<T>(comm: &Communicator, path: &Path, outcome: Result<T>) -> Result<T> {
    let mine = outcome.as_ref().err().map(|error| match error {
        Error::File { path, reason } => (path.as_os_str().to_owned(), reason.clone()),
        other => (path.as_os_str().to_owned(), other.to_string()),
    });
    match comm.all_gather_object("file", &mine)?.into_iter().flatten().next() {
        Some((path, reason)) => Err(Error::File { path: path.into(), reason }),
        None => outcome,
    }
}

/// Runs `work` on rank 0 alone, and gives its fault to all.
pub(crate) fn on_root<T>(
    comm: &Communicator,
    path: &Path,
    work: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    agree(comm, path, (comm.rank() == 0).then(work).transpose())
}
