//! What carries tensors from GPU to GPU, while the transport carries the messages.
//!
//! A backend works in stream order: a transfer is enqueued, and the host goes on. Without one, a
//! GPU's tensors travel with the messages, through host memory.

use std::time::Duration;

use candle_core::{DType, Shape, Tensor};

use super::header::Header;
use super::message::{Channel, Offer, Request};
use super::messenger::Messenger;
use super::transport::{Group, Plan};
use crate::error::{Error, Result};

/// One rank's end of a backend. Every rank of a group starts the same collectives in the same order.
pub(super) trait Backend: Send + Sync {
    /// Starts to send and receive tensors, none of them empty. Ranks are those of the group.
    fn exchange(
        &self,
        call: Call,
        sends: &[(usize, Tensor)],
        receives: &[(usize, Shape, DType)],
    ) -> Result<Work>;

    /// Starts a collective by the backend's own means, as [`Transport::offload`] would run it.
    ///
    /// [`Transport::offload`]: super::transport::Transport::offload
    fn offload(&self, call: Call, dtype: DType, plan: Plan) -> Result<Option<Work>>;

    /// Tells a rank of the world of a tensor, and keeps that until the rank asks for it.
    fn offer(
        &self,
        messenger: &mut dyn Messenger,
        to: usize,
        channel: Channel,
        tensor: Tensor,
    ) -> Result<()>;

    /// Asks for an offered tensor. It waits for the sender's host, but for neither GPU.
    fn fetch(
        &self,
        messenger: &mut dyn Messenger,
        call: &str,
        from: usize,
        offer: Offer,
    ) -> Result<Tensor>;

    /// Starts to send a tensor that was asked for.
    fn serve(&self, messenger: &mut dyn Messenger, to: usize, request: Request) -> Result<()>;

    /// Whether a request may come.
    fn has_offers(&self) -> bool;

    /// Forgets the transfers that are over, and fails if one has. Gives the call of the oldest
    /// that is left, with the time since any ended.
    fn inspect(&self) -> Result<Option<(String, Duration)>>;

    /// Whether these transfers have all arrived. Those that were aborted never do.
    fn has_finished(&self, which: Transfers) -> Result<bool>;

    /// Ends all transfers. That leaves garbage in their results, on other ranks too.
    fn abort(&self);
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transfers {
    All,
    /// Those for which the rank's own stream waits.
    #[cfg_attr(not(feature = "nccl"), expect(dead_code))]
    Awaited,
}

/// The collective to which a transfer belongs.
#[cfg_attr(not(feature = "nccl"), expect(dead_code))]
pub(super) struct Call<'a> {
    pub messenger: &'a mut dyn Messenger,
    pub header: &'a Header,
    pub group: &'a Group,
}

/// The results of a transfer that may still be under way.
#[must_use = "the tensors arrive through `wait`"]
pub(crate) struct Work(Box<dyn FnOnce() -> Result<Vec<Tensor>> + Send + Sync>);

impl Work {
    pub(super) fn new(wait: impl FnOnce() -> Result<Vec<Tensor>> + Send + Sync + 'static) -> Self {
        Self(Box::new(wait))
    }

    pub(super) fn done(tensor: Tensor) -> Self {
        Self::new(|| Ok(vec![tensor]))
    }

    /// Makes the rank's stream wait for the transfer. The host does not.
    pub fn wait(self) -> Result<Vec<Tensor>> {
        self.0()
    }
}

pub(super) fn timed_out(call: &str, limit: Duration) -> Error {
    let seconds = limit.as_secs_f64();
    let reason =
        format!("timed out after {seconds} s in {call} (SHARDTENSOR_TIMEOUT sets the limit)");
    Error::Transport { library: "NCCL", reason }
}
