//! A file that the ranks of a mesh have opened together.

use std::fmt;
use std::path::{Path, PathBuf};

use candle_core::DType;

use super::formats::{self, Array, Contents};
use super::team::{agree, join_rows, my_rows};
use super::{Cells, Edges, ReadOptions};
use crate::disk::refresh;
use crate::{Error, Mesh, Result, ShardTensor, Sharding};

/// An open file of points, tensors, cells or edges, in the format that its extension names.
///
/// Each method reads the caller's rows and no others. Results lie in even ranges of dim 0 along the
/// mesh's first axis, in the file's order and its own precision.
pub struct DataFile {
    path: PathBuf,
    mesh: Mesh,
    contents: Contents,
    node_count: Option<usize>,
}

impl DataFile {
    /// Opens a file and checks its header against its length. Communicates.
    pub fn open(path: impl AsRef<Path>, mesh: &Mesh) -> Result<Self> {
        Self::open_with(path, mesh, &ReadOptions::new())
    }

    /// Like [`open`](Self::open), with options for delimited text. Communicates.
    pub fn open_with(path: impl AsRef<Path>, mesh: &Mesh, options: &ReadOptions) -> Result<Self> {
        let path = path.as_ref().to_owned();
        refresh(&path);
        let contents = agree(mesh, &path, formats::open(&path, options))?;
        let file = Self { path, mesh: mesh.clone(), contents, node_count: options.node_count };
        let outlines = mesh.comm()?.all_gather_object("open", &file.contents.outline())?;
        match outlines.iter().position(|outline| *outline != outlines[0]) {
            Some(rank) => {
                Err(file.fault(format!("ranks 0 and {rank} see different files under this name")))
            }
            None => Ok(file),
        }
    }

    /// What had to be assumed or left out to read the file, for the user to see. Does not communicate.
    pub fn notes(&self) -> &[String] {
        &self.contents.notes
    }

    /// Whether there is a [`tensor`](Self::tensor) to take points from. Does not communicate.
    pub fn has_points(&self) -> bool {
        self.contents.points.is_some()
    }

    /// Whether the file is a graph, or a mesh with [`cells`](Self::cells). Does not communicate.
    pub fn has_edges(&self) -> bool {
        self.contents.edges.is_some() || self.contents.cells.iter().any(|run| run.count > 0)
    }

    /// The names that [`field`](Self::field) takes. Does not communicate.
    pub fn field_names(&self) -> Vec<&str> {
        self.contents.fields.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// The coordinates, one row a point. Integers become f64. Communicates.
    pub fn points(&self) -> Result<ShardTensor> {
        self.as_points(self.main()?)
    }

    /// Like [`points`](Self::points), from the field or tensor of this name. Communicates.
    pub fn points_named(&self, name: &str) -> Result<ShardTensor> {
        self.as_points(self.named(name)?)
    }

    /// The file's one tensor, of any shape and dtype: the array of a `.npy` file, the only tensor of
    /// a safetensors file or the one named `points`, and the coordinates of any other. Communicates.
    pub fn tensor(&self) -> Result<ShardTensor> {
        self.read(self.main()?, None)
    }

    /// The values that each point or edge has under a name, or a safetensors file's tensor. A field
    /// of one component is a vector. Communicates.
    pub fn field(&self, name: &str) -> Result<ShardTensor> {
        self.read(self.named(name)?, None)
    }

    /// The cells of a mesh. A cloud has none. Communicates.
    pub fn cells(&self) -> Result<Cells> {
        Cells::read(&self.mesh, &self.path, &self.contents.cells, self.main()?.rows())
    }

    /// A graph's edges in the file's order, or those of a mesh's [`cells`](Cells::edges). Communicates.
    pub fn edges(&self) -> Result<Edges> {
        match &self.contents.edges {
            Some(rows) => Edges::read(&self.mesh, &self.path, rows, self.node_count),
            None if self.has_edges() => self.cells()?.edges(),
            None => Err(self.fault("the file has neither cells nor edges")),
        }
    }

    fn main(&self) -> Result<&Array> {
        self.contents.points.as_ref().ok_or_else(|| match self.contents.edges {
            Some(_) => self.fault("a graph, which has no coordinates"),
            None => self.fault(format!(
                "no tensor is named \"points\"; name one of {:?}",
                self.field_names()
            )),
        })
    }

    fn named(&self, name: &str) -> Result<&Array> {
        let found = self.contents.fields.iter().find(|field| field.0 == name);
        let missing =
            || self.fault(format!("nothing is named {name:?}; there are {:?}", self.field_names()));
        found.map(|field| &field.1).ok_or_else(missing)
    }

    fn as_points(&self, array: &Array) -> Result<ShardTensor> {
        match array.shape[..] {
            [_, (1..)] => self.read(array, array.dtype.is_int().then_some(DType::F64)),
            _ => Err(self.fault(format!(
                "points need the shape [points, coordinates], not {:?}",
                array.shape
            ))),
        }
    }

    fn read(&self, array: &Array, dtype: Option<DType>) -> Result<ShardTensor> {
        let mesh = &self.mesh;
        if array.shape.is_empty() {
            let scalar = agree(mesh, &self.path, array.read(0..1))?;
            return ShardTensor::from_full(&scalar, mesh, Sharding::replicated(mesh.shape().len()));
        }
        let mine = agree(mesh, &self.path, array.read(my_rows(mesh, array.rows())?))?;
        join_rows(mesh, mine.to_dtype(dtype.unwrap_or(array.dtype))?)
    }

    fn fault(&self, reason: impl Into<String>) -> Error {
        Error::File { path: self.path.clone(), reason: reason.into() }
    }
}

impl fmt::Debug for DataFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DataFile({:?})", self.path)
    }
}
