//! `sdf` and `sample`.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use shardtensor::candle::{Device, Tensor};
use shardtensor::io::DataFile;
use shardtensor::testing::sample;

use super::{BINARY, Outcome, load, run};
use crate::common::{launcher, mpi, shared, values};
use crate::geometry::brute::{self, Point};
use crate::geometry::points_of;

/// A line, and then a unit cube of squares whose top is cut into an L and its notch.
const CUBE: &str = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nv 0 0 1\nv 1 0 1\nv 1 1 1\nv 0 1 1\nv 1 .5 1\nv .5 .5 1\nv .5 1 1\n\
    l 1 7\nf 4 3 2 1\nf 9 10 11 8 5 6\nf 9 7 11 10\nf 1 2 6 5\nf 2 3 7 6\nf 3 4 8 7\nf 4 1 5 8\n";

fn folder_with_cube() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("cube.obj"), CUBE).unwrap();
    std::fs::write(folder.path().join("at.xyz"), ".5 .5 .25\n.625 .625 3\n.25 .25 2\nnan 0 0\n")
        .unwrap();
    folder
}

#[test]
fn sdf_numbers_faces_as_the_file_does_and_says_what_it_leaves_out() {
    let folder = folder_with_cube();
    let outcome =
        run(folder.path(), "sdf cube.obj --at at.xyz -o out.safetensors --ranks 3 --json");
    let (report, found) = (outcome.report(), load(&folder.path().join("out.safetensors")));
    assert!(
        report["inside"] == 1 && report["triangles"] == 16 && report["seconds"]["search"].is_f64(),
        "{report}"
    );
    assert_eq!(
        (&found["distance"][..3], &found["face"][..]),
        (&[-0.25, 2., 1.][..], &[1., 3., 2., -1.][..])
    );
    assert!(found["distance"][3].is_nan() && found["closest"][..3] == [0.5, 0.5, 0.]);
    assert!(
        outcome.stderr.contains("1 cells are points or lines")
            && outcome.stderr.contains("1 of 4 rows")
    );

    run(folder.path(), "sdf cube.obj --at cube.obj -o out.vtu --json").report();
    let read = launcher(1).run(|world| {
        let file = DataFile::open(folder.path().join("out.vtu"), &world.mesh())?;
        Ok((file.cells()?.count(), values(&file.field("distance")?.full_tensor()?)))
    });
    assert_eq!(read.unwrap()[0], (8, vec![0.; 11]));
}

#[test]
fn sample_writes_what_each_method_picks() {
    let folder = folder_with_cube();
    let picked = |arguments: &str| {
        run(folder.path(), &format!("sample {arguments} -o out.safetensors --ranks 2 --json"))
            .report();
        load(&folder.path().join("out.safetensors"))
    };
    assert_eq!(picked("cube.obj -n 3 --method farthest")["indices"], [0., 6., 1.]);
    assert_eq!(picked("at.xyz -n 2 --first 2")["indices"], [2., 0.]);
    assert_eq!(picked("at.xyz --method voxel --size 3")["indices"], [0., 1.]);
    let drawn = picked("cube.obj -n 24 --method surface");
    assert_eq!(drawn["face"][..8], [1., 1., 1., 1., 2., 2., 2., 3.]);
    assert_eq!((drawn["points"][2], &drawn["normals"][..3]), (0., &[0., 0., -1.][..]));
    run(folder.path(), "sample cube.obj -n 3 -o out.vtu --json").report();
}

