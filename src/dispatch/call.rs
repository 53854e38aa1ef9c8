//! Runs an op: checks it, picks its handler, and records it.

use std::hash::Hasher;

use smallvec::SmallVec;

use super::handler::{Handler, Outputs, Run};
use super::op::Op;

use super::{backward, fallback, registry};
use crate::comm::Scope;
use crate::error::{Result, ensure};
use crate::fingerprint::Fingerprint;
use crate::tensor::tape::{self, Recording};
use crate::tensor::{ShardTensor, Spec};

/// Runs an op that has one output. Communicates if its handler does.
#[track_caller]
pub fn call<O: Op>(op: O, inputs: &[&ShardTensor]) -> Result<ShardTensor> {
    let mut outputs = run(op, inputs)?.tensors;
    ensure!(
        outputs.len() == 1,
        O::NAME,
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

/// The name of the handler that a call would use. Does not communicate.
pub fn handler_for<O: Op>(op: &O, inputs: &[&ShardTensor]) -> Result<&'static str> {
    Ok(choose(op, inputs)?.name)
}

fn choose<O: Op>(op: &O, inputs: &[&ShardTensor]) -> Result<&'static Handler<O>> {
    let specs: SmallVec<[&Spec; 4]> = inputs.iter().map(|input| input.spec()).collect();
    check_meshes(O::NAME, &specs)?;
    op.check(&specs)?;
    registry::select(op, &specs)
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
    let handler = choose(&op, inputs)?;

    let mut lineage = Fingerprint::default();
    lineage.write(O::NAME.as_bytes());
    op.hash_attributes(&mut lineage);
    let mut outputs =
        run_handler([O::NAME, handler.name], inputs, lineage, &|| match handler.run {
            Run::Sharded(run) => run(&op, inputs),
            Run::Whole(run) => fallback::on_whole(O::NAME, inputs, &|whole| run(&op, whole)),
        })?;
    if tape::wanted(inputs) {
        backward::record(op, inputs, &mut outputs);
    }
    Ok(outputs)
}

/// The part of a call that is the same for all ops, and so is compiled once.
#[track_caller]
fn run_handler(
    [op, name]: [&'static str; 2],
    inputs: &[&ShardTensor],
    mut lineage: Fingerprint,
    handler: &dyn Fn() -> Result<Outputs>,
) -> Result<Outputs> {
    inputs.iter().for_each(|input| lineage.write_u64(input.lineage));
    let _scope = Scope::of_handler(op, Some(name), lineage.finish());
    let _untaped = Recording::set(false);
    let mut outputs = handler()
        .inspect_err(|error| inputs.iter().for_each(|input| input.mesh().world().spread(error)))?;
    for output in &mut outputs.tensors {
        lineage.write_u64(output.spec.fingerprint());
        (output.lineage, output.edge) = (lineage.finish(), None);
    }
    Ok(outputs)
}
