//! Describes memory of any length to MPI, whose counts are `int`s.

use std::ffi::c_int;

use candle_core::Tensor;

use super::abi::{Api, Handle};
use crate::error::Result;
use crate::local::host::with_bytes;

/// The most bytes that one count stands for.
pub(super) const CHUNK: usize = 1 << 30;

/// Bytes at an absolute address, as a datatype to use with `MPI_BOTTOM`.
/// MPI keeps a datatype alive while a request uses it, so this may be dropped once one has begun.
pub(super) struct Region<'a> {
    api: &'a Api,
    pub datatype: Handle,
    /// 1, or 0 if there are no bytes.
    pub count: c_int,
}

impl<'a> Region<'a> {
    /// # Safety
    /// No other thread is in MPI, now or when the region is dropped.
    pub unsafe fn new(api: &'a Api, bytes: *const [u8]) -> Result<Self> {
        let mut datatype = api.handles.byte;
        if bytes.is_empty() {
            return Ok(Self { api, datatype, count: 0 });
        }
        let address = bytes.expose_provenance();
        let (starts, lens): (Vec<isize>, Vec<c_int>) = (0..bytes.len())
            .step_by(CHUNK)
            .map(|start| ((address + start) as isize, CHUNK.min(bytes.len() - start) as c_int))
            .unzip();
        // SAFETY: both arrays have the length given.
        unsafe {
            api.MPI_Type_create_hindexed(
                lens.len() as c_int,
                lens.as_ptr(),
                starts.as_ptr(),
                api.handles.byte,
                &mut datatype,
            )?;
            api.MPI_Type_commit(&mut datatype)?;
        }
        Ok(Self { api, datatype, count: 1 })
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        if self.count > 0 {
            // SAFETY: `new` made the datatype. Failing to free it loses only memory.
            let _ = unsafe { self.api.MPI_Type_free(&mut self.datatype) };
        }
    }
}

/// Where a contiguous CPU tensor's bytes lie, for as long as it lives.
pub(super) fn bytes_of(tensor: &Tensor) -> Result<*const [u8]> {
    with_bytes(tensor, std::ptr::from_ref)
}
