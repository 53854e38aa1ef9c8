//! Real files, against what plyfile, VTK, NumPy and SciPy read from them.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Seen, damage, read};
use crate::common::shared;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expected {
    refuse: Option<String>,
    shape: Option<Vec<usize>>,
    values: Option<Vec<f64>>,
    points: Option<usize>,
    min: Option<[f64; 3]>,
    max: Option<[f64; 3]>,
    fields: Option<Vec<String>>,
    rows: Option<usize>,
    columns: Option<usize>,
    nodes: Option<usize>,
    edges: Option<usize>,
}

fn listed_files() -> BTreeMap<String, Expected> {
    serde_json::from_slice(&std::fs::read(shared("reference/files.json")).unwrap()).unwrap()
}

/// Our words for the reason that the reference gives.
fn our_cause(reason: &str) -> &str {
    match reason {
        "dtype complex128" => "complex dtype",
        _ if reason.starts_with("dtype [") => "structured dtype",
        _ if reason.starts_with("line 5 has more columns") => {
            "line 5: 4 columns, more than the 3 of the header"
        }
        _ => reason,
    }
}

fn check(name: &str, expected: Expected, seen: Seen) {
    let same = |expected: Option<usize>, seen| assert_eq!(expected.unwrap_or(seen), seen, "{name}");
    same(expected.edges, seen.edges.len());
    same(expected.columns.or(expected.nodes), seen.nodes[0]);
    same(expected.rows.or(expected.nodes), seen.nodes[1]);
    if let Some(mut fields) = expected.fields {
        fields.sort();
        assert!(seen.fields.keys().eq(&fields), "{name}: {:?}", seen.fields.keys());
    }
    if let Some(shape) = expected.shape.or(expected.points.map(|count| vec![count, 3])) {
        assert_eq!(seen.tensor.as_ref().unwrap().dims, shape, "{name}");
    }
    if let Some(values) = expected.values {
        assert_eq!(seen.values(), values, "{name}");
    }
    for (bound, pick) in [(expected.min, f64::min as fn(f64, f64) -> f64), (expected.max, f64::max)]
    {
        for (axis, bound) in bound.into_iter().flatten().enumerate() {
            let finite =
                seen.values().chunks(3).filter(|point| point.iter().all(|x| x.is_finite()));
            let found = finite.map(|point| point[axis]).reduce(pick).unwrap();
            // `serde_json` may miss the last bit.
            assert!(
                (found - bound).abs() <= bound.abs() * f64::EPSILON,
                "{name}: {found}, not {bound}"
            );
        }
    }
}

#[test]
#[ignore = "needs SHARDTENSOR_TEST_DATA"]
fn every_listed_file_is_read_or_refused_as_listed() {
    let files = listed_files();
    assert!(!files.is_empty());
    for (name, expected) in files {
        match (read(&shared(&format!("data/{name}"))), &expected.refuse) {
            (Ok(seen), None) => check(&name, expected, seen),
            (Err(message), Some(reason)) => {
                assert!(message.contains(our_cause(reason)), "{message}")
            }
            (outcome, reason) => panic!("{name}: got {:?}, expected {reason:?}", outcome.err()),
        }
    }
}

#[test]
#[ignore = "needs SHARDTENSOR_TEST_DATA"]
fn a_real_mesh_has_the_edges_that_pytorch_trained_on() {
    let model = read(&shared("reference/mgn_disk_out_ref.safetensors")).unwrap();
    let ends = model.fields["src"].values.iter().zip(&model.fields["dst"].values);
    let mut expected: Vec<_> =
        ends.map(|(&source, &destination)| [source as i64, destination as i64]).collect();
    expected.sort_by_key(|&[source, destination]| [destination, source]);
    assert!(read(&shared("data/meshes/disk_out_ref.vtu")).unwrap().edges == expected);
}

#[test]
#[ignore = "needs SHARDTENSOR_TEST_DATA"]
fn small_real_files_survive_mutations() {
    for name in listed_files().keys() {
        let bytes = std::fs::read(shared(&format!("data/{name}"))).unwrap();
        if bytes.len() < 10_000 {
            damage::fuzz(name.rsplit('/').next().unwrap(), &bytes, 100);
        }
    }
}
