//! Runs an op that has only a one-device implementation, and says what that costs.

use candle_core::Tensor;

use super::handler::Outputs;
use crate::error::{Error, Result, ensure, say};
use crate::local::device::check_for_candle;
use crate::tensor::{ShardTensor, Spec};
use crate::world::Mesh;

type OnWhole<'a> = &'a dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>>;

pub(super) fn on_whole(op: &'static str, inputs: &[&ShardTensor], run: OnWhole) -> Result<Outputs> {
    let mesh = inputs
        .first()
        .ok_or_else(|| Error::invalid(op, "the op has no input to take a mesh from"))?
        .mesh();
    let sharded = |input: &&&ShardTensor| {
        input
            .spec
            .axes()
            .iter()
            .zip(mesh.shape())
            .any(|(along, &ranks)| along.sharded().is_some() && ranks > 1)
    };
    let bytes: usize = inputs.iter().filter(sharded).map(|input| input.spec.bytes()).sum();
    if bytes > 0 {
        let cost =
            format!("no sharded handler accepts {inputs:?}, so every rank needs all {bytes} bytes");
        announce_gather(op, mesh, &cost)?;
    }
    let replicated = mesh.replicated();
    let whole = inputs
        .iter()
        .map(|input| Ok(input.redistribute(&replicated)?.local))
        .collect::<Result<Vec<_>>>()?;
    whole.iter().try_for_each(|input| check_for_candle(op, input))?;
    let wrap = |output: Tensor| {
        let spec = Spec::new(output.shape(), output.dtype(), mesh, &replicated)?;
        ShardTensor::from_share(output, spec)
    };
    Ok(run(&whole.iter().collect::<Vec<_>>())?
        .into_iter()
        .map(wrap)
        .collect::<Result<Vec<_>>>()?
        .into())
}

/// Warns once of a gather, or in strict mode refuses it.
pub(crate) fn announce_gather(op: &'static str, mesh: &Mesh, cost: &str) -> Result<()> {
    ensure!(!mesh.world().settings().strict, op, "{cost}, which strict mode forbids");
    if mesh.comm()?.rank() == 0 && mesh.world().is_first_warning(op) {
        say!("warning: {op}: {cost}; gathering them");
    }
    Ok(())
}
