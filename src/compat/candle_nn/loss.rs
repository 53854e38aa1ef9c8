//! Losses, each a mean over the whole tensor.

use super::ops::functions;
use crate::compat::candle::{Result, Tensor};
use crate::nn::loss;

functions! {
    mse(x, target: &Tensor) = loss::mse(&x, &target.value());
    cross_entropy(x, classes: &Tensor) = loss::cross_entropy(&x, &classes.value());
}
