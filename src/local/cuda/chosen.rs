//! The choices that hold for each device.

use candle_core::cuda::DeviceId;
use parking_lot::RwLock;

use super::cufft::PLANS;
use super::kept::TABLES;
use super::{Choices, Gpu};

/// Those that are not the default.
static CHOSEN: RwLock<Vec<(DeviceId, Choices)>> = RwLock::new(Vec::new());

impl Gpu<'_> {
    pub fn choices(&self) -> Choices {
        let chosen = CHOSEN.read();
        chosen.iter().find(|of| of.0 == self.cuda.id()).map_or(Choices::DEFAULT, |of| of.1)
    }

    pub fn choose(&self, choices: Choices) {
        let mut chosen = CHOSEN.write();
        chosen.retain(|of| of.0 != self.cuda.id());
        chosen.extend((choices != Choices::DEFAULT).then_some((self.cuda.id(), choices)));
    }

    /// Readies a device that has just been opened. What earlier jobs have kept would keep their devices alive.
    pub fn begin(&self, choices: Choices) {
        *TABLES.lock(self) = Default::default();
        *PLANS.lock(self) = Default::default();
        self.choose(choices);
    }

    /// candle's own switch counts too.
    pub(super) fn allows_tf32(&self) -> bool {
        self.choices().tf32 || candle_core::cuda::gemm_reduced_precision_f32()
    }
}
