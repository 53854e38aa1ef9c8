//! Cell fields, polyhedra, pieces and grids, in files that need no VTK to make.

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::DType;
use shardtensor::io::{DataFile, write_vtu};

use super::{Whole, assert_refused, read, read_bytes, scratch_file};
use crate::common::{assert_fails, on_threads};

/// A line, and a tetrahedron as a polyhedron.
const LEGACY: &str = "# vtk DataFile Version 4.2\n\nASCII\nDATASET UNSTRUCTURED_GRID\n\
    POINTS 5 float\n0 0 0 4 0 0 0 4 0 0 0 4 8 0 0\nCELLS 2 21\n2 1 4\n\
    17 4 3 0 1 2 3 0 1 3 3 0 2 3 3 1 2 3\nCELL_TYPES 2\n3 42\n\
    CELL_DATA 2\nSCALARS p int\nLOOKUP_TABLE default\n7 9\n";

const IMAGE: &str = "# vtk DataFile Version 3.0\n\nASCII\nDATASET STRUCTURED_POINTS\n\
    DIMENSIONS 3 1 2\nORIGIN 1 2 3\nSPACING 0.5 1 2\nCELL_DATA 2\nSCALARS p int\n7 9\n";

const RECTILINEAR: &str = "# vtk DataFile Version 3.0\n\nASCII\nDATASET RECTILINEAR_GRID\n\
    DIMENSIONS 3 1 2\nX_COORDINATES 3 double\n1 1.5 2\nY_COORDINATES 1 int\n2\n\
    Z_COORDINATES 2 float\n3 5\nCELL_DATA 2\nSCALARS p int\n7 9\n";

fn array(name: &str, values: &str) -> String {
    format!("<DataArray type=\"Int32\" Name=\"{name}\" format=\"ascii\">{values}</DataArray>\n")
}

/// The mesh of [`LEGACY`], with its faces in the layout before or since VTK 9.4.
fn piece(is_old: bool) -> String {
    let faces = match is_old {
        true => {
            array("faces", "4 3 0 1 2 3 0 1 3 3 0 2 3 3 1 2 3") + &array("faceoffsets", "-1 17")
        }
        false => [
            array("face_connectivity", "4 4 4 1 2 3 0 2 3 0 1 3 4 4 0 1 2"),
            array("face_offsets", "3 6 9 12 14 17"),
            array("polyhedron_to_faces", "5 3 2 1"),
            array("polyhedron_offsets", "0 4"),
        ]
        .concat(),
    };
    format!(
        "<Piece NumberOfPoints=\"5\" NumberOfCells=\"2\">\n<CellData>{}</CellData>\n<Points>\
         <DataArray type=\"Float32\" NumberOfComponents=\"3\">0 0 0 4 0 0 0 4 0 0 0 4 8 0 0\
         </DataArray></Points>\n<Cells>{}{}{}{faces}</Cells></Piece>\n",
        array("p", "7 9"),
        array("connectivity", "1 4 0 1 2 3"),
        array("offsets", "2 6"),
        array("types", "3 42"),
    )
}

fn xml(kind: &str, attributes: &str, pieces: &str) -> String {
    format!("<VTKFile type=\"{kind}\"><{kind} {attributes}>\n{pieces}</{kind}></VTKFile>")
}

fn vtu(pieces: &[String]) -> String {
    xml("UnstructuredGrid", "", &pieces.concat())
}

/// The grid of [`IMAGE`], in two pieces.
fn vti() -> String {
    let piece = |x: &str, p| {
        format!("<Piece Extent=\"{x} 0 0 0 1\"><CellData>{}</CellData></Piece>\n", array("p", p))
    };
    let whole = r#"WholeExtent="2 4 0 0 0 1" Origin="0 2 3" Spacing="0.5 1 2""#;
    xml("ImageData", whole, &(piece("3 4", "9") + &piece("2 3", "7")))
}

pub fn samples() -> Vec<(&'static str, Vec<u8>)> {
    vec![
        ("polyhedron.vtk", LEGACY.into()),
        ("pieces.vtu", vtu(&[piece(true), piece(false)]).into()),
        ("image.vtk", IMAGE.into()),
        ("rectilinear.vtk", RECTILINEAR.into()),
        ("image.vti", vti().into()),
    ]
}

#[test]
fn a_polyhedron_is_the_same_in_every_layout() {
    let seen = read_bytes("a.vtk", LEGACY).unwrap();
    assert_eq!((seen.edges.len(), seen.fields.len()), (14, 0));
    assert_eq!(seen.cell_fields["p"].values, [7., 9.]);
    for is_old in [true, false] {
        assert_eq!(read_bytes("a.vtu", vtu(&[piece(is_old)])).unwrap(), seen);
    }
    assert_refused("a.vtk", LEGACY.replace("17 4 3", "17 5 3"), "cell 1: a polyhedron's faces");
    assert_refused("a.vtk", LEGACY.replace("17 4 3 0", "17 4 3 5"), "cell 1: there is no point 5");
    let broken = |from, to| vtu(&[piece(false).replace(from, to)]);
    assert_refused("a.vtu", broken("5 3 2 1", "6 3 2 1"), "there is no face 6");
    assert_refused("a.vtu", broken("polyhedron_offsets", "other"), "faces are missing");
}

