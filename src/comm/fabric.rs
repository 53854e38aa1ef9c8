//! What carries tensors from GPU to GPU, while the transport carries the letters.
//!
//! Without a fabric, a GPU's tensors travel with the letters, through host memory.

use candle_core::{DType, Shape, Tensor};

use super::communicator::Communicator;
use super::endpoint::Line;
use super::header::Header;
use super::transport::{Group, Plan};
use crate::error::Result;

/// One rank's end of a fabric. Every rank of a group starts the same transfers in the same order.
/// Dropping it aborts those that are under way.
pub(super) trait Fabric: Send {
    /// Starts to send and receive tensors, none of them empty. Ranks are those of the group.
    fn exchange(
        &mut self,
        call: Call,
        sends: &[(usize, Tensor)],
        receives: &[(usize, Shape, DType)],
    ) -> Result<Flight>;

    /// Starts a collective by the fabric's own means, as [`Transport::offload`] would run it.
    ///
    /// [`Transport::offload`]: super::Transport::offload
    fn offload(&mut self, call: Call, dtype: DType, plan: Plan) -> Result<Option<Flight>>;

    /// Waits until the transfer with this ticket is over.
    fn land(&mut self, line: &mut Line, call: &str, ticket: u64) -> Result<()>;
}

/// The collective to which a transfer belongs.
#[cfg_attr(not(feature = "nccl"), expect(dead_code))]
pub(super) struct Call<'a, 'line> {
    pub line: &'a mut Line<'line>,
    pub header: &'a Header,
    pub group: &'a Group,
}

/// A transfer under way. Nothing may read its tensors before it has landed.
pub(super) struct Flight {
    pub ticket: u64,
    pub tensors: Vec<Tensor>,
}

impl Communicator {
    /// Whether the fabric carries this group's tensors. In a world of one rank it has been asked
    /// for, to test it, and so it carries what the rank sends to itself.
    pub(super) fn has_fabric(&self) -> bool {
        self.endpoint.fabric.get().is_some()
            && (self.size() > 1 || self.endpoint.transport.size() == 1)
    }

    /// Starts a transfer on the fabric.
    pub(super) fn fly<T>(
        &self,
        line: &mut Line,
        header: &Header,
        start: impl FnOnce(&mut dyn Fabric, Call) -> Result<T>,
    ) -> Result<T> {
        line.with_fabric(|fabric, line| start(fabric, Call { line, header, group: &self.group }))
    }

    /// Gives the world a fabric if its GPUs can have one, and otherwise says why not. Collective.
    #[cfg(feature = "cuda")]
    pub(super) fn connect_gpus(&self, host: &str) -> Result<()> {
        use super::machine::START;

        let gpu = (host.to_owned(), crate::local::cuda::identity(self.device())?);
        let wish = self.endpoint.settings.nccl;
        let (gpus, wishes): (Vec<_>, Vec<_>) = self.share(START, &(gpu, wish))?.into_iter().unzip();
        if wishes.contains(&Some(false)) || (self.size() == 1 && wish.is_none()) {
            return Ok(());
        }
        let mut users = std::collections::HashMap::new();
        let shared =
            gpus.iter().enumerate().find_map(|(rank, gpu)| Some((users.insert(gpu, rank)?, rank)));
        let obstacle = match shared {
            Some((a, b)) => format!("ranks {a} and {b} share a GPU, which NCCL refuses"),
            #[cfg(feature = "nccl")]
            None => {
                self.endpoint.attach("nccl", Box::new(super::nccl::Nccl::new(self.device())?));
                // An empty transfer connects the ranks, so that a fault shows at the start.
                return self.endpoint.call(START, |line| {
                    let header = Header::next(line, &self.group, format_args!("{START}"));
                    self.fly(line, &header, |fabric, call| fabric.exchange(call, &[], &[]))
                        .map(drop)
                });
            }
            #[cfg(not(feature = "nccl"))]
            None => "this build lacks the feature `nccl`".to_owned(),
        };
        static TOLD: std::sync::Once = std::sync::Once::new();
        if self.rank() == 0 {
            TOLD.call_once(|| {
                crate::error::say!("note: {obstacle}, so tensors go through host memory")
            });
        }
        Ok(())
    }
}
