//! Sums and extremes along dims, and what is made of them.
//!
//! Reducing a sharded dim moves nothing and gives a `Partial` tensor. Only a scalar is reduced at
//! once, so that any rank can read it.

use candle_core::shape::{Dim, Dims};
use candle_core::{DType, Shape};

use super::operand::Beside;
use crate::dispatch::{
    Backward, Cast, Handler, Keep, Op, Outputs, call, check_floats, check_numbers,
};
use crate::error::{Result, ensure};
use crate::local::copy::reshape;
use crate::local::number::accumulator;
use crate::local::reduce::reduce_to;
use crate::register;
use crate::rules::{Linearity, Rule};
use crate::sharding::ReduceOp;
use crate::tensor::{ShardTensor, Spec, refused};

/// The dims that an op reduces.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Over {
    /// The dims.
    pub dims: Vec<usize>,
    /// Whether they stay in the result, with length 1.
    pub keepdim: bool,
}

impl Over {
    fn new(op: &'static str, x: &ShardTensor, dims: impl Dims, keepdim: bool) -> Result<Self> {
        Ok(Self {
            dims: dims.to_indexes(x.shape(), op).map_err(|error| refused(op, error))?,
            keepdim,
        })
    }

    fn one(op: &'static str, x: &ShardTensor, dim: impl Dim, keepdim: bool) -> Result<Self> {
        Ok(Self { dims: vec![x.dim_index(op, dim)?], keepdim })
    }

    fn all(x: &ShardTensor) -> Self {
        Self { dims: (0..x.rank()).collect(), keepdim: false }
    }

    /// How many elements go into each result.
    fn count(&self, dims: &[usize]) -> usize {
        self.dims.iter().map(|&dim| dims[dim]).product()
    }

    fn kept(&self) -> Self {
        Self { dims: self.dims.clone(), keepdim: true }
    }

    /// The dims of the result.
    fn shape(&self, dims: &[usize]) -> Vec<usize> {
        let result = |(dim, &len)| {
            if self.dims.contains(&dim) { self.keepdim.then_some(1) } else { Some(len) }
        };
        dims.iter().enumerate().filter_map(result).collect()
    }

    /// A result or its gradient, with the reduced dims back at length 1.
    fn restore(&self, result: &ShardTensor, input: &Spec) -> Result<ShardTensor> {
        result.reshape(self.kept().shape(input.dims()))
    }

    fn run(
        &self,
        op: &'static str,
        x: &ShardTensor,
        reduction: ReduceOp,
        divisor: f64,
    ) -> Result<Outputs> {
        let label = |dim| {
            if self.dims.contains(&dim) { self.keepdim.then_some(None) } else { Some(Some(dim)) }
        };
        let rule = Rule {
            op,
            inputs: vec![(0..x.rank()).map(Some).collect()],
            output: (0..x.rank()).filter_map(label).collect(),
            shape: self.shape(x.dims()).into(),
            dtype: x.dtype(),
            linearity: if reduction == ReduceOp::Sum { Linearity::Joint } else { Linearity::None },
            reduction,
        };
        let total = rule.run(&[x], &|x, spec| {
            let total = reduce_to(spec.local_dtype(), &x[0], &self.dims, reduction, divisor)?;
            reshape(&total, spec.local_shape().dims())
        })?;
        if total.rank() > 0 {
            return Ok(total.into());
        }
        // The reduction may span only some axes, but every rank is about to trust its result.
        if total.sharding().is_partial() && total.mesh().shape().len() > 1 {
            total.mesh().check_in_step()?;
        }
        Ok(total.reduced()?.into())
    }
}

/// The sum or the mean.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sum {
    /// The dims to reduce.
    pub over: Over,
    /// Whether to divide by the number of terms.
    pub mean: bool,
}

impl Sum {
    fn divisor(&self, dims: &[usize]) -> f64 {
        if self.mean { self.over.count(dims) as f64 } else { 1. }
    }
}

impl Op for Sum {
    const NAME: &str = "sum";

