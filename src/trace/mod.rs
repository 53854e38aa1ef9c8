//! Where a rank's time and bytes go.
//!
//! Ops and communication are [`tracing`](https://docs.rs/tracing) spans, named `op` and `comm`.
//! Without a subscriber, [`profile`] sums them in a table, and
//! [`Launcher::trace`](crate::Launcher::trace) writes them to a timeline.

mod activity;
mod profile;
mod recorder;
mod site;
mod span;
mod timeline;

pub use profile::{Profile, Row};
pub use recorder::profile;
pub(crate) use recorder::with_timeline;
pub(crate) use site::Site;
pub(crate) use span::Span;
pub(crate) use timeline::Timeline;
