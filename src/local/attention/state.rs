//! What the kernels of attention take and give.

use candle_core::{DType, Tensor};

use crate::error::Result;
use crate::local::binary::Binary;
use crate::local::fill::full;
use crate::local::kernel::movable;
use crate::local::unary::Unary;

/// Contiguous tensors, all f32 or all f64. A *slab* is one head of keys in one sample.
#[derive(Clone)]
pub(crate) struct Attention<'a> {
    /// `[slabs, heads that share the slab, queries, width]`.
    pub queries: Tensor,
    /// `[slabs, 1, keys, width]`.
    pub keys: Tensor,
    /// `[slabs, 1, keys, any width]`.
    pub values: Tensor,
    /// How many of the keys each query sees, from the first on. It never falls.
    pub seen: &'a [usize],
    pub scale: f64,
}
movable!(Attention<'_> { queries, keys, values });

/// A softmax under way. Each tensor has a row for each query.
pub(crate) struct Running {
    /// The highest score, or the lowest finite number before there is one.
    pub(super) top: Tensor,
    /// The sum of `exp(score - top)`.
    pub(super) total: Tensor,
    /// The sum of the values under those weights.
    pub(super) sum: Tensor,
}
movable!(Running { top, total, sum });

/// What the gradient needs of each query, beside the query itself. All are contiguous.
#[derive(Clone)]
pub(crate) struct Upstream {
    pub gradient: Tensor,
    /// The logarithm of the softmax's denominator, over all keys.
    pub log_total: Tensor,
    /// The result times its gradient.
    pub overlap: Tensor,
}
movable!(Upstream { gradient, log_total, overlap });

/// The lowest finite number, in the shape of a tensor.
pub(super) fn lowest(like: &Tensor) -> Result<Tensor> {
    let lowest = if like.dtype() == DType::F64 { f64::MIN } else { f32::MIN.into() };
    full(lowest, like.shape(), like.dtype(), like.device())
}

/// `op` between each row of `x` and that row's one number.
pub(super) fn by_row(op: Binary, x: &Tensor, column: &Tensor) -> Result<Tensor> {
    op.apply(x, &column.broadcast_as(x.shape())?)
}

impl Running {
    /// The softmax over the keys of both.
    pub fn merge(self, other: Self) -> Result<Self> {
        let top = Binary::Maximum.apply(&self.top, &other.top)?;
        let rescale = |part: Self| {
            let factor = Unary::Exp.apply(&Binary::Sub.apply(&part.top, &top)?)?;
            let total = Binary::Mul.apply(&part.total, &factor)?;
            Result::<_>::Ok((total, by_row(Binary::Mul, &part.sum, &factor)?))
        };
        let (a, b) = (rescale(self)?, rescale(other)?);
        Ok(Self { total: Binary::Add.apply(&a.0, &b.0)?, sum: Binary::Add.apply(&a.1, &b.1)?, top })
    }

    /// The result, and the logarithm of the denominator.
    pub fn finish(self) -> Result<[Tensor; 2]> {
        let log_total = Binary::Add.apply(&self.top, &Unary::Log.apply(&self.total)?)?;
        Ok([by_row(Binary::Div, &self.sum, &self.total)?, log_total])
    }
}
