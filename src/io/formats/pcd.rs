//! PCL's point clouds, as text, binary or compressed.

use std::collections::HashMap;
use std::io::{BufReader, Read, Result, Seek};
use std::ops::Range;
use std::sync::Arc;

use candle_core::DType;

use super::array::Array;
use super::input::{Lines, MAX_LINE, Source, discard, read_bytes};
use super::lzf::Lzf;
use super::records::Records;
use super::scalar::{Number, Order, Scalar};
use super::values::element_count;
use super::{Contents, fault, quoted, without_z};

const KEYS: [&str; 9] =
    ["VERSION", "FIELDS", "SIZE", "TYPE", "COUNT", "WIDTH", "HEIGHT", "VIEWPOINT", "POINTS"];

/// The most that LZF makes of a byte.
const LZF_EXPANSION: usize = 88;

#[derive(Clone)]
struct Field {
    name: String,
    scalar: Scalar,
    width: usize,
    /// How many bytes of a point come before it, and how many values.
    offset: usize,
    column: usize,
}

enum Body {
    /// A line a point, after so many lines of header.
    Text {
        header: usize,
        columns: usize,
    },
    Binary(Records),
    /// Field after field, in one stream of LZF.
    Compressed(Range<u64>),
}

struct Cloud {
    source: Source,
    count: usize,
    body: Body,
}

/// Takes a value of a field.
type Take<'a> = &'a mut dyn FnMut(Number) -> Result<()>;

/// The words after each key.
struct Header(HashMap<String, Vec<String>>);

pub fn open(source: Source) -> Result<Contents> {
    let mut lines = Lines::new(source.at(0)?);
    let (header, encoding) = Header::read(&mut lines)?;
    let (mut fields, count) = (header.fields()?, header.points()?);
    let last = fields.last().ok_or_else(|| fault("the header has no FIELDS"))?;
    let (size, columns) = (last.offset + last.size(), last.column + last.width);
    let start = lines.input.stream_position()?;
    let body = match &*encoding {
        "ascii" => {
            source.end_of(start, count, columns, "points")?;
            Body::Text { header: lines.number, columns }
        }
        "binary" => Body::Binary(Records::plain(source.clone(), start, count, size)?),
        "binary_compressed" if count == 0 => Body::Compressed(start..start),
        "binary_compressed" => {
            let mut next = || read_bytes(&mut lines.input).map(u32::from_le_bytes);
            let (stored, plain) = (next()? as usize, next()? as usize);
            if Some(plain) != count.checked_mul(size) || plain > stored * LZF_EXPANSION {
                refuse!(
                    "the header promises {count} points of {size} bytes, but {stored} \
                     compressed bytes are said to hold {plain}"
                );
            }
            Body::Compressed(start + 8..source.end_of(start + 8, stored, 1, "compressed bytes")?)
        }
        other => refuse!("unknown DATA {}", quoted(other)),
    };
    let cloud = Arc::new(Cloud { source, count, body });

    // Padding is named `_`.
    fields.retain(|field| field.name != "_");
    let mut take = |axis: &str| {
        let is_it = |field: &Field| field.name.eq_ignore_ascii_case(axis) && field.width == 1;
        Some(fields.remove(fields.iter().position(is_it)?))
    };
    let axes = Vec::from_iter(["x", "y", "z"].into_iter().map_while(&mut take));
    if axes.len() < 2 {
        refuse!("the points need the fields x and y, and perhaps z");
    }
    let notes = without_z(axes.len(), fields.len()).into_iter().chain(header.viewpoint()).collect();
    let field = |field: Field| {
        let name = field.name.clone();
        (name, if field.is_color() { cloud.colors(field) } else { cloud.array(vec![field]) })
    };
    let fields = fields.into_iter().map(field).collect();
    Ok(Contents { points: Some(cloud.array(axes)), fields, notes, ..Contents::default() })
}

