//! The bias and the ReLU of a product.

use candle_core::Tensor;

use crate::error::Result;
use crate::local::binary::Binary;
use crate::local::unary::Unary;

/// What follows a product.
#[derive(Clone, Copy, Default)]
pub(crate) struct Epilogue<'a> {
    /// Added to every row.
    pub bias: Option<&'a Tensor>,
    pub relu: bool,
    /// Whether a product of 16-bit floats is left in f32. It then has no bias.
    pub wide: bool,
}

impl Epilogue<'_> {
    pub(super) fn apply(self, mut product: Tensor) -> Result<Tensor> {
        if let Some(bias) = self.bias {
            product = Binary::Add.apply(&product, &bias.broadcast_as(product.shape())?)?;
        }
        if self.relu { Unary::Relu.apply(&product) } else { Ok(product) }
    }
}
