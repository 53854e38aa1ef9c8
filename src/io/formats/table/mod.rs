//! Delimited text, as people save it: points in f64, or a list of edges.

mod layout;
mod number;
mod split;

use std::io::Result;
use std::ops::Range;
use std::sync::Arc;

use super::array::Array;
use super::input::Source;
use super::scalar::{Number, Scalar};
use super::{Contents, EdgeRows, fault, quoted};
use crate::io::{DecimalMark, ReadOptions};
use layout::{Layout, filled};
use number::Evidence;
use split::{comment, next_record, split};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Points,
    /// As in `.pts`, where a line with one number says how many points follow.
    CountedPoints,
    Edges,
}

impl Kind {
    /// The names that the wanted columns usually have.
    fn usual_names(self) -> Vec<Vec<&'static str>> {
        match self {
            Self::Edges => {
                [["source", "target"], ["source", "destination"], ["src", "dst"], ["from", "to"]]
                    .map(Vec::from)
                    .into()
            }
            _ => vec![vec!["x", "y", "z"], vec!["x", "y"]],
        }
    }
}

struct Table {
    source: Source,
    kind: Kind,
    layout: Layout,
    mark: DecimalMark,
}

/// What one pass over the whole file finds.
#[derive(Default)]
struct Survey {
    rows: usize,
    /// The rows that count lines promise.
    promised: Option<usize>,
    /// The first line that has separators and nothing else.
    bare: Option<usize>,
    /// The first comment that may be a row with a label such as `#7`.
    commented: Option<usize>,
    /// The line of a last row that sums up the others.
    totals: Option<usize>,
    /// Which columns have a number in some row.
    numeric: Vec<bool>,
    mark: Option<DecimalMark>,
    /// The first cell that could have either mark, with its line.
    ambiguous: Option<(usize, String)>,
}

pub fn open(source: Source, options: &ReadOptions, kind: Kind) -> Result<Contents> {
    if kind == Kind::Edges && ![0, 2].contains(&options.columns.len()) {
        refuse!("an edge list needs two columns, not {}", options.columns.len());
    }
    let mut layout = Layout::find(&source, kind, &options.columns)?;
    let mut notes = std::mem::take(&mut layout.notes);
    let mut table = Table { source, kind, layout, mark: DecimalMark::Point };
    let survey = table.survey()?;
    let rows = survey.rows - usize::from(survey.totals.is_some());
    notes.extend(
        survey.totals.map(|line| format!("line {line} is taken for a row of totals, and left out")),
    );
    if let Some(promised) = survey.promised.filter(|&promised| promised != rows) {
        let cause = if promised > rows { "truncated: " } else { "" };
        refuse!("{cause}the header promises {promised} points, but the file has {rows}");
    }
    notes.extend(
        survey.bare.map(|line| {
            format!("rows with only separators are left out, the first at line {line}")
        }),
    );
    notes.extend(survey.commented.map(|line| {
        format!("line {line} is taken for a comment; if it is a row, put its first cell in quotes")
    }));
    table.mark = match (options.decimal_mark.or(survey.mark), survey.ambiguous) {
        (Some(mark), _) => mark,
        (None, None) => DecimalMark::Point,
        // Semicolons are what spreadsheets put between decimal commas.
        (None, Some((line, cell))) if table.layout.separator == ';' && kind != Kind::Edges => {
            notes.push(format!("line {line}: the comma in {cell} is taken for a decimal mark"));
            DecimalMark::Comma
        }
        (None, Some(_)) if kind == Kind::Edges => DecimalMark::Point,
        (None, Some((line, cell))) => refuse!(
            "line {line}: the comma in {cell} may mark decimals or thousands; say which with --decimal-mark or ReadOptions::decimal_mark"
        ),
    };

    let table = Arc::new(table);
    let Layout { names, chosen, .. } = &table.layout;
    let others = (0..names.len()).filter(|at| survey.numeric[*at] && !chosen.contains(at));
    let fields = others
        .map(|at| (names[at].clone(), columns(&table, vec![rows], Scalar::F64, vec![at])))
        .collect();
    let main = |scalar| columns(&table, vec![rows, chosen.len()], scalar, chosen.clone());
    let (points, edges) = match kind {
        Kind::Edges => (None, Some(EdgeRows { ends: main(Scalar::I64), nodes: None })),
        _ => (Some(main(Scalar::F64)), None),
    };
    Ok(Contents { points, edges, fields, notes, ..Contents::default() })
}

