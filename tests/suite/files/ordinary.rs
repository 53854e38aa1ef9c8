//! Files as pandas, NumPy, NetworkX, ParaView, Blender and laspy write them.

use std::io::Cursor;

use proptest::collection::vec;
use shardtensor::io::{DataFile, ReadOptions};

use super::{Seen, assert_refused, read_bytes, read_with, scratch_file};
use crate::common::{for_all, on_threads, values};

const WEIGHTED: &str =
    "1 2 {'weight': 0.5, 'kind': 'a, b'}\n2 7 {}\n7 1 {'weight': np.float64(2.0)}\n";
const NAMED: &str = "Oslo,New York,3\nNew York,Los Angeles,4\nOslo,12,5\n";
const STRIPS: &str = "ply\nformat ascii 1.0\nCreated by Blender 2.47\nelement vertex 7\nproperty float x\nproperty float y\n\
    element tristrips 1\nproperty list int int vertex_indices\nproperty int material\nend_header\n\
    0 0\n1 0\n0 1\n1 1\n5 5\n6 5\n5 6\n13 0 1 2 3 3 4 4 5 6 -1 0 1 2 9\n";

pub fn samples() -> Vec<(&'static str, Vec<u8>)> {
    let texts = [("weighted.edgelist", WEIGHTED), ("named.edges", NAMED), ("strips.ply", STRIPS)];
    let binary = [("records.npy", records()), ("extra.las", las(false)), ("extra.laz", las(true))];
    texts.into_iter().map(|(name, text)| (name, text.into())).chain(binary).collect()
}

#[track_caller]
fn assert_noted(seen: &Seen, part: &str) {
    assert!(seen.notes.iter().any(|note| note.contains(part)), "{part:?}: {:?}", seen.notes);
}

#[test]
fn pandas_numbers_the_columns() {
    for text in ["0,1,2\n0.5,1.0,2.0\n3.0,4.0,5e-1\n", ",0,1,2\n0,0.5,1,2\n1,3,4,0.5\n"] {
        let seen = read_bytes("a.csv", text).unwrap();
        assert_eq!(seen.values(), [0.5, 1., 2., 3., 4., 0.5]);
        assert_noted(&seen, "0,1,2, is taken for the columns' numbers");
    }
    let seen = read_bytes("a.csv", "0,1,2\n3,4,5\n").unwrap();
    assert_eq!(seen.values().len(), 6);
    assert_noted(&seen, "0,1,2, is taken for a row");
    assert_eq!(read_bytes("a.edges", ",0,1\n0,5,7\n1,7,9\n").unwrap().edges, [[0, 1], [1, 2]]);
}

#[test]
fn pandas_adds_an_index_and_named_columns() {
    for text in [
        "0,1,2,label\n0.5,1.0,2.0,7\n",
        ",0,1,2,label\n0,0.5,1,2,7\n",
        "index,0,1,2,label\n0,0.5,1,2,7\n",
        ",x,y,z,label\n0,0.5,1,2,7\n",
    ] {
        let seen = read_bytes("a.csv", text).unwrap();
        assert_eq!(
            [seen.values(), &seen.fields["label"].values].concat(),
            [0.5, 1., 2., 7.],
            "{text}"
        );
    }
    for text in [",x,y\n0,0.5,1\n", ",lon,lat\n0,0.5,1\n", "0,1,label\n0.5,1.0,7\n"] {
        assert_eq!(read_bytes("a.csv", text).unwrap().values(), [0.5, 1.], "{text}");
    }
    let (_folder, path) = scratch_file("a.csv", ",0,1,2\n0,0.5,1,2\n");
    for columns in [[0, 1, 2], [2, 3, 4]] {
        assert_eq!(
            read_with(&path, &ReadOptions::new().columns(columns)).unwrap().values(),
            [0.5, 1., 2.]
        );
    }
    assert_eq!(read_bytes("a.xyz", "0 1\n0.5 2.5\n").unwrap().values(), [0., 1., 0.5, 2.5]);
}

#[test]
fn no_column_is_dropped_in_silence() {
    let rows = "0.5,1,2,a,\n".repeat(1500) + &"0.5,1,2,a,7\n".repeat(500);
    for (header, name, text) in
        [("x,y,z,kind,\"bore 2\"\"\"\n", "bore 2\"", "\"kind\""), ("", "column 5", "\"column 4\"")]
    {
        let seen = read_bytes("a.csv", format!("{header}{rows}")).unwrap();
        let field = &seen.fields[name].values;
        assert!(field[..1500].iter().all(|x| x.is_nan()) && field[1500..] == [7.; 500]);
        assert_noted(&seen, &format!("left out: {text}"));
    }
}

