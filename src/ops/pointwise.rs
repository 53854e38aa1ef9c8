//! What all ops share that work element by element.

use candle_core::{DType, Device, Shape, Tensor, WithDType};

use super::rules::{Linearity, Rule};
use crate::error::{Error, Result, ensure};
use crate::local::unary::convert;
use crate::tensor::{ShardTensor, Spec, refused};

/// Runs `kernel` on the inputs' shares, once they are aligned and broadcast to one shape.
pub(super) fn pointwise<const N: usize>(
    op: &'static str,
    inputs: [&ShardTensor; N],
    dtype: DType,
    linearity: Linearity,
    kernel: &dyn Fn([&Tensor; N]) -> Result<Tensor>,
) -> Result<ShardTensor> {
    // Operands that are laid out alike are the usual case, and need no plan.
    let spec = inputs[0].spec();
    if spec.dtype() == dtype
        && !spec.sharding().is_partial()
        && inputs[1..].iter().all(|input| input.spec() == spec)
    {
        return ShardTensor::from_share(kernel(inputs.map(|input| &input.local))?, spec.clone());
    }
    let shape = broadcast_shape(op, &inputs.map(ShardTensor::spec))?;
    Rule::pointwise(op, &inputs, shape, dtype, linearity).run(&inputs, |shares, shape| {
        let shares =
            shares.iter().map(|share| share.broadcast_as(shape)).collect::<Result<Vec<_>, _>>()?;
        kernel(std::array::from_fn(|index| &shares[index]))
    })
}

/// The shape to which all these broadcast.
pub(super) fn broadcast_shape(op: &'static str, specs: &[&Spec]) -> Result<Shape> {
    let merge = |shape: Shape, spec: &&Spec| {
        shape.broadcast_shape_binary_op(spec.shape(), op).map_err(|error| refused(op, error))
    };
    specs.iter().try_fold(Shape::from(()), merge)
}

/// Checks the number of inputs, which users who call an op by its type choose themselves.
pub(crate) fn check_count(op: &'static str, inputs: &[&Spec], count: usize) -> Result<()> {
    ensure!(inputs.len() == count, op, "takes {count} inputs, but got {}", inputs.len());
    Ok(())
}

/// Checks that there are so many inputs, all of one dtype that has arithmetic.
pub(crate) fn check_numbers(op: &'static str, inputs: &[&Spec], count: usize) -> Result<()> {
    check_count(op, inputs, count)?;
    let dtype = inputs[0].dtype();
    ensure!(
        dtype.is_int() || dtype.size_in_bytes() > 1,
        op,
        "there is no arithmetic on {dtype:?}; convert it with `to_dtype`"
    );
    for other in &inputs[1..] {
        ensure!(
            other.dtype() == dtype,
            op,
            "the dtypes {dtype:?} and {:?} differ; convert one with `to_dtype`",
            other.dtype()
        );
    }
    Ok(())
}

/// Checks that there are so many inputs, all of one float dtype.
pub(crate) fn check_floats(op: &'static str, inputs: &[&Spec], count: usize) -> Result<()> {
    check_numbers(op, inputs, count)?;
    ensure!(inputs[0].dtype().is_float(), op, "needs floats, but got {:?}", inputs[0].dtype());
    Ok(())
}

/// A tensor of the same shape, or a number, as the other side of a comparison, `minimum`,
/// `maximum` or `clamp`.
pub trait Operand {
    /// As a tensor that broadcasts to `like`.
    #[doc(hidden)]
    fn beside(self, op: &'static str, like: &ShardTensor) -> Result<ShardTensor>;
}

impl Operand for &ShardTensor {
    fn beside(self, op: &'static str, like: &ShardTensor) -> Result<ShardTensor> {
        if self.dims() != like.dims() {
            let reason = format!(
                "the shapes {:?} and {:?} differ; `broadcast_{op}` broadcasts them",
                like.dims(),
                self.dims()
            );
            return Err(Error::invalid(op, reason));
        }
        Ok(self.clone())
    }
}

impl<T: WithDType> Operand for T {
    fn beside(self, _: &'static str, like: &ShardTensor) -> Result<ShardTensor> {
        let scalar = convert(&Tensor::new(self, &Device::Cpu)?, like.dtype())?;
        ShardTensor::from_full(&scalar, like.mesh(), like.mesh().replicated())
    }
}