    fn cast(&self) -> Cast {
        Cast::Widen
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        if self.mean {
            check_floats("mean", inputs, 1)
        } else {
            check_numbers(Self::NAME, inputs, 1)
        }
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(self.over.shape(inputs[0].dims()).into(), inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let x = backward.spec(0)?;
        let g = self.over.restore(&backward.grad()?, x)?;
        backward.each(|_| {
            if self.mean {
                (&g / self.divisor(x.dims()))?.broadcast_into(x)
            } else {
                g.broadcast_into(x)
            }
        })
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

register!(Handler::<Sum>::new("reduction", |op, inputs| op.over.run(
    Sum::NAME,
    inputs[0],
    ReduceOp::Sum,
    op.divisor(inputs[0].dims())
)));

/// The minimum or the maximum, or NaN if there is one. Elements that tie share the gradient.
#[derive(Debug)]
#[non_exhaustive]
pub struct Extreme {
    /// The dims to reduce.
    pub over: Over,
    /// `Min` or `Max`.
    pub op: ReduceOp,
}

impl Op for Extreme {
    const NAME: &str = "extreme";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        let op = if self.op == ReduceOp::Min { "min" } else { "max" };
        check_numbers(op, inputs, 1)?;
        let dims = inputs[0].dims();
        ensure!(
            self.over.count(dims) > 0,
            op,
            "dims {:?} of shape {dims:?} have no elements",
            self.over.dims
        );
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(self.over.shape(inputs[0].dims()).into(), inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let x = backward.input(0)?;
        let restore = |result: &ShardTensor| self.over.restore(result, x.spec())?.reduced();
        let (wins, wide) = (x.attains(&restore(backward.output(0)?)?)?, accumulator(x.dtype()));
        let ties = wins.to_dtype(wide)?.sum_keepdim(self.over.dims.clone())?;
        let each = restore(&backward.grad()?)?.to_dtype(wide)?.div(&ties)?.to_dtype(x.dtype())?;
        backward.each(|_| each.masked(&wins))
    }
}

register!(Handler::<Extreme>::new("reduction", |op, inputs| op.over.run(
    Extreme::NAME,
    inputs[0],
    op.op,
    1.
)));

/// The global index of the first minimum or maximum along one dim, as u32.
#[derive(Debug)]
#[non_exhaustive]
pub struct ArgExtreme {
    /// The extreme whose place is wanted.
    pub of: Extreme,
}

impl Op for ArgExtreme {
    const NAME: &str = "arg_extreme";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        self.of.check(inputs)?;
        let len = self.of.over.count(inputs[0].dims());
        ensure!(u32::try_from(len).is_ok(), Self::NAME, "an index among {len} does not fit in u32");
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(self.of.over.shape(inputs[0].dims()).into(), DType::U32)])
    }
}

register!(Handler::<ArgExtreme>::new("reduction", |ArgExtreme { of }, inputs| {
    let x = inputs[0].reduced()?;
    let best = call(Extreme { over: of.over.kept(), op: of.op }, &[&x])?.reduced()?;
    let wins = x.attains(&best)?;
    let ids = x.spec.positions_along(of.over.dims[0], DType::U32)?;
    let candidates = wins.where_cond(&ids, &u32::MAX.beside(ArgExtreme::NAME, &ids)?)?;
    Ok(call(Extreme { over: of.over.clone(), op: ReduceOp::Min }, &[&candidates])?
        .reduced()?
        .into())
}));

