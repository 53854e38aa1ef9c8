//! Errors and notes about a file.

use std::io::{Error, ErrorKind};

pub fn fault(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidData, reason.to_string())
}

/// The note for things that are not read, if there are any.
pub fn left_out(what: &str, names: &[String]) -> Option<String> {
    let listed = Vec::from_iter(names.iter().take(10).map(|name| quoted(name))).join(", ");
    let rest = if names.len() > 10 { ", …" } else { "" };
    (!names.is_empty()).then(|| format!("{what} are left out: {listed}{rest}"))
}

/// The start of a text from the file, safe to print in a message.
pub fn quoted(text: &str) -> String {
    let start: String = text.chars().take(40).collect();
    let rest = if start.len() < text.len() { "…" } else { "" };
    format!("{start:?}{rest}")
}

/// The note for points whose z may be among their fields, under another name.
pub fn without_z(axes: usize, fields: usize) -> Option<String> {
    (axes == 2 && fields > 0).then(|| "no field is named z, so the points are 2-D".into())
}
