//! The tags of a VTK XML file, and where the numbers of its arrays are.

use std::collections::HashMap;
use std::io::{Result, Seek};

use candle_core::DType;
use quick_xml::XmlVersion;
use quick_xml::events::{BytesStart, Event};

use super::packing::{Codec, Packing, Spelling};
use crate::io::formats::data_array::{DataArray, Encoding};
use crate::io::formats::input::{Source, scan, skip_to};
use crate::io::formats::scalar::{Order, Scalar};
use crate::io::formats::{fault, quoted};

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
pub struct Tag {
    pub name: String,
    pub parent: String,
    attributes: HashMap<String, String>,
    /// Where its text starts, and how many words that has.
    text: Option<(u64, usize)>,
    /// Whether its text is known to be base64 without white space.
    is_dense: bool,
}

/// The tags of a file, without their text.
pub struct Document {
    pub source: Source,
    pub tags: Vec<Tag>,
}

/// The XML parser sees only the tags: it would hold a whole array as one text.
fn read_tags(source: &Source) -> Result<Vec<Tag>> {
    let mut reader = quick_xml::Reader::from_reader(source.briefly_at(0)?);
    let (mut tags, mut open, mut buffer) = (Vec::<Tag>::new(), Vec::<usize>::new(), Vec::new());
    loop {
        let input = reader.get_mut();
        if skip_to(input, |byte| !byte.is_ascii_whitespace())? != Some(b'<') {
            let start = input.stream_position()?;
            if let Some(&at) = open.last().filter(|&&at| tags[at].text.is_none())
                && tags[at].get("format") == "binary"
                && let Ok(packing) = tags[open[0]].packing(Spelling::Base64)
                && let Some(end) = packing.dense_end(source, start)
            {
                tags[at].is_dense = true;
                input.seek_relative((end - start) as i64)?;
            }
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
        Ok(Self { name, parent, attributes, text: None, is_dense: false })
    }

    pub fn get(&self, attribute: &str) -> &str {
        self.attributes.get(attribute).map_or("", |value| value)
    }

    pub fn count(&self, attribute: &str, default: Option<usize>) -> Result<usize> {
        let text = self.get(attribute).trim();
        let count = if text.is_empty() { default } else { text.parse().ok() };
        count.ok_or_else(|| fault(format!("{attribute} is {}, not a count", quoted(text))))
    }

    pub fn scalar(&self) -> Option<Scalar> {
        TYPES.iter().find(|(name, _)| *name == self.get("type")).map(|(_, scalar)| *scalar)
    }

    /// How the file of this `VTKFile` tag packs its arrays.
    fn packing(&self, spelling: Spelling) -> Result<Packing> {
        let codec = match self.get("compressor") {
            "" => None,
            "vtkZLibDataCompressor" => Some(Codec::Zlib),
            "vtkLZ4DataCompressor" => Some(Codec::Lz4),
            "vtkLZMADataCompressor" => Some(Codec::Lzma),
            other => refuse!("unknown compressor {}", quoted(other)),
        };
        let order = if self.get("byte_order") == "BigEndian" { Order::Big } else { Order::Little };
        let size = if self.get("header_type") == "UInt64" { Scalar::U64 } else { Scalar::U32 };
        Ok(Packing { order, size, codec, spelling })
    }
}

impl Document {
    pub fn new(source: Source) -> Result<Self> {
        Ok(Self { tags: read_tags(&source)?, source })
    }

    pub fn tag(&self, name: &str) -> Result<&Tag> {
        let tag = self.tags.iter().find(|tag| tag.name == name);
        tag.ok_or_else(|| fault(format!("not a complete VTK XML file: it has no {name} tag")))
    }

    /// The numbers of an array: `count` of them, or however many it has.
    pub fn stored(&self, tag: &Tag, count: Option<usize>) -> Result<DataArray> {
        let named = |error| fault(format!("array {}: {error}", quoted(tag.get("Name"))));
        self.locate(tag, count).map_err(named)
    }

    fn locate(&self, tag: &Tag, count: Option<usize>) -> Result<DataArray> {
        let source = &self.source;
        let scalar = tag
            .scalar()
            .ok_or_else(|| fault(format!("unknown type {}", quoted(tag.get("type")))))?;
        let (text, words) = tag.text.unwrap_or((source.len, 0));
        let packing = |spelling| self.tag("VTKFile")?.packing(spelling);
        let (offset, packing) = match tag.get("format") {
            _ if count == Some(0) => return DataArray::new(source, 0, Encoding::Text, scalar, 0),
            "ascii" | "" => match count {
                Some(count) if count != words => {
                    refuse!("the header promises {count} values, but the array holds {words}")
                }
                _ => return DataArray::new(source, text, Encoding::Text, scalar, words),
            },
            "binary" if tag.is_dense => (text, packing(Spelling::DenseBase64)?),
            "binary" => (text, packing(Spelling::Base64)?),
            "appended" => {
                let data = self.tag("AppendedData")?;
                let start = data.text.map_or(source.len, |(start, _)| start);
                let offset = start.saturating_add(tag.count("offset", None)? as u64);
                let is_raw = data.get("encoding") == "raw";
                (offset, packing(if is_raw { Spelling::Raw } else { Spelling::DenseBase64 })?)
            }
            other => refuse!("unknown format {}", quoted(other)),
        };
        let count = match count {
            Some(count) => count,
            None => packing.plain_len(source, offset)? as usize / scalar.size(),
        };
        DataArray::new(source, offset, Encoding::Packed(packing), scalar, count)
    }
}
