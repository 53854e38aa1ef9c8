//! Runs an op: checks it, picks its handler, and records it.

use std::any::TypeId;
use std::cell::Cell;
use std::hash::Hasher;

use candle_core::{DType, Shape};
use smallvec::SmallVec;

use super::autocast::Precision;
use super::handler::{Handler, Outputs, Run};
use super::op::Op;
use super::registry::{self, HandlerInfo, Registration, Selected};
use super::{fallback, record};
use crate::comm::Scope;
use crate::error::{Error, Result, ensure};
use crate::tensor::tape::{self, Recording};
use crate::tensor::{ShardTensor, Spec};

thread_local! {
    /// The op and the priority of the innermost handler that is running.
    static RUNNING: Cell<Option<(TypeId, i32)>> = const { Cell::new(None) };
}

/// Runs an op that has one output. Communicates if its handler does.
#[track_caller]
pub fn call<O: Op>(op: O, inputs: &[&ShardTensor]) -> Result<ShardTensor> {
    only(O::NAME, run(op, inputs))
}

fn only(op: &'static str, outputs: Result<Outputs>) -> Result<ShardTensor> {
    let mut outputs = outputs?.tensors;
    ensure!(
        outputs.len() == 1,
        op,
        "the op has {} outputs; run it with `call_many`",
        outputs.len()
    );
    Ok(outputs.swap_remove(0))
}

/// Runs an op that has any number of outputs. Communicates if its handler does.
#[track_caller]
pub fn call_many<O: Op>(op: O, inputs: &[&ShardTensor]) -> Result<Vec<ShardTensor>> {
    Ok(run(op, inputs)?.tensors.into_vec())
}

/// Within a handler, hands its call on to the best handler of a lower priority. Communicates if that
/// handler does.
///
/// The gradient sees only the outer call, so other `inputs` should hold the same values, perhaps under
/// another sharding. Returning the result as it is keeps what that handler saved, and its gradient.
#[track_caller]
pub fn call_next<O: Op>(op: &O, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let running = RUNNING.get().filter(|running| running.0 == TypeId::of::<O>());
    ensure!(running.is_some(), O::NAME, "only a handler of this op may use `call_next`");
    dispatch(op, inputs, running.map(|(_, priority)| priority))
}

/// The name of the handler that a call would use. Does not communicate.
pub fn handler_for<O: Op>(op: &O, inputs: &[&ShardTensor]) -> Result<&'static str> {
    Ok(choose(op, &specs(inputs), None)?.0.name)
}

fn specs<'a>(inputs: &[&'a ShardTensor]) -> SmallVec<[&'a Spec; 4]> {
    inputs.iter().map(|input| input.spec()).collect()
}

fn choose<O: Op>(
    op: &O,
    specs: &[&Spec],
    below: Option<i32>,
) -> Result<(&'static Handler<O>, Selected)> {
    check_meshes(O::NAME, specs)?;
    op.check(specs)?;
    registry::select(op, specs, below)
}

pub(crate) fn check_meshes(op: &'static str, specs: &[&Spec]) -> Result<()> {
    for pair in specs.windows(2) {
        let (a, b) = (pair[0].mesh(), pair[1].mesh());
        ensure!(a.world() == b.world(), op, "the inputs are of different worlds");
        ensure!(a == b, op, "the inputs are on different meshes: {a:?} and {b:?}");
    }
    Ok(())
}

#[track_caller]
fn run<O: Op>(op: O, inputs: &[&ShardTensor]) -> Result<Outputs> {
    // A handler has chosen the dtypes of the ops that it calls.
    let precision = if RUNNING.get().is_none() { Precision::current() } else { Precision::F32 };
    let converted = precision.convert(op.cast(), inputs)?;
    let converted = converted.as_ref().map(Vec::from_iter);
    let inputs = converted.as_deref().unwrap_or(inputs);
    let mut outputs = dispatch(&op, inputs, None)?;
    if tape::wanted(inputs) {
        record::record(op, inputs, &mut outputs);
    }
    Ok(outputs)
}

#[track_caller]
fn dispatch<O: Op>(op: &O, inputs: &[&ShardTensor], below: Option<i32>) -> Result<Outputs> {
    let specs = specs(inputs);
    let (handler, mut selected) = choose(op, &specs, below)?;
    op.hash_attributes(&mut selected.lineage);
    let run = || match handler.run {
        Run::Sharded(run) => run(op, inputs),
        Run::Whole(run) => fallback::on_whole(O::NAME, inputs, &|whole| run(op, whole)),
    };
    run_handler(selected, inputs, &run, &|| op.outputs(&specs))
}

/// The part of a call that is the same for all ops, and so is compiled once.
#[track_caller]
fn run_handler(
    Selected { registration, is_built_in, mut lineage }: Selected,
    inputs: &[&ShardTensor],
    run: &dyn Fn() -> Result<Outputs>,
    declared: &dyn Fn() -> Option<Vec<(Shape, DType)>>,
) -> Result<Outputs> {
    let &Registration { op, info: HandlerInfo { name, priority }, .. } = registration;
    inputs.iter().for_each(|input| lineage.write_u64(input.lineage));
    let _scope = Scope::of_handler(op, Some(name), lineage.finish());
    let _untaped = Recording::set(false);
    let _outer = Outer(RUNNING.replace(Some((registration.op_type, priority))));
    let fail = |error: &Error| {
        inputs.iter().for_each(|input| input.mesh().world().fail_unless_shared(error));
    };
    let mut outputs = run().inspect_err(fail)?;
    // Tests hold the built-in handlers to the declarations, which spares each call the cost.
    if (!is_built_in || cfg!(debug_assertions))
        && let Some(declared) = declared()
    {
        check_outputs([op, name], &outputs, &declared).inspect_err(fail)?;
    }
    if registration.has_gradient {
        outputs.handler = Some(registration.handler);
    }
    for output in &mut outputs.tensors {
        lineage.write_u64(output.spec.fingerprint());
        (output.lineage, output.edge) = (lineage.finish(), None);
    }
    Ok(outputs)
}

/// Puts the handler that ran before back into [`RUNNING`].
struct Outer(Option<(TypeId, i32)>);

impl Drop for Outer {
    fn drop(&mut self) {
        RUNNING.set(self.0);
    }
}

fn check_outputs(
    [op, handler]: [&'static str; 2],
    outputs: &Outputs,
    declared: &[(Shape, DType)],
) -> Result<()> {
    let got = outputs.tensors.iter().map(|output| (output.shape().clone(), output.dtype()));
    let got = Vec::from_iter(got);
    if got == declared {
        return Ok(());
    }
    let [got, declared] = [&got[..], declared].map(|outputs| {
        let each = outputs.iter().map(|(shape, dtype)| format!("{} {shape:?}", dtype.as_str()));
        Vec::from_iter(each).join(", ")
    });
    Err(Error::data(
        op,
        format!("the handler {handler} returned ({got}), but the op declares ({declared})"),
    ))
}
