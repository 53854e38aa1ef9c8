//! What a thread has asked of the emulated driver.

use shardtensor::Result;

/// As in `kernels/host/counts.h`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Counts {
    pub launches: u64,
    pub candle_launches: u64,
    pub allocated: u64,
    pub uploads: u64,
    pub uploaded: u64,
    pub downloads: u64,
    pub downloaded: u64,
    pub waits: u64,
    pub events: u64,
    pub transfers: u64,
    pub reductions: u64,
    pub overlapped: u64,
    pub plans: u64,
}

impl Counts {
    /// Since this thread began.
    pub fn now() -> Self {
        let this = libloading::os::unix::Library::this();
        // SAFETY: the emulator defines this function.
        let read = unsafe { this.get::<extern "C" fn() -> Self>("emulator_counts") };
        read.expect("this test needs the emulator")()
    }

    /// What `work` asks for on this thread.
    pub fn of<T>(work: impl FnOnce() -> Result<T>) -> Result<Self> {
        let before = Self::now();
        work()?;
        let after = Self::now();
        Ok(Self {
            launches: after.launches - before.launches,
            candle_launches: after.candle_launches - before.candle_launches,
            allocated: after.allocated - before.allocated,
            uploads: after.uploads - before.uploads,
            uploaded: after.uploaded - before.uploaded,
            downloads: after.downloads - before.downloads,
            downloaded: after.downloaded - before.downloaded,
            waits: after.waits - before.waits,
            events: after.events - before.events,
            transfers: after.transfers - before.transfers,
            reductions: after.reductions - before.reductions,
            overlapped: after.overlapped - before.overlapped,
            plans: after.plans - before.plans,
        })
    }
}
