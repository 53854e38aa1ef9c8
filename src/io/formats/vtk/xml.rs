//! VTK's XML files of one piece: `.vtu` and `.vtp`.

use std::collections::HashMap;
use std::io::{Result, Seek};

use candle_core::DType;
use quick_xml::XmlVersion;
use quick_xml::events::{BytesStart, Event};

use super::cells::{Cuts, Kinds, UNREAD, cell_run, tuples};
use super::packing::{Codec, Packing};
use crate::io::formats::array::element_count;
use crate::io::formats::data_array::{DataArray, Encoding};
use crate::io::formats::input::{Source, scan, skip_to};
use crate::io::formats::scalar::{Order, Scalar};
use crate::io::formats::{CellKind, Contents, fault, left_out, quoted};

/// Where two share a dtype, the first is the one that is written.
const TYPES: [(&str, Scalar); 10] = [
    ("UInt8", Scalar::U8),
    ("Int16", Scalar::I16),
    ("Int32", Scalar::I32),
    ("UInt32", Scalar::U32),
    ("Int64", Scalar::I64),
    ("Float32", Scalar::F32),
    ("Float64", Scalar::F64),
    ("Int8", Scalar::I8),
    ("UInt16", Scalar::U16),
    ("UInt64", Scalar::U64),
];

pub fn xml_type(dtype: DType) -> Option<&'static str> {
    TYPES.iter().find(|(_, scalar)| scalar.dtype() == dtype).map(|(name, _)| *name)
}

#[derive(Default)]
struct Tag {
    name: String,
    parent: String,
    attributes: HashMap<String, String>,
    /// Where its text starts, and how many words that has.
    text: Option<(u64, usize)>,
}

/// The tags of a file, without their text.
struct Document {
    source: Source,
    tags: Vec<Tag>,
}

pub fn open(source: Source) -> Result<Contents> {
    let document = Document { tags: read_tags(&source)?, source };
    let kind = document.tag("VTKFile")?.get("type");
    if !["UnstructuredGrid", "PolyData"].contains(&kind) {
        refuse!("the type {} is not supported: save an unstructured grid", quoted(kind));
    }
    if document.tags.iter().filter(|tag| tag.name == "Piece").count() > 1 {
        refuse!("several pieces are not supported: merge them into one");
    }
    let piece = document.tag("Piece")?;
    let count = piece.count("NumberOfPoints", None)?;
    let array = |tag: &Tag| {
        let components = tag.count("NumberOfComponents", Some(1))?;
        let stored = document.stored(tag, Some(element_count(&[count, components])?))?;
        tuples(stored, count, components)
    };

    let points = document.arrays("Points").next().ok_or_else(|| fault("the file has no points"))?;
    let mut contents = Contents { points: Some(array(points)?), ..Contents::default() };
    for tag in document.arrays("PointData").filter(|tag| tag.scalar().is_some()) {
        contents.fields.push((tag.get("Name").into(), array(tag)?));
    }
    let is_unread = |tag: &&Tag| match &*tag.parent {
        "PointData" => tag.name != "DataArray" || tag.scalar().is_none(),
        parent => parent == "CellData" || parent == "FieldData",
    };
    let unread = document.tags.iter().filter(is_unread).map(|tag| tag.get("Name").to_owned());
    contents.notes.extend(left_out(UNREAD, &Vec::from_iter(unread)));
    let by_size = |kind: fn(usize) -> CellKind| Some(kind);
    for (section, kind) in [
        ("Cells", None),
        ("Verts", by_size(CellKind::vertices)),
        ("Lines", by_size(CellKind::line)),
        ("Polys", by_size(CellKind::polygon)),
        ("Strips", by_size(CellKind::strip)),
    ] {
        let count = piece.count(&format!("NumberOf{section}"), Some(0))?;
        if count == 0 {
            continue;
        }
        let stored =
            |name, count| match document.arrays(section).find(|tag| tag.get("Name") == name) {
                Some(tag) => document.stored(tag, count),
                None => refuse!("{section} has no array {name:?}"),
            };
        let kinds = match kind {
            Some(kind) => Kinds::BySize(kind),
            None => Kinds::Listed(stored("types", Some(count))?),
        };
        let cuts = Cuts::Ends { stored: stored("offsets", Some(count))?, skipped: 0 };
        contents.cells.push(cell_run(count, stored("connectivity", None)?, cuts, kinds)?);
    }
    Ok(contents)
}

