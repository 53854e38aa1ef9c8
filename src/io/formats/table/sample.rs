//! The first lines of delimited text: their separator, and which of them is the header.

use super::Kind;
use super::number::is_number;
use super::split::{Cell, SEPARATORS, Syntax, comment, nesting, split};

/// A line of the sample, cut by one separator.
pub struct Row<'a> {
    pub number: usize,
    pub cells: Vec<Cell<'a>>,
    pub is_comment: bool,
}

/// The syntax that fits best, the rows that it gives, and whether most are edges between names.
pub fn best_split<'a>(
    sample: &'a [(usize, String)],
    kind: Kind,
    wanted: &[Vec<&str>],
) -> (Syntax, Vec<Row<'a>>, bool) {
    let has_brackets = kind == Kind::Edges;
    let mut candidates = Vec::from(SEPARATORS.map(|separator| {
        let syntax = Syntax { separator, has_brackets };
        let rows = sample.iter().map(|(number, line)| Row::new(*number, line, syntax));
        (syntax, Vec::from_iter(rows.filter(|row| row.filled() > 0)))
    }));
    candidates.retain(|(syntax, rows)| {
        !has_brackets || syntax.separator == ' ' || !most(rows, Row::cuts_brackets)
    });
    // A wrong separator glues numbers together. Of equals, `max_by_key` takes the last.
    let total =
        |rows: &[Row]| rows.iter().map(Row::score).fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
    let best = (0..candidates.len()).rev().max_by_key(|&at| total(&candidates[at].1));
    let best = best.expect("a space is always a candidate");
    let has_names = kind == Kind::Edges && most(&candidates[best].1, |row| row.numbers() < 2);
    let named = candidates.iter().position(|(_, rows)| has_names && is_table(rows, wanted));
    let (syntax, rows) = candidates.swap_remove(named.unwrap_or(best));
    (syntax, rows, named.is_some())
}

/// Whether most rows that are no comments are so.
pub fn most<'a>(rows: &[Row<'a>], are_so: impl Fn(&Row<'a>) -> bool) -> bool {
    let rows = rows.iter().filter(|row| !row.is_comment);
    2 * rows.clone().filter(|row| are_so(row)).count() > rows.count()
}

/// Whether all rows have as many cells, and several, but for titles above a header.
fn is_table(rows: &[Row], wanted: &[Vec<&str>]) -> bool {
    let rows = Vec::from_iter(rows.iter().filter(|row| !row.is_comment));
    let rows = &rows[rows.iter().position(|row| row.names(wanted)).unwrap_or(0)..];
    let width = rows.first().map_or(0, |row| row.cells.len());
    width > 1 && rows.iter().all(|row| row.cells.len() == width)
}

/// The line `0,1,2` by which pandas numbers columns. An index may precede them, and names follow.
pub struct Numbering<'a> {
    pub row: Row<'a>,
    pub columns: std::ops::Range<usize>,
}

impl<'a> Numbering<'a> {
    /// Removes it from the rows.
    pub fn take(
        rows: &mut Vec<Row<'a>>,
        separator: char,
        kind: Kind,
        notes: &mut Vec<String>,
    ) -> Option<Self> {
        let (first, rest) = rows.split_first().filter(|(first, _)| !first.is_comment)?;
        let start = usize::from(first.has_index() || first.cells[0] == "index");
        let counted = (0..).zip(&first.cells[start..]);
        let columns =
            start..start + counted.take_while(|(at, cell)| **cell == at.to_string()).count();
        if columns.len() < 2 || first.numbers() > columns.len() {
            return None;
        }
        // It writes every float with a point. Among whole numbers the line may as well be a row.
        let is_whole = |cell: &Cell| cell.parse::<i64>().is_ok();
        let has_whole = |row: &Row| row.cells.iter().take(columns.end).any(is_whole);
        let is_header = match kind {
            _ if start > 0 => true,
            _ if separator == ' ' || rest.is_empty() => false,
            Kind::Edges => most(rest, |row| !row.cells.iter().take(2).any(|cell| is_number(cell))),
            _ => !rest.iter().any(has_whole),
        };
        let (line, cells) = (first.number, first.cells.join(","));
        if is_header {
            notes.push(format!(
                "line {line}, {cells}, is taken for the columns' numbers, as pandas writes them"
            ));
        } else if kind != Kind::Edges || separator == ',' {
            notes.push(format!(
                "line {line}, {cells}, is taken for a row; if it numbers the columns, remove it"
            ));
        }
        is_header.then(|| Self { row: rows.remove(0), columns })
    }
}

