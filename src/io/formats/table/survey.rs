//! One pass over all rows of delimited text, for what its first lines cannot tell.

use std::collections::BTreeMap;
use std::io::Result;

use super::layout::Layout;
use super::number::{self, Evidence};
use super::rows::Table;
use super::split::{Cell, attributes, comment, next_record, split};
use crate::io::DecimalMark;
use crate::io::formats::quoted;

/// The bytes of a node's name, and the keys of edges' data.
const LIMIT: usize = 1024;

/// What one pass over the whole file finds.
#[derive(Default)]
pub struct Survey {
    pub rows: usize,
    /// The rows that count lines promise.
    pub promised: Option<usize>,
    /// The first line that has separators and nothing else.
    pub bare: Option<usize>,
    /// The first comment that may be a row with a label such as `#7`.
    pub commented: Option<usize>,
    /// The line of a last row that sums up the others.
    pub totals: Option<usize>,
    pub columns: Vec<Content>,
    pub attributes: BTreeMap<String, Content>,
    pub longest_name: usize,
    pub mark: Option<DecimalMark>,
    /// The first cell that could have either mark, with its line.
    pub ambiguous: Option<(usize, String)>,
}

impl Table {
    fn could_be_row(&self, line: &str) -> bool {
        if self.layout.has_names {
            let text = comment(line).filter(|text| !text.starts_with(char::is_whitespace));
            return text
                .is_some_and(|text| self.check_width(&split(text, self.layout.syntax).0).is_ok());
        }
        let (cells, _) = split(line, self.layout.syntax);
        self.check_width(&cells).is_ok()
            && self.layout.chosen.iter().all(|&at| number::is_number(&cells[at]))
    }

    pub(super) fn survey(&self) -> Result<Survey> {
        let Layout { syntax, skipped, names, chosen, has_names, has_header, .. } = &self.layout;
        let mut survey =
            Survey { columns: vec![Content::Nothing; names.len()], ..Survey::default() };
        let mut lines = self.source.lines()?;
        let mut last = (0, String::new());
        // Titles need not balance their quotes.
        while if lines.number < *skipped {
            lines.advance()?
        } else {
            next_record(&mut lines, *syntax)?
        } {
            if let Some(count) = self.count_in(&lines.line) {
                survey.promised = Some(count.saturating_add(survey.promised.unwrap_or(0)));
                continue;
            } else if lines.number <= *skipped && (*has_header || !has_names) {
                continue;
            } else if comment(&lines.line).is_some() {
                if self.could_be_row(&lines.line) {
                    survey.commented.get_or_insert(lines.number);
                }
                continue;
            } else if lines.number <= *skipped {
                continue;
            } else if self.is_bare(&lines.line) {
                survey.bare.get_or_insert(lines.number);
                continue;
            }
            survey.rows += 1;
            last.0 = lines.number;
            last.1.clone_from(&lines.line);
            let is_known = survey.columns.iter().all(|&content| content == Content::Numbers);
            if is_known && survey.mark.is_some() && survey.rows > 1000 && !has_names {
                continue;
            }
            let (cells, _) = split(&lines.line, *syntax);
            let seen = self.check_width(&cells).and_then(|()| survey.see(&cells, &self.layout));
            seen.map_err(|error| lines.fault(error))?;
            for cell in chosen.iter().map(|&at| &cells[at]) {
                match number::evidence(cell) {
                    Evidence::For(mark) => survey.mark = survey.mark.or(Some(mark)),
                    Evidence::Ambiguous => {
                        survey.ambiguous.get_or_insert_with(|| (lines.number, quoted(cell)));
                    }
                    Evidence::None => {}
                }
            }
        }
        let is_total = |cell: &Cell| {
            ["total", "totals", "grand total", "sum"]
                .iter()
                .any(|word| word.eq_ignore_ascii_case(cell.trim_end_matches(':')))
        };
        let sums_up = !has_names && split(&last.1, *syntax).0.iter().any(is_total);
        survey.totals = sums_up.then_some(last.0);
        Ok(survey)
    }
}

impl Survey {
    /// Notes what the cells of a row hold.
    fn see(&mut self, cells: &[Cell], layout: &Layout) -> Result<()> {
        for (content, cell) in self.columns.iter_mut().zip(cells) {
            let Some(attributes) = attributes(cell).filter(|_| layout.syntax.has_brackets) else {
                content.see(cell);
                continue;
            };
            attributes
                .for_each(|(key, value)| self.attributes.entry(key.into()).or_default().see(value));
        }
        for name in layout.chosen.iter().map(|&at| &cells[at]).filter(|_| layout.has_names) {
            if !(1..=LIMIT).contains(&name.len()) {
                refuse!("a node's name must have 1 to {LIMIT} bytes, not {}", name.len());
            }
            // Different names would become the same.
            if name.contains(char::REPLACEMENT_CHARACTER) {
                refuse!("the name {} is not UTF-8; save the file as UTF-8", quoted(name));
            }
            self.longest_name = self.longest_name.max(name.len());
        }
        if self.attributes.len() > LIMIT {
            refuse!("the edges' data has more than {LIMIT} keys");
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Content {
    #[default]
    Nothing,
    Text,
    /// In some row.
    Numbers,
}

impl Content {
    fn see(&mut self, cell: &str) {
        if *self != Self::Numbers && !number::is_missing(cell) {
            *self = if number::is_number(cell) { Self::Numbers } else { Self::Text };
        }
    }
}
