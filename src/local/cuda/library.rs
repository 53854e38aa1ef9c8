//! Libraries of CUDA that are loaded at their first use, so that other programs need not have them.

use candle_core::cuda::cudarc::driver::sys::CUDA_VERSION;
use libloading::Library;

/// That of CUDA 13 or 12: first the one that this program was built with, which the driver supports.
///
/// # Safety
/// The names are those of a library of NVIDIA's.
pub(super) unsafe fn open([of_13, of_12]: [&str; 2]) -> Result<Library, String> {
    let [own, other] = if CUDA_VERSION < 13_000 { [of_12, of_13] } else { [of_13, of_12] };
    // SAFETY: the caller's.
    let open = |name| unsafe { Library::new(name) }.map_err(reason);
    open(own).or_else(|first| open(other).map_err(|second| format!("{first}; {second}")))
}

/// libloading keeps the loader's own words in the error's source.
pub(super) fn reason(error: libloading::Error) -> String {
    std::error::Error::source(&error).unwrap_or(&error).to_string()
}