#[test]
fn paraview_names_its_points() {
    for header in ["\"p\",\"Points:0\",\"Points:1\",\"Points:2\"", "p,Points_0,Points_1,Points_2"] {
        let seen = read_bytes("a.csv", format!("{header}\n9,1,2,3\n")).unwrap();
        assert_eq!((seen.values(), &seen.fields["p"].values[..]), (&[1., 2., 3.][..], &[9.][..]));
    }
}

#[test]
fn a_table_reads_back_however_it_is_written() {
    let style = (0..5usize, 0..3usize, proptest::bool::ANY, proptest::bool::ANY);
    for_all(
        100,
        (vec([-1e6..1e6f64, -1e-3..1e-3, 0.1..9.], 1..9), style),
        |(points, (separator, end, quoted, named))| {
            let quote = if quoted { "\"" } else { "" };
            let line = |cells: [String; 3]| {
                cells
                    .map(|cell| format!("{quote}{cell}{quote}"))
                    .join([",", ";", "\t", " ", "|"][separator])
                    + ["\n", "\r\n", "\r"][end]
            };
            let header = named.then(|| line(["x", "y", "z"].map(String::from)));
            let text: String = header
                .into_iter()
                .chain(points.iter().map(|point| line(point.map(|x| format!("{x:?}")))))
                .collect();
            assert_eq!(read_bytes("a.csv", text).unwrap().values(), points.as_flattened());
        },
    );
}

#[test]
fn edge_lists_have_headers_data_and_names() {
    let seen = read_bytes("a.edges", "u v weight\n4 9 0.5\n").unwrap();
    assert_eq!((&seen.edges[..], &seen.fields["weight"].values[..]), (&[[0, 1]][..], &[0.5][..]));
    let seen = read_bytes("a.edgelist", WEIGHTED).unwrap();
    assert_eq!(seen.edges, [[0, 1], [1, 2], [2, 0]]);
    assert_eq!(format!("{:?}", seen.fields["weight"].values), "[0.5, NaN, 2.0]");
    assert_noted(&seen, "left out: \"kind\"");

    for text in [
        "b a\na c\n",
        "source,target\nb,a\na,c\n",
        "n2 n1 {}\nn1 n3 {}\n",
        "# x\nb\ta\t1\t2\na\tc\t3\t4\n",
    ] {
        assert_eq!(read_bytes("a.edges", text).unwrap().edges, [[1, 0], [0, 2]], "{text}");
    }
    let (_folder, path) = scratch_file("a.edges", NAMED);
    on_threads(3, |world| {
        let edges = DataFile::open(&path, &world.mesh())?.edges()?;
        let names = edges.names.unwrap().full_tensor()?.to_vec2::<u8>()?;
        let names = names.iter().map(|name| str::from_utf8(name).unwrap().trim_end_matches('\0'));
        assert!(names.eq(["12", "Los Angeles", "New York", "Oslo"]));
        assert_eq!(values(&edges.destinations.full_tensor()?), [2., 1., 0.]);
        Ok(())
    });
    assert_refused("a.edges", "1 2\n2 3\n3 4x\n", "\"4x\" in \"column 2\" is not a whole number");
}

#[test]
fn separators_inside_a_cell_do_not_cut_an_edge() {
    for text in [
        "2 1 {'a': 1, 'b': 2}\n1 3 {'a': 3, 'b': 4}\n",
        "b a {'a': 1, 'b': ':-}'}\na c {'a': 3, 'b': 'c'}\n",
        "2 1 a|b\n1 3 c|d\n",
        "2\t1\ta,b;c\n1\t3\tc,d;e\n",
        "(0, 1) (0, 0) {}\n(0, 0) (1, 0) {}\n",
        "(0, 0, 1) (0, 0, 0)\n(0, 0, 0) (1, 0, 0)\n",
        "Friends of 2024\nsource,target\nb,a\na,c\n",
        "0,1\nb,a\na,c\n",
    ] {
        assert_eq!(read_bytes("a.edges", text).unwrap().edges, [[1, 0], [0, 2]], "{text}");
    }
    let seen = read_bytes("a.csv", "a,x,y,z,b\n{p},1,2,3,{'x': 5}\n").unwrap();
    assert!(seen.values() == [1., 2., 3.] && seen.fields.is_empty());
}

