//! What a reader gives.

use std::io::Result;
use std::ops::Range;

use super::array::Array;
use super::{left_out, quoted};
use crate::fingerprint::fingerprint;
use crate::io::cell_kind::CellKind;

/// What a file holds.
#[derive(Default)]
pub struct Contents {
    /// One row a point. In a file of tensors, the one that is meant when none is named.
    pub points: Option<Array>,
    /// Named values: one row a point or an edge, or the tensors of a file of tensors.
    pub fields: Vec<(String, Array)>,
    /// The cells of a mesh, in runs that follow each other.
    pub cells: Vec<CellRun>,
    /// Named values, one row a cell.
    pub cell_fields: Vec<(String, Array)>,
    /// The edges of a graph.
    pub edges: Option<EdgeRows>,
    /// What had to be assumed or left out.
    pub notes: Vec<String>,
    /// Arrays that cannot be read, each with the reason.
    pub refused: Vec<(String, String)>,
}

impl Contents {
    /// A file of tensors. The one that is meant is the only one, or the one named `points`.
    pub(super) fn of_named(mut fields: Vec<(String, Array)>) -> Self {
        fields.sort_by(|a, b| a.0.cmp(&b.0));
        let meant = fields.iter().find(|(name, _)| name == "points" || fields.len() == 1);
        let points = meant.map(|(_, array)| array.clone());
        Self { points, fields, ..Self::default() }
    }

    /// The same, where an array that cannot be read leaves the others readable.
    pub(super) fn of_tensors(arrays: Vec<(String, Result<Array>)>) -> Result<Self> {
        let (mut fields, mut refused) = (Vec::new(), Vec::new());
        for (name, array) in arrays {
            match array {
                Ok(array) => fields.push((name, array)),
                Err(error) => refused.push((name, error.to_string())),
            }
        }
        if let ([], [(name, reason), ..]) = (&fields[..], &refused[..]) {
            refuse!("{} cannot be read: {reason}", quoted(name));
        }
        let mut contents = Self::of_named(fields);
        // What is left is not the only array, and must not stand in for one that is damaged.
        if !refused.is_empty() {
            contents.points = contents.field("points").cloned();
        }
        contents.leave_out(refused);
        Ok(contents)
    }

    /// Notes arrays that cannot be read, and keeps the reasons for a program that asks for them.
    pub(super) fn leave_out(&mut self, refused: Vec<(String, String)>) {
        let (first, rest) = refused.split_at(refused.len().min(10));
        let note = |(name, reason): &(String, _)| format!("{} is left out: {reason}", quoted(name));
        self.notes.extend(first.iter().map(note));
        let rest = Vec::from_iter(rest.iter().map(|(name, _)| name.clone()));
        self.notes.extend(left_out("more arrays", &rest));
        self.refused = refused;
    }

    pub fn field(&self, name: &str) -> Option<&Array> {
        let find = |name| self.fields.iter().find(|field| field.0 == name);
        // HDF5's tools print paths from the root.
        find(name).or_else(|| find(name.strip_prefix('/')?)).map(|field| &field.1)
    }

    pub fn cell_field(&self, name: &str) -> Option<&Array> {
        self.cell_fields.iter().find(|field| field.0 == name).map(|field| &field.1)
    }

    pub fn point_count(&self) -> usize {
        self.points.as_ref().map_or(0, Array::rows)
    }

    pub fn cell_count(&self) -> usize {
        self.cells.iter().map(|run| run.count).sum()
    }

    /// A hash of the names, shapes, dtypes and chunks, which decide how ranks communicate.
    pub fn outline(&self) -> u64 {
        let sides = |array: &Array| array.chunks.as_ref().map(|chunks| chunks.sides.clone());
        let describe = |array: &Array| (array.shape.clone(), array.dtype, sides(array));
        let fields = self.fields.iter().chain(&self.cell_fields);
        let fields = fields.map(|(name, array)| (name, describe(array)));
        let outline = (
            self.points.as_ref().map(describe),
            (self.fields.len(), fields.collect::<Vec<_>>()),
            self.cells.iter().map(|run| run.count).collect::<Vec<_>>(),
            self.edges.as_ref().map(|edges| (describe(&edges.ends), edges.nodes)),
        );
        fingerprint(outline)
    }
}

/// Takes a cell's kind and its points, or a polyhedron's [faces](crate::io::cell_kind::faces_of).
pub type CellSink<'a> = &'a mut dyn FnMut(CellKind, &[i64]) -> Result<()>;

type ReadCells = dyn Fn(Range<usize>, CellSink) -> Result<()> + Send + Sync;

/// Cells that are stored together.
pub struct CellRun {
    pub count: usize,
    pub read: Box<ReadCells>,
    /// The points among which its ids count, if not all.
    pub points: Option<Range<usize>>,
}

impl CellRun {
    pub(super) fn new(
        count: usize,
        read: impl Fn(Range<usize>, CellSink) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let read = Box::new(read);
        Self { count, read, points: None }
    }
}

/// The edges of a graph.
pub struct EdgeRows {
    /// One row an edge: its source, then its destination. Names add a dim of bytes.
    pub ends: Array,
    /// How many sources and destinations there are, if the file says.
    pub nodes: Option<[usize; 2]>,
}
