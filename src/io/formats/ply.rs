//! PLY, as text or in either byte order.

use std::io::{ErrorKind, Read, Result, Seek};
use std::ops::Range;
use std::sync::Arc;

use candle_core::DType;

use super::array::Array;
use super::input::{Input, Lines, MAX_LINE, Source};
use super::scalar::{Number, Order, Scalar};
use super::{CellKind, CellRun, Contents, fault, quoted};

struct Property {
    name: String,
    scalar: Scalar,
    /// The type of the length, if the property is a list.
    length: Option<Scalar>,
}

/// A table of the file, such as its vertices or faces.
struct Element {
    name: String,
    count: usize,
    properties: Vec<Property>,
    source: Source,
    /// `None` for text.
    order: Option<Order>,
    offset: u64,
    lines_before: usize,
}

pub fn open(source: Source) -> Result<Contents> {
    let mut lines = Lines::new(source.at(0)?);
    let mut elements = read_header(&source, &mut lines)?;
    for element in &mut elements {
        (element.offset, element.lines_before) = (lines.input.stream_position()?, lines.number);
        let (count, name) = (element.count, quoted(&element.name));
        source.end_of(
            element.offset,
            count,
            element.least_row_size(),
            &format!("rows of {name}"),
        )?;
        element.skip(&mut lines, count).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => fault(format!(
                "truncated: the file ends before the {count} rows of {name} that the header promises"
            )),
            _ => error,
        })?;
    }

    let mut contents = Contents::default();
    for element in elements.into_iter().map(Arc::new) {
        let find = |names: &[&str], list| element.find(names, list);
        match &*element.name.to_ascii_lowercase() {
            "vertex" => {
                let [Some(x), Some(y), Some(z)] = ["x", "y", "z"].map(|axis| find(&[axis], false))
                else {
                    continue;
                };
                contents.points = Some(columns(&element, vec![x, y, z]));
                let others = element.properties.iter().enumerate();
                let others =
                    others.filter(|(at, other)| other.length.is_none() && ![x, y, z].contains(at));
                contents.fields = others
                    .map(|(at, other)| (other.name.clone(), columns(&element, vec![at])))
                    .collect();
            }
            "face" => match find(&["vertex_indices", "vertex_index"], true) {
                Some(list) => contents.cells.push(cells(&element, vec![list], CellKind::polygon)),
                None => contents
                    .cells
                    .push(unreadable_cells(&element, "its faces have no vertex_indices")),
            },
            "edge" => {
                if let (Some(a), Some(b)) = (find(&["vertex1"], false), find(&["vertex2"], false)) {
                    contents.cells.push(cells(&element, vec![a, b], CellKind::line));
                }
            }
            "tristrips" => {
                contents.cells.push(unreadable_cells(&element, "triangle strips are not supported"))
            }
            _ => {}
        }
    }
    if contents.points.is_none() {
        refuse!("no vertex element with x, y and z");
    }
    Ok(contents)
}

fn read_header(source: &Source, lines: &mut Lines<Input>) -> Result<Vec<Element>> {
    if !lines.advance()?
        || !lines.line.trim_start_matches('\u{feff}').trim().eq_ignore_ascii_case("ply")
    {
        refuse!("not a PLY file: it does not start with \"ply\"");
    }
    let (mut format, mut elements) = (None, Vec::<Element>::new());
    while lines.advance_to_text()? {
        let scalar = |name| {
            scalar_named(name).ok_or_else(|| lines.fault(format!("unknown type {}", quoted(name))))
        };
        let words: Vec<_> = lines.line.split_whitespace().collect();
        match (&words[..], format, elements.last_mut()) {
            (["comment" | "obj_info", ..], ..) => {}
            (["format", "ascii", _], ..) => format = Some(None),
            (["format", "binary_little_endian", _], ..) => format = Some(Some(Order::Little)),
            (["format", "binary_big_endian", _], ..) => format = Some(Some(Order::Big)),
            (["element", name, count], Some(order), _) => elements.push(Element {
                name: name.to_string(),
                count: lines.parse(Some(count), "a count")?,
                properties: Vec::new(),
                source: source.clone(),
                order,
                offset: 0,
                lines_before: 0,
            }),
            (["property", "list", length, item, name], _, Some(element)) => {
                element.properties.push(Property {
                    name: name.to_string(),
                    scalar: scalar(item)?,
                    length: Some(scalar(length)?),
                })
            }
            (["property", item, name @ ..], _, Some(element)) if !name.is_empty() => element
                .properties
                .push(Property { name: name.join(" "), scalar: scalar(item)?, length: None }),
            (["end_header"], ..) => return Ok(elements),
            _ => {
                return Err(
                    lines.fault(format!("{} does not belong in the header", quoted(&lines.line)))
                );
            }
        }
    }
    refuse!("truncated: the header has no end_header")
}

fn scalar_named(name: &str) -> Option<Scalar> {
    Some(match name {
        "char" | "int8" => Scalar::I8,
        "uchar" | "uint8" => Scalar::U8,
        "short" | "int16" => Scalar::I16,
        "ushort" | "uint16" => Scalar::U16,
        "int" | "int32" => Scalar::I32,
        "uint" | "uint32" => Scalar::U32,
        "int64" => Scalar::I64,
        "uint64" => Scalar::U64,
        "float" | "float32" => Scalar::F32,
        "double" | "float64" => Scalar::F64,
        _ => return None,
    })
}

