//! The rule of ops that work element by element.

use candle_core::{DType, Tensor};

use super::inputs::{broadcast_shape, check_inputs, share_of_kernel};
use super::plan::{Linearity, Rule};
use crate::error::Result;
use crate::local::cast::widen;
use crate::local::device::zeros;
use crate::tensor::{ShardTensor, Spec};

/// Runs `kernel` on the inputs' shares, once they are aligned and broadcast to one shape. It gives
/// a tensor of that shape and of `dtype`. If 16-bit terms pass through, all of those are in f32.
///
/// ```
/// # use shardtensor::rules::{Linearity, pointwise};
/// # use shardtensor::{Result, ShardTensor};
/// fn hypot(a: &ShardTensor, b: &ShardTensor) -> Result<ShardTensor> {
///     pointwise("hypot", [a, b], a.dtype(), Linearity::None, |[a, b]| Ok((a.sqr()? + b.sqr()?)?.sqrt()?))
/// }
/// ```
pub fn pointwise<const N: usize>(
    op: &'static str,
    inputs: [&ShardTensor; N],
    dtype: DType,
    linearity: Linearity,
    kernel: impl Fn([&Tensor; N]) -> Result<Tensor>,
) -> Result<ShardTensor> {
    const { assert!(N > 0, "a rule needs an input") };
    run(op, inputs, dtype, linearity, &kernel)
}

fn run<const N: usize>(
    op: &'static str,
    inputs: [&ShardTensor; N],
    dtype: DType,
    linearity: Linearity,
    kernel: &dyn Fn([&Tensor; N]) -> Result<Tensor>,
) -> Result<ShardTensor> {
    check_inputs(op, &inputs)?;
    let kernel = |shares: [&Tensor; N], result: &Spec| match shares[0].elem_count() {
        0 => zeros(result.local_shape(), result.local_dtype(), shares[0].device()),
        _ => share_of_kernel(op, result, kernel(shares)),
    };
    // Operands that are laid out alike are the usual case, and need no plan.
    let spec = inputs[0].spec();
    if spec.dtype() == dtype
        && !spec.sharding().is_partial()
        && inputs[1..].iter().all(|input| input.spec() == spec)
    {
        return ShardTensor::from_share(
            kernel(inputs.map(|input| &input.local), spec)?,
            spec.clone(),
        );
    }
    let shape = broadcast_shape(op, &inputs.map(ShardTensor::spec))?;
    Rule::pointwise(op, &inputs, shape, dtype, linearity).run(&inputs, &|shares, spec| {
        // Terms are in f32, and so is whatever they meet.
        let is_wide = spec.local_dtype() != dtype;
        let expand = |share: &Tensor| {
            Ok(if is_wide { widen(share)? } else { share.clone() }
                .broadcast_as(spec.local_shape())?)
        };
        let shares = shares.iter().map(expand).collect::<Result<Vec<_>>>()?;
        kernel(std::array::from_fn(|index| &shares[index]), spec)
    })
}
