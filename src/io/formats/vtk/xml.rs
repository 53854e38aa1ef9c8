//! VTK's XML files of meshes and grids, and the parallel ones that list such files.

use std::io::Result;

use candle_core::DType;

use super::cells::{Cuts, Kinds, cell_run, tuples};
use super::document::{Document, Tag};
use super::faces::Faces;
use super::grid::{Extent, Frame, numbers};
use super::pieces::{Piece, join};
use crate::disk::refresh;
use crate::io::formats::array::Array;
use crate::io::formats::input::Source;
use crate::io::formats::values::element_count;
use crate::io::formats::{CellKind, CellRun, Contents, fault, quoted};

const MESHES: [&str; 2] = ["UnstructuredGrid", "PolyData"];
const GRIDS: [&str; 3] = ["ImageData", "RectilinearGrid", "StructuredGrid"];

/// The kind of a cell of so many points.
type BySize = fn(usize) -> CellKind;

/// The lists of cells, in the order that numbers them.
const SECTIONS: [(&str, Option<BySize>); 5] = [
    ("Cells", None),
    ("Verts", Some(CellKind::vertices)),
    ("Lines", Some(CellKind::line)),
    ("Polys", Some(CellKind::polygon)),
    ("Strips", Some(CellKind::strip)),
];

/// The tags of one piece.
struct Tags<'a> {
    document: &'a Document,
    piece: &'a Tag,
    inside: &'a [Tag],
}

pub fn open(source: Source) -> Result<Contents> {
    let document = Document::new(source)?;
    let named = document.tag("VTKFile")?.get("type");
    let is_known = |kind: &&str| MESHES.contains(kind) || GRIDS.contains(kind);
    let (kind, pieces) = match named.strip_prefix('P').filter(is_known) {
        Some(kind) => (kind, listed_pieces(&document, kind)?),
        None if is_known(&named) => (named, own_pieces(&document, named)?),
        None => refuse!("the type {} is not supported: save one mesh or grid", quoted(named)),
    };
    let whole = GRIDS.contains(&kind).then(|| extent(document.tag(named)?, "WholeExtent"));
    join(pieces, whole.transpose()?)
}

fn listed_pieces(list: &Document, kind: &str) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    for tag in list.tags.iter().filter(|tag| tag.name == "Piece") {
        let name = tag.get("Source");
        // Windows writes its own separator.
        let path = list.source.path.with_file_name(name.replace('\\', "/"));
        let open = || {
            refresh(&path);
            let document = Document::new(Source::new(&path)?)?;
            match document.tag("VTKFile")?.get("type") {
                found if found == kind => own_pieces(&document, kind),
                found => refuse!("its type is {}, not {kind}", quoted(found)),
            }
        };
        pieces.extend(open().map_err(|error| fault(format!("piece {name:?}: {error}")))?);
    }
    if let Some(first) = pieces.first_mut() {
        first.unread.extend(whole_file_arrays(list));
    }
    Ok(pieces)
}

fn own_pieces(document: &Document, kind: &str) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    for tags in document.tags.chunk_by(|_, next| next.name != "Piece") {
        if tags[0].name == "Piece" {
            let mut piece = Tags { document, piece: &tags[0], inside: &tags[1..] }.read(kind)?;
            piece.unread.splice(0..0, whole_file_arrays(document));
            pieces.push(piece);
        }
    }
    Ok(pieces)
}

fn whole_file_arrays(document: &Document) -> impl Iterator<Item = String> {
    let tags = document.tags.iter().filter(|tag| tag.parent == "FieldData");
    tags.map(|tag| tag.get("Name").to_owned())
}

fn extent(tag: &Tag, attribute: &str) -> Result<Extent> {
    let bounds = numbers(tag.get(attribute));
    Extent::new(bounds.map_err(|error| fault(format!("{attribute}: {error}")))?)
}

