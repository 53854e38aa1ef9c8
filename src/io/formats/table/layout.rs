//! Finding the wanted columns of delimited text, and where its rows start.

use std::io::Result;
use std::ops::{Range, RangeInclusive};

use super::Kind;
use super::number::{is_missing, is_number};
use super::sample::{Numbering, Row, best_split, divide, most};
use super::split::{Cell, Syntax};
use crate::io::formats::input::{MAX_LINE, Source};
use crate::io::formats::{fault, quoted};

/// How many lines decide the layout.
const SAMPLE: usize = 1000;

pub const CHOOSE: &str = "with --columns or ReadOptions::columns";

pub struct Layout {
    pub syntax: Syntax,
    /// How many lines come before the data.
    pub skipped: usize,
    /// One for each column: from the header, or `column 4`.
    pub names: Vec<String>,
    pub has_header: bool,
    /// How many cells a row has, with and without the empty ones at its end.
    pub width: RangeInclusive<usize>,
    /// The columns of the coordinates, or of an edge's ends.
    pub chosen: Vec<usize>,
    /// Whether those ends are names, and not numbers.
    pub has_names: bool,
    pub notes: Vec<String>,
}

impl Layout {
    pub fn find(source: &Source, kind: Kind, columns: &[String]) -> Result<Self> {
        let (mut lines, mut sample, mut size) = (source.lines()?, Vec::new(), 0);
        while sample.len() < SAMPLE && size < MAX_LINE && lines.advance_to_text()? {
            size += lines.line.len();
            sample.push((lines.number, lines.line.clone()));
        }
        let wanted = if columns.is_empty() {
            kind.usual_names()
        } else {
            vec![columns.iter().map(String::as_str).collect()]
        };
        let (syntax, mut rows, among_names) = best_split(&sample, kind, &wanted);
        let least = match among_names {
            true => rows.iter().rfind(|row| !row.is_comment).map_or(0, Row::numbers).min(1),
            false if columns.len() == 1 => 1,
            false => 2,
        };
        let mut notes = Vec::new();
        let numbering = match rows.first() {
            Some(first) if first.names(&wanted) => None,
            _ => Numbering::take(&mut rows, syntax.separator, kind, &mut notes),
        };
        let (header, above, data) = divide(&rows, &wanted, least);
        let Some(model) = header.or(data.first()) else {
            refuse!(
                "no header with the wanted columns and no row of numbers in the first {} lines",
                lines.number
            );
        };

        // Without a header, the first row may be the one that lacks its last value.
        let widest = data.iter().filter(|row| !row.is_comment).map(Row::filled).max().unwrap_or(0);
        let width = header.map_or(widest.min(model.cells.len()), Row::filled);
        let mut layout = Self {
            syntax,
            skipped: header.map_or(model.number - 1, |header| header.number),
            names: Vec::new(),
            has_header: header.is_some(),
            width: width..=model.cells.len(),
            chosen: Vec::new(),
            has_names: false,
            notes,
        };
        let name = |at: usize| {
            let after_numbers = numbering.as_ref().filter(|numbering| at >= numbering.columns.end);
            match header
                .or(after_numbers.map(|numbering| &numbering.row))
                .and_then(|row| row.cells.get(at))
            {
                Some(cell) if !cell.is_empty() => cell.to_string(),
                _ => format!("column {}", at + 1),
            }
        };
        layout.names = (0..width).map(name).collect();
        let likely = match &numbering {
            Some(Numbering { columns, .. }) => columns.start.min(width)..columns.end.min(width),
            None => usize::from(width > 2 && header.is_some_and(Row::has_index))..width,
        };
        layout.chosen = match columns {
            [] => layout.usual_columns(header, kind, likely)?,
            _ => columns.iter().map(|name| layout.column(header, name)).collect::<Result<_>>()?,
        };
        layout.names.extend((width..model.cells.len()).map(name));
        layout.has_names = kind == Kind::Edges
            && most(data, |row| layout.chosen_in(row).any(|cell| !is_number(cell)));
        if !layout.has_names {
            layout.pass_preamble(above, header)?;
        } else if numbering.is_none() {
            layout.note_first_line(model, data);
        }
        Ok(layout)
    }

