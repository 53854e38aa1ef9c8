//! Functions of tensors. Unlike candle's fused ones, all have gradients.

use crate::compat::candle::shape::Dim;
use crate::compat::candle::{D, Module, ModuleT, Result, Tensor};

/// Within each body, `x` is the first argument as a `ShardTensor`.
macro_rules! functions {
    ($($name:ident($x:ident $(, $argument:ident: $type:ty)*) = $body:expr;)+) => {$(
        #[track_caller]
        pub fn $name($x: &Tensor $(, $argument: $type)*) -> Result<Tensor> {
            let $x = $x.value();
            Ok($body?.into())
        }
    )+};
}
pub(super) use functions;

functions! {
    softmax(x, dim: impl Dim) = x.softmax(dim);
    softmax_last_dim(x) = x.softmax(D::Minus1);
    log_softmax(x, dim: impl Dim) = x.log_softmax(dim);
    sigmoid(x) = x.sigmoid();
    hard_sigmoid(x) = x.affine(1. / 6., 0.5)?.clamp(0, 1);
    silu(x) = x.silu();
    swiglu(x) = x.swiglu();
    mish(x) = x.mish();
    leaky_relu(x, slope: f64) = x.leaky_relu(slope);
    selu(x, alpha: f32, gamma: f32) = x.elu(alpha.into())?.affine(gamma.into(), 0.);
    dropout(x, p: f32) = x.dropout(p.into());
    rms_norm(x, weight: &Tensor, eps: f32) = x.rms_norm(&weight.value(), eps.into());
    layer_norm(x, weight: &Tensor, bias: &Tensor, eps: f32) = x.layer_norm(&weight.value(), &bias.value(), eps.into());
    pixel_shuffle(x, factor: usize) = x.pixel_shuffle(factor);
    pixel_unshuffle(x, factor: usize) = x.pixel_unshuffle(factor);
    replication_pad2d(x, rows: usize) = x.pad_with_same(3, rows, rows)?.pad_with_same(2, rows, rows);
}

pub use self::{layer_norm as layer_norm_slow, rms_norm as rms_norm_slow};

#[derive(Clone, Debug)]
pub struct Dropout(f32);

impl Dropout {
    pub fn new(p: f32) -> Self {
        Self(p)
    }

    #[track_caller]
    pub fn forward(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if train { dropout(x, self.0) } else { Ok(x.clone()) }
    }
}

impl ModuleT for Dropout {
    #[track_caller]
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(x, train)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Identity;

impl Identity {
    pub fn new() -> Self {
        Self
    }
}

impl Module for Identity {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.clone())
    }
}
