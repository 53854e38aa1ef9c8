//! The cross product.

use crate::candle::shape::Dim;
use crate::candle::{D, Tensor};
use crate::dispatch::{Backward, Handler, Op, call, check_floats};
use crate::rules::Labelled;
use crate::{Error, Result, ShardTensor, Spec, register};

/// The cross product along the last dim of two tensors that broadcast.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cross;

impl Op for Cross {
    const NAME: &str = "cross";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 2)?;
        match [0, 1].map(|input| inputs[input].dims().last().copied().unwrap_or(1)) {
            [3, 3] => Ok(()),
            [a, b] => {
                Err(Error::invalid(Self::NAME, format!("needs vectors of 3, not of {a} and {b}")))
            }
        }
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (g, a, b) = (&backward.grad()?, backward.input(0)?, backward.input(1)?);
        backward
            .each(|side| call(Self, &[[b, g], [g, a]][side])?.sum_to(backward.spec(side)?.dims()))
    }
}

register!(Handler::<Cross>::new("labelled", |_, inputs| {
    let rule = Labelled::new(Cross::NAME, "...i,...i->...i").whole("i");
    Ok(rule.run([inputs[0], inputs[1]], kernel)?.into())
}));

fn kernel([a, b]: [&Tensor; 2]) -> Result<Tensor> {
    if a.device().is_cuda() && a.elem_count() > 1 << 31 {
        return Err(Error::data(Cross::NAME, "a GPU's share may have at most 2^31 elements"));
    }
    let term = |shift: i32| a.roll(-shift, D::Minus1)? * b.roll(shift, D::Minus1)?;
    Ok((term(1)? - term(-1)?)?)
}

impl ShardTensor {
    /// The cross product of the vectors along a dim of length 3, as in PyTorch. Both tensors have as
    /// many dims, which broadcast. Communicates if that dim is sharded, or the shardings do not fit.
    #[track_caller]
    pub fn cross(&self, other: &Self, dim: impl Dim) -> Result<Self> {
        let (dim, a, b) = (self.dim_index(Cross::NAME, dim)?, self.dims(), other.dims());
        if a.len() != b.len() {
            return Err(Error::invalid(
                Cross::NAME,
                format!("{a:?} and {b:?} differ in their number of dims"),
            ));
        }
        let swap = |x: &Self| x.transpose(dim, D::Minus1);
        swap(&call(Cross, &[&swap(self)?, &swap(other)?])?)
    }
}
