//! Errors and notes about a file.

use std::io::{Error, ErrorKind, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub fn fault(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidData, reason.to_string())
}

/// The first few of some names from the file, if there are any.
pub fn listed(names: &[String]) -> Option<String> {
    let first = Vec::from_iter(names.iter().take(10).map(|name| quoted(name))).join(", ");
    (!names.is_empty()).then(|| if names.len() > 10 { first + ", …" } else { first })
}

/// The note for things that are not read, if there are any.
pub fn left_out(what: &str, names: &[String]) -> Option<String> {
    listed(names).map(|names| format!("{what} are left out: {names}"))
}

/// The note for arrays that xarray would unpack, outside NetCDF.
#[cfg(any(feature = "hdf5", feature = "zarr"))]
pub fn packing_note(names: &[String]) -> Option<String> {
    listed(names).map(|names| format!("scale_factor and add_offset are not applied to {names}"))
}

/// Runs a decoder that trusts its input, and so can panic on damaged data.
pub fn guarded<T>(reason: &str, decode: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err(fault(reason)))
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
