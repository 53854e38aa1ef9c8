//! What the kernels of attention take and give.

use std::ops::Range;

use candle_core::Tensor;

use crate::local::generate::Stream;
use crate::local::kernel::movable;

/// Floats of one dtype and any strides, as `[samples, heads, tokens, width]`. A run of the queries' heads
/// shares each head of the keys and values.
#[derive(Clone)]
pub(crate) struct Attention {
    pub queries: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    /// Those of the queries, and of the keys.
    pub tokens: [Tokens; 2],
    /// Whether a query sees only the keys up to its own place in the sequence.
    pub causal: bool,
    pub scale: f64,
    /// At most two.
    pub masks: Vec<Mask>,
    pub dropout: Option<Dropout>,
}

movable!(Attention { queries, keys, values, masks });

/// Two runs of the whole sequence, one after the other.
#[derive(Clone)]
pub(crate) struct Tokens(pub [Range<usize>; 2]);

impl Tokens {
    pub(super) fn ids(&self) -> impl Iterator<Item = usize> {
        self.0.clone().into_iter().flatten()
    }

    pub(super) fn below(&self, id: usize) -> usize {
        self.0.iter().map(|run| (run.start..run.end.min(id)).len()).sum()
    }
}

#[derive(Clone)]
pub(crate) struct Mask {
    pub kind: MaskKind,
    /// It broadcasts to `[samples, heads, these queries, all keys of the sequence]`.
    pub values: Tensor,
}

movable!(Mask { values });

/// Numbered as in `kernels/attention.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MaskKind {
    /// Floats that are added to the scores.
    Add = 1,
    /// Bytes that are 0 for hidden keys.
    Keep,
    /// Bytes that are 0 for all others.
    Hide,
}

impl Mask {
    pub(super) fn strides(&self) -> [usize; 4] {
        std::array::from_fn(|dim| {
            if self.values.dims()[dim] == 1 { 0 } else { self.values.stride()[dim] }
        })
    }
}

/// It drops the weights that `dropout` would drop of the tensor of all weights.
#[derive(Clone, Copy)]
pub(crate) struct Dropout {
    pub stream: Stream,
    pub p: f64,
    /// The position in that tensor of the first sample's first head, and the steps of a sample, a head and a query.
    pub start: u64,
    pub strides: [u64; 3],
}

/// A softmax over the keys so far. Both are contiguous, with a row for each query.
#[derive(Clone)]
pub(crate) struct Running {
    /// Zero while a query has seen no key.
    pub result: Tensor,
    /// The top score, or the lowest finite number before there is one, and the sum of `exp(score - top)`.
    pub statistics: Tensor,
}

movable!(Running { result, statistics });

/// What the gradient needs of each query, beside the query itself.
#[derive(Clone)]
pub(crate) struct Upstream {
    pub gradient: Tensor,
    /// Over all keys. Contiguous.
    pub statistics: Tensor,
    /// The result times its gradient. Contiguous.
    pub overlap: Tensor,
}

movable!(Upstream { gradient, statistics, overlap });
