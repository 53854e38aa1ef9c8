//! A stretch of a rank's activity, as the user's source, a subscriber and the recorder see it.

use tracing::span::EnteredSpan;

use super::activity::Activity;
use super::recorder::{self};
use super::site::Visit;

/// Lasts until it is dropped.
pub(crate) struct Span {
    recorded: bool,
    bytes: u64,
    subscribed: EnteredSpan,
    _visit: Visit,
}

impl Span {
    /// An op, or without a handler a call that bypasses the registry.
    #[track_caller]
    pub fn op(op: &'static str, handler: Option<&'static str>) -> Self {
        let span = tracing::debug_span!(target: "shardtensor", "op", op, handler);
        Self::begin(span, Activity { name: op, handler, communicates: false })
    }

    #[track_caller]
    pub fn comm(call: &'static str) -> Self {
        let bytes = tracing::field::Empty;
        let span = tracing::debug_span!(target: "shardtensor", "comm", call, bytes);
        Self::begin(span, Activity { name: call, handler: None, communicates: true })
    }

    #[track_caller]
    fn begin(span: tracing::Span, activity: Activity) -> Self {
        let _visit = Visit::begin();
        Self { recorded: recorder::begin(activity), bytes: 0, subscribed: span.entered(), _visit }
    }

    /// Notes the payload that this span sent.
    pub fn sent(&mut self, bytes: u64) {
        self.subscribed.record("bytes", bytes);
        self.bytes = bytes;
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if self.recorded {
            recorder::end(self.bytes);
        }
    }
}
