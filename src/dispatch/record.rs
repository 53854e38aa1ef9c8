//! Puts a finished call on the tape.

use std::any::Any;

use super::backward::{Backward, Kept};
use super::handler::{Gradient, Handler, Outputs};
use super::op::{Keep, Op};
use crate::error::Result;
use crate::tensor::ShardTensor;
use crate::tensor::tape::{self, Edge, Step, Visit};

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
        tensor: keep.then(|| tensor.with_edge(None)),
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
    let rule = move |visit: Visit| {
        (backward.gradients, backward.needed) = (visit.gradients.to_vec(), visit.needed.to_vec());
        if tape::is_recording() {
            let of_output = |output| Some(Edge { node: visit.node.clone(), output });
            set_edges(&mut backward, visit.inputs.iter().cloned().chain((0..).map(of_output)));
        }
        let gradients = gradient(&backward);
        // A node that held its own outputs would never be freed.
        set_edges(&mut backward, std::iter::repeat(None));
        backward.gradients.clear();
        gradients.map(Step::Gradients)
    };
    tape::record(op, inputs, &mut outputs.tensors, rule);
}

/// Gives edges to the kept inputs, and then to the kept outputs.
fn set_edges(backward: &mut Backward, edges: impl Iterator<Item = Option<Edge>>) {
    for (kept, edge) in backward.inputs.iter_mut().chain(&mut backward.outputs).zip(edges) {
        if let Some(tensor) = &mut kept.tensor {
            tensor.edge = edge.filter(|_| tensor.dtype().is_float());
        }
    }
}
