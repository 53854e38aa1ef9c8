//! Groups that share a machine take turns to allocate their windows under Open MPI.
//!
//! Before version 5 it names a window's backing file by a number that disjoint groups have in
//! common. Two that allocate at the same moment may be given the same memory.

use std::ffi::c_int;
use std::fs::{File, TryLockError};
use std::time::Duration;

use super::abi::{Api, Handle};
use crate::error::Result;
use crate::fingerprint::fingerprint;

/// `MPI_COMM_TYPE_SHARED` in Open MPI.
pub(super) const SAME_MACHINE: c_int = 0;

/// Waits until the group has locked a file on each of its machines. Dropping the result unlocks.
///
/// # Safety
/// This thread alone is in MPI, and every rank of `comm` makes this call.
pub(super) unsafe fn take_turn(api: &Api, comm: Handle) -> Result<Option<File>> {
    let (handles, mut machine, mut place) = (&api.handles, Handle::default(), 0);
    // SAFETY: the caller's, and the outputs are locals.
    let path = unsafe {
        api.MPI_Comm_split_type(comm, SAME_MACHINE, 0, handles.info_null, &mut machine)?;
        api.MPI_Comm_rank(machine, &mut place)?;
        api.MPI_Comm_free(&mut machine)?;
        format!("/dev/shm/shardtensor-{}.lock", libc::getuid())
    };
    let mut attempt = 0u64;
    loop {
        // A machine without that folder or without file locks goes ahead unguarded.
        let file = (place == 0)
            .then(|| File::options().create(true).append(true).open(&path).ok())
            .flatten();
        let busy = matches!(file.as_ref().map(File::try_lock), Some(Err(TryLockError::WouldBlock)));
        let (mine, mut any) = (c_int::from(busy), c_int::default());
        // SAFETY: the caller's, and both ints are locals.
        unsafe {
            let (mine, any) = ((&raw const mine).cast(), (&raw mut any).cast());
            api.MPI_Allreduce(mine, any, 1, handles.i32, handles.max, comm)?;
        }
        if any == 0 {
            return Ok(file);
        }
        // Groups that each got some of the machines let go, and come back at different times.
        drop(file);
        attempt += 1;
        std::thread::sleep(Duration::from_micros(
            fingerprint((std::process::id(), attempt)) % 2000,
        ));
    }
}
