//! Options, reports and errors, on files small enough to work out by hand.

use rand::prelude::*;
use serde_json::json;
use tempfile::TempDir;

use super::{BINARY, Outcome, assert_one_result, load, run};
use crate::common::mpi;
use crate::files::{npy, scratch_file};

/// A folder with `line.csv`: points at 0, 1, 3 and 7, and one that is nowhere.
fn line() -> TempDir {
    scratch_file("line.csv", "x,y,z,heat\n0,0,0,9\n1,0,0,8\nnan,0,0,7\n3,0,0,6\n7,0,0,5\n").0
}

#[test]
fn knn_writes_neighbors_warns_once_and_reports() {
    let folder = line();
    let outcome = run(
        folder.path(),
        "knn line.csv -k 2 --exclude-self --ranks 3 --method ring -o out.safetensors --json",
    );
    let report = outcome.report();
    let keys: Vec<_> = report.as_object().unwrap().keys().collect();
    assert_eq!(keys, ["bytes_sent", "method", "points", "ranks", "seconds", "transport"]);
    assert!(report["points"] == 5 && report["method"] == "ring", "{report}");
    assert!(
        ["read", "search", "write"]
            .iter()
            .all(|stage| report["seconds"][stage].as_f64() > Some(0.))
    );
    assert!(
        outcome.stderr.starts_with("warning: line.csv: 1 of 5 rows are non-finite"),
        "{}",
        outcome.stderr
    );
    assert_eq!(outcome.stderr.lines().count(), 1);

    let (found, inf) = (load(&folder.path().join("out.safetensors")), f64::INFINITY);
    assert_eq!(found["indices"], [1., 3., 0., 3., -1., -1., 1., 0., 3., 1.]);
    assert_eq!(found["distances"], [1., 3., 1., 2., inf, inf, 2., 3., 4., 6.]);
}

#[test]
fn radius_takes_queries_of_another_format_and_a_cap() {
    let folder = line();
    std::fs::write(
        folder.path().join("q.npy"),
        npy("<f4", &[3, 1], bytemuck::cast_slice(&[7.25f32, 20., 4.])),
    )
    .unwrap();
    run(
        folder.path(),
        "radius line.csv --columns heat --queries q.npy -r 1 --ranks 2 -o out --json",
    )
    .report();
    let found = load(&folder.path().join("out"));
    assert_eq!(
        (&*found["offsets"], &*found["indices"]),
        (&[0., 2., 2., 3.][..], &[2., 1., 4.][..])
    );
    assert_eq!(found["distances"], [0.25, 0.75, 1.]);

    run(folder.path(), "radius line.csv --columns heat --queries line.csv --query-columns x -r 9 --max-neighbors 1 -o out --json").report();
    assert_eq!(load(&folder.path().join("out"))["indices"], [4., 4., 4., 2.]);
}

#[test]
fn the_output_is_the_same_on_every_transport() {
    // A coarse lattice is full of ties.
    let mut random = StdRng::seed_from_u64(0);
    let cloud: Vec<f32> = (0..1500).map(|_| f32::from(random.random_range(0..8u8))).collect();
    let (folder, _) = scratch_file("a.npy", npy("<f4", &[500, 3], bytemuck::cast_slice(&cloud)));
    assert_one_result(folder.path(), "knn a.npy -k 9", &[1, 3], &["auto"]);
    assert_one_result(folder.path(), "radius a.npy -r 1", &[2], &["ring", "routed"]);
}

#[test]
fn info_shows_what_was_read() {
    let folder = line();
    let expected = json!({
        "points": 5, "dtype": "f64", "min": [0., 0., 0.], "max": [7., 0., 0.], "fields": ["heat"],
        "shape": [5, 3], "non_finite": 1,
    });
    assert_eq!(run(folder.path(), "info line.csv --json --ranks 7").report(), expected);
    assert!(run(folder.path(), "info line.csv").stdout.contains("max          [7.0, 0.0, 0.0]\n"));

    std::fs::write(folder.path().join("a.txt"), "5 6\n6 9\n").unwrap();
    let outcome = run(folder.path(), "info a.txt --edge-list --ranks 2 --json");
    assert!(outcome.report()["nodes"] == 3 && outcome.report()["edges"] == 2);
    assert_eq!(
        outcome.stderr,
        "note: a.txt: no header: the first 2 columns are taken as source, target\n"
    );
}

#[test]
fn a_failure_names_its_cause_once_and_loses_nothing() {
    let folder = line();
    let folder = folder.path();
    let files = [
        ("cut.npy", npy("<f4", &[9, 3], &[0; 100])),
        ("flat.npy", npy("<f4", &[4], &[0; 16])),
        ("plane.npy", npy("<f4", &[2, 2], &[0; 16])),
        ("late.csv", "x,y\n1,2\n3,4\n5,six\n".into()),
        ("scan.e57", "scan".into()),
        ("out", "old".into()),
    ];
    for (name, bytes) in &files {
        std::fs::write(folder.join(name), bytes).unwrap();
    }
    let check = |outcome: Outcome, cause: &str| {
        let errors: Vec<_> =
            outcome.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(
            errors.len() == 1 && errors[0].contains(cause),
            "expected {cause:?} in: {}",
            outcome.stderr
        );
        assert_eq!(outcome.status, Some(1), "{cause}");
    };
    for (arguments, cause) in [
        ("knn missing.ply -k 1 -o out", "error: missing.ply: No such file"),
        ("knn cut.npy -k 1 -o out", "cut.npy: truncated: the header promises 27 values"),
        ("knn scan.e57 -k 1 -o out", "scan.e57: unknown format"),
        (
            "knn flat.npy -k 1 -o out",
            "flat.npy: points need the shape [points, coordinates], not [4]",
        ),
        ("knn late.csv -k 1 -o out", "late.csv: line 4: \"six\""),
        (
            "knn plane.npy --columns 1 -k 1 -o out",
            "plane.npy: columns can be chosen in delimited text only",
        ),
        (
            "knn line.csv --tensor cold -k 1 -o out",
            "nothing is named \"cold\"; there are [\"heat\"]",
        ),
        ("knn line.csv --queries plane.npy -k 1 -o out", "differ in dimension"),
        ("knn line.csv -k 0 -o out", "knn: k"),
        ("knn line.csv -k 5 -o out", "only 4 finite rows"),
        ("radius line.csv -r -1 -o out", "radius: "),
        ("knn line.csv -k 1 -o ./line.csv", "line.csv: is an input too"),
        ("knn line.csv -k 1 -o nowhere/out", "nowhere/out: its folder does not exist"),
        ("knn line.csv -k 1 -o .", "not a regular file"),
    ] {
        check(run(folder, &format!("{arguments} --ranks 3")), cause);
    }
    for launcher in mpi::installed() {
        check(
            Outcome::of(launcher.command(3, BINARY), folder, "knn late.csv -k 1 -o out"),
            "late.csv: line 4",
        );
    }
    assert_eq!(std::fs::read(folder.join("out")).unwrap(), b"old");
    assert_eq!(folder.read_dir().unwrap().count(), files.len() + 1);
}
