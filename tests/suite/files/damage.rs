//! Damaged files get a message: never a panic, a hang, or memory on the word of a header.

use proptest::collection::vec;
use proptest::prelude::any;
use rand::prelude::*;
use shardtensor::Launcher;
use shardtensor::io::ReadOptions;

use super::samples::{self, npy};
use super::{Seen, assert_refused, read, scratch_file};
use crate::common::for_all;

fn all_samples() -> Vec<(&'static str, Vec<u8>)> {
    let graphs =
        vec![("graph.mtx", samples::MATRIX.into()), ("graph.edges", samples::EDGE_LIST.into())];
    [samples::meshes(), samples::clouds(), graphs].concat()
}

/// Reads each version of a file on one rank, and gives `judge` what came of it.
fn read_each(name: &str, versions: &[Vec<u8>], judge: impl Fn(&[u8], Option<Seen>) + Sync) {
    let (_folder, path) = scratch_file(name, "");
    let read_all = Launcher::new().threads().ranks(1).run(|world| {
        for bytes in versions {
            // Overwriting would wait for the disk.
            std::fs::remove_file(&path)?;
            std::fs::write(&path, bytes)?;
            let seen = Seen::on(&world.mesh(), &path, &ReadOptions::new());
            if let Err(error) = &seen {
                assert!(error.to_string().starts_with(path.to_str().unwrap()), "{error}");
            }
            judge(bytes, seen.ok());
        }
        Ok(())
    });
    if let Err(error) = read_all {
        panic!("{name}: {error}, on {}", std::fs::read(&path).unwrap().escape_ascii());
    }
}

/// Makes one edit for each seed.
fn mutate(sample: &[u8], seeds: &[u64]) -> Vec<u8> {
    const WORDS: [&str; 18] = [
        "0",
        "-1",
        "255",
        "4294967295",
        "2147483648",
        "1152921504606846976",
        "18446744073709551615",
        "-9223372036854775808",
        "1e308",
        "nan",
        "\"",
        "\n",
        " ",
        ",",
        "<",
        "é",
        "#",
        "\\\n",
    ];
    let mut bytes = sample.to_vec();
    for &seed in seeds {
        let random = &mut StdRng::seed_from_u64(seed);
        let at = random.random_range(0..=bytes.len());
        let some = at..(at + random.random_range(1..9)).min(bytes.len());
        let word = WORDS.choose(random).unwrap().bytes();
        match random.random_range(0..8) {
            0 => drop(bytes.drain(some)),
            1 => bytes[some].fill(*[0, 0x7f, 0xff].choose(random).unwrap()),
            2 => bytes[some]
                .iter_mut()
                .take(1)
                .for_each(|byte| *byte ^= 1 << random.random_range(0..8)),
            3 => drop(bytes.splice(at..at, word)),
            4 => {
                let mut lines: Vec<_> = bytes.split_inclusive(|&byte| byte == b'\n').collect();
                let (line, other) =
                    (random.random_range(0..lines.len()), *lines.choose(random).unwrap());
                lines[line] = if random.random() { other } else { b"\n" };
                bytes = lines.concat();
            }
            _ => {
                let start = (at..bytes.len()).find(|&at| bytes[at].is_ascii_digit()).unwrap_or(at);
                let digits = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
                bytes.splice(start..start + digits, word);
            }
        }
        if bytes.is_empty() {
            break;
        }
    }
    bytes
}

/// `SHARDTENSOR_TEST_MUTATIONS` asks for a longer run.
pub(super) fn fuzz(name: &str, sample: &[u8], mutations: usize) {
    let mutations = std::env::var("SHARDTENSOR_TEST_MUTATIONS")
        .map_or(mutations, |count| count.parse().unwrap());
    // Each case is a job, which takes longer to start than a file to read.
    const BATCH: usize = 20;
    for_all(
        mutations.div_ceil(BATCH) as u32,
        vec(vec(any::<u64>(), 1..4), 1..2 * BATCH),
        |edits| {
            read_each(
                name,
                &Vec::from_iter(edits.iter().map(|seeds| mutate(sample, seeds))),
                |_, seen| {
                    let Seen { edges, nodes, .. } = seen.unwrap_or_default();
                    let is_inside = |ends: &[i64; 2]| {
                        ends.iter().zip(nodes).all(|(&id, count)| (id as usize) < count)
                    };
                    assert!(edges.iter().all(is_inside));
                },
            );
        },
    );
}

#[test]
fn every_parser_survives_mutations() {
    for (name, sample) in [all_samples(), super::cells::samples()]
        .concat()
        .into_iter()
        .chain(super::ordinary::samples())
    {
        fuzz(name, &sample, 1000);
    }
}

