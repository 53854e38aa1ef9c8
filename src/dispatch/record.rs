//! Puts a finished call on the tape.

use std::any::Any;

use super::backward::{Backward, Kept};
use super::handler::{Gradient, Handler, Outputs};
use super::op::{Keep, Op};
use crate::error::Result;
use crate::tensor::{ShardTensor, tape};

pub(super) fn record<O: Op>(op: O, inputs: &[&ShardTensor], outputs: &mut Outputs) {
    let handler = outputs.handler.and_then(|handler| (handler as &dyn Any).downcast_ref());
    let (gradient, keep) = match handler {
        Some(&Handler::<O> { gradient: Some(gradient), .. }) => (gradient, Keep::All),
        _ => (O::gradient as Gradient<O>, op.keep()),
    };
    attach(O::NAME, keep, inputs, outputs, Box::new(move |backward| gradient(&op, backward)));
}

type Rule = Box<dyn Fn(&Backward) -> Result<Vec<Option<ShardTensor>>> + Send>;

fn attach(
    op: &'static str,
    keep: Keep,
    inputs: &[&ShardTensor],
    outputs: &mut Outputs,
    gradient: Rule,
) {
    let kept = |tensor: &ShardTensor, keep: bool| Kept {
        spec: tensor.spec.clone(),
        tensor: keep.then(|| tensor.detach()),
    };
    let keeps_input = |index| [Keep::All, Keep::Inputs, Keep::Input(index)].contains(&keep);
    let mut backward = Backward {
        op,
        inputs: inputs
            .iter()
            .enumerate()
            .map(|(index, input)| kept(input, keeps_input(index)))
            .collect(),
        outputs: outputs
            .tensors
            .iter()
            .map(|output| kept(output, matches!(keep, Keep::All | Keep::Outputs)))
            .collect(),
        saved: outputs.saved.take(),
        gradients: Vec::new(),
        needed: Vec::new(),
    };
    let rule = move |gradients, needed: &[bool]| {
        (backward.gradients, backward.needed) = (gradients, needed.to_vec());
        gradient(&backward)
    };
    tape::record(op, inputs, &mut outputs.tensors, Box::new(rule));
}
