//! Numbers as people write them.

use std::borrow::Cow;

use crate::io::DecimalMark;

/// What the cell has shown about the file's decimal mark.
pub enum Evidence {
    For(DecimalMark),
    /// As in `1,234`, which is a number with either mark, but not the same one.
    Ambiguous,
    None,
}

pub fn evidence(cell: &str) -> Evidence {
    if !cell.contains(['.', ',']) {
        return Evidence::None;
    }
    match (parse(cell, DecimalMark::Point), parse(cell, DecimalMark::Comma)) {
        (Some(_), None) => Evidence::For(DecimalMark::Point),
        (None, Some(_)) => Evidence::For(DecimalMark::Comma),
        (Some(_), Some(_)) if cell.contains(',') => Evidence::Ambiguous,
        _ => Evidence::None,
    }
}

pub fn is_number(cell: &str) -> bool {
    [DecimalMark::Point, DecimalMark::Comma].iter().any(|&mark| parse(cell, mark).is_some())
}

/// Whether the cell is a usual way to say that a value is missing.
pub fn is_missing(cell: &str) -> bool {
    ["", "na", "n/a", "#n/a", "null", "none"].iter().any(|word| word.eq_ignore_ascii_case(cell))
}

pub fn parse(cell: &str, mark: DecimalMark) -> Option<f64> {
    let plain = match mark {
        DecimalMark::Point => cell.parse().ok(),
        DecimalMark::Comma if cell.contains('.') => None,
        DecimalMark::Comma => cell.replace(',', ".").parse().ok(),
    };
    plain.or_else(|| respell(cell, mark)?.parse().ok())
}

/// The cell with a decimal point, an ASCII sign and exponent, and no marks between groups of digits.
pub fn respell(cell: &str, mark: DecimalMark) -> Option<Cow<'_, str>> {
    if cell.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(cell.into());
    }
    let (decimal, group) = match mark {
        DecimalMark::Point => ('.', ','),
        DecimalMark::Comma => (',', '.'),
    };
    let cell = cell.replace('\u{2212}', "-").replace(['D', 'd'], "e");
    let (whole, rest) = cell.split_at(cell.find([decimal, 'e', 'E']).unwrap_or(cell.len()));
    let digits = whole.trim_start_matches(['-', '+']);
    let groups: Vec<_> = digits.split([group, '\'', '\u{a0}', '\u{202f}']).collect();
    let grouped = (1..=3).contains(&groups[0].len())
        && !digits.starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3);
    if rest.contains(group) || groups.len() > 1 && !grouped {
        return None;
    }
    let sign = &whole[..whole.len() - digits.len()];
    Some(format!("{sign}{}{}", groups.concat(), rest.replace(decimal, ".")).into())
}
