//! What a protocol needs of the rank that runs it.

use candle_core::Tensor;

use super::message::{Envelope, Message};
use super::settings::Settings;
use super::traffic::Kind;
use crate::error::Result;

/// Ranks are those of the world. Every wait also answers probes, and ends if the job fails.
#[cfg_attr(not(feature = "nccl"), expect(dead_code))]
pub(super) trait Messenger {
    fn rank(&self) -> usize;

    fn settings(&self) -> &Settings;

    fn count(&mut self, kind: Kind, bytes: usize);

    /// Does not wait for the receiver.
    fn send(&mut self, to: usize, message: Message, tensors: Vec<Tensor>) -> Result<()>;

    /// Waits for the first message from a rank that `wanted` picks.
    fn recv(
        &mut self,
        call: &str,
        from: usize,
        wanted: &dyn Fn(&Message) -> bool,
    ) -> Result<Envelope>;

    /// Waits for a backend to connect.
    fn wait_until(&mut self, call: &str, done: &dyn Fn() -> bool) -> Result<()>;

    /// While requests for offered tensors are held, none is served.
    fn hold_requests(&mut self, holds: bool) -> Result<()>;
}
