//! Reduces tensors of one shape, element by element.

use candle_core::{DType, Device, Tensor};

use super::cast::{cast, widen};
use super::check::{check, numbers};
use super::copy::{contiguous, join};
use super::cuda::Gpu;
use super::host::{view, with_accumulator};
use super::kernel::{Kernel, movable};
use super::number::{Number, accumulator, no_arithmetic};
use super::reduce::{OPS, reduce};
use crate::error::Result;
use crate::sharding::ReduceOp;

/// Reduces one or more terms, in an order that depends on their number alone.
pub(crate) fn combine(terms: &[Tensor], op: ReduceOp) -> Result<Tensor> {
    let first = &terms[0];
    if terms.len() == 1 || first.elem_count() == 0 {
        return Ok(first.clone());
    }
    let dtype = if first.dtype() == DType::F8E4M3 { DType::F32 } else { first.dtype() };
    let terms = terms.iter().map(|term| cast(term, dtype)).collect::<Result<_>>()?;
    cast(&Combine { terms, op }.run(first.device())?, first.dtype())
}

struct Combine {
    terms: Vec<Tensor>,
    op: ReduceOp,
}
movable!(Combine { terms });

impl Kernel for Combine {
    const NAME: &str = "combine";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let dtype = self.terms[0].dtype();
        let total = with_accumulator!(accumulator(dtype), T => self.in_order::<T>()?,
            else return Err(no_arithmetic(dtype)));
        cast(&total, dtype)
    }

    fn cuda(self, _: &Gpu) -> Result<Tensor> {
        let rows =
            self.terms.iter().map(|term| term.unsqueeze(0)).collect::<Result<Vec<_>, _>>()?;
        Ok(reduce(&join(&rows, 0)?, &[0], self.op, 1.)?.squeeze(0)?)
    }
}

impl Combine {
    fn in_order<T: Number>(&self) -> Result<Tensor> {
        fn fold<T: Copy>(total: &mut [T], term: &[T], f: impl Fn(T, T) -> T) {
            total.iter_mut().zip(term).for_each(|(total, &term)| *total = f(*total, term));
        }

        let mut total = view::<T>(&contiguous(&widen(&self.terms[0])?)?)?.to_vec();
        for term in &self.terms[1..] {
            let term = contiguous(&widen(term)?)?;
            let term = view::<T>(&term)?;
            match self.op {
                ReduceOp::Sum => fold(&mut total, &term, T::plus),
                ReduceOp::Product => fold(&mut total, &term, T::times),
                ReduceOp::Min => fold(&mut total, &term, T::lesser),
                ReduceOp::Max => fold(&mut total, &term, T::greater),
            }
        }
        Ok(Tensor::from_vec(total, self.terms[0].shape(), &Device::Cpu)?)
    }
}

check!(Combine, |trial| {
    for dtype in numbers() {
        let terms = (0..3).map(|_| trial.random(&[7, 5], dtype)).collect::<Result<Vec<_>>>()?;
        for op in OPS {
            trial.close(format_args!("{op:?}"), &combine(&terms, op)?)?;
        }
    }
    Ok(())
});
