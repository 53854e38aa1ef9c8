//! Points, cells and fields in each format, and the VTU writer.

use std::collections::BTreeMap;
use std::io::{Cursor, Seek, SeekFrom};
use std::path::Path;

use serde::Deserialize;
use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::io::{Cells, DataFile, write_vtu};
use shardtensor::{Launcher, ShardTensor, Sharding, Split};

use super::samples::{self, HEAT, POINTS, SIDES};
use super::{
    Seen, Whole, assert_refused, damage, peer, read, read_bytes, scratch_file, with_answers,
};
use crate::common::{assert_close, on_threads};

fn both_ways(sides: impl IntoIterator<Item = [i64; 2]>) -> Vec<[i64; 2]> {
    let mut edges: Vec<_> = sides.into_iter().flat_map(|[a, b]| [[a, b], [b, a]]).collect();
    edges.sort_by_key(|&[source, destination]| [destination, source]);
    edges
}

#[test]
fn every_format_gives_the_same_points_in_its_own_precision() {
    for (name, bytes) in [samples::meshes(), samples::clouds()].concat() {
        let points = read_bytes(name, bytes).unwrap().tensor.unwrap();
        assert_eq!(
            points.values,
            POINTS.map(|point| point.map(f64::from)).as_flattened(),
            "{name}"
        );
        let wide = ["obj", "las", "csv", "pts"].iter().any(|extension| name.ends_with(extension));
        assert_eq!(points.dtype, if wide { DType::F64 } else { DType::F32 }, "{name}");
    }
}

#[test]
fn every_format_gives_the_same_sides_and_field() {
    for (name, bytes) in samples::meshes() {
        let seen = read_bytes(name, bytes).unwrap();
        let diagonal = name.ends_with("stl").then_some([0, 2]);
        assert_eq!(
            (seen.edges, seen.nodes),
            (both_ways(SIDES.into_iter().chain(diagonal)), [5, 5]),
            "{name}"
        );
        if !name.ends_with("stl") && !name.ends_with("obj") {
            assert_eq!(seen.fields["heat"].values, HEAT.map(f64::from), "{name}");
        }
    }
}

#[test]
fn a_bad_cell_is_named() {
    let points = "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n";
    assert_refused(
        "a.obj",
        format!("{points}f 1 2 4\nf 1 2 5\n"),
        "line 5: cell 1: there is no point 3 among the 3",
    );
    assert_eq!(read_bytes("a.obj", format!("{points}f 1 2 2 3\n")).unwrap().edges.len(), 6);
    let grid = "# vtk DataFile Version 2.0\n\nASCII\nPOINTS 1 float\n0 0 0\nCELLS 1 2\n1 0\nCELL_TYPES 1\n";
    assert_refused("a.vtk", format!("{grid}10"), "cell 0: VTK's cell type 10 has 4 points, not 1");
    assert_refused("a.vtk", format!("{grid}68"), "cell 0: VTK's cell type 68 is not supported");
}

/// Compresses a LAS file in chunks of the given sizes, as COPC files are.
fn in_uneven_chunks(las: &[u8], format: u8, sizes: &[usize]) -> Vec<u8> {
    let mut header = las::raw::Header::read_from(las).unwrap();
    let (mut records, size) =
        (&las[header.offset_to_point_data as usize..], header.point_data_record_length as usize);
    let vlr = laz::LazVlrBuilder::default()
        .with_point_format(format, 0)
        .unwrap()
        .with_variable_chunk_size()
        .build();
    let mut record = las::Vlr {
        user_id: laz::LazVlr::USER_ID.into(),
        record_id: laz::LazVlr::RECORD_ID,
        ..Default::default()
    };
    vlr.write_to(&mut record.data).unwrap();
    header.point_data_record_format |= 0x80;
    header.number_of_variable_length_records = 1;
    header.offset_to_point_data += record.len(false) as u32;
    let mut file = Cursor::new(Vec::new());
    header.write_to(&mut file).unwrap();
    record.into_raw(false).unwrap().write_to(&mut file).unwrap();
    file.seek(SeekFrom::End(0)).unwrap();
    let mut compressor = laz::LasZipCompressor::new(file, vlr).unwrap();
    compressor
        .compress_chunks(sizes.iter().map(|count| records.split_off(..count * size).unwrap()))
        .unwrap();
    compressor.done().unwrap();
    compressor.into_inner().into_inner()
}

