//! What all rules ask of their inputs, and the outputs that follow from those.

use candle_core::{DType, Shape};

use crate::dispatch::check_meshes;
use crate::error::{Result, ensure};
use crate::tensor::{ShardTensor, Spec, refused, tape};

/// A rule on the tape would lose the gradient in silence.
pub(super) fn check_inputs(op: &'static str, inputs: &[&ShardTensor]) -> Result<()> {
    ensure!(
        !tape::wanted(inputs),
        op,
        "a rule has no gradient: use it within a handler, or detach its inputs"
    );
    inputs.array_windows().try_for_each(|[a, b]| check_meshes(op, &[a.spec(), b.spec()]))
}

/// The shape to which all these broadcast.
pub(super) fn broadcast_shape(op: &'static str, specs: &[&Spec]) -> Result<Shape> {
    let merge = |shape: Shape, spec: &&Spec| {
        shape.broadcast_shape_binary_op(spec.shape(), op).map_err(|error| refused(op, error))
    };
    specs.iter().try_fold(Shape::from(()), merge)
}

/// The declaration of one output that is like an input.
pub(crate) fn like(input: &Spec) -> Option<Vec<(Shape, DType)>> {
    Some(vec![(input.shape().clone(), input.dtype())])
}

/// The same for one that has the shape to which the inputs broadcast.
pub(crate) fn broadcast(inputs: &[&Spec], dtype: DType) -> Option<Vec<(Shape, DType)>> {
    Some(vec![(broadcast_shape("", inputs).ok()?, dtype)])
}
