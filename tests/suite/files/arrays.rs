//! `.npz`, PCD, Zarr, HDF5 and NetCDF-4, against the libraries that write them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use shardtensor::candle::DType;
use shardtensor::io::DataFile;
use tempfile::TempDir;

use super::samples::{self, POINTS};
use super::{Whole, assert_refused, damage, peer, read, read_bytes, scratch_file, with_answers};
use crate::common::{assert_fails, on_threads};

#[derive(Deserialize)]
struct Expected {
    /// The array without a name is the file's one tensor.
    arrays: BTreeMap<String, Array>,
    notes: Vec<String>,
}

#[derive(Deserialize)]
struct Array {
    dims: Vec<usize>,
    dtype: String,
    /// Of each value as an f64.
    bits: Vec<u64>,
}

impl Array {
    fn whole(self) -> Whole {
        let dtype = match &*self.dtype {
            "b1" | "u1" => DType::U8,
            "i1" | "i2" => DType::I16,
            "u2" | "i4" => DType::I32,
            "u4" => DType::U32,
            "i8" | "u8" => DType::I64,
            "f2" => DType::F16,
            "f4" => DType::F32,
            _ => DType::F64,
        };
        Whole {
            dims: self.dims,
            dtype,
            values: self.bits.into_iter().map(f64::from_bits).collect(),
        }
    }
}

/// Has a library write its files, which must read as they do there. Damages the small ones.
fn agree_with(library: &str, count: usize) -> TempDir {
    let folder = TempDir::new().unwrap();
    peer("array_files", library, folder.path());
    let files: Vec<(PathBuf, Expected)> = with_answers(folder.path());
    assert_eq!(files.len(), count);
    for (path, mut expected) in files {
        let (name, seen) = (path.file_name().unwrap().to_str().unwrap(), read(&path).unwrap());
        if let Some(tensor) = expected.arrays.remove("") {
            assert!(seen.tensor == Some(tensor.whole()), "{name}");
        }
        let names = Vec::from_iter(expected.arrays.keys());
        assert_eq!(Vec::from_iter(seen.fields.keys()), names, "{name}: {:?}", seen.notes);
        for (field, array) in expected.arrays {
            assert_eq!(seen.fields[&field], array.whole(), "{name}: {field}");
        }
        assert_eq!(seen.notes.len(), expected.notes.len(), "{name}: {:?}", seen.notes);
        for part in expected.notes {
            assert!(seen.notes.iter().any(|note| note.contains(&part)), "{part}: {:?}", seen.notes);
        }
        if name.starts_with("small") {
            let bytes = std::fs::read(&path).unwrap();
            damage::fuzz(name, &bytes, 400);
            assert_refused(name, &bytes[..bytes.len() - 9], "truncated");
        }
    }
    folder
}

fn assert_field_fails(path: &Path, name: &str, cause: &str) {
    on_threads(3, |world| {
        assert_fails(DataFile::open(path, &world.mesh())?.field(name), &[cause]);
        Ok(())
    });
}

#[test]
#[ignore = "needs SHARDTENSOR_TEST_PYTHON"]
fn numpy_agrees() {
    let folder = agree_with("numpy", 4);
    let path = folder.path().join("savez.npz");
    assert_field_fails(&path, "waves", "\"waves\" cannot be read: the complex dtype");

    // The archive's list of files has the checksum at this place.
    let mut bytes = std::fs::read(folder.path().join("small_savez_compressed.npz")).unwrap();
    let entry = bytes.windows(4).rposition(|window| window == b"PK\x01\x02").unwrap();
    bytes[entry + 16] ^= 1;
    assert_refused("a.npz", bytes, "the compressed data is damaged");
}

#[test]
#[ignore = "needs SHARDTENSOR_TEST_PYTHON"]
fn pypcd_agrees() {
    agree_with("pcd", 3);
}

#[cfg(feature = "zarr")]
#[test]
#[ignore = "needs SHARDTENSOR_TEST_PYTHON"]
fn zarr_python_agrees() {
    let folder = agree_with("zarr", 4);
    let store = folder.path().join("group3.zarr");
    let inner = read(&store.join("a b")).unwrap();
    assert_eq!(inner.fields["gzip"], read(&store).unwrap().fields["a b/gzip"]);

    // Only the last rank reads these chunks.
    for name in ["blosc/c/6/0", "gzip/c/6/0", "plain/c/6/0", "columns/c/6/0", "shards/c/1/0"] {
        let chunk = store.join("a b").join(name);
        let bytes = std::fs::read(&chunk).unwrap();
        std::fs::write(chunk, &bytes[..bytes.len() / 4]).unwrap();
        let array = format!("a b/{}", name.split('/').next().unwrap());
        assert_field_fails(&store, &array, &format!("a chunk of {array:?} cannot be read"));
    }
}