#[test]
fn no_edge_between_names_is_lost_or_invented_in_silence() {
    assert_eq!(read_bytes("a.edges", "a u\nu v\nv a\n").unwrap().edges.len(), 3);
    for (text, note) in [
        ("u v\nv w\n", "line 1, \"u,v\", is taken for a header"),
        ("protein1,protein2\na,b\n", "line 1, \"protein1,protein2\", is taken for an edge"),
        ("a b\n#rust b\n", "line 2 is taken for a comment"),
        ("#rust,b\na,b\n", "line 1 is taken for a comment"),
        ("0,1\n5,7\n", "line 1, 0,1, is taken for a row"),
    ] {
        assert_noted(&read_bytes("a.edges", text).unwrap(), note);
    }
    assert_refused("a.edges", b"M\xfcller a\nM\xf6ller a\n", "is not UTF-8");
    assert_refused("a.edges", "New York Oslo\nOslo New York\n", "put names with spaces in quotes");
}

/// Two records, of NumPy's `align=True` dtype with an id, z, x, y, a label and a pair.
fn records() -> Vec<u8> {
    let dtype = "[('id', '|u1'), ('', '|V3'), ('z', '<f4'), ('x', '<f4'), ('y', '>f4'), ('label', '<U1'), ('shape', '<i2', (2,))]";
    let header = format!("{{'descr': {dtype}, 'fortran_order': False, 'shape': (2,), }}\n");
    let record = |id: u8| {
        let x = f32::from(id);
        [
            [id, 0, 0, 0],
            (x + 2.).to_le_bytes(),
            x.to_le_bytes(),
            (x + 1.).to_be_bytes(),
            *b"a\0\0\0",
            [id, 0, 9, 0],
        ]
        .concat()
    };
    [
        b"\x93NUMPY\x01\0",
        &(header.len() as u16).to_le_bytes()[..],
        header.as_bytes(),
        &record(1),
        &record(5),
    ]
    .concat()
}

#[test]
fn numpy_has_records() {
    let seen = read_bytes("a.npy", records()).unwrap();
    assert_eq!(seen.values(), [1., 2., 3., 5., 6., 7.]);
    assert_eq!(
        [&seen.fields["id"].values[..], &seen.fields["shape"].values].concat(),
        [1., 5., 1., 9., 5., 9.]
    );
    assert_noted(&seen, "left out: \"label\"");
}

#[test]
fn a_numpy_header_is_any_python_literal() {
    let file = |header: &[u8]| {
        [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header, &[1, 2, 3, 4]]
            .concat()
    };
    let python_2 = file(b"{\"shape\":(2L,2L),'descr':'|u1','fortran_order':True}  \n");
    assert_eq!(read_bytes("a.npy", python_2).unwrap().values(), [1., 3., 2., 4.]);
    let names = b"{'descr': [('x', '|u1'), ('y', '|u1'), (\"it's 1L ((\", '|u1'), ('\xb5\\t\\'\"', '|u1')], 'fortran_order': False, 'shape': (1,)}";
    let seen = read_bytes("a.npy", file(names)).unwrap();
    assert_eq!(
        (seen.fields["it's 1L (("].values[0], seen.fields["\u{b5}\t'\""].values[0]),
        (3., 4.)
    );
    assert_refused("a.npy", file(&[b'{'; 60_000]), "not supported");
    assert_refused("a.npy", file(&[&b"{'\\N{'}':"[..], &[b'('; 60_000]].concat()), "damaged");
    let by_hand = file(b"{'descr': u'|u1',\r\n 'fortran_order': False, 'shape': (4)}\0 old");
    assert_eq!(read_bytes("a.npy", by_hand).unwrap().values(), [1., 2., 3., 4.]);
    assert_refused("a.npy", file(b"{'descr': '|u1', 'shape': (4,)"), "header is damaged");
}

#[test]
fn a_quoted_cell_may_be_long_padded_or_followed_by_a_comment() {
    let long = "a, \"\"b\"\" # ".repeat(20);
    let text = format!("x, \"y\" ,z,\"{long}\"\n\"1\",2, \" 3\" ,\"4\" # a \"note\", of sorts\n");
    let seen = read_bytes("a.csv", text).unwrap();
    assert_eq!(seen.values(), [1., 2., 3.]);
    assert_eq!(seen.fields["a, \"b\" # ".repeat(20).trim()].values, [4.]);
    assert_refused("a.csv", "x,y,z\n1,2,3\n\"4\"5,6,7\n", "line 3");
}

