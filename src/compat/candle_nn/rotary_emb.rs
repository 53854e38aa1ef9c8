//! Rotary embeddings.

use super::ops::functions;
use crate::compat::candle::{Result, Tensor};
use crate::nn::Pairs;

functions! {
    rope(x, cos: &Tensor, sin: &Tensor) = x.rope([&cos.value(), &sin.value()], 2, Pairs::Halves);
    rope_i(x, cos: &Tensor, sin: &Tensor) = x.rope([&cos.value(), &sin.value()], 2, Pairs::Neighbors);
    rope_thd(x, cos: &Tensor, sin: &Tensor) = x.rope([&cos.value(), &sin.value()], 1, Pairs::Halves);
}

pub use self::{rope as rope_slow, rope_i as rope_i_slow};
