//! An error of one replica, on its way to all.

use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Failure {
    /// Of the sample among those at hand. The first is reported, as it would be by one replica.
    place: usize,
    path: Option<OsString>,
    reason: String,
}

impl Failure {
    /// Unless all ranks of the replica have the error, it is passed on, and fails the job. One that
    /// names no file is put on `path`.
    pub fn new(error: Error, place: usize, index: usize, path: Option<&Path>) -> Result<Self> {
        let (path, reason) = match (&error, path) {
            (Error::File { path, reason }, _) => (Some(path.into()), reason.clone()),
            (Error::Invalid { .. }, Some(path)) => (Some(path.into()), error.to_string()),
            (Error::Invalid { .. }, None) => (None, format!("sample {index}: {error}")),
            (Error::Diverged { .. } | Error::Timeout { .. } | Error::Failed { .. }, _) => {
                return Err(error);
            }
            (_, Some(path)) => {
                return Err(Error::data("dataset", format!("{}: {error}", path.display())));
            }
            (_, None) => return Err(Error::data("dataset", format!("sample {index}: {error}"))),
        };
        Ok(Self { place, path, reason })
    }

    /// The first of some failures as an error.
    pub fn first(all: impl IntoIterator<Item = Self>) -> Result<()> {
        all.into_iter()
            .min_by_key(|failure| failure.place)
            .map_or(Ok(()), |first| Err(first.into()))
    }
}

impl From<Failure> for Error {
    fn from(Failure { path, reason, .. }: Failure) -> Self {
        match path {
            Some(path) => Self::File { path: path.into(), reason },
            None => Self::invalid("dataset", reason),
        }
    }
}
