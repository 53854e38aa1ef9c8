//! What all rules ask of their inputs, and the outputs that follow from those.

use candle_core::{DType, Shape, Tensor};

use crate::dispatch::check_meshes;
use crate::error::{Result, ensure};
use crate::local::cast::cast;
use crate::local::number::accumulator;
use crate::tensor::{ShardTensor, Spec, refused, tape};

/// A rule on the tape would lose the gradient in silence.
pub(super) fn check_inputs(op: &'static str, inputs: &[&ShardTensor]) -> Result<()> {
    ensure!(
        !tape::wanted(inputs) || tape::leave(),
        op,
        "a rule has no gradient: use it within a handler, or detach its inputs"
    );
    inputs.array_windows().try_for_each(|[a, b]| check_meshes(op, &[a.spec(), b.spec()]))
}

/// The result of a kernel, which must have these dims and the dtype of a share of `spec`.
pub(super) fn of_kernel(
    op: &'static str,
    spec: &Spec,
    dims: &[usize],
    result: Result<Tensor>,
) -> Result<Tensor> {
    let reason = match result {
        Ok(got)
            if got.dims() != dims
                || ![spec.dtype(), accumulator(spec.dtype())].contains(&got.dtype()) =>
        {
            let [got_dtype, dtype] = [got.dtype(), spec.dtype()].map(|dtype| dtype.as_str());
            format!(
                "the kernel gave {got_dtype} {:?}, but on this rank must give {dtype} {dims:?}",
                got.dims()
            )
        }
        // It is not one that all ranks have, as those with nothing to do skip the kernel.
        Err(error) if error.is_shared() => {
            error.to_string().trim_start_matches(&format!("{op}: ")).into()
        }
        result => return result,
    };
    Err(spec.mesh().comm()?.fail(op, reason))
}

/// [`of_kernel`] for a share of `spec`, which a kernel may leave in f32.
pub(super) fn share_of_kernel(
    op: &'static str,
    spec: &Spec,
    result: Result<Tensor>,
) -> Result<Tensor> {
    let share = of_kernel(op, spec, spec.local_shape().dims(), result)?;
    if share.dtype() == spec.dtype() { Ok(share) } else { cast(&share, spec.local_dtype()) }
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
