//! Reads a rank's rows of a file before the ranks open it together.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::ReadOptions;
use super::cells::Share;
use super::formats::{self, Contents};
use crate::Split;
use crate::disk::refresh;

/// Something that a file can be asked for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Request {
    Points,
    Field(String),
    CellField(String),
    Cells,
    Edges,
}

/// What a program has asked of a file.
#[derive(Clone, Default)]
pub(crate) struct Requests(pub(super) BTreeSet<Request>);

/// A file of which one rank's rows are already in host memory.
pub(crate) struct ReadAhead {
    pub(super) path: PathBuf,
    pub(super) node_count: Option<usize>,
    pub(super) contents: std::io::Result<Contents>,
    pub(super) cells: Option<Share>,
}

impl ReadAhead {
    /// Opens the file and reads part `part` of `parts` of whatever `requests` names. It never
    /// communicates and never fails: a fault shows when the ranks come to that place together.
    pub fn new(
        path: &Path,
        options: &ReadOptions,
        requests: &Requests,
        part: usize,
        parts: usize,
    ) -> Self {
        refresh(path);
        let (contents, mut cells) = (formats::open(path, options), None);
        if let Ok(contents) = &contents {
            for request in &requests.0 {
                let array = match request {
                    Request::Points => contents.points.as_ref(),
                    Request::Field(name) => contents.field(name),
                    Request::CellField(name) => contents.cell_field(name),
                    Request::Edges => contents.edges.as_ref().map(|edges| &edges.ends),
                    Request::Cells => {
                        let mine = Split::even(contents.cell_count(), parts).span(part);
                        cells = Share::read(contents, mine).ok();
                        None
                    }
                };
                if let Some(array) = array {
                    array.hold(part, parts);
                }
            }
        }
        Self { path: path.to_owned(), node_count: options.node_count, contents, cells }
    }
}
