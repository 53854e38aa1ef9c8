//! Reading and writing files.

mod arrays;
mod cells;
mod damage;
mod meshes;
pub mod ordinary;
mod reference;
mod samples;
mod tensors;
mod text;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::de::DeserializeOwned;
use shardtensor::candle::DType;
use shardtensor::io::{DataFile, ReadOptions};
use shardtensor::{Launcher, Mesh, Result, ShardTensor};
use tempfile::TempDir;

/// A whole tensor, in a form that compares NaN equal to itself.
#[derive(Clone, Debug)]
struct Whole {
    dims: Vec<usize>,
    dtype: DType,
    values: Vec<f64>,
}

impl Whole {
    fn of(tensor: &ShardTensor) -> Result<Self> {
        let values = crate::common::values(&tensor.full_tensor()?);
        Ok(Self { dims: tensor.dims().to_vec(), dtype: tensor.dtype(), values })
    }
}

impl PartialEq for Whole {
    fn eq(&self, other: &Self) -> bool {
        let same = |(a, b): (&f64, &f64)| a.to_bits() == b.to_bits();
        (&self.dims, self.dtype) == (&other.dims, other.dtype)
            && self.values.iter().zip(&other.values).all(same)
    }
}

/// All that can be read from a file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seen {
    tensor: Option<Whole>,
    fields: BTreeMap<String, Whole>,
    cell_fields: BTreeMap<String, Whole>,
    /// Each as source and destination.
    edges: Vec<[i64; 2]>,
    /// How many sources and destinations the edges have.
    nodes: [usize; 2],
    ids: Option<Whole>,
    notes: Vec<String>,
}

impl Seen {
    fn on(mesh: &Mesh, path: &Path, options: &ReadOptions) -> Result<Self> {
        let file = DataFile::open_with(path, mesh, options)?;
        let mut seen = Self { notes: file.notes().to_vec(), ..Self::default() };
        if file.has_points() {
            seen.tensor = Some(Whole::of(&file.tensor()?)?);
        }
        for name in file.field_names() {
            seen.fields.insert(name.into(), Whole::of(&file.field(name)?)?);
        }
        for name in file.cell_field_names() {
            seen.cell_fields.insert(name.into(), Whole::of(&file.cell_field(name)?)?);
        }
        if file.has_edges() {
            let edges = file.edges()?;
            let ends = |ends: &ShardTensor| {
                Ok::<_, shardtensor::Error>(ends.full_tensor()?.to_vec1::<i64>()?)
            };
            seen.edges = ends(&edges.sources)?
                .into_iter()
                .zip(ends(&edges.destinations)?)
                .map(Into::into)
                .collect();
            seen.nodes = [edges.source_count, edges.destination_count];
            seen.ids = edges.ids.as_ref().map(Whole::of).transpose()?;
        }
        Ok(seen)
    }

    pub fn values(&self) -> &[f64] {
        &self.tensor.as_ref().expect("a tensor").values
    }
}

/// Reads a file on one rank and on three. Every rank must see the same, or get the same message.
fn read_with(path: &Path, options: &ReadOptions) -> Result<Seen, String> {
    let read = |ranks| {
        let launcher = Launcher::new().threads().ranks(ranks);
        launcher
            .run(|world| {
                Ok(Seen::on(&world.mesh(), path, options).map_err(|error| error.to_string()))
            })
            .unwrap()
    };
    let alone = read(1).remove(0);
    for seen in read(3) {
        assert!(
            seen == alone,
            "{} reads differently on 3 ranks: {:?}",
            path.display(),
            (seen.err(), alone.err())
        );
    }
    if let Err(message) = &alone {
        assert!(message.starts_with(&format!("{}: ", path.display())), "{message}");
    }
    alone
}

pub fn read(path: &Path) -> Result<Seen, String> {
    read_with(path, &ReadOptions::new())
}

/// A file in a folder of its own, which goes when the first value is dropped.
pub fn scratch_file(name: &str, bytes: impl AsRef<[u8]>) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    (folder, path)
}

fn read_bytes(name: &str, bytes: impl AsRef<[u8]>) -> Result<Seen, String> {
    read(&scratch_file(name, bytes).1)
}

#[track_caller]
fn assert_refused(name: &str, bytes: impl AsRef<[u8]>, cause: &str) {
    let message = read_bytes(name, bytes).expect_err(cause);
    assert!(message.contains(cause), "expected {cause:?} in: {message}");
}

/// Runs a script of `tests/peers`, and gives what it prints.
pub fn peer(script: &str, command: &str, path: &Path) -> Vec<u8> {
    let python = std::env::var_os("SHARDTENSOR_TEST_PYTHON")
        .expect("SHARDTENSOR_TEST_PYTHON names a Python with the packages of .ci/run");
    let script = format!("{}/tests/peers/{script}.py", env!("CARGO_MANIFEST_DIR"));
    let output = Command::new(python).args([&script, command]).arg(path).output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout
}

/// The files of a folder that have a `.json` beside them, each with what that says.
fn with_answers<T: DeserializeOwned>(folder: &Path) -> Vec<(PathBuf, T)> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let answers = paths.filter(|path| path.extension().is_some_and(|suffix| suffix == "json"));
    let load = |path: &Path| serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    answers.map(|path| (path.with_extension(""), load(&path))).collect()
}

pub use samples::npy;