macro_rules! reductions {
    ($(#[$doc:meta] $method:ident $keepdim:ident $all:tt ($Dims:ident, $new:ident) = |$x:ident, $over:ident| $run:expr;)+) => {
        impl ShardTensor {$(
            #[$doc]
            #[track_caller]
            pub fn $method(&self, dims: impl $Dims) -> Result<Self> {
                let ($x, $over) = (self, Over::$new(stringify!($method), self, dims, false)?);
                $run
            }

            #[doc = concat!("[`", stringify!($method), "`](Self::", stringify!($method), "), with the dims kept at length 1.")]
            #[track_caller]
            pub fn $keepdim(&self, dims: impl $Dims) -> Result<Self> {
                let ($x, $over) = (self, Over::$new(stringify!($method), self, dims, true)?);
                $run
            }

            reductions!(@ $method $all |$x, $over| $run);
        )+}
    };
    (@ $method:ident [] |$x:ident, $over:ident| $run:expr) => {};
    (@ $method:ident [$all:ident] |$x:ident, $over:ident| $run:expr) => {
        #[doc = concat!("The [`", stringify!($method), "`](Self::", stringify!($method), ") of all elements, replicated. Communicates.")]
        #[track_caller]
        pub fn $all(&self) -> Result<Self> {
            let ($x, $over) = (self, Over::all(self));
            $run
        }
    };
}

reductions! {
    /// The sum along dims. Communicates only if the result is a scalar.
    sum sum_keepdim [sum_all] (Dims, new) = |x, over| call(Sum { over, mean: false }, &[x]);
    /// The mean along dims. Communicates only if the result is a scalar.
    mean mean_keepdim [mean_all] (Dims, new) = |x, over| call(Sum { over, mean: true }, &[x]);
    /// The unbiased variance along dims. Communicates if one of them is sharded.
    var var_keepdim [var_all] (Dims, new) = |x, over| variance(x, over);
    /// The minimum along dims. Communicates if the result is a scalar, or the tensor `Partial`.
    min min_keepdim [min_all] (Dims, new) = |x, over| call(Extreme { over, op: ReduceOp::Min }, &[x]);
    /// The maximum along dims. Communicates if the result is a scalar, or the tensor `Partial`.
    max max_keepdim [max_all] (Dims, new) = |x, over| call(Extreme { over, op: ReduceOp::Max }, &[x]);
    /// The index of the first minimum along a dim, as u32. Communicates if the dim is sharded.
    argmin argmin_keepdim [] (Dim, one) = |x, over| call(ArgExtreme { of: Extreme { over, op: ReduceOp::Min } }, &[x]);
    /// The index of the first maximum along a dim, as u32. Communicates if the dim is sharded.
    argmax argmax_keepdim [] (Dim, one) = |x, over| call(ArgExtreme { of: Extreme { over, op: ReduceOp::Max } }, &[x]);
}

#[track_caller]
fn variance(x: &ShardTensor, over: Over) -> Result<ShardTensor> {
    let (dtype, count) = (x.dtype(), over.count(x.dims()) as f64);
    let x = x.reduced()?.to_dtype(accumulator(dtype))?;
    let squares = x.centered(&over.dims)?.sqr()?;
    call(Sum { over, mean: true }, &[&squares])?.affine(count / (count - 1.), 0.)?.to_dtype(dtype)
}

impl ShardTensor {
    /// `log(sum(exp(x)))` along dims, without overflow. Communicates if one of them is sharded.
    #[track_caller]
    pub fn log_sum_exp(&self, dims: impl Dims) -> Result<Self> {
        let over = Over::new("log_sum_exp", self, dims, false)?;
        let x = self.reduced()?.to_dtype(accumulator(self.dtype()))?;
        let shift = x.finite_max(&over.dims)?;
        let logs = x.broadcast_sub(&shift)?.exp()?.sum(over.dims.clone())?.log()?;
        logs.add(&shift.reshape(logs.shape())?)?.to_dtype(self.dtype())
    }

    /// The square root of the sum of all squares, replicated. Communicates.
    #[track_caller]
    pub fn norm(&self) -> Result<Self> {
        // There the square of any narrower float neither overflows nor vanishes.
        let wide = if self.dtype().is_float() { DType::F64 } else { self.dtype() };
        let squares = self.to_dtype(wide)?.sqr()?.sum_all()?;
        let is_some = squares.ne(0.)?;
        squares.root_where(&is_some)?.masked(&is_some)?.to_dtype(self.dtype())
    }

    /// The square root where the mask is set, and 1 elsewhere. Its slope at zero is infinite, and
    /// would turn a masked gradient into NaN.
    pub(super) fn root_where(&self, mask: &Self) -> Result<Self> {
        mask.where_cond(self, &1f64.beside("sqrt", self)?)?.sqrt()
    }

    /// Less the mean along dims. Far from zero that is rounded, so what is left of it goes too.
    pub(super) fn centered(&self, dims: &[usize]) -> Result<Self> {
        let near = self.broadcast_sub(&self.with_edge(None).mean_keepdim(dims)?.reduced()?)?;
        near.broadcast_sub(&near.mean_keepdim(dims)?.reduced()?)
    }

    /// The maximum along dims where it is finite and else 0, off the tape: a safe shift for `exp`.
    fn finite_max(&self, dims: &[usize]) -> Result<Self> {
        let top = self.with_edge(None).max_keepdim(dims)?.reduced()?;
        top.masked(&top.abs()?.lt(f64::INFINITY)?)
    }

    /// The reverse of broadcasting from `dims`, and so its gradient: PyTorch's `sum_to_size`. It
    /// leaves any sum over ranks pending.
    #[track_caller]
    pub fn sum_to(&self, dims: &[usize]) -> Result<Self> {
        if self.dims() == dims {
            return Ok(self.clone());
        }
        let mut pairs = dims.iter().rev().zip(self.dims().iter().rev());
        let fits = dims.len() <= self.rank() && pairs.all(|(from, to)| from == to || *from == 1);
        ensure!(fits, "sum_to", "{dims:?} does not broadcast to {:?}", self.dims());
        let labels = Rule::broadcast_labels(dims, self.dims());
        let grown: Vec<usize> =
            (0..self.rank()).filter(|&dim| !labels.contains(&Some(dim))).collect();
        self.sum_keepdim(grown)?.reshape(dims)
    }
}