#[test]
fn a_file_cut_anywhere_is_refused_or_keeps_its_points() {
    let cloud = samples::POINTS.map(|point| point.map(f64::from));
    let laz = [3, 7].map(|format| ("cloud.laz", samples::las(cloud, format, true)));
    // The others do not say how long they are, or can end in the middle of a number.
    let counted = |(name, _): &(&str, _)| {
        !["mesh.obj", "cloud.csv", "graph.edges", "graph.mtx"].contains(name)
    };
    for (name, sample) in all_samples().into_iter().chain(laz).filter(counted) {
        let cuts: Vec<_> = (0..=sample.len()).map(|len| sample[..len].to_vec()).collect();
        read_each(name, &cuts, |bytes, seen| match seen {
            Some(_)
                if ["text.ply", "text.pcd"].contains(&name) && bytes.len() + 4 >= sample.len() => {}
            Some(seen) => {
                assert_eq!(seen.values(), cloud.as_flattened(), "cut to {} bytes", bytes.len())
            }
            None => assert!(bytes.len() < sample.len()),
        });
    }
}

#[test]
fn a_header_that_promises_too_much_is_refused() {
    let huge = "1000000000000000";
    let samples = all_samples();
    let sample = |name| &samples.iter().find(|sample| sample.0 == name).unwrap().1;
    for (name, before, count) in [
        ("text.ply", "vertex ", "5"),
        ("little.ply", "vertex ", "5"),
        ("little.ply", "face ", "2"),
        ("text.vtk", "POINTS ", "5"),
        ("binary.vtk", "POINTS ", "5"),
        ("binary.vtk", "POLYGONS 3 ", "7"),
        ("plain.vtu", "NumberOfPoints=\"", "5"),
        ("compressed.vtu", "NumberOfPoints=\"", "5"),
        ("compressed.vtu", "NumberOfCells=\"", "2"),
        ("cloud.pts", "", "5"),
        ("graph.mtx", "4 4 ", "3"),
    ] {
        let (mut bytes, text) = (sample(name).clone(), format!("{before}{count}"));
        let at = bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap();
        bytes.splice(at + before.len()..at + text.len(), huge.bytes());
        assert_refused(name, bytes, "the header promises");
    }
    let laz = samples::las([[0.; 3]; 5], 3, true);
    for (name, bytes, at) in [
        ("a.stl", sample("binary.stl"), 80),
        ("a.las", sample("cloud.las"), 107),
        ("a.laz", &laz, 107),
    ] {
        let mut bytes = bytes.clone();
        bytes[at..at + 4].fill(0xff);
        assert_refused(name, bytes, "the header promises 4294967295");
    }
    assert_refused(
        "a.npy",
        npy("<f8", &[1 << 50, 1], &[0; 8]),
        "the header promises 1125899906842624 values",
    );
    assert_refused("a.npy", npy("<f8", &[0, 1 << 40, 1 << 40], &[]), "too large for any file");
    let header =
        r#"{"a":{"dtype":"U8","shape":[1000000000000000],"data_offsets":[0,1000000000000000]}}"#;
    let file = [&header.len().to_le_bytes(), header.as_bytes()].concat();
    assert_refused("a.safetensors", file, &format!("the header promises {huge}"));
}

#[test]
fn what_is_no_such_file_gets_the_cause() {
    let (folder, path) = scratch_file("a.ply", "");
    assert!(read(&path).unwrap_err().ends_with("the file is empty"));
    assert!(read(folder.path()).unwrap_err().contains("not a regular file"));
    assert!(read(&folder.path().join("b.ply")).unwrap_err().contains("No such file"));
    let page = "<html>The page that you asked for is not here.</html>\n".repeat(9);
    for (name, cause) in [
        ("a.e57", "unknown format"),
        ("a.npy", "not a NumPy file"),
        ("a.safetensors", "not a safetensors file"),
        ("a.npz", "not a zip archive"),
        ("a.pcd", "not a PCD file"),
        ("a.ply", "not a PLY file"),
        ("a.laz", "not a LAS file"),
        ("a.obj", "not an OBJ mesh"),
        ("a.vtk", "not a legacy VTK file"),
        ("a.vtu", "no VTKFile tag"),
        ("a.mtx", "not a Matrix Market file"),
        ("a.csv", "no row of numbers"),
    ] {
        assert_refused(name, &page, cause);
    }
    assert_refused("a.xyz", vec![b'1'; 17 << 20], "longer than 16 MiB");
}
