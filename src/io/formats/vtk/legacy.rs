//! Legacy `.vtk` files, up to version 5.1, as text or binary.

use std::io::{Result, Seek};

use candle_core::DType;

use super::cells::{Cuts, Kinds, UNREAD, cell_run, ghost_note, tuples};
use super::grid::{Extent, Frame, numbers};
use crate::io::formats::array::Array;
use crate::io::formats::data_array::{DataArray, Encoding, skip_words};
use crate::io::formats::input::{Input, Lines, Source, read_bytes};
use crate::io::formats::scalar::{Order, Scalar};
use crate::io::formats::values::element_count;
use crate::io::formats::{CellKind, CellRun, Contents, fault, left_out, quoted};

const MESHES: [&str; 2] = ["UNSTRUCTURED_GRID", "POLYDATA"];
const GRIDS: [&str; 3] = ["STRUCTURED_POINTS", "RECTILINEAR_GRID", "STRUCTURED_GRID"];

struct Parser {
    source: Source,
    lines: Lines<Input>,
    binary: bool,
    /// Since version 5, cells are two arrays.
    has_offsets: bool,
    /// In capitals.
    kind: String,
    /// What a grid says of itself.
    extent: Option<Extent>,
    frame: Frame,
    axes: [Option<DataArray>; 3],
    /// Whose the arrays that follow are, and how many rows they have.
    owner: Owner,
    rows: usize,
    /// Of the last array.
    components: usize,
    /// Cells that still wait for their types.
    untyped: Option<(usize, DataArray, Cuts)>,
    /// Of polygonal data, each with the place that VTK gives its section.
    runs: Vec<(usize, CellRun)>,
    contents: Contents,
    unread: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    File,
    Points,
    Cells,
}

pub fn open(source: Source) -> Result<Contents> {
    let mut lines = Lines::new(source.at(0)?);
    lines.advance()?;
    let first = lines.line.to_ascii_lowercase();
    let Some((_, version)) = first.split_once("# vtk datafile version") else {
        refuse!("not a legacy VTK file: it does not start with \"# vtk DataFile Version\"");
    };
    lines.advance()?; // The title.
    lines.advance_to_text()?;
    let binary = match &*lines.line.trim().to_ascii_uppercase() {
        "ASCII" => false,
        "BINARY" => true,
        _ => return Err(lines.fault("expected ASCII or BINARY")),
    };
    let mut parser = Parser {
        source,
        lines,
        binary,
        has_offsets: version.trim().parse().is_ok_and(|version: f64| version >= 5.),
        kind: String::new(),
        extent: None,
        frame: Frame::default(),
        axes: Default::default(),
        owner: Owner::File,
        rows: 0,
        components: 0,
        untyped: None,
        runs: Vec::new(),
        contents: Contents::default(),
        unread: Vec::new(),
    };
    while let Some(line) = parser.next_line()? {
        parser
            .section(&line)
            .map_err(|error| fault(format!("{}: {error}", quoted(line.trim()))))?;
    }
    parser.finish()
}

impl Parser {
    fn finish(self) -> Result<Contents> {
        let Self { mut contents, mut runs, mut unread, .. } = self;
        if matches!(self.untyped, Some((1.., ..))) {
            refuse!("truncated: the cells have no CELL_TYPES");
        }
        match (&*self.kind, self.extent) {
            ("STRUCTURED_POINTS", Some(extent)) => contents.points = Some(extent.image(self.frame)),
            ("RECTILINEAR_GRID", Some(extent)) => {
                let axes = self.axes.into_iter().flatten().collect();
                contents.points = Some(extent.rectilinear(axes)?);
            }
            (kind, None) if GRIDS.contains(&kind) => refuse!("the grid has no DIMENSIONS"),
            _ if contents.points.is_none() => refuse!("the file has no POINTS"),
            _ => {}
        }
        let points = contents.point_count();
        if let Some(extent) = self.extent {
            if extent.count() != points {
                refuse!("a grid of {} points has {points} POINTS", extent.count());
            }
            contents.cells = vec![extent.cells()];
        }
        if let Some((name, _)) = contents.fields.iter().find(|field| field.1.rows() != points) {
            refuse!("{} does not have a row for each of the {points} points", quoted(name));
        }
        // The rows of cell fields follow VTK's order of the sections, not the file's.
        if !contents.cell_fields.is_empty() {
            runs.sort_by_key(|(place, _)| *place);
        }
        contents.cells.extend(runs.into_iter().map(|(_, run)| run));
        let cells = contents.cell_count();
        let misfits =
            contents.cell_fields.extract_if(.., |field| cells == 0 || field.1.rows() != cells);
        unread.extend(misfits.map(|(name, _)| name));
        contents.notes.extend(left_out(UNREAD, &unread));
        contents.notes.extend(ghost_note(&contents));
        Ok(contents)
    }