/// The header, the rows above the data, and the data, which starts with `least` numbers in a row.
pub fn divide<'a>(
    rows: &'a [Row<'a>],
    wanted: &[Vec<&str>],
    least: usize,
) -> (Option<&'a Row<'a>>, &'a [Row<'a>], &'a [Row<'a>]) {
    let is_data = |row: &Row| !row.is_comment && row.numbers() >= least;
    // Numbers above the header are details of the export, unless they look like its rows.
    let named = rows.iter().position(|row| !row.is_comment && row.names(wanted)).filter(|&at| {
        !rows[..at].iter().any(|row| {
            let is_alike = least < 2 || row.numbers() * 2 > row.filled();
            is_data(row) && row.filled() == rows[at].filled() && is_alike
        })
    });
    let first = (named.map_or(0, |at| at + 1)..rows.len()).find(|&at| is_data(&rows[at]));
    let (above, data) = rows.split_at(first.unwrap_or(rows.len()));

    let fits = |row: &Row| {
        data.first()
            .is_none_or(|first| (first.filled()..=first.cells.len()).contains(&row.filled()))
    };
    let in_comment = || above.iter().rfind(|row| fits(row) && row.names(wanted));
    let other_names = || {
        above
            .last()
            .filter(|row| !row.is_comment && fits(row) && !data.is_empty() && row.numbers() == 0)
    };
    (named.map(|at| &rows[at]).or_else(in_comment).or_else(other_names), above, data)
}

impl<'a> Row<'a> {
    fn new(number: usize, line: &'a str, syntax: Syntax) -> Self {
        let text = comment(line);
        let (mut cells, _) = split(text.unwrap_or(line), syntax);
        // In `x (m) y (m)`, the units are not columns.
        let is_unit = |cell: &Cell| cell.starts_with(['(', '[']) && !cell.contains(',');
        if syntax.separator == ' '
            && !cells.iter().any(|cell| is_number(cell))
            && !cells.iter().all(is_unit)
        {
            cells.retain(|cell| !is_unit(cell));
        }
        Self { number, cells, is_comment: text.is_some() }
    }

    pub fn filled(&self) -> usize {
        filled(&self.cells)
    }

    pub fn numbers(&self) -> usize {
        self.cells.iter().filter(|cell| is_number(cell)).count()
    }

    /// Whether the first column is an index without a name, as pandas writes it or reads it back.
    pub fn has_index(&self) -> bool {
        ["", "Unnamed: 0"].contains(&&*self.cells[0])
    }

    /// Whether it has all of some list of names.
    pub fn names(&self, wanted: &[Vec<&str>]) -> bool {
        wanted.iter().any(|names| names.iter().all(|name| self.find(name).next().is_some()))
    }

    fn cuts_brackets(&self) -> bool {
        self.cells.iter().any(|cell| cell.chars().map(nesting).sum::<isize>() != 0)
    }

    /// Numbers count for a separator, and other cells with digits against it. Names break ties.
    fn score(&self) -> (isize, usize) {
        if self.is_comment || self.cells.len() < 2 {
            return (0, 0);
        }
        let glued = |cell: &&Cell| !is_number(cell) && cell.contains(|c: char| c.is_ascii_digit());
        let numbers = self.numbers() as isize;
        (
            (2 * numbers - self.cells.iter().filter(glued).count() as isize).max(0),
            self.filled() * usize::from(numbers == 0),
        )
    }

    /// The columns of this name, in any letter case, with or without a unit in brackets.
    pub fn find(&self, name: &str) -> impl Iterator<Item = usize> {
        let name = name.trim().to_lowercase();
        let same = move |cell: &str| {
            let cell = cell.to_lowercase();
            cell == name || cell.split_once(['(', '[']).is_some_and(|(bare, _)| bare.trim() == name)
        };
        (0..self.cells.len()).filter(move |&at| !self.cells[at].is_empty() && same(&self.cells[at]))
    }
}

/// How many cells there are before the empty ones at the end.
pub fn filled(cells: &[Cell]) -> usize {
    cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
}
