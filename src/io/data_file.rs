//! A file that the ranks of a mesh have opened together.

use std::fmt;
use std::path::{Path, PathBuf};

use candle_core::DType;
use parking_lot::Mutex;

use super::cells::Share;
use super::formats::{Array, Contents};
use super::read_ahead::{ReadAhead, Request, Requests};
use super::team::{agree, join_rows, my_rows, row_group};
use super::{Cells, Edges, ReadOptions};
use crate::local::copy::to_host;
use crate::{Error, Mesh, Result, ShardTensor, Sharding};

/// An open file of points, tensors, cells or edges, in the format that its extension names.
///
/// Each method reads only the caller's share of the file. Results lie in even ranges of dim 0 along the
/// mesh's first axis, in the file's order and its own precision.
pub struct DataFile {
    path: PathBuf,
    mesh: Mesh,
    contents: Contents,
    node_count: Option<usize>,
    cells_ahead: Option<Share>,
    requests: Mutex<Requests>,
}

impl DataFile {
    /// Opens a file and checks its header against its length. Communicates.
    pub fn open(path: impl AsRef<Path>, mesh: &Mesh) -> Result<Self> {
        Self::open_with(path, mesh, &ReadOptions::new())
    }

    /// Like [`open`](Self::open), with options for delimited text. Communicates.
    pub fn open_with(path: impl AsRef<Path>, mesh: &Mesh, options: &ReadOptions) -> Result<Self> {
        Self::open_ahead(ReadAhead::new(path.as_ref(), options, &Requests::default(), 0, 1), mesh)
    }

    /// Like [`open_with`](Self::open_with), but the methods take what was read ahead, and read only
    /// the rest. Ranks communicate as they do without it.
    pub(crate) fn open_ahead(ahead: ReadAhead, mesh: &Mesh) -> Result<Self> {
        let ReadAhead { path, node_count, contents, cells } = ahead;
        let contents = agree(mesh, &path, contents)?;
        let (mesh, requests) = (mesh.clone(), Mutex::default());
        let file = Self { path, mesh, contents, node_count, cells_ahead: cells, requests };
        let outlines = file.mesh.comm()?.all_gather_object("open", &file.contents.outline())?;
        match outlines.iter().position(|outline| *outline != outlines[0]) {
            Some(rank) => {
                Err(file.fault(format!("ranks 0 and {rank} see different files under this name")))
            }
            None => Ok(file),
        }
    }