#[test]
fn each_piece_counts_its_own_points() {
    let (folder, path) = scratch_file("a.vtu", vtu(&[piece(true), piece(false)]));
    let (one, two) = (read_bytes("a.vtk", LEGACY).unwrap(), read(&path).unwrap());
    let later = one.edges.iter().map(|ends| ends.map(|id| id + 5));
    assert_eq!(two.edges, [one.edges.clone(), later.collect()].concat());
    assert_eq!(two.cell_fields["p"].values, [7., 9., 7., 9.]);

    // Point 5 exists, but in the next piece.
    let stray = piece(true).replace("1 4 0 1", "1 5 0 1");
    assert_refused("a.vtu", vtu(&[stray, piece(true)]), "there is no point 5 among the 5");
    let unlike = read_bytes("a.vtu", vtu(&[piece(true), piece(true).replace("\"p\"", "\"q\"")]));
    let unlike = unlike.unwrap();
    assert!(unlike.cell_fields.is_empty() && unlike.notes[0].ends_with("left out: \"p\", \"q\""));

    let list = folder.path().join("a.pvtu");
    let write = |pieces| std::fs::write(&list, xml("PUnstructuredGrid", "", pieces)).unwrap();
    write(r#"<Piece Source="a.vtu"/>"#);
    assert_eq!(read(&list).unwrap(), two);
    write(r#"<Piece Source="a.vtu"/><Piece Source="b.vtu"/>"#);
    assert!(read(&list).unwrap_err().contains("piece \"b.vtu\": No such file"));
    write(r#"<Piece Source="a.pvtu"/>"#);
    assert!(read(&list).unwrap_err().contains("its type is \"PUnstructuredGrid\""));
}

#[test]
fn a_grid_is_the_same_in_every_form() {
    let seen = read_bytes("a.vtk", IMAGE).unwrap();
    assert_eq!(seen.values()[6..12], [2., 2., 3., 1., 2., 5.]);
    assert_eq!((seen.edges.len(), &seen.cell_fields["p"].values[..]), (14, &[7., 9.][..]));
    assert_eq!(read_bytes("a.vtk", RECTILINEAR).unwrap(), seen);
    assert_eq!(read_bytes("a.vti", vti()).unwrap(), seen);

    assert_refused("a.vti", vti().replace("\"3 4 0", "\"2 3 0"), "do not cover");
    assert_refused("a.vti", vti().replace("\"3 4 0", "\"4 5 0"), "reaches beyond");
    assert_refused("a.vtk", RECTILINEAR.replace("3 1 2", "2 1 3"), "has [3, 1, 2] coordinates");
    assert_refused("a.vtk", IMAGE.replace("3 1 2", "2000000 2000000 2000000"), "too large");
    let (_folder, path) = scratch_file("a.vtk", IMAGE.replace("3 1 2", "50000 50000 50000"));
    on_threads(2, |world| {
        let file = DataFile::open(&path, &world.mesh())?;
        assert_fails(file.points(), &["do not fit in memory"]);
        assert_fails(file.cells(), &["a.vtk", "memory"]);
        Ok(())
    });
}

#[test]
fn cell_fields_follow_vtks_order_of_the_sections() {
    let text = "# vtk DataFile Version 3.0\n\nASCII\nDATASET POLYDATA\nPOINTS 3 float\n\
        0 0 0 6 0 0 0 6 0\nPOLYGONS 1 4\n3 0 1 2\nLINES 1 3\n2 0 1\nCELL_DATA 2\nSCALARS p int\n7 9\n";
    let (_folder, path) = scratch_file("a.vtk", text);
    on_threads(2, |world| {
        let file = DataFile::open(&path, &world.mesh())?;
        let centers = file.cells()?.centers(&file.points()?)?;
        assert_eq!(Whole::of(&centers)?.values, [3., 0., 0., 2., 2., 0.]);
        Ok(())
    });
}

#[test]
fn centers_are_written_as_a_cell_field_on_any_ranks() {
    let (folder, from) = scratch_file("a.vtu", vtu(&[piece(true), piece(false)]));
    let files = [1, 3, 6].map(|ranks| {
        let to = folder.path().join(format!("{ranks}.vtu"));
        on_threads(ranks, |world| {
            let file = DataFile::open(&from, &world.mesh())?;
            let (points, cells, p) = (file.points()?, file.cells()?, file.cell_field("p")?);
            let centers = cells.centers(&points)?;
            assert_eq!(centers.sharding(), p.sharding());
            for placement in [Replicate, Shard(1)] {
                let moved = points.redistribute(&[placement])?.to_dtype(DType::F16)?;
                assert_eq!(Whole::of(&cells.centers(&moved)?)?.values, Whole::of(&centers)?.values);
            }
            assert_fails(cells.centers(&centers), &["shape [10, coordinates]", "[4, 3]"]);
            assert_fails(file.field("p"), &["\"p\" is a field of the cells"]);
            assert_fails(file.cell_field("q"), &["the cells have [\"p\"]"]);
            let misfit = write_vtu(&to, &points, Some(&cells.with_field("x", &points)), &[]);
            assert_fails(misfit, &["\"x\" has the shape [10, 3], but there are 4 cells"]);
            write_vtu(&to, &points, Some(&cells.with_field("c", &centers)), &[])
        });
        let seen = read(&to).unwrap();
        assert_eq!(seen.cell_fields["c"].values, [6., 0., 0., 1., 1., 1.].repeat(2));
        assert_eq!(seen.edges, read(&from).unwrap().edges);
        std::fs::read(to).unwrap()
    });
    assert!(files.iter().all(|file| *file == files[0]));
}
