//! Trades time for memory: keeps a function's inputs, and runs it again in backward.

use crate::dispatch::{Precision, autocast};
use crate::error::{Result, ensure};
use crate::tensor::ShardTensor;
use crate::tensor::tape::{self, Recording, State, Step, Visit, Watch};

/// Runs `f` off the tape now, and once more on it when backward gets here, so that nothing between
/// its inputs and its outputs is kept. Communicates as `f` does.
///
/// Tensors and parameters that `f` captures get their gradients too, and random draws repeat.
/// Layers are cheap to clone into the closure.
///
/// ```
/// # use shardtensor::nn::{Mlp, Module, Weights};
/// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, recompute};
/// Launcher::new().ranks(2).run(|world| {
///     let weights = Weights::seeded(0, &world.mesh());
///     let mlp = Mlp::new(&[4, 64, 4], &weights)?;
///     let x = ShardTensor::rand(0f32, 1., (10, 4), &world.mesh(), &[Shard(0)])?;
///     let [y] = recompute([&x], move |[x]| Ok([mlp.forward(x)?]))?;
///     assert!(y.backward()?.get(&weights.params()[0]).is_some());
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[track_caller]
pub fn recompute<const N: usize, const M: usize>(
    inputs: [&ShardTensor; N],
    f: impl Fn([&ShardTensor; N]) -> Result<[ShardTensor; M]> + Send + 'static,
) -> Result<[ShardTensor; M]> {
    const OP: &str = "recompute";
    ensure!(N > 0, OP, "there must be an input");
    if !tape::is_recording() {
        return f(inputs);
    }
    let world = inputs[0].mesh().world().clone();
    let (draws, precision) = (world.draws().clone(), Precision::current());
    let mut outputs = tape::off(|| f(inputs))?;
    let kept = inputs.map(|input| input.with_edge(None));
    let lineages = outputs.each_ref().map(|output| output.lineage);
    let replay = move |visit: Visit| {
        let inputs: [_; N] = std::array::from_fn(|at| kept[at].with_edge(visit.inputs[at].clone()));
        let _as_in_forward = (Recording::set(true), Watch::set(false));
        let later = std::mem::replace(&mut *world.draws(), draws.clone());
        let outputs = autocast(precision, || f(inputs.each_ref()));
        *world.draws() = later;
        let outputs = outputs?;
        let same = outputs.each_ref().map(|output| output.lineage) == lineages;
        ensure!(
            same,
            OP,
            "the function did something else the second time; was a parameter changed before backward, or a tensor made inside from local data?"
        );
        Ok(Step::Replayed(outputs.to_vec()))
    };
    let inputs = inputs.iter().map(|input| input.edge.clone()).collect();
    tape::attach(
        OP,
        State::Recorded { inputs, rule: Box::new(replay), is_open: true },
        &mut outputs,
    );
    Ok(outputs)
}