/// The XML parser sees only the tags: it would hold a whole array as one text.
fn read_tags(source: &Source) -> Result<Vec<Tag>> {
    let mut reader = quick_xml::Reader::from_reader(source.at(0)?);
    let (mut tags, mut open, mut buffer) = (Vec::<Tag>::new(), Vec::<usize>::new(), Vec::new());
    loop {
        let input = reader.get_mut();
        if skip_to(input, |byte| !byte.is_ascii_whitespace())? != Some(b'<') {
            let start = input.stream_position()?;
            let (mut words, mut in_word) = (0, false);
            scan(
                input,
                |byte| byte == b'<',
                |text| {
                    for byte in text {
                        words += usize::from(!in_word && !byte.is_ascii_whitespace());
                        in_word = !byte.is_ascii_whitespace();
                    }
                    Ok(())
                },
            )?;
            if let Some(&at) = open.last() {
                tags[at].text.get_or_insert((start, words));
            }
        }
        buffer.clear();
        let event = reader.read_event_into(&mut buffer).map_err(damaged)?;
        let parent = open.last().map_or("", |&at| &tags[at].name);
        match event {
            Event::Empty(tag) => tags.push(Tag::new(&tag, parent)?),
            Event::Start(tag) => {
                let mut tag = Tag::new(&tag, parent)?;
                if tag.name == "AppendedData" {
                    // What follows the underscore is not XML.
                    skip_to(reader.get_mut(), |byte| byte == b'_')?;
                    tag.text = Some((reader.get_mut().stream_position()? + 1, 0));
                    tags.push(tag);
                    return Ok(tags);
                }
                open.push(tags.len());
                tags.push(tag);
            }
            Event::End(_) => drop(open.pop()),
            Event::Eof if open.is_empty() => return Ok(tags),
            Event::Eof => refuse!("truncated: the file ends inside {}", quoted(parent)),
            _ => {}
        }
    }
}

fn damaged(error: impl std::fmt::Display) -> std::io::Error {
    fault(format!("the XML is damaged or truncated: {error}"))
}

impl Tag {
    fn new(tag: &BytesStart, parent: &str) -> Result<Self> {
        let mut attributes = HashMap::new();
        for attribute in tag.attributes() {
            let attribute = attribute.map_err(damaged)?;
            let value = attribute.normalized_value(XmlVersion::Implicit1_0).map_err(damaged)?;
            attributes.insert(attribute.key.as_ref().to_string(), value.into_owned());
        }
        let (name, parent) = (tag.name().as_ref().to_string(), parent.into());
        Ok(Self { name, parent, attributes, text: None })
    }

    fn get(&self, attribute: &str) -> &str {
        self.attributes.get(attribute).map_or("", |value| value)
    }

    fn count(&self, attribute: &str, default: Option<usize>) -> Result<usize> {
        let text = self.get(attribute).trim();
        let count = if text.is_empty() { default } else { text.parse().ok() };
        count.ok_or_else(|| fault(format!("{attribute} is {}, not a count", quoted(text))))
    }

    fn scalar(&self) -> Option<Scalar> {
        TYPES.iter().find(|(name, _)| *name == self.get("type")).map(|(_, scalar)| *scalar)
    }
}

impl Document {
    fn tag(&self, name: &str) -> Result<&Tag> {
        let tag = self.tags.iter().find(|tag| tag.name == name);
        tag.ok_or_else(|| fault(format!("not a complete VTK XML file: it has no {name} tag")))
    }

    fn arrays(&self, section: &str) -> impl Iterator<Item = &Tag> {
        self.tags.iter().filter(move |tag| tag.name == "DataArray" && tag.parent == section)
    }

    /// The numbers of an array: `count` of them, or however many it has.
    fn stored(&self, tag: &Tag, count: Option<usize>) -> Result<DataArray> {
        let named = |error| fault(format!("array {}: {error}", quoted(tag.get("Name"))));
        self.locate(tag, count).map_err(named)
    }

    fn locate(&self, tag: &Tag, count: Option<usize>) -> Result<DataArray> {
        let source = &self.source;
        let scalar = tag
            .scalar()
            .ok_or_else(|| fault(format!("unknown type {}", quoted(tag.get("type")))))?;
        let (text, words) = tag.text.unwrap_or((source.len, 0));
        let (offset, packing) = match tag.get("format") {
            _ if count == Some(0) => return DataArray::new(source, 0, Encoding::Text, scalar, 0),
            "ascii" | "" => match count {
                Some(count) if count != words => {
                    refuse!("the header promises {count} values, but the array holds {words}")
                }
                _ => return DataArray::new(source, text, Encoding::Text, scalar, words),
            },
            "binary" => (text, self.packing(true)?),
            "appended" => {
                let data = self.tag("AppendedData")?;
                let start = data.text.map_or(source.len, |(start, _)| start);
                let offset = start.saturating_add(tag.count("offset", None)? as u64);
                (offset, self.packing(data.get("encoding") != "raw")?)
            }
            other => refuse!("unknown format {}", quoted(other)),
        };
        let count = match count {
            Some(count) => count,
            None => packing.plain_len(source, offset)? as usize / scalar.size(),
        };
        DataArray::new(source, offset, Encoding::Packed(packing), scalar, count)
    }

    fn packing(&self, base64: bool) -> Result<Packing> {
        let file = self.tag("VTKFile")?;
        let codec = match file.get("compressor") {
            "" => None,
            "vtkZLibDataCompressor" => Some(Codec::Zlib),
            "vtkLZ4DataCompressor" => Some(Codec::Lz4),
            "vtkLZMADataCompressor" => Some(Codec::Lzma),
            other => refuse!("unknown compressor {}", quoted(other)),
        };
        let order = if file.get("byte_order") == "BigEndian" { Order::Big } else { Order::Little };
        let size = if file.get("header_type") == "UInt64" { Scalar::U64 } else { Scalar::U32 };
        Ok(Packing { order, size, codec, base64 })
    }
}
