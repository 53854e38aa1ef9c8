//! Cutting the lines of delimited text into cells.

use std::borrow::Cow;
use std::cell::RefCell;
use std::io::{BufRead, Result};

use csv_core::{ReadFieldResult, Reader};

use crate::io::formats::input::{Lines, MAX_LINE};
use crate::io::formats::python;

/// What can stand between cells, the least ambiguous first. A space stands for any run of white space.
pub const SEPARATORS: [char; 5] = ['\t', ';', '|', ',', ' '];

pub type Cell<'a> = Cow<'a, str>;

/// How lines are cut.
#[derive(Clone, Copy)]
pub struct Syntax {
    pub separator: char,
    /// Whether `(0, 1)` and `{'a': 1, 'b': 2}` are one cell each, as NetworkX writes nodes and data.
    pub has_brackets: bool,
}

/// The text of a line that is a comment.
pub fn comment(line: &str) -> Option<&str> {
    let line = line.trim_start();
    // A spreadsheet's `#N/A` or `#DIV/0!` is a bad cell, and its row must not vanish.
    let error = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"];
    let marked = ["#", "%", "//", "```"].iter().any(|mark| line.starts_with(mark));
    (marked && !error.iter().any(|cell| line.starts_with(cell)))
        .then(|| line.trim_start_matches(['#', '%', '/', '`']))
}

/// The cells of a line, without their quotes and the space around them, and whether a quote is left open.
pub fn split(line: &str, syntax: Syntax) -> (Vec<Cell<'_>>, bool) {
    let Syntax { separator, mut has_brackets } = syntax;
    let ends_cell = |c: char| c == separator || separator == ' ' && c.is_whitespace();
    let padding = |c: char| c.is_whitespace() && (separator == ' ' || c != separator);
    let (mut cells, mut rest) = (Vec::with_capacity(8), line);
    loop {
        rest = rest.trim_start_matches(padding);
        if separator == ' ' && (rest.is_empty() || rest.starts_with('#')) {
            return (cells, false);
        }
        let (mut unquoted, mut skipped) = (None, 0);
        if rest.starts_with('"') {
            let Some((text, len)) = quoted(rest) else { return (cells, true) };
            (unquoted, skipped) = (Some(text), len);
        } else if has_brackets && rest.starts_with(['(', '{']) {
            let end = after_brackets(rest);
            // A line of open brackets must not be searched again for each.
            (has_brackets, skipped) = (end.is_some(), end.unwrap_or(0));
        }
        let end = rest[skipped..].find(ends_cell).map_or(rest.len(), |at| skipped + at);
        let comment = rest[skipped..end].find(" # ").map(|at| skipped + at);
        let cell = &rest[..comment.unwrap_or(end)];
        let unquoted = unquoted.filter(|_| cell[skipped..].trim().is_empty());
        cells.push(unquoted.map_or_else(|| bare(cell).into(), Cell::from));
        if comment.is_some() {
            return (cells, false);
        }
        let mut after = rest[end..].chars();
        if after.next().is_none() {
            return (cells, false);
        }
        rest = after.as_str();
    }
}

/// The keys and values of a cell such as `{'weight': 0.5}`, as NetworkX writes an edge's data.
pub fn attributes(cell: &str) -> Option<impl Iterator<Item = (&str, &str)>> {
    let entries = cell.strip_prefix('{')?.strip_suffix('}')?.split(',');
    Some(entries.filter_map(|entry| entry.split_once(':')).map(|(key, value)| {
        // NumPy's numbers print as `np.float64(0.5)`.
        let inner = value.trim().strip_prefix("np.").and_then(|call| call.split(['(', ')']).nth(1));
        (bare(key), inner.unwrap_or(value.trim()))
    }))
}

/// How much deeper in brackets the text is after this character.
pub fn nesting(c: char) -> isize {
    isize::from("({".contains(c)) - isize::from(")}".contains(c))
}

/// Where the bracket is closed that `text` starts with. Those in Python's strings do not count.
fn after_brackets(text: &str) -> Option<usize> {
    let (mut depth, mut end) = (0, 0);
    python::characters(text).find_map(|(c, is_code)| {
        (depth, end) = (depth + if is_code { nesting(c) } else { 0 }, end + c.len_utf8());
        (depth == 0).then_some(end)
    })
}

/// The text in the quotes that `line` starts with, and their length, if they are closed.
fn quoted(line: &str) -> Option<(String, usize)> {
    thread_local!(static READER: RefCell<Reader> = RefCell::new(Reader::new()));
    READER.with_borrow_mut(|reader| {
        reader.reset();
        let (mut text, mut len, mut read, mut closed) = (Vec::new(), 0, 0, (0, 0));
        // The last quote that the reader drops closes the cell. A comma then ends its field.
        for piece in line.split_inclusive('"').chain([","]) {
            text.resize(len + piece.len(), 0);
            let (result, taken, written) = reader.read_field(piece.as_bytes(), &mut text[len..]);
            (len, read) = (len + written, read + taken);
            let kept_a_lone_quote = written == taken && taken > 1 && piece.ends_with('"');
            if kept_a_lone_quote || matches!(result, ReadFieldResult::Field { .. }) {
                return Some((String::from_utf8_lossy(&text[..closed.0]).trim().into(), closed.1));
            } else if written < taken {
                closed = (len, read);
            }
        }
        None
    })
}

/// A cell or a key without the space around it, and without the quotes of a Python string.
fn bare(cell: &str) -> &str {
    let cell = cell.trim();
    let inside = |quote| cell.strip_prefix(quote)?.strip_suffix(quote);
    inside('\'').or_else(|| inside('"')).map_or(cell, str::trim)
}

/// Reads the next line, joined with those that a quoted cell runs on to.
pub fn next_record(lines: &mut Lines<impl BufRead>, syntax: Syntax) -> Result<bool> {
    let found = lines.advance_to_text()?;
    if lines.line.contains('"') && comment(&lines.line).is_none() && split(&lines.line, syntax).1 {
        close_quote(lines)?;
    }
    Ok(found)
}

fn close_quote(lines: &mut Lines<impl BufRead>) -> Result<()> {
    let (first, mut record) = (lines.number, std::mem::take(&mut lines.line));
    while record.len() <= MAX_LINE && lines.advance()? {
        record.extend([" ", &lines.line]);
        if lines.line.matches('"').count() % 2 == 1 {
            lines.line = record;
            return Ok(());
        }
    }
    refuse!("line {first}: a quote is never closed")
}