#[test]
fn bad_input_is_one_message_and_no_file() {
    let folder = folder_with_cube();
    let solid = "# vtk DataFile Version 3.0\nsolid\nASCII\nDATASET UNSTRUCTURED_GRID\nPOINTS 4 float\n\
        0 0 0 1 0 0 0 1 0 0 0 1\nCELLS 1 5\n4 0 1 2 3\nCELL_TYPES 1\n10\n";
    for (name, text) in [
        ("solid.vtk", solid),
        ("flat.csv", "1,2\n3,4\n"),
        ("stray.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 9\n"),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    for (arguments, words) in [
        ("sdf at.xyz --at at.xyz", "at.xyz: there are no faces"),
        ("sdf solid.vtk --at at.xyz", "cell 0 has a volume"),
        ("sdf stray.obj --at at.xyz", "stray.obj"),
        ("sdf cube.obj --at flat.csv", "[points, 3]"),
        ("sample at.xyz -n 5", "5 samples of 4 points"),
        ("sample at.xyz -n 4", "only 3 finite points"),
        ("sample at.xyz -n 2 --method voxel", "`voxel` takes --size"),
    ] {
        let Outcome { status, stderr, .. } =
            run(folder.path(), &format!("{arguments} --ranks 2 -o out.safetensors"));
        assert!(
            status == Some(1) && stderr.contains(words) && stderr.matches("error").count() == 1,
            "{arguments}: {stderr}"
        );
        assert!(!folder.path().join("out.safetensors").exists());
    }
}

fn read_mesh(path: &Path) -> [Vec<Point>; 2] {
    let read = launcher(1).run(|world| {
        let file = DataFile::open(path, &world.mesh())?;
        let vertices = file.points()?;
        Ok([
            points_of(&vertices.full_tensor()?),
            points_of(&file.cells()?.triangles(&vertices)?.faces.full_tensor()?),
        ])
    });
    read.unwrap().remove(0)
}

#[test]
#[ignore = "needs the shared data, and libigl in SHARDTENSOR_TEST_PYTHON"]
fn real_meshes_give_brute_force_and_libigls_signs_with_one_result_on_any_ranks() {
    let (folder, python) =
        (tempfile::tempdir().unwrap(), std::env::var("SHARDTENSOR_TEST_PYTHON").unwrap());
    let path = |name| folder.path().join(name);
    for (name, has_holes) in
        ["featuretype", "angle_block"].into_iter().flat_map(|name| [(name, false), (name, true)])
    {
        let [vertices, mut faces] =
            read_mesh(&shared(&format!("data/formats/stl/trimesh_{name}.STL")));
        let mut draws = values(&sample(&[faces.len()], 1)).into_iter();
        faces.retain(|_| !has_holes || draws.next().unwrap() < 0.8);
        let mut text = String::new();
        vertices.iter().for_each(|[x, y, z]| writeln!(text, "v {x} {y} {z}").unwrap());
        faces
            .iter()
            .for_each(|[a, b, c]| writeln!(text, "f {} {} {}", a + 1., b + 1., c + 1.).unwrap());
        std::fs::write(path("mesh.obj"), text).unwrap();
        let whole =
            Tensor::from_slice(vertices.as_flattened(), (vertices.len(), 3), &Device::Cpu).unwrap();
        let (low, high) = (whole.min(0).unwrap(), whole.max(0).unwrap());
        let shares = sample(&[3000, 3], 2).affine(0.6, 0.5).unwrap();
        let points =
            shares.broadcast_mul(&(high - &low).unwrap()).unwrap().broadcast_add(&low).unwrap();
        points.write_npy(path("at.npy")).unwrap();

        let threads = [1, 2, 5, 23].map(|ranks| (ranks, Command::new(BINARY)));
        let under_mpi = Vec::from_iter(
            mpi::installed().iter().map(|launcher| (3, launcher.command(3, BINARY))),
        );
        let files = Vec::from_iter(threads.into_iter().chain(under_mpi).map(|(ranks, command)| {
            Outcome::of(
                command,
                folder.path(),
                &format!("sdf mesh.obj --at at.npy -o out.safetensors --json --ranks {ranks}"),
            )
            .report();
            std::fs::read(path("out.safetensors")).unwrap()
        }));
        assert!(files.iter().all(|file| *file == files[0]), "{name}");
        let found = load(&path("out.safetensors"));
        brute::check(
            &points_of(&points),
            &brute::triangles(&vertices, &faces),
            [&found["distance"], &found["closest"], &found["face"]],
            1e-12,
        );

        let peer = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/winding.py");
        assert!(
            Command::new(&python)
                .args([peer, "mesh.obj", "at.npy", "theirs.npy"])
                .current_dir(folder.path())
                .status()
                .unwrap()
                .success()
        );
        let theirs = values(&Tensor::read_npy(path("theirs.npy")).unwrap());
        let clear = Vec::from_iter(
            theirs
                .iter()
                .zip(&found["distance"])
                .filter(|(winding, _)| (*winding - 0.5).abs() > 0.005),
        );
        assert!(
            clear.len() > 2900
                && clear.iter().all(|&(&winding, &distance)| (winding > 0.5) == (distance < 0.)),
            "{name}"
        );
        assert!(clear.iter().filter(|entry| *entry.1 < 0.).count() > 300);
    }
}
