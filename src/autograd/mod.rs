//! Gradients: running the tape backward, and the ways to step off it.

mod batch;
mod buckets;
mod engine;
mod grad;
mod gradients;
mod leaves;
mod local_map;
mod recompute;

pub(crate) use batch::{BatchSum, Total};
pub(crate) use buckets::finish_sums;
pub use grad::grad;
pub use gradients::{Gradients, no_grad};
pub use local_map::local_map;
pub use recompute::recompute;