fn columns(table: &Arc<Table>, shape: Vec<usize>, scalar: Scalar, chosen: Vec<usize>) -> Array {
    let table = table.clone();
    Array::new(shape, scalar.dtype(), move |rows, values| {
        table.read(rows, |cells| {
            chosen.iter().try_for_each(|&at| values.push(table.value(cells, at, scalar)?))
        })
    })
}

impl Table {
    /// The count, if this line is one.
    fn count_in(&self, line: &str) -> Option<usize> {
        (self.kind == Kind::CountedPoints).then(|| line.trim().parse().ok())?
    }

    fn is_bare(&self, line: &str) -> bool {
        line.chars().all(|c| c == self.layout.separator || c == '"' || c.is_whitespace())
    }

    fn could_be_row(&self, line: &str) -> bool {
        let (cells, _) = split(line, self.layout.separator);
        self.check_width(&cells).is_ok()
            && self.layout.chosen.iter().all(|&at| number::is_number(cells[at]))
    }

    fn survey(&self) -> Result<Survey> {
        let Layout { separator, skipped, names, chosen, .. } = &self.layout;
        let mut survey = Survey { numeric: vec![false; names.len()], ..Survey::default() };
        let mut lines = self.source.lines()?;
        let mut last = (0, String::new());
        // Titles need not balance their quotes.
        while if lines.number < *skipped {
            lines.advance()?
        } else {
            next_record(&mut lines, *separator)?
        } {
            if let Some(count) = self.count_in(&lines.line) {
                survey.promised = Some(count.saturating_add(survey.promised.unwrap_or(0)));
                continue;
            } else if lines.number <= *skipped {
                continue;
            } else if comment(&lines.line).is_some() {
                if self.could_be_row(&lines.line) {
                    survey.commented.get_or_insert(lines.number);
                }
                continue;
            } else if self.is_bare(&lines.line) {
                survey.bare.get_or_insert(lines.number);
                continue;
            }
            survey.rows += 1;
            last.0 = lines.number;
            last.1.clone_from(&lines.line);
            if survey.mark.is_some() && survey.rows > 1000 {
                continue;
            }
            let (cells, _) = split(&lines.line, *separator);
            self.check_width(&cells).map_err(|error| lines.fault(error))?;
            for (numeric, cell) in survey.numeric.iter_mut().zip(&cells) {
                *numeric = *numeric || number::is_number(cell);
            }
            for cell in chosen.iter().map(|&at| cells[at]) {
                match number::evidence(cell) {
                    Evidence::For(mark) => survey.mark = survey.mark.or(Some(mark)),
                    Evidence::Ambiguous => {
                        survey.ambiguous.get_or_insert_with(|| (lines.number, quoted(cell)));
                    }
                    Evidence::None => {}
                }
            }
        }
        let is_total = |cell: &&str| {
            ["total", "totals", "grand total", "sum"]
                .iter()
                .any(|word| word.eq_ignore_ascii_case(cell.trim_end_matches(':')))
        };
        survey.totals = split(&last.1, *separator).0.iter().any(is_total).then_some(last.0);
        Ok(survey)
    }

    /// Gives `take` the cells of each of these rows.
    fn read(&self, rows: Range<usize>, mut take: impl FnMut(&[&str]) -> Result<()>) -> Result<()> {
        let (mut lines, mut row) = (self.source.lines()?, 0);
        while lines.number < self.layout.skipped && lines.advance()? {}
        while row < rows.end && next_record(&mut lines, self.layout.separator)? {
            let line = &lines.line;
            if comment(line).is_some() || self.is_bare(line) || self.count_in(line).is_some() {
                continue;
            }
            if row >= rows.start {
                let (cells, _) = split(&lines.line, self.layout.separator);
                self.check_width(&cells)
                    .and_then(|()| take(&cells))
                    .map_err(|error| lines.fault(error))?;
            }
            row += 1;
        }
        Ok(())
    }

    fn check_width(&self, cells: &[&str]) -> Result<()> {
        let Layout { width, has_header, separator, .. } = &self.layout;
        let model = if *has_header { "the header" } else { "the first row" };
        let (least, has) = (*width.start(), filled(cells));
        if has > *width.end() {
            let hint = if *separator == ',' {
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

    fn value(&self, cells: &[&str], at: usize, scalar: Scalar) -> Result<Number> {
        let cell = cells[at];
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
