//! Keeps the gradient of a linear op on the tape, whatever computes it.

use super::call::call;
use super::op::Op;
use crate::error::Result;
use crate::tensor::ShardTensor;
use crate::tensor::tape::{self, Step, Visit};

/// The gradient of an op that is linear in its one input, from `grad`, which is that of its result.
///
/// `transpose` computes it, and may use rules, shares and saved values. The result can still be
/// differentiated, as its own gradient is `op`.
pub fn transposed<O: Op + Clone>(
    op: &O,
    grad: &ShardTensor,
    transpose: impl FnOnce(&ShardTensor) -> Result<ShardTensor>,
) -> Result<ShardTensor> {
    let mut result = [tape::off(|| transpose(grad))?];
    if tape::wanted(&[grad]) {
        let op = op.clone();
        tape::record(O::NAME, &[grad], &mut result, move |visit: Visit| {
            let of_grad = visit.gradients[0].as_ref().map(|gradient| call(op.clone(), &[gradient]));
            Ok(Step::Gradients(vec![of_grad.transpose()?]))
        });
    }
    let [result] = result;
    Ok(result)
}
