//! Libraries of CUDA that are loaded at their first use, so that other programs need not have them.

use libloading::Library;

/// The first of two versions that loads.
///
/// # Safety
/// The names are those of a library of NVIDIA's.
pub(super) unsafe fn open([newer, older]: [&str; 2]) -> Result<Library, String> {
    // SAFETY: the caller's.
    let open = |name| unsafe { Library::new(name) }.map_err(reason);
    open(newer).or_else(|first| open(older).map_err(|second| format!("{first}; {second}")))
}

/// libloading keeps the loader's own words in the error's source.
pub(super) fn reason(error: libloading::Error) -> String {
    std::error::Error::source(&error).unwrap_or(&error).to_string()
}
