//! One small mesh, spelled in every format.

use std::io::{Cursor, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// A square and a triangle that share a side.
pub const POINTS: [[f32; 3]; 5] =
    [[0., 0., 0.5], [1., 0., -2.], [1., 1., 3.25], [0., 1., 4.], [2., 0.5, 5.]];
const FACES: [&[i32]; 2] = [&[0, 1, 2, 3], &[1, 4, 2]];
pub const SIDES: [[i64; 2]; 6] = [[0, 1], [1, 2], [2, 3], [0, 3], [1, 4], [2, 4]];
pub const HEAT: [f32; 5] = [10., 20., 30., 40., 50.];

pub fn npy(dtype: &str, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let shape: String = shape.iter().map(|dim| format!("{dim}, ")).collect();
    let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn point_bytes() -> &'static [u8] {
    bytemuck::cast_slice(&POINTS)
}

fn point_lines(start: &str, between: &str) -> String {
    POINTS.map(|point| format!("{start}{}\n", point.map(|x| x.to_string()).join(between))).concat()
}

/// Turns 32-bit values big-endian.
fn swapped(bytes: &[u8]) -> Vec<u8> {
    bytes.chunks(4).flat_map(|value| value.iter().rev()).copied().collect()
}

/// Faces come first, and the coordinates are not in order.
pub fn ply(format: &str) -> Vec<u8> {
    let mut file = format!(
        "ply\nformat {format} 1.0\ncomment a sample\nelement face 2\nproperty list uchar int vertex_indices\n\
         element vertex 5\nproperty float z\nproperty float heat\nproperty float x\nproperty float y\nend_header\n"
    )
    .into_bytes();
    let ordered =
        |bytes: &[u8]| if format.contains("big") { swapped(bytes) } else { bytes.to_vec() };
    for face in FACES {
        file.extend(match format {
            "ascii" => format!(
                "{}{}\n",
                face.len(),
                face.iter().map(|id| format!(" {id}")).collect::<String>()
            )
            .into(),
            _ => [vec![face.len() as u8], ordered(bytemuck::cast_slice(face))].concat(),
        });
    }
    for ([x, y, z], heat) in POINTS.into_iter().zip(HEAT) {
        file.extend(match format {
            "ascii" => format!("{z} {heat} {x} {y}\n").into(),
            _ => ordered(bytemuck::cast_slice(&[z, heat, x, y])),
        });
    }
    file
}

pub fn las(points: impl IntoIterator<Item = [f64; 3]>, format: u8, compressed: bool) -> Vec<u8> {
    let mut header = las::Builder::from((1, if format < 6 { 2 } else { 4 }));
    header.point_format = las::point::Format::new(format).unwrap();
    header.point_format.is_compressed = compressed;
    let steps = las::Transform { scale: 0.25, offset: -8. };
    header.transforms = las::Vector { x: steps, y: steps, z: steps };
    let mut writer =
        las::Writer::new(Cursor::new(Vec::new()), header.into_header().unwrap()).unwrap();
    for (row, [x, y, z]) in points.into_iter().enumerate() {
        let (gps_time, color) = (Some(row as f64), Some(las::Color::new(1, 2, 60_000)));
        let (intensity, classification) = (row as u16, las::point::Classification::Building);
        let point = las::Point {
            x,
            y,
            z,
            intensity,
            classification,
            gps_time,
            color,
            is_withheld: true,
            ..Default::default()
        };
        writer.write_point(point).unwrap();
    }
    writer.into_inner().unwrap().into_inner()
}

/// The square is cut into two triangles.
fn stl(binary: bool) -> Vec<u8> {
    let triangles = [[0, 1, 2], [0, 2, 3], [1, 4, 2]].map(|corners| corners.map(|id| POINTS[id]));
    if binary {
        let facets =
            triangles.map(|corners| [&[0; 12], bytemuck::bytes_of(&corners), &[0; 2]].concat());
        return [format!("{:80}\x03\0\0\0", "solid, though binary").into(), facets.concat()]
            .concat();
    }
    let vertices =
        |corners: [[f32; 3]; 3]| corners.map(|[x, y, z]| format!("vertex {x} {y} {z}\n")).concat();
    let facet = |corners| {
        format!("facet normal 0 0 1\nouter loop\n{}endloop\nendfacet\n", vertices(corners))
    };
    format!("solid sample\n{}endsolid\n", triangles.map(facet).concat()).into()
}

fn legacy_vtk_text() -> String {
    format!(
        "# vtk DataFile Version 3.0\nsample\nASCII\nDATASET UNSTRUCTURED_GRID\nPOINTS 5 float\n{}CELLS 2 9\n4 0 1 2 3\n\
         3 1 4 2\nCELL_TYPES 2\n9 5\nPOINT_DATA 5\nSCALARS heat float\nLOOKUP_TABLE default\n10 20 30 40 50\n",
        point_lines("", " ")
    )
}

fn legacy_vtk_binary() -> Vec<u8> {
    let parts: [(&str, &[u8]); 4] = [
        ("# vtk DataFile Version 5.1\n\nBINARY\nDATASET POLYDATA\nPOINTS 5 float\n", point_bytes()),
        ("\nPOLYGONS 3 7\nOFFSETS int\n", bytemuck::cast_slice(&[0, 4, 7])),
        ("\nCONNECTIVITY int\n", bytemuck::cast_slice(&[0, 1, 2, 3, 1, 4, 2])),
        ("\nPOINT_DATA 5\nFIELD FieldData 1\nheat 1 5 float\n", bytemuck::cast_slice(&HEAT)),
    ];
    parts.map(|(text, data)| [text.into(), swapped(data)].concat()).concat()
}

/// One array as text, one inline in base64, and the rest appended. Compressed blocks hold 16 bytes.
fn vtu(compressed: bool) -> Vec<u8> {
    let pack = |data: &[u8]| -> [Vec<u8>; 2] {
        let bytes = |sizes: Vec<usize>| {
            sizes.into_iter().flat_map(|size| (size as u32).to_le_bytes()).collect()
        };
        if !compressed {
            return [bytes(vec![data.len()]), data.to_vec()];
        }
        let deflate = |block| {
            let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
            encoder.write_all(block).and_then(|()| encoder.finish()).unwrap()
        };
        let blocks: Vec<_> = data.chunks(16).map(deflate).collect();
        let sizes =
            [blocks.len(), 16, data.len() % 16].into_iter().chain(blocks.iter().map(Vec::len));
        [bytes(sizes.collect()), blocks.concat()]
    };
    let heat = pack(bytemuck::cast_slice(&HEAT)).map(|part| STANDARD.encode(part)).concat();
    let corners = pack(bytemuck::cast_slice(&FACES.concat())).concat();
    let (compressor, offset) =
        (if compressed { r#"compressor="vtkZLibDataCompressor""# } else { "" }, corners.len());
    let start = format!(
        r#"<?xml version="1.0"?>
<VTKFile type="UnstructuredGrid" {compressor}><UnstructuredGrid><Piece NumberOfPoints="5" NumberOfCells="2">
<PointData><DataArray type="Float32" Name="heat" format="binary">{heat}</DataArray></PointData>
<Points><DataArray type="Float32" NumberOfComponents="3" format="appended" offset="{offset}"/></Points>
<Cells><DataArray type="Int32" Name="connectivity" format="appended" offset="0"/>
<DataArray type="Int32" Name="offsets" format="ascii">4 7</DataArray>
<DataArray type="UInt8" Name="types" format="ascii">9 5</DataArray></Cells>
</Piece></UnstructuredGrid><AppendedData encoding="raw">_"#
    );
    [start.into(), corners, pack(point_bytes()).concat(), "\n</AppendedData></VTKFile>\n".into()]
        .concat()
}

/// With padding, a color whose bits are a signalling NaN, and a field of two values.
pub fn pcd(encoding: &str) -> Vec<u8> {
    const COLOR: u32 = 0xff81_0203;
    let header = format!(
        "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z _ rgb pair\nSIZE 4 4 4 1 4 1\nTYPE F F F U F I\n\
         COUNT 1 1 1 1 1 2\nWIDTH 5\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 5\nDATA {encoding}\n"
    );
    let fields = |point: [f32; 3]| {
        let axes = point.map(|x| x.to_le_bytes().to_vec());
        [axes, [vec![0], COLOR.to_le_bytes().into(), vec![0xff, 7]]].concat()
    };
    let body = match encoding {
        "ascii" => point_lines("", " ").replace('\n', &format!(" 0 {COLOR} -1 7\n")).into(),
        "binary" => POINTS.map(fields).concat().concat(),
        _ => {
            let column = |at| POINTS.map(|point| fields(point).swap_remove(at)).concat();
            let plain = Vec::from_iter((0..6).flat_map(column));
            // Runs of plain bytes, and then a copy of the last two, four times over.
            let runs = plain[..plain.len() - 8].chunks(32);
            let mut stored =
                Vec::from_iter(runs.flat_map(|run| [&[run.len() as u8 - 1], run].concat()));
            stored.extend([6 << 5, 1]);
            [[stored.len(), plain.len()].map(|size| (size as u32).to_le_bytes()).concat(), stored]
                .concat()
        }
    };
    [header.into(), body].concat()
}

/// Files of the points and the cells.
pub fn meshes() -> Vec<(&'static str, Vec<u8>)> {
    vec![
        ("text.ply", ply("ascii")),
        ("little.ply", ply("binary_little_endian")),
        ("big.PLY", ply("binary_big_endian")),
        (
            "mesh.obj",
            format!(
                "# a sample\n{}f 1/1 2/1 \\\n3/1 4/1\nf -4//1 -1//1 -3//1 # relative\n",
                point_lines("v ", " ")
            )
            .into(),
        ),
        ("text.stl", stl(false)),
        ("binary.stl", stl(true)),
        ("text.vtk", legacy_vtk_text().into()),
        ("binary.vtk", legacy_vtk_binary()),
        ("plain.vtu", vtu(false)),
        ("compressed.vtu", vtu(true)),
    ]
}

/// Files of the points alone.
pub fn clouds() -> Vec<(&'static str, Vec<u8>)> {
    let view =
        safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![5, 3], point_bytes())
            .unwrap();
    vec![
        ("cloud.npy", npy("<f4", &[5, 3], point_bytes())),
        ("cloud.safetensors", safetensors::serialize([("scan", view)], None).unwrap()),
        ("text.pcd", pcd("ascii")),
        ("binary.pcd", pcd("binary")),
        ("compressed.pcd", pcd("binary_compressed")),
        ("cloud.las", las(POINTS.map(|point| point.map(f64::from)), 3, false)),
        (
            "cloud.csv",
            format!("A title\n\"x\";\"y\";\"z\"\n{}", point_lines("", ";").replace('.', ","))
                .into(),
        ),
        ("cloud.pts", format!("5\n{}", point_lines("", " ")).into()),
    ]
}

pub const MATRIX: &str = "%%MatrixMarket matrix coordinate real skew-symmetric\n% a sample\n4 4 3\n2 1 0.5\n3 1 -2\n3 2 7\n";
pub const EDGE_LIST: &str = "# citations\n900\t35\n35\t-4\n900\t9007199254740993\n35\t-4\n";