    /// The next line that announces something.
    fn next_line(&mut self) -> Result<Option<String>> {
        while self.lines.advance_to_text()? {
            if !self.lines.line.trim().eq_ignore_ascii_case("METADATA") {
                return Ok(Some(self.lines.line.clone()));
            }
            while self.lines.advance()? && !self.lines.line.trim().is_empty() {
                // A component without a name has an empty line.
                let mut names =
                    usize::from(self.lines.line.trim() == "COMPONENT_NAMES") * self.components;
                while names > 0 && self.lines.advance()? {
                    names -= 1;
                }
            }
        }
        Ok(None)
    }

    fn expect_line(&mut self) -> Result<String> {
        self.next_line()?.ok_or_else(|| fault("truncated: the file ends here"))
    }

    fn section(&mut self, line: &str) -> Result<()> {
        let words: Vec<_> = line.split_whitespace().collect();
        let keyword = words[0].to_ascii_uppercase();
        let colors = if self.binary { "unsigned_char" } else { "float" };
        let is_grid = GRIDS.contains(&&*self.kind);
        match (&*keyword, &words[1..]) {
            ("DATASET", [kind]) => {
                self.kind = kind.to_ascii_uppercase();
                if !GRIDS.contains(&&*self.kind) && !MESHES.contains(&&*self.kind) {
                    refuse!("this kind of data set is not supported: save one mesh or grid");
                }
            }
            ("DIMENSIONS", sides) if is_grid => {
                let [x, y, z] = numbers(&sides.join(" "))?.map(|side: i32| side.max(0) - 1);
                self.extent = Some(Extent::new([0, x, 0, y, 0, z])?);
            }
            ("EXTENT", bounds) if is_grid => {
                self.extent = Some(Extent::new(numbers(&bounds.join(" "))?)?)
            }
            ("ORIGIN", origin) => self.frame.origin = numbers(&origin.join(" "))?,
            ("SPACING" | "ASPECT_RATIO", steps) => self.frame.spacing = numbers(&steps.join(" "))?,
            ("X_COORDINATES" | "Y_COORDINATES" | "Z_COORDINATES", [side, scalar]) => {
                let axis = usize::from(keyword.as_bytes()[0] - b'X');
                (self.axes[axis], self.components) = (Some(self.stored(scalar, count(side)?)?), 1);
            }
            ("POINTS", [rows, scalar]) => {
                let rows = count(rows)?;
                let stored = self.stored(scalar, element_count(&[rows, 3])?)?;
                (self.contents.points, self.components) = (Some(tuples(stored, rows, 3)?), 3);
            }
            ("CELLS", [cells, size]) => {
                self.untyped = Some(self.cells(count(cells)?, count(size)?)?)
            }
            ("CELL_TYPES", [cells]) => {
                let kinds = Kinds::Listed(self.stored("int", count(cells)?)?);
                let (cells, points, cuts) =
                    self.untyped.take().ok_or_else(|| fault("there are no CELLS"))?;
                self.contents.cells.push(cell_run(cells, points, cuts, kinds)?);
            }
            ("VERTICES", [cells, size]) => self.polygonal(0, cells, size, CellKind::vertices)?,
            ("LINES", [cells, size]) => self.polygonal(1, cells, size, CellKind::line)?,
            ("POLYGONS", [cells, size]) => self.polygonal(2, cells, size, CellKind::polygon)?,
            ("TRIANGLE_STRIPS", [cells, size]) => {
                self.polygonal(3, cells, size, CellKind::strip)?
            }
            ("CELL_DATA", [rows]) => (self.owner, self.rows) = (Owner::Cells, count(rows)?),
            ("POINT_DATA", [rows]) => {
                (self.owner, self.rows) = (Owner::Points, count(rows)?);
                let points = self.extent.map_or(self.contents.point_count(), Extent::count);
                if self.rows != points {
                    refuse!("there are {points} points");
                }
            }
            ("SCALARS", [name, scalar, components @ ..]) => {
                // The table's name is required, but some writers leave it out.
                let start = self.lines.input.stream_position()?;
                let named = self.lines.advance_to_text()?
                    && self
                        .lines
                        .line
                        .trim_start()
                        .to_ascii_uppercase()
                        .starts_with("LOOKUP_TABLE");
                if !named {
                    self.lines.input = self.source.at(start)?;
                }
                self.field(
                    name,
                    scalar,
                    self.rows,
                    components.first().map_or(Ok(1), |text| count(text))?,
                )?;
            }
            ("VECTORS" | "NORMALS", [name, scalar]) => self.field(name, scalar, self.rows, 3)?,
            ("TENSORS", [name, scalar]) => self.field(name, scalar, self.rows, 9)?,
            ("TENSORS6", [name, scalar]) => self.field(name, scalar, self.rows, 6)?,
            ("GLOBAL_IDS" | "PEDIGREE_IDS" | "EDGE_FLAGS", [name, scalar]) => {
                self.field(name, scalar, self.rows, 1)?
            }
            ("TEXTURE_COORDINATES", [name, width, scalar]) => {
                self.field(name, scalar, self.rows, count(width)?)?
            }
            ("COLOR_SCALARS", [name, width]) => {
                let (known, is_text) = (self.fields().len(), !self.binary);
                self.field(name, colors, self.rows, count(width)?)?;
                if let Some((_, field)) = self.fields().get_mut(known).filter(|_| is_text) {
                    *field = as_bytes(field.clone());
                }
            }
            ("LOOKUP_TABLE", [_, size]) => {
                drop(self.stored(colors, element_count(&[count(size)?, 4])?)?)
            }
            ("FIELD", [_, arrays]) => {
                for _ in 0..count(arrays)? {
                    let line = self.expect_line()?;
                    match line.split_whitespace().collect::<Vec<_>>()[..] {
                        ["NULL_ARRAY"] => {}
                        [name, width, rows, scalar] => {
                            self.field(name, scalar, count(rows)?, count(width)?)?
                        }
                        _ => refuse!("{} does not announce an array", quoted(&line)),
                    }
                }
            }
            _ => refuse!(
                "not a section of a VTK file, or the array before it is longer than it says"
            ),
        }
        Ok(())
    }