impl Header {
    /// Also gives the word after `DATA`, which ends the header.
    fn read(lines: &mut Lines<impl std::io::BufRead>) -> Result<(Self, String)> {
        let mut entries = HashMap::new();
        while lines.advance_to_text()? {
            let mut words = lines.line.trim_start_matches('\u{feff}').split_whitespace();
            match &*words.next().unwrap_or("#").to_ascii_uppercase() {
                "DATA" => return Ok((Self(entries), words.next().unwrap_or("").to_lowercase())),
                key if key.starts_with('#') => {}
                key => {
                    let key = if key == "COLUMNS" { "FIELDS" } else { key };
                    if !KEYS.contains(&key) {
                        let reason = format!("{} has no place in its header", quoted(key));
                        refuse!("not a PCD file: {}", lines.fault(reason));
                    }
                    let words = words.take_while(|word| !word.starts_with('#'));
                    entries.insert(key.to_owned(), words.map(String::from).collect());
                }
            }
        }
        refuse!("truncated: the header has no DATA line")
    }

    fn words(&self, key: &str) -> &[String] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    fn count(&self, key: &str, at: usize) -> Result<Option<usize>> {
        let wrong = |word| fault(format!("{key} has {}, which is not a count", quoted(word)));
        self.words(key).get(at).map(|word| word.parse().map_err(|_| wrong(word))).transpose()
    }

    fn points(&self) -> Result<usize> {
        let height = self.count("HEIGHT", 0)?.unwrap_or(1);
        let area = self.count("WIDTH", 0)?.map(|width| element_count(&[width, height]));
        match (self.count("POINTS", 0)?, area.transpose()?) {
            (Some(count), Some(area)) if count != area => {
                refuse!("the header promises {count} POINTS, but WIDTH and HEIGHT give {area}")
            }
            (count, area) => count.or(area).ok_or_else(|| fault("the header has no POINTS")),
        }
    }

    fn fields(&self) -> Result<Vec<Field>> {
        let names = self.words("FIELDS");
        for key in ["SIZE", "TYPE", "COUNT"] {
            let found = self.words(key).len();
            if found != names.len() && (key, found) != ("COUNT", 0) {
                refuse!("the header has {} FIELDS, but {key} has {found} entries", names.len());
            }
        }
        let (mut fields, mut offset, mut column) = (Vec::new(), 0, 0);
        for (at, name) in names.iter().enumerate() {
            let (kind, size) = (self.words("TYPE")[at].to_lowercase(), &self.words("SIZE")[at]);
            let width = self.count("COUNT", at)?.unwrap_or(1);
            let Some(scalar) = Scalar::from_code(&format!("{kind}{size}")) else {
                refuse!("the TYPE and SIZE of {} are not supported", quoted(name));
            };
            if width == 0 || width > (MAX_LINE - offset) / scalar.size() {
                refuse!("{} cannot have a COUNT of {width}", quoted(name));
            }
            fields.push(Field { name: name.clone(), scalar, width, offset, column });
            (offset, column) = (offset + fields[at].size(), column + width);
        }
        Ok(fields)
    }

    /// The note for a sensor that is not at the origin.
    fn viewpoint(&self) -> Option<String> {
        let mut given = self.words("VIEWPOINT").iter().zip([0., 0., 0., 1., 0., 0., 0.]);
        let is_moved = given.any(|(word, usual)| word.parse() != Ok(usual));
        is_moved.then(|| "the VIEWPOINT is left out: the points are as stored".into())
    }
}

impl Field {
    fn size(&self) -> usize {
        self.width * self.scalar.size()
    }

    /// PCL packs a color's bytes into the bits of one number, often a float.
    fn is_color(&self) -> bool {
        matches!((&*self.name, self.width, self.size()), ("rgb" | "rgba", 1, 4))
    }

    fn decode(&self, bytes: &[u8], take: Take) -> Result<()> {
        let scalar = if self.is_color() { Scalar::U32 } else { self.scalar };
        let mut values = bytes[..self.size()].chunks(scalar.size());
        values.try_for_each(|value| take(scalar.decode(value, Order::Little)))
    }