/// Some properties side by side. One alone is a vector.
fn columns(element: &Arc<Element>, chosen: Vec<usize>) -> Array {
    let dtype = |at: &usize| element.properties[*at].scalar.dtype();
    let alike = chosen.iter().all(|at| dtype(at) == dtype(&chosen[0]));
    let dtype = if alike { dtype(&chosen[0]) } else { DType::F64 };
    let mut shape = vec![element.count];
    shape.extend((chosen.len() > 1).then_some(chosen.len()));
    let element = element.clone();
    Array::new(shape, dtype, move |rows, values| {
        element.read(rows, &chosen, |row| row.iter().try_for_each(|&x| values.push(x)))
    })
}

fn cells(element: &Arc<Element>, chosen: Vec<usize>, kind: fn(usize) -> CellKind) -> CellRun {
    let element = element.clone();
    CellRun::new(element.count, move |rows, sink| {
        element.read(rows, &chosen, |row| {
            let points = row.iter().map(|x| x.int()).collect::<Result<Vec<_>>>()?;
            sink(kind(points.len()), &points)
        })
    })
}

fn unreadable_cells(element: &Element, reason: &'static str) -> CellRun {
    CellRun::new(element.count, move |_, _| Err(fault(reason)))
}

impl Element {
    fn find(&self, names: &[&str], list: bool) -> Option<usize> {
        self.properties.iter().position(|property| {
            property.length.is_some() == list
                && names.iter().any(|name| name.eq_ignore_ascii_case(&property.name))
        })
    }

    fn least_row_size(&self) -> usize {
        let size = |p: &Property| self.order.map_or(1, |_| p.length.unwrap_or(p.scalar).size());
        self.properties.iter().map(size).sum()
    }

    fn has_lists(&self) -> bool {
        self.properties.iter().any(|property| property.length.is_some())
    }

    fn skip(&self, lines: &mut Lines<Input>, rows: usize) -> Result<()> {
        if self.properties.is_empty() || self.order.is_some() && !self.has_lists() {
            return lines.input.seek_relative((rows * self.least_row_size()) as i64);
        }
        let (mut bytes, mut spans) = (Vec::new(), Vec::new());
        (0..rows).try_for_each(|_| match self.order {
            Some(order) => self.read_binary(&mut lines.input, order, &mut bytes, &mut spans),
            None => next_row(lines),
        })
    }

    /// Gives `take` the values of the chosen properties, row by row, with lists spelled out.
    fn read(
        &self,
        rows: Range<usize>,
        chosen: &[usize],
        mut take: impl FnMut(&[Number]) -> Result<()>,
    ) -> Result<()> {
        let mut lines = Lines::new(self.source.at(self.offset)?);
        lines.number = self.lines_before;
        self.skip(&mut lines, rows.start)?;
        let (mut bytes, mut spans, mut row) = (Vec::new(), Vec::new(), Vec::new());
        let fixed = !self.has_lists();
        for _ in rows {
            row.clear();
            if let Some(order) = self.order {
                if fixed && !spans.is_empty() {
                    lines.input.read_exact(&mut bytes)?;
                } else {
                    self.read_binary(&mut lines.input, order, &mut bytes, &mut spans)?;
                }
                for &at in chosen {
                    let scalar = self.properties[at].scalar;
                    let values = bytes[spans[at].clone()].chunks(scalar.size());
                    row.extend(values.map(|value| scalar.decode(value, order)));
                }
            } else {
                next_row(&mut lines)?;
                self.parse(&lines.line, chosen, &mut spans, &mut row)
                    .map_err(|error| lines.fault(error))?;
            }
            take(&row)?;
        }
        Ok(())
    }

    /// Reads a row into `bytes`, and into `spans` where the values of each property lie in it.
    fn read_binary(
        &self,
        input: &mut Input,
        order: Order,
        bytes: &mut Vec<u8>,
        spans: &mut Vec<Range<usize>>,
    ) -> Result<()> {
        bytes.clear();
        spans.clear();
        for property in &self.properties {
            let mut count = 1;
            if let Some(length) = property.length {
                let mut value = [0; 8];
                input.read_exact(&mut value[..length.size()])?;
                count = length.decode(&value, order).int::<u32>()? as usize;
            }
            let span = bytes.len()..bytes.len() + count * property.scalar.size();
            if span.end > MAX_LINE {
                refuse!("a row of {} is longer than {} MiB", quoted(&self.name), MAX_LINE >> 20);
            }
            bytes.resize(span.end, 0);
            input.read_exact(&mut bytes[span.clone()])?;
            spans.push(span);
        }
        Ok(())
    }

    fn parse(
        &self,
        line: &str,
        chosen: &[usize],
        spans: &mut Vec<Range<usize>>,
        row: &mut Vec<Number>,
    ) -> Result<()> {
        let words: Vec<_> = line.split_ascii_whitespace().collect();
        let mut end = 0;
        spans.clear();
        for property in &self.properties {
            let (start, count) = match (property.length, words.get(end)) {
                (Some(length), Some(word)) => (end + 1, length.parse(word)?.int::<u32>()? as usize),
                _ => (end, 1),
            };
            end = start + count;
            spans.push(start..end);
        }
        if end != words.len() {
            refuse!("a row of {} has {} values, not {end}", quoted(&self.name), words.len());
        }
        for &at in chosen {
            for word in &words[spans[at].clone()] {
                row.push(self.properties[at].scalar.parse(word)?);
            }
        }
        Ok(())
    }
}

fn next_row(lines: &mut Lines<Input>) -> Result<()> {
    match lines.advance_to_text()? {
        true => Ok(()),
        false => Err(ErrorKind::UnexpectedEof.into()),
    }
}