    /// What has been asked of this file so far.
    pub(crate) fn requests(&self) -> Requests {
        self.requests.lock().clone()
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

    /// The names that [`cell_field`](Self::cell_field) takes. Does not communicate.
    pub fn cell_field_names(&self) -> Vec<&str> {
        self.contents.cell_fields.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// The coordinates, one row a point. Integers become f64. Communicates.
    pub fn points(&self) -> Result<ShardTensor> {
        self.as_points(self.main()?)
    }

    /// Like [`points`](Self::points), from the field or tensor of this name. Communicates.
    pub fn points_named(&self, name: &str) -> Result<ShardTensor> {
        self.as_points(self.named(name)?)
    }

    /// The file's one tensor, of any shape and dtype: the array of a `.npy` file; of a safetensors,
    /// `.npz`, Zarr or HDF5 file the only one, or the one named `points`; and the coordinates of any
    /// other. Communicates.
    pub fn tensor(&self) -> Result<ShardTensor> {
        self.read(self.main()?, None)
    }

    /// The values that each point or edge has under a name, or an array of a safetensors, `.npz`,
    /// Zarr or HDF5 file, by its path such as `flow/u`. A field of one component is a vector.
    /// Communicates.
    pub fn field(&self, name: &str) -> Result<ShardTensor> {
        self.read(self.named(name)?, None)
    }

    /// The values that each of a VTK file's [`cells`](Self::cells) has under a name. A field of one
    /// component is a vector. Communicates.
    pub fn cell_field(&self, name: &str) -> Result<ShardTensor> {
        self.note(Request::CellField(name.into()));
        let missing = || {
            let (cells, points) = (self.cell_field_names(), self.field_names());
            self.fault(format!(
                "no cell field is named {name:?}; the cells have {cells:?}, and the points {points:?}"
            ))
        };
        let found = self.contents.cell_field(name);
        self.read(found.ok_or_else(|| self.refusal(name).unwrap_or_else(missing))?, None)
    }

    /// The cells of a mesh. A cloud has none. Communicates.
    pub fn cells(&self) -> Result<Cells> {
        self.note(Request::Cells);
        self.contents.points.as_ref().ok_or_else(|| self.without_points())?;
        Cells::read(&self.mesh, &self.path, &self.contents, self.cells_ahead.as_ref())
    }

    /// A graph's edges in the file's order, or those of a mesh's [`cells`](Cells::edges). Communicates.
    pub fn edges(&self) -> Result<Edges> {
        self.note(Request::Edges);
        match &self.contents.edges {
            Some(rows) => Edges::read(&self.mesh, &self.path, rows, self.node_count),
            None if self.has_edges() => self.cells()?.edges(),
            None => Err(self.fault("the file has neither cells nor edges")),
        }
    }

    fn note(&self, request: Request) {
        self.requests.lock().0.insert(request);
    }

    fn main(&self) -> Result<&Array> {
        self.note(Request::Points);
        self.contents.points.as_ref().ok_or_else(|| self.without_points())
    }

    fn without_points(&self) -> Error {
        match self.contents.edges {
            Some(_) => self.fault("a graph, which has no coordinates"),
            None => self.refusal("points").unwrap_or_else(|| {
                let names = self.field_names();
                self.fault(format!("no tensor is named \"points\"; name one of {names:?}"))
            }),
        }
    }

    fn named(&self, name: &str) -> Result<&Array> {
        self.note(Request::Field(name.into()));
        self.contents.field(name).ok_or_else(|| match self.contents.cell_field(name) {
            Some(_) => self.fault(format!("{name:?} is a field of the cells, not of the points")),
            None => self.refusal(name).unwrap_or_else(|| {
                self.fault(format!("nothing is named {name:?}; there are {:?}", self.field_names()))
            }),
        })
    }

    /// Why an array of this name was left out, if one was.
    fn refusal(&self, name: &str) -> Option<Error> {
        let (_, reason) = self.contents.refused.iter().find(|refused| refused.0 == name)?;
        Some(self.fault(format!("{name:?} cannot be read: {reason}")))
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
        let group = row_group(mesh)?;
        let mine = if array.is_dealt(group.size()) {
            let sent = agree(mesh, &self.path, array.deal(group.rank(), group.size()))?;
            let received = group.all_to_all(&sent)?;
            drop(sent);
            let bytes = received.into_iter().map(|parcel| Ok(to_host(&parcel)?.to_vec1()?));
            array.collect(group.rank(), bytes.collect::<Result<_>>()?)
        } else {
            array.read(my_rows(mesh, array.rows())?)
        };
        let mine = agree(mesh, &self.path, mine)?;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Launcher;

    const MESH: &str = "# vtk DataFile Version 3.0\n\nASCII\nDATASET POLYDATA\nPOINTS 3 float\n\
        0 0 0 1 0 0 0 1 0\nLINES 2 6\n2 0 1\n2 1 2\nPOINT_DATA 3\nSCALARS p float\n4 5 6\n\
        SCALARS unused float\n0 0 0\nCELL_DATA 2\nSCALARS p float\n7 8\n";

    #[test]
    fn what_was_read_ahead_needs_no_file() -> Result<()> {
        let folder = tempfile::tempdir()?;
        Launcher::new().threads().ranks(2).run(|world| {
            let (mesh, rank) = (world.mesh(), world.rank());
            let path = folder.path().join(format!("{rank}.vtk"));
            std::fs::write(&path, MESH)?;
            let read = |file: &DataFile| -> Result<Vec<String>> {
                let tensors = [
                    file.points()?,
                    file.field("p")?,
                    file.cell_field("p")?,
                    file.edges()?.sources,
                ];
                tensors.iter().map(|tensor| Ok(tensor.full_tensor()?.to_string())).collect()
            };
            let first = DataFile::open(&path, &mesh)?;
            let expected = read(&first)?;
            let ahead =
                |part| ReadAhead::new(&path, &ReadOptions::new(), &first.requests(), part, 2);
            assert_eq!(read(&DataFile::open_ahead(ahead(1 - rank), &mesh)?)?, expected);

            let file = DataFile::open_ahead(ahead(rank), &mesh)?;
            std::fs::remove_file(&path)?;
            assert_eq!(read(&file)?, expected);
            assert!(file.field("unused").is_err());
            assert!(DataFile::open_ahead(ahead(rank), &mesh).is_err());
            Ok(())
        })?;
        Ok(())
    }

    #[cfg(feature = "zarr")]
    #[test]
    fn chunks_that_are_dealt_are_read_ahead_too() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let metadata = r#"{"zarr_format": 2, "shape": [2, 2], "chunks": [2, 1], "dtype": "|u1",
            "compressor": null, "fill_value": 0, "order": "C", "filters": null}"#;
        for (name, bytes) in [(".zarray", metadata.as_bytes()), ("0.0", &[1, 3]), ("0.1", &[2, 4])]
        {
            std::fs::write(folder.path().join(name), bytes)?;
        }
        Launcher::new().threads().ranks(2).run(|world| {
            let (requests, rank) = (Requests([Request::Points].into()), world.rank());
            let ahead = ReadAhead::new(folder.path(), &ReadOptions::new(), &requests, rank, 2);
            let file = DataFile::open_ahead(ahead, &world.mesh())?;
            std::fs::remove_file(folder.path().join(format!("0.{rank}")))?;
            assert_eq!(file.tensor()?.full_tensor()?.to_vec2::<u8>()?, [[1, 2], [3, 4]]);
            Ok(())
        })?;
        Ok(())
    }
}