#[test]
fn ranks_find_their_rows_in_compressed_chunks() {
    let cloud: Vec<_> =
        (0..60_000).map(|row| [f64::from(row), f64::from(row % 97) / 4., -3.]).collect();
    for format in [3, 7] {
        let plain = samples::las(cloud.clone(), format, false);
        let uneven = in_uneven_chunks(&plain, format, &[7_001, 30_000, 5, 22_994]);
        for bytes in [samples::las(cloud.clone(), format, true), uneven, plain] {
            let seen = read_bytes("a.laz", bytes).unwrap();
            assert!(seen.values() == cloud.as_flattened());
            let row = ["intensity", "classification", "gps_time", "green", "blue"]
                .map(|name| seen.fields[name].values[54_321]);
            assert_eq!(row, [54_321., 6., 54_321., 2., 60_000.]);
        }
    }
}

/// Rewrites a mesh with its fields on a scattered split, and with a field that holds each point's id.
fn rewrite(from: &Path, to: &Path, ranks: usize) {
    let written = Launcher::new().threads().ranks(ranks).run(|world| {
        let (mesh, mut fields) = (world.mesh(), Vec::new());
        let file = DataFile::open(from, &mesh)?;
        let points = file.points()?;
        let mine: Vec<_> = (world.rank()..points.dim(0)?).step_by(ranks).rev().collect();
        let ids = Tensor::from_iter(mine.iter().map(|&id| id as u32), &Device::Cpu)?;
        let scattered =
            Sharding::from(&[Shard(0)]).with_split(0, Split::scattered(world.comm(), mine)?);
        fields.push(("id", ShardTensor::from_local(ids, &mesh, scattered.clone())?));
        for name in file.field_names() {
            fields.push((name, file.field(name)?.redistribute(scattered.clone())?));
        }
        let fields: Vec<_> = fields.iter().map(|(name, field)| (*name, field)).collect();
        let mut cells = file.cells()?;
        for name in file.cell_field_names() {
            cells = cells.with_field(name, &file.cell_field(name)?.redistribute(&[Replicate])?);
        }
        write_vtu(to, &points.redistribute(scattered)?, Some(&cells), &fields)
    });
    written.unwrap();
}

#[test]
fn a_written_mesh_keeps_its_order_on_any_ranks() {
    let (folder, from) = scratch_file("a.ply", samples::ply("ascii"));
    let files = [1, 2, 7].map(|ranks| {
        let to = folder.path().join(format!("{ranks}.vtu"));
        rewrite(&from, &to, ranks);
        let mut seen = read(&to).unwrap();
        assert_eq!(seen.fields.remove("id").unwrap().values, [0., 1., 2., 3., 4.]);
        assert_eq!(seen, read(&from).unwrap());
        std::fs::read(to).unwrap()
    });
    assert!(files.iter().all(|file| *file == files[0]));
}

#[test]
fn flat_points_and_made_cells_are_written() {
    let (folder, path) = scratch_file("cells.vtu", "");
    let written = Launcher::new().threads().ranks(3).run(|world| {
        let whole = |tensor: Tensor| ShardTensor::from_full(&tensor, &world.mesh(), &[Replicate]);
        let points = whole(
            Tensor::new(&[[0f32, 1.], [2., 3.], [4., 5.], [6., 7.]], &Device::Cpu)?
                .to_dtype(DType::F16)?,
        )?;
        let corners = whole(Tensor::new(&[[0u32, 1, 2], [2, 1, 3]], &Device::Cpu)?)?;
        let message = Cells::polygons(&corners, 3).unwrap_err().to_string();
        assert!(message.contains("cell 1: there is no point 3"), "{message}");
        let message =
            write_vtu(&path, &points, None, &[("corners", &corners)]).unwrap_err().to_string();
        assert!(
            message.contains("\"corners\" has the shape [2, 3], but there are 4 points"),
            "{message}"
        );
        write_vtu(folder.path().join("cloud.vtu"), &points, None, &[])?;
        write_vtu(
            &path,
            &points,
            Some(&Cells::polygons(&corners, 4)?),
            &[("<\"é\" & more>", &points)],
        )
    });
    written.unwrap();
    let seen = read(&path).unwrap();
    assert_eq!(seen.values(), [0., 1., 0., 2., 3., 0., 4., 5., 0., 6., 7., 0.]);
    assert_eq!(seen.edges, both_ways([[0, 1], [1, 2], [0, 2], [1, 3], [2, 3]]));
    assert!(seen.fields["<\"é\" & more>"].values.iter().copied().eq((0..8).map(f64::from)));
    let cloud = read(&folder.path().join("cloud.vtu")).unwrap();
    assert_eq!((cloud.tensor, cloud.edges, cloud.nodes), (seen.tensor, vec![], [4, 4]));
}

