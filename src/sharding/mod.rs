//! Where the elements of a tensor live: pure arithmetic, with no tensors and no communication.

pub(crate) mod grid;
mod layout;
mod placement;
mod split;

pub(crate) use layout::Along;
pub use layout::Sharding;
pub use placement::{Placement, ReduceOp};
pub use split::Split;
pub(crate) use split::{Scatter, overlap};

/// A range of each of some dims.
pub(crate) type Block = Vec<std::ops::Range<usize>>;
