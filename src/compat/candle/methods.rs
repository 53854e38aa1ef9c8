//! The ops.

use std::ops::RangeBounds;

use candle_core::op::CmpOp;
use candle_core::shape::{Dim, Dims, ShapeWithOneHole};
use candle_core::{Result, Shape, ToUsize2};

use super::tensor::Tensor;
use crate::ops::indexer::Apply;
use crate::ops::operand::Beside;
use crate::ops::{Indexer, Operand};
use crate::tensor::ShardTensor;

/// Each list of methods shares its arguments: tensors in brackets, and then the others.
macro_rules! forward {
    ($($($name:ident),+: $tensors:tt $others:tt;)+) => {
        $($(forward!(@ $name $tensors $others);)+)+
    };
    (@ $name:ident [$($tensor:ident),*] ($($argument:ident: $type:ty),*)) => {
        #[allow(clippy::should_implement_trait)]
        #[track_caller]
        pub fn $name(&self, $($tensor: &Self,)* $($argument: $type),*) -> Result<Self> {
            Ok(ShardTensor::$name(&self.value(), $(&$tensor.value(),)* $($argument),*)?.into())
        }
    };
}

fn values(tensors: &[impl AsRef<Tensor>]) -> Vec<ShardTensor> {
    tensors.iter().map(|tensor| tensor.as_ref().value()).collect()
}

fn wrap(tensors: Vec<ShardTensor>) -> Vec<Tensor> {
    tensors.into_iter().map(Tensor::from).collect()
}

impl Tensor {
    forward! {
        abs, ceil, cos, erf, exp, floor, gelu, gelu_erf, log, neg, recip, relu, round, sign, silu,
            sin, sqr, sqrt, tanh, zeros_like, ones_like: [] ();
        affine: [] (mul: f64, add: f64);
        elu: [] (alpha: f64);
        powf: [] (exponent: f64);
        round_to: [] (decimals: i32);
        rand_like: [] (low: f64, high: f64);
        randn_like: [] (mean: f64, std: f64);

        add, sub, mul, div, pow, matmul, dot, mv, broadcast_add, broadcast_sub, broadcast_mul,
            broadcast_div, broadcast_pow, broadcast_matmul, broadcast_minimum, broadcast_maximum,
            broadcast_eq, broadcast_ne, broadcast_lt, broadcast_le, broadcast_gt, broadcast_ge: [rhs] ();
        minimum, maximum, eq, ne, lt, le, gt, ge: [] (rhs: impl Operand);
        cmp: [] (rhs: impl Operand, op: CmpOp);
        clamp: [] (min: impl Operand, max: impl Operand);
        where_cond: [on_true, on_false] ();

        sum_all, mean_all, min_all, max_all, norm: [] ();
        sum, sum_keepdim, mean, mean_keepdim, log_sum_exp: [] (dims: impl Dims);
        var, var_keepdim, min, min_keepdim, max, max_keepdim, argmin, argmin_keepdim, argmax,
            argmax_keepdim, cumsum: [] (dim: impl Dim);
        arg_sort_last_dim: [] (ascending: bool);

        t, flatten_all: [] ();
        squeeze, unsqueeze, flatten_from, flatten_to: [] (dim: impl Dim);
        transpose, flatten: [] (first: impl Dim, second: impl Dim);
        permute: [] (dims: impl Dims);
        reshape: [] (shape: impl ShapeWithOneHole);
        broadcast_as, broadcast_left, expand, repeat: [] (shape: impl Into<Shape>);
        narrow: [] (dim: impl Dim, start: usize, len: usize);
        get: [] (index: usize);
        get_on_dim: [] (dim: impl Dim, index: usize);
        flip: [] (dims: &[usize]);
        roll: [] (shift: i32, dim: impl Dim);
        unfold: [] (dim: impl Dim, size: usize, step: usize);
        pad_with_zeros, pad_with_same: [] (dim: impl Dim, left: usize, right: usize);

        embedding: [ids] ();
        index_select, gather: [indices] (dim: impl Dim);
        index_add, scatter, scatter_add: [indices, source] (dim: impl Dim);
        slice_scatter: [source] (dim: impl Dim, start: usize);
        slice_scatter0: [source] (start: usize);

        conv1d, conv2d: [kernel] (padding: usize, stride: usize, dilation: usize, groups: usize);
        conv_transpose1d: [kernel] (padding: usize, output_padding: usize, stride: usize, dilation: usize, groups: usize);
        conv_transpose2d: [kernel] (padding: usize, output_padding: usize, stride: usize, dilation: usize);
        avg_pool2d, max_pool2d: [] (size: impl ToUsize2);
        interpolate1d, upsample_nearest1d: [] (length: usize);
        interpolate2d, upsample_nearest2d: [] (height: usize, width: usize);
        upsample_bilinear2d: [] (height: usize, width: usize, align_corners: bool);
        upsample_bilinear2d_with_scale: [] (height: f64, width: f64, align_corners: bool);
    }

    #[track_caller]
    pub fn avg_pool2d_with_stride<T: ToUsize2>(&self, kernel: T, stride: T) -> Result<Self> {
        Ok(self.value().avg_pool2d_with_stride(kernel, stride)?.into())
    }

    #[track_caller]
    pub fn max_pool2d_with_stride<T: ToUsize2>(&self, kernel: T, stride: T) -> Result<Self> {
        Ok(self.value().max_pool2d_with_stride(kernel, stride)?.into())
    }

    #[track_caller]
    pub fn slice_assign(&self, ranges: &[impl RangeBounds<usize>], source: &Self) -> Result<Self> {
        Ok(self.value().slice_assign(ranges, &source.value())?.into())
    }

    #[track_caller]
    pub fn sort_last_dim(&self, ascending: bool) -> Result<(Self, Self)> {
        let (values, indices) = self.value().sort_last_dim(ascending)?;
        Ok((values.into(), indices.into()))
    }

    #[track_caller]
    pub fn chunk(&self, chunks: usize, dim: impl Dim) -> Result<Vec<Self>> {
        Ok(wrap(self.value().chunk(chunks, dim)?))
    }

    #[track_caller]
    pub fn cat(tensors: &[impl AsRef<Self>], dim: impl Dim) -> Result<Self> {
        Ok(ShardTensor::cat(&values(tensors), dim)?.into())
    }

    #[track_caller]
    pub fn stack(tensors: &[impl AsRef<Self>], dim: impl Dim) -> Result<Self> {
        Ok(ShardTensor::stack(&values(tensors), dim)?.into())
    }

    #[track_caller]
    pub fn meshgrid(vectors: &[impl AsRef<Self>], xy_indexing: bool) -> Result<Vec<Self>> {
        Ok(wrap(ShardTensor::meshgrid(&values(vectors), xy_indexing)?))
    }
}

pub trait IndexOp<T> {
    fn i(&self, index: T) -> Result<Tensor>;
}

impl<T: Indexer> IndexOp<T> for Tensor {
    #[track_caller]
    fn i(&self, index: T) -> Result<Self> {
        Ok(self.value().i(index)?.into())
    }
}

impl Apply for &Tensor {
    fn apply(self, x: &ShardTensor, dim: &mut usize) -> crate::Result<ShardTensor> {
        Apply::apply(&self.value(), x, dim)
    }
}

impl Beside for &Tensor {
    fn beside(self, op: &'static str, like: &ShardTensor) -> crate::Result<ShardTensor> {
        self.value().beside(op, like)
    }
}
