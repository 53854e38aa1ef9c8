//! Keeps the gradient of a linear op on the tape, whatever computes it.

use super::backward::Backward;
use super::call::call;
use super::op::{Keep, Op};
use crate::error::{Result, ensure};
use crate::tensor::ShardTensor;
use crate::tensor::tape::{self, Step, Visit};

impl Backward {
    /// The gradient of an op that is linear in its only input, and so keeps [nothing](Keep::Nothing).
    ///
    /// `transpose` computes it from that of the result, and may use rules, shares and a saved plan. It
    /// can still be differentiated, as its own gradient is `op`.
    pub fn transposed<O: Op + Clone>(
        &self,
        op: &O,
        transpose: impl FnOnce(&ShardTensor) -> Result<ShardTensor>,
    ) -> Result<Vec<Option<ShardTensor>>> {
        let is_linear = (self.inputs.len(), self.outputs.len(), op.keep()) == (1, 1, Keep::Nothing);
        ensure!(
            is_linear,
            O::NAME,
            "`transposed` is for a linear op of one input and one output, which has `Keep::Nothing`"
        );
        Ok(vec![Some(transposed(op, &self.grad()?, transpose)?)])
    }
}

/// `transpose` of `grad`, with `op` as its gradient.
pub(crate) fn transposed<O: Op + Clone>(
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
