//! What one mesh axis does with a tensor.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a tensor lies along one axis of a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Placement {
    /// Each rank holds a share of this tensor dim.
    Shard(usize),
    /// Every rank holds the same values.
    Replicate,
    /// Each rank holds a term, and the tensor is their reduction.
    Partial(ReduceOp),
}

/// How values are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The least value, or NaN if there is one.
    Min,
    /// The greatest value, or NaN if there is one.
    Max,
    /// The product. Integers wrap.
    Product,
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sum => "sum",
            Self::Min => "min",
            Self::Max => "max",
            Self::Product => "product",
        })
    }
}