/// Three points with a scaled `height`, and one more byte that nothing describes.
fn las(compressed: bool) -> Vec<u8> {
    let mut description = vec![0; 192];
    description[2..10].copy_from_slice(b"\x04\x18height");
    description[112..120].copy_from_slice(&0.5f64.to_le_bytes());
    description[136..144].copy_from_slice(&100f64.to_le_bytes());
    let mut header = las::Builder::from((1, 4));
    header.point_format = las::point::Format::new(6).unwrap();
    (header.point_format.extra_bytes, header.point_format.is_compressed) = (3, compressed);
    header.vlrs.push(las::Vlr {
        user_id: "LASF_Spec".into(),
        record_id: 4,
        description: String::new(),
        data: description,
    });
    let mut writer =
        las::Writer::new(Cursor::new(Vec::new()), header.into_header().unwrap()).unwrap();
    for row in 0..3 {
        let extra_bytes = [&(-3 * row as i16).to_le_bytes()[..], &[row]].concat();
        let (gps_time, user_data) = (Some(0.), 7);
        let point = las::Point {
            extra_bytes,
            gps_time,
            user_data,
            number_of_returns: 3,
            is_withheld: true,
            ..Default::default()
        };
        writer.write_point(point).unwrap();
    }
    writer.into_inner().unwrap().into_inner()
}

#[test]
fn las_has_extra_bytes() {
    for (name, compressed) in [("a.las", false), ("a.laz", true)] {
        let seen = read_bytes(name, las(compressed)).unwrap();
        assert_eq!(seen.fields["height"].values, [100., 98.5, 97.]);
        assert_eq!(seen.fields["extra_bytes"].values, [0., 1., 2.]);
        let first = ["user_data", "number_of_returns", "withheld", "overlap"]
            .map(|name| seen.fields[name].values[0]);
        assert_eq!(first, [7., 3., 1., 0.]);
    }
}

/// The first layer of its first chunk claims 4 GB.
pub fn laz_with_a_huge_layer() -> Vec<u8> {
    let mut bytes = las(true);
    let points = u32::from_le_bytes(*bytes[96..].first_chunk().unwrap()) as usize;
    bytes[points + 8 + 33 + 4..][..4].fill(0xff);
    bytes
}

#[test]
fn ply_has_strips_two_axes_and_signatures() {
    let seen = read_bytes("a.ply", STRIPS).unwrap();
    assert_eq!(seen.tensor.as_ref().unwrap().dims, [7, 2]);
    let sides = Vec::from_iter(seen.edges.iter().copied().filter(|[from, to]| from < to));
    assert_eq!(sides, [[0, 1], [0, 2], [1, 2], [1, 3], [2, 3], [4, 5], [4, 6], [5, 6]]);
    assert_noted(&seen, "Created by Blender");
    assert_noted(&seen, "tristrips material");
    assert_refused(
        "a.ply",
        STRIPS.replace("property float y", "porperty float y"),
        "does not belong",
    );
    assert_refused("a.ply", STRIPS.replace("float y", "uchar y"), "x and y of one type");
}

#[test]
fn vtk_has_the_same_colors_as_text_and_as_binary() {
    let file = |kind: &str, point: &[u8], color: &[u8]| {
        let start =
            format!("# vtk DataFile Version 3.0\n\n{kind}\nDATASET POLYDATA\nPOINTS 1 float\n");
        let rest = b"\nCELL_DATA 0\nSCALARS area float\nLOOKUP_TABLE default\n";
        read_bytes(
            "a.vtk",
            [start.as_bytes(), point, b"\nPOINT_DATA 1\nCOLOR_SCALARS c 3\n", color, rest].concat(),
        )
        .unwrap()
    };
    let text = file("ASCII", b"0 0 0", b"0 0.501961 1");
    assert_eq!(text.fields["c"].values, [0., 128., 255.]);
    assert_noted(&text, "left out: \"area\"");
    assert_eq!(text, file("BINARY", &[0; 12], &[0, 128, 255]));
}

#[test]
fn vtk_names_only_some_components() {
    let text = "# vtk DataFile Version 5.1\n\nASCII\nDATASET POLYDATA\nPOINTS 1 float\n1 2 3\n\
        METADATA\nCOMPONENT_NAMES\neast\n\nup\n\nPOINT_DATA 1\nSCALARS p float\nLOOKUP_TABLE default\n4\n";
    assert_eq!(read_bytes("a.vtk", text).unwrap().fields["p"].values, [4.]);
}