#[cfg(feature = "zarr")]
#[test]
fn zarr_metadata_is_not_trusted() {
    let folder = TempDir::new().unwrap();
    let open = |shape: &str, chunks: &str, dtype: &str, compressor: &str| {
        let text = format!(
            r#"{{"zarr_format": 2, "shape": {shape}, "chunks": {chunks}, "dtype": "{dtype}",
            "compressor": {compressor}, "fill_value": 3, "order": "C", "filters": null}}"#
        );
        std::fs::write(folder.path().join(".zarray"), text).unwrap();
        read(folder.path())
    };
    assert_eq!(open("[4]", "[3]", "<f4", "null").unwrap().values(), [3.; 4]);
    for (outcome, cause) in [
        (open("[4]", "[1000000000000000]", "<f4", "null"), "does not fit in memory"),
        (open("[4294967296, 4294967296]", "[1, 1]", "<f4", "null"), "too large for any file"),
        (open("[4]", "[0]", "<f4", "null"), "zero"),
        (open("[4]", "[3]", "<M8[s]", "null"), "not supported"),
        (open("[4]", "[3]", "<f4", r#"{"id": "unheard"}"#), "unheard"),
    ] {
        let message = outcome.unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    assert_refused("a.zarr", "PK", "not a Zarr store");
}

#[cfg(feature = "hdf5")]
#[test]
#[ignore = "needs SHARDTENSOR_TEST_PYTHON"]
fn h5py_agrees() {
    let folder = agree_with("h5py", 4);
    let path = folder.path().join("latest.h5");
    assert_field_fails(&path, "records", "records and complex numbers are not supported");
    // With replicas along a second axis, and with more ranks than chunks or rows.
    let expected = read(&path).unwrap().fields;
    for shape in [[2, 2], [9, 1]] {
        on_threads(shape[0] * shape[1], |world| {
            let mesh = shardtensor::Mesh::new(world, &[("rows", shape[0]), ("copies", shape[1])])?;
            let file = DataFile::open(&path, &mesh)?;
            assert_eq!(Whole::of(&file.field("/tall")?)?, expected["tall"]);
            Ok(())
        });
    }
    assert_refused("a.nc", b"CDF\x01\0\0\0\0", "nccopy");
    assert_refused("a.h5", "<html></html>", "not an HDF5 or NetCDF-4 file");
}

#[cfg(feature = "hdf5")]
#[test]
#[ignore = "needs SHARDTENSOR_TEST_PYTHON"]
fn netcdf4_agrees() {
    agree_with("netcdf", 2);
}

#[cfg(not(all(feature = "hdf5", feature = "zarr")))]
#[test]
fn a_missing_feature_is_named() {
    let (hdf5, zarr) = (cfg!(feature = "hdf5"), cfg!(feature = "zarr"));
    for (name, feature, is_on) in
        [("a.h5", "hdf5", hdf5), ("a.nc", "hdf5", hdf5), ("a.zarr", "zarr", zarr)]
    {
        if !is_on {
            assert_refused(name, "data", &format!("--features {feature}"));
        }
    }
}

#[test]
fn pcd_unpacks_colors_and_drops_padding() {
    for encoding in ["ascii", "binary", "binary_compressed"] {
        let seen = read_bytes("a.pcd", samples::pcd(encoding)).unwrap();
        assert!(seen.fields.keys().eq(["pair", "rgb"]), "{encoding}");
        assert_eq!(seen.fields["rgb"].values, [129., 2., 3.].repeat(POINTS.len()), "{encoding}");
        assert_eq!(seen.fields["pair"].values, [-1., 7.].repeat(POINTS.len()), "{encoding}");
        assert_eq!(seen.notes, [""; 0]);
    }
}

#[test]
fn a_pcd_header_must_fit_its_points() {
    let text = String::from_utf8(samples::pcd("ascii")).unwrap();
    for (from, to, cause) in [
        ("POINTS 5", "POINTS 4", "promises 4 POINTS, but WIDTH and HEIGHT give 5"),
        ("SIZE 4 ", "SIZE ", "6 FIELDS, but SIZE has 5"),
        ("SIZE 4 ", "SIZE 3 ", "TYPE and SIZE of \"x\" are not supported"),
        ("FIELDS x", "FIELDS u", "need the fields x and y"),
        ("ascii\n", "ascii\n1 2 3 0 0 0 0\n", "line 17: more than the header's 5 points"),
        ("ascii\n", "ascii\n1 2 3\n", "line 12: 3 values, not the header's 7"),
    ] {
        assert_refused("a.pcd", text.replace(from, to), cause);
    }
    let (_folder, path) = scratch_file("a.pcd", text.replace("VIEWPOINT 0", "VIEWPOINT 9"));
    assert!(read(&path).unwrap().notes[0].contains("VIEWPOINT"));
    assert_field_fails(&path, "_", "nothing is named \"_\"");
}
