//! The settings that come from the environment.

use std::str::FromStr;

use crate::error::{Result, ensure};
use crate::local::check::kernels;
use crate::local::kernel::{HOST_KERNELS, host_kernels};

/// More threads than this are a slip, and would exhaust the process before any error.
pub(super) const MOST_THREADS: usize = 4096;

pub(super) fn check_host_kernels() -> Result<()> {
    for name in host_kernels() {
        ensure!(
            name == "all" || kernels().contains(name.as_str()),
            "launch",
            "{HOST_KERNELS} names {name:?}, which is not `all` or one of: {}",
            Vec::from_iter(kernels()).join(", ")
        );
    }
    Ok(())
}

pub(super) fn count(what: &str, chosen: Option<usize>, name: &str) -> Result<Option<usize>> {
    let count = chosen.or(variable(name, "a whole number", |text| usize::from_str(text).ok())?);
    let fits = count.is_none_or(|count| (1..=MOST_THREADS).contains(&count));
    ensure!(
        fits,
        "launch",
        "the number of {what} must be from 1 to {MOST_THREADS}, not {}",
        count.unwrap_or(0)
    );
    Ok(count)
}

pub(super) fn switch(name: &str) -> Result<Option<bool>> {
    variable(name, "0 or 1", |text| match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" => Some(true),
        "0" | "false" | "off" => Some(false),
        _ => None,
    })
}

pub(super) fn variable<T>(
    name: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let Some(text) = std::env::var_os(name).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let value = parse(text.to_string_lossy().trim());
    ensure!(value.is_some(), "launch", "{name} is {text:?}, but must be {expected}");
    Ok(value)
}
