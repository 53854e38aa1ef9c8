//! Lets a number stand for a tensor.

use candle_core::op::CmpOp;
use candle_core::scalar::Scalar;
use candle_core::{DType, Device, Tensor, WithDType};

use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::cast::cast;
use crate::local::checksum::checksum;
use crate::local::fill::full;
use crate::local::host::with_number;
use crate::local::number::Number;
use crate::tensor::{ShardTensor, Spec};

/// A tensor of the same shape, or a number, as the other side of a comparison, `minimum`,
/// `maximum` or `clamp`.
///
/// Integers are compared with the number's true value. A result that they cannot hold is an error.
pub trait Operand: Beside {}

impl<T: Beside> Operand for T {}

/// Not exported, which keeps other crates from implementing [`Operand`].
pub trait Beside: Sized {
    /// As a tensor that broadcasts to `like`.
    fn beside(self, op: &'static str, like: &ShardTensor) -> Result<ShardTensor>;

    /// The same, with a comparison that gives what `cmp` with the operand itself would.
    fn compared(
        self,
        op: &'static str,
        cmp: CmpOp,
        like: &ShardTensor,
    ) -> Result<(CmpOp, ShardTensor)> {
        Ok((cmp, self.beside(op, like)?))
    }
}

impl Beside for &ShardTensor {
    fn beside(self, op: &'static str, like: &ShardTensor) -> Result<ShardTensor> {
        let (dims, wanted) = (self.dims(), like.dims());
        if op == "masked_fill" {
            ensure!(
                dims == wanted || dims.is_empty(),
                op,
                "the value must be a scalar or {wanted:?}, not {dims:?}"
            );
        } else {
            ensure!(
                dims == wanted,
                op,
                "the shapes {wanted:?} and {dims:?} differ; `broadcast_{op}` broadcasts them"
            );
        }
        Ok(self.clone())
    }
}

impl<T: WithDType> Beside for T {
    fn beside(self, op: &'static str, like: &ShardTensor) -> Result<ShardTensor> {
        match (integers(like.dtype()), floor(self)) {
            // A bound beyond the dtype's own changes nothing.
            (Some([_, most]), Some((floor, _))) if op == "minimum" && floor >= most.into() => {
                most.scalar(like)
            }
            (Some([least, _]), Some((floor, _))) if op == "maximum" && floor < least.into() => {
                least.scalar(like)
            }
            _ => check_fits(op, self, like.dtype()).and_then(|()| self.scalar(like)),
        }
    }

    fn compared(
        self,
        _: &'static str,
        cmp: CmpOp,
        like: &ShardTensor,
    ) -> Result<(CmpOp, ShardTensor)> {
        use CmpOp::*;
        let Some([least, most]) = integers(like.dtype()) else {
            return Ok((cmp, self.scalar(like)?));
        };
        let always = |holds| (if holds { Ge } else { Lt }, least);
        let (cmp, bound) = match (floor(self), cmp) {
            (Some((floor, _)), _) if floor < least.into() => always(matches!(cmp, Ne | Gt | Ge)),
            (Some((floor, _)), _) if floor > most.into() => always(matches!(cmp, Ne | Lt | Le)),
            (Some((floor, true)), _) => (cmp, floor as i64),
            (Some((floor, false)), Lt | Le) => (Le, floor as i64),
            (Some((floor, false)), Gt | Ge) => (Gt, floor as i64),
            _ => always(cmp == Ne),
        };
        Ok((cmp, bound.scalar(like)?))
    }
}

/// The least and the greatest value of an integer dtype.
fn integers(dtype: DType) -> Option<[i64; 2]> {
    with_number!(dtype, T => dtype.is_int().then(|| [T::LEAST, T::GREATEST].map(|end| end.to_f64() as i64)), else None)
}

/// A number rounded down, and whether it was whole, unless it is NaN.
fn floor(number: impl WithDType) -> Option<(i128, bool)> {
    match (number.to_scalar(), number.to_f64()) {
        (Scalar::I64(whole), _) => Some((whole.into(), true)),
        (_, real) => (!real.is_nan()).then(|| (real.floor() as i128, real.floor() == real)),
    }
}

/// Refuses a number that an integer dtype cannot hold.
pub(super) fn check_fits(op: &'static str, number: impl WithDType, dtype: DType) -> Result<()> {
    let Some([least, most]) = integers(dtype) else { return Ok(()) };
    let fits = |(floor, is_whole)| is_whole && (i128::from(least)..=most.into()).contains(&floor);
    ensure!(
        floor(number).is_some_and(fits),
        op,
        "{number} is not a value of {dtype:?}; convert the tensor with `to_dtype`"
    );
    Ok(())
}

trait AsScalar: WithDType {
    /// Replicated, in the dtype of `like`.
    fn scalar(self, like: &ShardTensor) -> Result<ShardTensor> {
        let spec = Spec::new((), like.dtype(), like.mesh(), like.mesh().replicated())?;
        // Ranks that give different numbers are caught, as with `from_full`.
        let value = || checksum(&cast(&Tensor::new(self, &Device::Cpu)?, like.dtype())?);
        let value = like.mesh().world().settings().checks.then(value).transpose()?;
        let (lineage, scalar) = (
            fingerprint((value, spec.fingerprint())),
            full(self, (), like.dtype(), like.device())?,
        );
        Ok(ShardTensor::from_share(scalar, spec)?.with_lineage(lineage))
    }
}

impl<T: WithDType> AsScalar for T {}
