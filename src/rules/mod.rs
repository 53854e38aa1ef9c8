//! The sharding rules that ops share. With one, a handler is the rule's arguments and a *kernel*: a
//! function of plain tensors that knows no ranks. It then works on any sharding.
//!
//! | rule | for an op that |
//! |---|---|
//! | [`pointwise`] | works element by element |
//! | [`Labelled`] | works along some dims, or reduces them |
//! | [`Stencil`] | makes each row from a window of rows |
//! | [`Picks`] | picks from a table by index, or adds into one |
//!
//! A rule communicates what its inputs' shardings need. It runs off the tape, and so within a
//! handler or a gradient. A kernel gets tensors of any strides on the rank's device, and is not
//! called for an empty result. It may leave a 16-bit result in f32. Its errors fail the job, and refusals belong in `Op::check`.

pub(crate) mod boundary;
mod cost;
pub(crate) mod equation;
mod fetch;
pub(crate) mod halo;
mod inputs;
mod labelled;
mod panels;
mod plan;
mod pointwise;
mod routed;
mod stencil;

pub(crate) use fetch::{Fetch, follow, hull};
pub(crate) use inputs::{broadcast, like};
pub use labelled::Labelled;
pub use plan::Linearity;
pub(crate) use plan::{Label, Rule};
pub use pointwise::pointwise;
pub use routed::{Pick, Picks};
pub use stencil::Stencil;
