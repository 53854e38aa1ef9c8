//! The rows of delimited text whose layout is known.

use std::io::Result;
use std::ops::Range;

use super::kind::Kind;
use super::layout::Layout;
use super::number;
use super::sample::filled;
use super::split::{Cell, comment, next_record, split};
use crate::io::DecimalMark;
use crate::io::formats::input::Source;
use crate::io::formats::scalar::{Number, Scalar};
use crate::io::formats::{fault, quoted};

pub struct Table {
    pub source: Source,
    pub kind: Kind,
    pub layout: Layout,
    pub mark: DecimalMark,
}

impl Table {
    /// The count, if this line is one.
    pub fn count_in(&self, line: &str) -> Option<usize> {
        (self.kind == Kind::CountedPoints).then(|| line.trim().parse().ok())?
    }

    pub fn is_bare(&self, line: &str) -> bool {
        line.chars().all(|c| c == self.layout.syntax.separator || c == '"' || c.is_whitespace())
    }

    /// Gives `take` the cells of each of these rows.
    pub fn read(
        &self,
        rows: Range<usize>,
        mut take: impl FnMut(&[Cell]) -> Result<()>,
    ) -> Result<()> {
        let (mut lines, mut row) = (self.source.lines()?, 0);
        while lines.number < self.layout.skipped && lines.advance()? {}
        while row < rows.end && next_record(&mut lines, self.layout.syntax)? {
            let line = &lines.line;
            if comment(line).is_some() || self.is_bare(line) || self.count_in(line).is_some() {
                continue;
            }
            if row >= rows.start {
                let (cells, _) = split(&lines.line, self.layout.syntax);
                self.check_width(&cells)
                    .and_then(|()| take(&cells))
                    .map_err(|error| lines.fault(error))?;
            }
            row += 1;
        }
        Ok(())
    }

    pub fn check_width(&self, cells: &[Cell]) -> Result<()> {
        let Layout { width, has_header, syntax, .. } = &self.layout;
        let model = if *has_header { "the header" } else { "the first row" };
        let (least, has) = (*width.start(), filled(cells));
        if has > *width.end() {
            let hint = if syntax.separator == ',' {
                " (decimal commas need quotes, or another separator)"
            } else {
                ""
            };
            refuse!("{has} columns, more than the {least} of {model}{hint}");
        }
        if cells.len() < least {
            refuse!("{} columns, fewer than the {least} of {model}", cells.len());
        }
        Ok(())
    }

    pub fn value(&self, cells: &[Cell], at: usize, scalar: Scalar) -> Result<Number> {
        let cell = cells.get(at).map_or("", |cell| cell);
        let value = match scalar {
            Scalar::F64 => number::parse(cell, self.mark).map(Number::Float),
            _ => number::respell(cell, self.mark).and_then(|cell| scalar.parse(&cell).ok()),
        };
        let missing = || {
            (number::is_missing(cell) && !self.layout.chosen.contains(&at))
                .then_some(Number::Float(f64::NAN))
        };
        value.or_else(missing).ok_or_else(|| {
            let problem = match scalar {
                Scalar::F64 if number::is_missing(cell) => {
                    "is not a number (write nan for a missing one)"
                }
                Scalar::F64 if number::is_number(cell) => {
                    "has another decimal mark than the rest of the file"
                }
                Scalar::F64 => "is not a number",
                _ => "is not a whole number",
            };
            fault(format!("{} in {} {problem}", quoted(cell), quoted(&self.layout.names[at])))
        })
    }
}