    fn cells(&mut self, cells: usize, size: usize) -> Result<(usize, DataArray, Cuts)> {
        if !self.has_offsets {
            if cells > size {
                refuse!("{size} values cannot hold {cells} cells");
            }
            return Ok((cells, self.stored("int", size)?, Cuts::Inline));
        }
        let mut array = |keyword: &str, count| {
            let line = self.expect_line()?;
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [word, scalar] if word.eq_ignore_ascii_case(keyword) => self.stored(scalar, count),
                _ => refuse!("expected {keyword}, not {}", quoted(&line)),
            }
        };
        let cuts = Cuts::Ends { stored: array("OFFSETS", cells)?, skipped: 1 };
        Ok((cells.saturating_sub(1), array("CONNECTIVITY", size)?, cuts))
    }

    fn polygonal(
        &mut self,
        place: usize,
        cells: &str,
        size: &str,
        kind: fn(usize) -> CellKind,
    ) -> Result<()> {
        let (cells, points, cuts) = self.cells(count(cells)?, count(size)?)?;
        self.runs.push((place, cell_run(cells, points, cuts, Kinds::BySize(kind))?));
        Ok(())
    }

    fn fields(&mut self) -> &mut Vec<(String, Array)> {
        match self.owner {
            Owner::Cells => &mut self.contents.cell_fields,
            _ => &mut self.contents.fields,
        }
    }

    /// Passes an array, and keeps it if it has numbers for each point or cell.
    fn field(&mut self, name: &str, scalar: &str, rows: usize, components: usize) -> Result<()> {
        let values = element_count(&[rows, components])?;
        self.components = components;
        let stored = match scalar {
            "string" | "utf8_string" => self.skip_strings(values).map(|()| None)?,
            "bit" => self
                .stored("char", if self.binary { values.div_ceil(8) } else { values })
                .map(|_| None)?,
            _ => Some(self.stored(scalar, values)?),
        };
        match stored.filter(|_| self.owner != Owner::File && rows == self.rows) {
            Some(stored) => self.fields().push((unescape(name), tuples(stored, rows, components)?)),
            None => self.unread.push(unescape(name)),
        }
        Ok(())
    }

    /// Passes `count` numbers, and says where they are.
    fn stored(&mut self, scalar: &str, count: usize) -> Result<DataArray> {
        let scalar = match &*scalar.to_ascii_lowercase() {
            "char" | "signed_char" => Scalar::I8,
            "unsigned_char" => Scalar::U8,
            "short" => Scalar::I16,
            "unsigned_short" => Scalar::U16,
            "int" | "vtkidtype" | "vtktypeint32" => Scalar::I32,
            "unsigned_int" | "vtktypeuint32" => Scalar::U32,
            "long" | "vtktypeint64" => Scalar::I64,
            "unsigned_long" | "vtktypeuint64" => Scalar::U64,
            "float" => Scalar::F32,
            "double" => Scalar::F64,
            _ => refuse!("unknown type {}", quoted(scalar)),
        };
        let input = &mut self.lines.input;
        let encoding = if self.binary { Encoding::Raw(Order::Big) } else { Encoding::Text };
        let stored =
            DataArray::new(&self.source, input.stream_position()?, encoding, scalar, count)?;
        match self.binary {
            true => input.seek_relative((count * scalar.size()) as i64)?,
            false => skip_words(input, count)?,
        }
        Ok(stored)
    }

    fn skip_strings(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            if !self.binary {
                self.lines
                    .advance()?
                    .then_some(())
                    .ok_or_else(|| fault("truncated: a string is missing"))?;
                continue;
            }
            // The top two bits say whether the length takes 8, 4, 2 or 1 bytes.
            let input = &mut self.lines.input;
            let [first] = read_bytes(input)?;
            let mut length = i64::from(first & 0x3f);
            for _ in 1..8 >> (first >> 6) {
                length = length << 8 | i64::from(read_bytes::<1>(input)?[0]);
            }
            input.seek_relative(length)?;
        }
        Ok(())
    }
}

/// Text has colors from 0 to 1, which VTK reads as the bytes that a binary file has.
fn as_bytes(colors: Array) -> Array {
    Array::new(colors.shape.clone(), DType::U8, move |rows, values| {
        let fractions = colors.read(rows)?.flatten_all().and_then(|all| all.to_vec1::<f32>());
        values
            .bytes
            .extend(fractions.map_err(fault)?.into_iter().map(|x| (255. * x).round() as u8));
        Ok(())
    })
}

fn count(text: &str) -> Result<usize> {
    text.parse().map_err(|_| fault(format!("{} is not a count", quoted(text))))
}

/// Names spell a space as `%20`.
fn unescape(name: &str) -> String {
    let mut parts = name.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let code = part.get(..2).and_then(|code| u8::from_str_radix(code, 16).ok());
        bytes.push(code.unwrap_or(b'%'));
        bytes.extend(&part.as_bytes()[if code.is_some() { 2 } else { 0 }..]);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
