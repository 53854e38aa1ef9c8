//! What a launch decides for all its ranks.

use std::time::Duration;

use crate::local::cuda::Choices;
use crate::local::device::DeviceKind;

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub timeout: Duration,
    pub device: DeviceKind,
    /// The GPU of this process, unless its ranks take turns.
    pub gpu: Option<usize>,
    pub choices: Choices,
    /// Whether NCCL is forbidden, or wanted even by a lone rank.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub nccl: Option<bool>,
    /// Whether collectives compare their headers.
    pub checks: bool,
    /// Whether an op may not gather its inputs for want of a sharded handler.
    pub strict: bool,
    pub may: Permissions,
}

/// What a job may do to its process.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Permissions {
    pub exit: bool,
    pub catch_signals: bool,
    pub monitor: bool,
}

impl Default for Permissions {
    fn default() -> Self {
        Self { exit: true, catch_signals: true, monitor: true }
    }
}

impl Settings {
    /// With the time that opening a GPU or connecting two may take, however short the timeout.
    pub(super) fn for_setup(self) -> Self {
        Self { timeout: self.timeout.max(Duration::from_secs(120)), ..self }
    }
}