/// What VTK says of a mesh.
#[derive(Debug, Deserialize, PartialEq)]
struct VtkView {
    points: Vec<f64>,
    fields: BTreeMap<String, Vec<f64>>,
    cell_fields: BTreeMap<String, Vec<f64>>,
    kinds: Vec<u8>,
    /// Of each polyhedron.
    faces: Vec<Vec<Vec<i64>>>,
    centers: Vec<f64>,
    edges: Vec<[i64; 2]>,
}

impl VtkView {
    fn assert_is(&self, seen: &Seen, name: &str) {
        assert!(self.points == seen.values(), "{name}: points");
        for (theirs, ours) in [(&self.fields, &seen.fields), (&self.cell_fields, &seen.cell_fields)]
        {
            let ours = ours.iter().map(|(name, field)| (name, &field.values));
            assert!(theirs.iter().eq(ours), "{name}: fields {:?}", theirs.keys());
        }
        assert!(
            self.edges.iter().map(|&[a, b]| [b, a]).eq(seen.edges.iter().copied()),
            "{name}: edges"
        );
    }
}

fn vtk(command: &str, path: &Path) -> Vec<u8> {
    peer("vtk_files", command, path)
}

#[test]
#[ignore = "needs SHARDTENSOR_TEST_PYTHON"]
fn vtk_agrees_in_every_encoding_and_reads_what_we_write() {
    let folder = tempfile::tempdir().unwrap();
    vtk("write", folder.path());
    let paths: Vec<_> =
        folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    for kind in ["vtu", "vtp"] {
        let expected: VtkView = serde_json::from_slice(
            &std::fs::read(folder.path().join(format!("{kind}.json"))).unwrap(),
        )
        .unwrap();
        let named = paths.iter().map(|path| (path, path.file_name().unwrap().to_str().unwrap()));
        let files: Vec<_> =
            named.filter(|(_, name)| name.starts_with(&format!("{kind}_"))).collect();
        assert_eq!(files.len(), 20);
        for (path, name) in files {
            expected.assert_is(&read(path).unwrap(), name);
            damage::fuzz(name, &std::fs::read(path).unwrap(), 20);
        }

        let ours = folder.path().join("ours.vtu");
        rewrite(&folder.path().join(format!("{kind}_Raw_ZLib.{kind}")), &ours, 3);
        let mut seen: VtkView = serde_json::from_slice(&vtk("read", &ours)).unwrap();
        assert!(seen.fields.remove("id").unwrap().into_iter().eq((0..300).map(f64::from)));
        assert!(seen == expected, "VTK reads another {kind} mesh from our file");
    }
}

#[test]
#[ignore = "needs SHARDTENSOR_TEST_PYTHON"]
fn vtk_agrees_on_pieces_and_grids() {
    let folder = tempfile::tempdir().unwrap();
    vtk("shapes", folder.path());
    let files = with_answers::<VtkView>(folder.path());
    assert_eq!(files.len(), 42);
    for (path, expected) in files {
        let (name, seen) = (path.file_name().unwrap().to_str().unwrap(), read(&path).unwrap());
        expected.assert_is(&seen, name);
        if name == "dodecahedra.vtu" {
            assert_eq!((seen.nodes[0], seen.edges.len()), (40, 120));
        }
        on_threads(5, |world| {
            let file = DataFile::open(&path, &world.mesh())?;
            let centers = file.cells()?.centers(&file.points()?)?;
            assert_close(&Whole::of(&centers)?.values, &expected.centers, 1e-5);
            Ok(())
        });
        if name.starts_with("pieces") {
            let ours = folder.path().join("ours.vtu");
            rewrite(&path, &ours, 4);
            let mut seen: VtkView = serde_json::from_slice(&vtk("read", &ours)).unwrap();
            seen.fields.remove("id");
            assert!(seen.cell_fields == expected.cell_fields, "{name}: cell fields");
            assert!(seen.faces == expected.faces && seen.edges == expected.edges, "{name}: cells");
        }
    }
}
