//! Delimited text as people save it.

use shardtensor::candle::DType;
use shardtensor::io::{DecimalMark, ReadOptions};

use super::{assert_refused, read_bytes, read_with, scratch_file};

const CLEAN: &str = "x,y,z\n1.5,-2,3000.25\n4,5.125,6\n7,8,9\n";
const VALUES: [f64; 9] = [1.5, -2., 3000.25, 4., 5.125, 6., 7., 8., 9.];

#[test]
fn every_spelling_gives_the_clean_result() {
    let commas = |separator| CLEAN.replace(',', separator).replace('.', ",");
    let quote_all = |text: String| {
        text.lines().map(|line| format!("\"{}\"\n", line.replace(';', "\",\""))).collect()
    };
    let spellings: Vec<String> = vec![
        CLEAN.into(),
        CLEAN.trim_end().into(),
        CLEAN.to_uppercase(),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n  \n"),
        CLEAN.replace('\n', ",\n"),
        CLEAN.replace('\n', " # checked\n"),
        CLEAN.replace('\n', "\n# 1,2,3\n"),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', "|"),
        CLEAN.replace(',', " , "),
        CLEAN.replace(',', "  \t "),
        CLEAN.replace("-2", "\u{2212}2").replace("1.5", "+1.5D0"),
        CLEAN.replace("3000", "\"3,000").replace(".25", ".25\""),
        CLEAN.replace("x,y,z", "X (m),Y (m),Z [m]"),
        CLEAN.replace("x,y,z", "X (m),Y (m),Z [m]").replace(',', " "),
        CLEAN.replace("x,y,z", "x,y,z\nm,m,m"),
        commas(";"),
        commas(";").replace("3000", "3.000"),
        commas("\t"),
        commas(" "),
        quote_all(commas(";")),
        format!("\u{feff}{CLEAN}"),
        format!("sep=;\n{}", commas(";")),
        format!("# {CLEAN}"),
        format!("//{CLEAN}"),
        format!("{CLEAN},,\n,,\n"),
        format!("Survey of the 12\" pipe\n\n{CLEAN}"),
        format!("Exported,2024,12,1\nPoints,3\n{CLEAN}"),
        format!("# the x, y and z of a scan\n{}", &CLEAN[6..]),
        format!("A scan of the yard\n{}", &CLEAN[6..]),
        "name,Z,id,y,x\n\"a, \"\"b\"\"\nc\",3000.25,0,-2,1.5\nd e 1 2,6,1,5.125,4\n,9,2,8,7\n"
            .into(),
    ];
    for text in spellings {
        let seen =
            read_bytes("points.CSV", &text).unwrap_or_else(|message| panic!("{text:?}: {message}"));
        assert_eq!(seen.values(), VALUES, "{text:?}");
        assert_eq!(seen.tensor.unwrap().dtype, DType::F64);
    }
    let utf16: Vec<_> =
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read_bytes("points.txt", utf16).unwrap().values(), VALUES);
    assert_eq!(
        read_bytes("points.txt", [b"H\xf6he\n", CLEAN.as_bytes()].concat()).unwrap().values(),
        VALUES
    );
}

#[test]
fn only_a_guess_gets_a_note() {
    assert!(read_bytes("a.csv", CLEAN).unwrap().notes.is_empty());
    let seen = read_bytes("a.xyz", "1 2 3 4\n5 6 7 8\n").unwrap();
    assert_eq!(seen.values(), [1., 2., 3., 5., 6., 7.]);
    assert_eq!(seen.notes, ["no header: the first 3 columns are taken as x, y, z"]);
    assert_eq!(seen.fields["column 4"].values, [4., 8.]);
    let seen = read_bytes("a.csv", "east,north,up\n1,2,3\n").unwrap();
    assert_eq!((seen.values(), seen.notes.len()), (&[1., 2., 3.][..], 1));
    let seen = read_bytes("a.csv", "id,x,y,z\n7,1,2,3\nTotal,1,2,3\n").unwrap();
    assert_eq!((seen.values(), seen.notes.len()), (&[1., 2., 3.][..], 1));
    let seen = read_bytes("a.csv", "id,x,y,z\n7,1,2,3\n#8,1,2,3\n").unwrap();
    assert!(seen.values().len() == 3 && seen.notes[0].starts_with("line 3 is taken for a comment"));
    assert_eq!(read_bytes("a.csv", "y,x\n1,2\n").unwrap().values(), [2., 1.]);
    assert_eq!(read_bytes("a.csv", "x,y,z\n").unwrap().tensor.unwrap().dims, [0, 3]);
    assert_eq!(
        read_bytes("a.pts", "1\n1 2 3\n1\n4 5 6\n").unwrap().values(),
        [1., 2., 3., 4., 5., 6.]
    );
}

