//! Gives a world its backend.

use std::collections::HashMap;

use super::communicator::Communicator;
use super::watchdog::Watchdog;
use crate::error::{Result, say};
use crate::local::cuda::identity;

impl Communicator {
    /// Connects the GPUs if they can be, and otherwise says why not. Collective.
    ///
    /// `watchdog` is set even if this fails, as it must outlive every rank's program.
    #[cfg_attr(not(feature = "nccl"), expect(unused_variables))]
    pub(super) fn connect_gpus(&self, host: &str, watchdog: &mut Option<Watchdog>) -> Result<()> {
        self.wait_for_setup()?;
        let (gpu, wish) =
            ((host.to_owned(), identity(self.device())?), self.endpoint.settings.nccl);
        let (gpus, wishes): (Vec<_>, Vec<_>) =
            self.all_gather_object(Self::START, &(gpu, wish))?.into_iter().unzip();
        if wishes.contains(&Some(false)) || (self.size() == 1 && wish.is_none()) {
            return Ok(());
        }
        let mut users = HashMap::new();
        let shared =
            gpus.iter().enumerate().find_map(|(rank, gpu)| Some((users.insert(gpu, rank)?, rank)));
        let obstacle = match shared {
            Some((a, b)) => format!("ranks {a} and {b} share a GPU, which NCCL refuses"),
            #[cfg(feature = "nccl")]
            None => return self.connect_nccl(watchdog),
            #[cfg(not(feature = "nccl"))]
            None => "this build lacks the feature `nccl`".to_owned(),
        };
        static TOLD: std::sync::Once = std::sync::Once::new();
        if self.rank() == 0 {
            TOLD.call_once(|| say!("note: {obstacle}, so tensors go through host memory"));
        }
        Ok(())
    }

    #[cfg(feature = "nccl")]
    fn connect_nccl(&self, watchdog: &mut Option<Watchdog>) -> Result<()> {
        use super::backend::Call;
        use super::nccl::{Nccl, check_version_for_threads};

        if self.size() > 1 && self.endpoint.transport.name() == "threads" {
            check_version_for_threads()?;
        }
        let nccl = Box::new(Nccl::new(self.device())?);
        let backend = self.endpoint.backend.get_or_init(|| nccl);
        *watchdog = Some(Watchdog::start(self.endpoint.clone())?);
        crate::local::cuda::guard_downloads(self.device(), &self.endpoint)?;
        // An empty transfer connects the ranks, so that a fault shows at the start.
        self.endpoint.call(Self::START, |context| {
            let header = context.header(&self.group, format_args!("{}", Self::START));
            let call = Call { messenger: context, header: &header, group: &self.group };
            backend.exchange(call, &[], &[]).map(drop)
        })?;
        self.wait_for_setup()
    }

    /// Waits for the ranks whose GPUs are slower to start.
    fn wait_for_setup(&self) -> Result<()> {
        self.endpoint.call(Self::START, |context| {
            context.settings = context.settings.for_setup();
            self.agree_on(context, Self::START, None).map(drop)
        })
    }
}