impl Tags<'_> {
    fn read(&self, kind: &str) -> Result<Piece> {
        let extent = GRIDS.contains(&kind).then(|| extent(self.piece, "Extent")).transpose()?;
        let count = match extent {
            Some(extent) => extent.count(),
            None => self.piece.count("NumberOfPoints", None)?,
        };
        let points = match (extent, self.arrays("Points").next()) {
            (Some(extent), _) if kind == "ImageData" => extent.image(self.frame()?),
            (Some(extent), _) if kind == "RectilinearGrid" && count > 0 => {
                let axes = self.arrays("Coordinates").map(|tag| self.document.stored(tag, None));
                extent.rectilinear(axes.collect::<Result<_>>()?)?
            }
            (_, Some(tag)) => self.array(tag, count)?,
            (_, None) if count == 0 => Array::new([0, 3], DType::F32, |_, _| Ok(())),
            (_, None) => refuse!("the file has no points"),
        };
        let (mut fields, mut cell_fields) = (Vec::new(), Vec::new());
        let (mut unread, mut refused) = (Vec::new(), Vec::new());
        let cells = self.cells()?;
        let listed = cells.iter().map(|(_, run)| run.count).sum();
        let cell_count = extent.map_or(listed, |extent| extent.of_cells().count());
        for tag in self.inside {
            let name = tag.get("Name").to_owned();
            match (&*tag.parent, tag.name == "DataArray" && tag.scalar().is_some()) {
                ("PointData", true) => fields.push((name, self.array(tag, count)?)),
                // The points and their fields are of use without it.
                ("CellData", true) => match self.array(tag, cell_count) {
                    Ok(array) => cell_fields.push((name, array)),
                    Err(error) => refused.push((name, error.to_string())),
                },
                ("PointData" | "CellData", false) => unread.push(name),
                _ => {}
            }
        }
        Ok(Piece { points, fields, cell_fields, cells, extent, unread, refused })
    }

    fn arrays(&self, section: &str) -> impl Iterator<Item = &Tag> {
        self.inside.iter().filter(move |tag| tag.name == "DataArray" && tag.parent == section)
    }

    fn array(&self, tag: &Tag, rows: usize) -> Result<Array> {
        let components = tag.count("NumberOfComponents", Some(1))?;
        let stored = self.document.stored(tag, Some(element_count(&[rows, components])?))?;
        tuples(stored, rows, components)
    }

    fn frame(&self) -> Result<Frame> {
        fn or<const N: usize>(text: &str, default: [f64; N]) -> Result<[f64; N]> {
            if text.is_empty() { Ok(default) } else { numbers(text) }
        }
        let (image, default) = (self.document.tag("ImageData")?, Frame::default());
        Ok(Frame {
            origin: or(image.get("Origin"), default.origin)?,
            spacing: or(image.get("Spacing"), default.spacing)?,
            direction: or(image.get("Direction"), default.direction)?,
        })
    }

    fn cells(&self) -> Result<Vec<(usize, CellRun)>> {
        let mut runs = Vec::new();
        for (at, (section, kind)) in SECTIONS.into_iter().enumerate() {
            let count = self.piece.count(&format!("NumberOf{section}"), Some(0))?;
            if count == 0 {
                continue;
            }
            let find = |name| self.arrays(section).find(|tag| tag.get("Name") == name);
            let stored = |name, count| match find(name) {
                Some(tag) => self.document.stored(tag, count),
                None => refuse!("{section} has no array {name:?}"),
            };
            let faces = || {
                if find("polyhedron_offsets").is_none() {
                    let (faces, ends) = (stored("faces", None)?, stored("faceoffsets", None)?);
                    return Ok(Faces::Inline { faces, ends });
                }
                Ok(Faces::Numbered {
                    numbers: stored("polyhedron_to_faces", None)?,
                    ends: stored("polyhedron_offsets", None)?,
                    points: stored("face_connectivity", None)?,
                    face_ends: stored("face_offsets", None)?,
                })
            };
            let kinds = match kind {
                Some(kind) => Kinds::BySize(kind),
                None => Kinds::Listed(stored("types", Some(count))?),
            };
            let cuts = Cuts::Ends { stored: stored("offsets", Some(count))?, skipped: 0 };
            let run = cell_run(count, stored("connectivity", None)?, cuts, kinds)?;
            runs.push((at, with_faces(run, faces())));
        }
        Ok(runs)
    }
}

/// Gives each polyhedron as its faces, as legacy files do, and not as its points. A fault in
/// `faces` counts only if there is a polyhedron.
fn with_faces(run: CellRun, faces: Result<Faces>) -> CellRun {
    CellRun::new(run.count, move |rows, sink| {
        // They are read from the first polyhedron on, and so not at all by a rank that has none.
        let (mut rest, mut lists) = (rows.clone(), None::<std::vec::IntoIter<Vec<i64>>>);
        (run.read)(rows, &mut |kind, cell| {
            if kind == CellKind::POLYHEDRON && lists.is_none() {
                let missing = |error| fault(format!("the polyhedra's faces are missing: {error}"));
                let faces = faces.as_ref().map_err(missing)?;
                lists = Some(faces.read(rest.clone())?.into_iter());
            }
            rest.start += 1;
            let list = lists.as_mut().and_then(Iterator::next).unwrap_or_default();
            sink(kind, if kind == CellKind::POLYHEDRON { &list } else { cell })
        })
    })
}