#[test]
fn options_settle_what_the_file_leaves_open() {
    let (_folder, path) =
        scratch_file("a.tsv", "id\tE\tN\tlabel\tw\n7\t1,234\t5\toak\t\n8\t2\t6\telm\t3\n");
    let options = ReadOptions::new().columns(["n", "2"]);
    assert!(
        read_with(&path, &options).unwrap_err().contains("line 2: the comma in \"1,234\" may mark")
    );
    let comma = read_with(&path, &options.clone().decimal_mark(DecimalMark::Comma)).unwrap();
    assert_eq!(comma.values(), [5., 1.234, 6., 2.]);
    assert_eq!(comma.fields.keys().collect::<Vec<_>>(), ["id", "w"]);
    assert!(comma.fields["w"].values[0].is_nan());
    assert_eq!(
        read_with(&path, &options.decimal_mark(DecimalMark::Point)).unwrap().values(),
        [5., 1234., 6., 2.]
    );
    assert!(
        read_with(&path, &ReadOptions::new().columns([1, 6]))
            .unwrap_err()
            .contains("no column \"6\"")
    );
}

#[test]
fn a_doubtful_line_is_named() {
    for (text, cause) in [
        ("x,y,z\n1,2,3\n\n1,5,2,5,3,5\n", "line 4: 6 columns, more than the 3 of the header"),
        ("1 2 3\n4 5 6\n7 8", "line 3: 2 columns, fewer than the 3 of the first row"),
        ("x,y,z\n1,2,3\n4,,6\n", "line 3: \"\" in \"y\" is not a number"),
        ("x,y,z\n1,2,3\n4,5 m,6\n7,oops,9\n", "line 3: \"5 m\" in \"y\" is not a number"),
        ("x,y,z\n1,2,3\n#N/A,5,6\n", "line 3: \"#N/A\""),
        ("x,y,z\nn/a,n/a,n/a\n4,5,6\n", "line 2: \"n/a\""),
        ("1,2,\n4,5,6\n", "line 1: \"\" in \"column 3\""),
        ("1,oops,oops\n4,5,6\n", "line 1: \"oops\""),
        ("x;y;z\n1,5;2;3\n4.5;5;6\n", "line 3: \"4.5\" in \"x\" has another decimal mark"),
        ("x,y,z,name\n1,2,3,\"a\n4,5,6,b\n", "line 2: a quote is never closed"),
        ("x,y,z,X\n1,2,3,4\n", "line 1: several columns are named \"x\""),
        ("id,east,north,up\n1,2,3,4\n", "line 1: the header does not name all of x, y, z"),
        ("y,x,height\n1,2,3\n", "line 1: the header does not name all of x, y, z"),
    ] {
        assert_refused("a.csv", text, cause);
    }
}

#[test]
fn an_edge_list_is_numbered_in_the_order_of_its_ids() {
    let seen = read_bytes("a.edges", super::samples::EDGE_LIST).unwrap();
    assert_eq!((seen.edges, seen.nodes), (vec![[2, 1], [1, 0], [2, 3], [1, 0]], [4, 4]));
    assert_eq!(seen.ids.unwrap().values[..3], [-4., 35., 900.]);

    let (_folder, path) = scratch_file("a.csv", "weight,target,source\n0.5,1,0\n2,1,3.0\n");
    let seen = read_with(&path, &ReadOptions::new().edge_list().node_count(6)).unwrap();
    assert_eq!((seen.edges, seen.nodes, seen.ids), (vec![[0, 1], [3, 1]], [6, 6], None));
    assert_eq!(seen.fields["weight"].values, [0.5, 2.]);
    let message = read_with(&path, &ReadOptions::new().edge_list().node_count(3)).unwrap_err();
    assert!(message.contains("edge 1: there is no node 3 among the 3"), "{message}");
    assert_refused(
        "a.edges",
        "1 2\n3 4.5\n",
        "line 2: \"4.5\" in \"column 2\" is not a whole number",
    );
}

#[test]
fn a_matrix_entry_is_an_edge_from_its_column_to_its_row() {
    let seen = read_bytes("a.mtx", super::samples::MATRIX).unwrap();
    assert_eq!(
        (seen.edges, seen.nodes),
        (vec![[0, 1], [1, 0], [0, 2], [2, 0], [1, 2], [2, 1]], [4, 4])
    );
    assert_eq!(seen.fields["weight"].values, [0.5, -0.5, -2., 2., 7., -7.]);

    let wide = "%%MatrixMarket matrix coordinate pattern general\n2 5 1\n1 4\n";
    let seen = read_bytes("a.mtx", wide).unwrap();
    assert_eq!((seen.edges, seen.nodes), (vec![[3, 0]], [5, 2]));
    assert_refused("a.mtx", wide.replace("1 4", "4 1"), "line 3: row 4 is outside 1 to 2");
    assert_refused("a.mtx", format!("{wide}2 2\n"), "line 4: more than the 1 entries");
}