    fn chosen_in<'a>(&self, row: &'a Row) -> impl Iterator<Item = &'a str> {
        self.chosen.iter().filter_map(|&at| row.cells.get(at).map(|cell| &**cell))
    }

    /// Among names, a header looks like an edge. Only an edge's ends are likely to come again.
    fn note_first_line(&mut self, first: &Row, data: &[Row]) {
        let ends = Vec::from_iter(self.chosen_in(first));
        let mut later = data.iter().filter(|row| row.number > first.number);
        let recur = later.any(|row| self.chosen_in(row).any(|end| ends.contains(&end)));
        let taken = match (self.has_header, recur) {
            (true, true) => "a header; if it is an edge, put a header above it".into(),
            (false, false) => format!("an edge; if it is a header, name its columns {CHOOSE}"),
            _ => return,
        };
        self.notes.push(format!(
            "line {}, {}, is taken for {taken}",
            first.number,
            quoted(&ends.join(","))
        ));
    }

    /// Skips a row of units, and refuses to skip what may be a damaged first row.
    fn pass_preamble(&mut self, above: &[Row], header: Option<&Row>) -> Result<()> {
        let Some(header) = header else {
            let is_row = |row: &&Row| {
                !row.is_comment
                    && row.filled() > 1
                    && self.width.contains(&row.cells.len())
                    && is_number(&row.cells[0])
            };
            if let Some(row) = above.iter().find(is_row) {
                self.skipped = row.number - 1;
            }
            return Ok(());
        };
        let is_unit = |cell: &Cell| {
            !is_missing(cell)
                && !is_number(cell)
                && cell.len() <= 12
                && !cell.contains(|c: char| c.is_ascii_digit())
        };
        if let Some(row) = above.iter().find(|row| row.number > header.number && !row.is_comment)
            && self.chosen.iter().all(|&at| row.cells.get(at).is_some_and(is_unit))
        {
            self.skipped = row.number;
            self.notes.push(format!(
                "line {} has no numbers, and is taken for a row of units",
                row.number
            ));
        }
        Ok(())
    }

    /// Those with the usual names, or else the first of the `likely` ones.
    fn usual_columns(
        &mut self,
        header: Option<&Row>,
        kind: Kind,
        likely: Range<usize>,
    ) -> Result<Vec<usize>> {
        let (width, most) = (likely.len(), kind.usual_names()[0].len());
        let has = |name: &&str| header.is_some_and(|header| header.find(name).next().is_some());
        // Beside other columns, x and y alone may well have their z under another name.
        let usual = kind
            .usual_names()
            .into_iter()
            .find(|names| names.iter().all(has) && (names.len() == most || width == names.len()));
        if let Some(names) = usual {
            return names.iter().map(|name| self.column(header, name)).collect();
        }
        let (usual, taken) = (&kind.usual_names()[0], width.min(most));
        let (index, roles) =
            (if likely.start > 0 { " after the index" } else { "" }, usual[..taken].join(", "));
        match header {
            Some(header) if width > most || usual.iter().any(has) => refuse!(
                "line {}: the header does not name all of {}; choose from {} {CHOOSE}",
                header.number,
                usual.join(", "),
                self.listed()
            ),
            Some(_) => self.notes.push(format!(
                "the columns {} are taken as {roles}",
                listed(&self.names[likely.clone()])
            )),
            None => self
                .notes
                .push(format!("no header: the first {taken} columns{index} are taken as {roles}")),
        }
        Ok(likely.take(taken).collect())
    }

    /// The column of this name, or of this number from 1.
    fn column(&self, header: Option<&Row>, name: &str) -> Result<usize> {
        let found: Vec<_> = header.iter().flat_map(|header| header.find(name)).collect();
        match (&found[..], name.trim().parse::<usize>()) {
            ([at], _) => Ok(*at),
            ([], Ok(number)) if (1..=self.names.len()).contains(&number) => Ok(number - 1),
            ([], _) => Err(fault(format!(
                "no column {}: there are {}, numbered from 1",
                quoted(name),
                self.listed()
            ))),
            _ => refuse!(
                "line {}: several columns are named {}; choose by number {CHOOSE}",
                self.skipped,
                quoted(name)
            ),
        }
    }

    fn listed(&self) -> String {
        match self.has_header {
            true => listed(&self.names),
            false => format!("{} columns without a header", self.names.len()),
        }
    }
}

fn listed(names: &[String]) -> String {
    names.iter().take(30).map(|name| quoted(name)).collect::<Vec<_>>().join(", ")
}