    fn parse(&self, word: &str) -> Result<Number> {
        Ok(match self.scalar.parse(word)? {
            Number::Float(x) if self.is_color() && x.is_nan() => refuse!("a color is NaN"),
            // PCL has written the bits as a whole number under TYPE F, where no color is this large.
            Number::Float(x) if self.is_color() => match word.parse::<u32>() {
                Ok(bits) if bits >> 24 == 0xff => Number::Int(bits.into()),
                _ => Number::Int((x as f32).to_bits().into()),
            },
            number => number,
        })
    }
}

impl Cloud {
    /// Some fields side by side. One value alone is a vector.
    fn array(self: &Arc<Self>, fields: Vec<Field>) -> Array {
        let (cloud, shape) = (self.clone(), [self.count, fields.iter().map(|f| f.width).sum()]);
        let alike = fields.iter().all(|field| field.scalar == fields[0].scalar);
        let dtype = if alike { fields[0].scalar.dtype() } else { DType::F64 };
        Array::new(&shape[..if shape[1] == 1 { 1 } else { 2 }], dtype, move |rows, values| {
            cloud.read(&fields, rows, &mut |number| values.push(number))
        })
    }

    /// Red, green, blue and perhaps alpha.
    fn colors(self: &Arc<Self>, field: Field) -> Array {
        let (cloud, channels) = (self.clone(), field.name.len());
        Array::new([self.count, channels], DType::U8, move |rows, values| {
            cloud.read(std::slice::from_ref(&field), rows, &mut |number| {
                let [blue, green, red, alpha] = (number.int::<i64>()? as u32).to_le_bytes();
                values.bytes.extend(&[red, green, blue, alpha][..channels]);
                Ok(())
            })
        })
    }

    /// Gives `take` the values of these fields, point by point.
    fn read(&self, fields: &[Field], rows: Range<usize>, take: Take) -> Result<()> {
        match &self.body {
            &Body::Text { header, columns } => self.read_text(header, columns, fields, rows, take),
            Body::Binary(records) => (records.read)(rows, &mut |record| {
                fields.iter().try_for_each(|field| field.decode(&record[field.offset..], take))
            }),
            Body::Compressed(stored) => {
                let mut streams = Vec::new();
                for field in fields {
                    let input = self.source.at(stored.start)?.take(stored.end - stored.start);
                    let mut plain = BufReader::new(Lzf::new(input));
                    let before = self.count * field.offset + rows.start * field.size();
                    discard(&mut plain, before as u64)?;
                    streams.push((field, plain, vec![0; field.size()]));
                }
                for _ in rows {
                    for (field, plain, bytes) in &mut streams {
                        plain.read_exact(bytes)?;
                        field.decode(bytes, take)?;
                    }
                }
                Ok(())
            }
        }
    }

    fn read_text(
        &self,
        header: usize,
        columns: usize,
        fields: &[Field],
        rows: Range<usize>,
        take: Take,
    ) -> Result<()> {
        let (mut lines, count) = (self.source.lines()?, self.count);
        (0..header).try_for_each(|_| lines.advance().map(drop))?;
        for row in 0..rows.end {
            if !lines.advance_to_text()? {
                refuse!("truncated: the header promises {count} points, but there are {row}");
            }
            if row < rows.start {
                continue;
            }
            let words = Vec::from_iter(lines.line.split_whitespace());
            if words.len() != columns {
                let found = words.len();
                return Err(lines.fault(format!("{found} values, not the header's {columns}")));
            }
            for field in fields {
                for word in &words[field.column..][..field.width] {
                    field.parse(word).and_then(&mut *take).map_err(|error| lines.fault(error))?;
                }
            }
        }
        if rows.end == count && lines.advance_to_text()? {
            return Err(lines.fault(format!("more than the header's {count} points")));
        }
        Ok(())
    }
}
