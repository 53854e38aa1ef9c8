//! Delimited text, as people save it: points in f64, or a list of edges.

mod kind;
mod layout;
mod number;
mod rows;
mod sample;
mod split;
mod survey;

use std::io::Result;
use std::sync::Arc;

use candle_core::DType;

use super::array::Array;
use super::input::Source;
use super::scalar::Scalar;
use super::{Contents, EdgeRows, left_out};
use crate::io::{DecimalMark, ReadOptions};
pub use kind::Kind;
use layout::{CHOOSE, Layout};
use rows::Table;
use split::attributes;
use survey::Content;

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
        (None, Some((line, cell)))
            if table.layout.syntax.separator == ';' && kind != Kind::Edges =>
        {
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
    let (mut fields, mut texts) = (Vec::new(), Vec::new());
    for (at, name) in names.iter().enumerate().filter(|(at, _)| !chosen.contains(at)) {
        let is_named = table.layout.has_header && at < *table.layout.width.start();
        match survey.columns[at] {
            Content::Numbers => {
                fields.push((name.clone(), columns(&table, vec![rows], Scalar::F64, vec![at])))
            }
            Content::Nothing if !is_named || rows == 0 => {}
            _ => texts.push(name.clone()),
        }
    }
    let Layout { has_names, has_header, .. } = table.layout;
    if let Some(text) =
        texts.first().filter(|_| has_names && !has_header && options.columns.is_empty())
    {
        refuse!(
            "the ends are names, and {text} has text too; put names with spaces in quotes, or choose the ends {CHOOSE}"
        );
    }
    for (key, content) in survey.attributes {
        match content {
            Content::Numbers => fields.push((key.clone(), attribute(&table, rows, key))),
            _ => texts.push(key),
        }
    }
    notes.extend(left_out("columns without numbers", &texts));
    let main = |scalar| columns(&table, vec![rows, chosen.len()], scalar, chosen.clone());
    let (points, edges) = match kind {
        Kind::Edges if has_names => {
            notes.push("the ends are names, and the nodes are numbered in their order".into());
            (
                None,
                Some(EdgeRows {
                    ends: ends_by_name(&table, rows, survey.longest_name),
                    nodes: None,
                }),
            )
        }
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

/// One entry of each edge's data, or NaN where it has none.
fn attribute(table: &Arc<Table>, rows: usize, key: String) -> Array {
    let table = table.clone();
    Array::new([rows], DType::F64, move |rows, values| {
        table.read(rows, |cells| {
            let mut entries = cells.iter().filter_map(|cell| attributes(cell)).flatten();
            let found = entries.find(|entry| entry.0 == key && !number::is_missing(entry.1));
            values.push(Scalar::F64.parse(found.map_or("nan", |entry| entry.1))?)
        })
    })
}

/// `[edges, 2, longest]` bytes, with zeros after each name.
fn ends_by_name(table: &Arc<Table>, rows: usize, longest: usize) -> Array {
    let table = table.clone();
    Array::new([rows, 2, longest], DType::U8, move |rows, values| {
        table.read(rows, |cells| {
            for name in table.layout.chosen.iter().map(|&at| &cells[at]) {
                values.bytes.extend(name.bytes().chain(std::iter::repeat(0)).take(longest));
            }
            Ok(())
        })
    })
}
