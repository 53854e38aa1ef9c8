//! Runs plain candle code on each rank's share, with candle's own gradients.

use candle_core::{Tensor, Var};

use crate::comm::Scope;
use crate::dispatch::check_meshes;
use crate::error::{Error, Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::copy::compact;
use crate::local::device::{check_for_candle, zeros};
use crate::local::dims::with_len;
use crate::local::fill::identity;
use crate::sharding::{Along, Placement, Sharding};
use crate::tensor::tape::{self, Step, Visit};
use crate::tensor::{ShardTensor, Spec};

const OP: &str = "local_map";

/// Calls `f` on this rank's shares of `inputs` and `weights`, and joins the ranks' results into a
/// tensor with the given sharding. Communicates the results' shapes, and the rows of any
/// operand that is as long as the first input but split otherwise.
///
/// It is yours to see that this equals `f` on the whole tensors, as it does when `f` treats rows
/// independently. Inputs and weights get their gradients from candle, which gives none or a wrong
/// one for some ops: a missing one is an error, and [`testing`](crate::testing) finds wrong ones.
/// Those gradients cannot be differentiated again.
///
/// ```
/// # use shardtensor::{Launcher, Placement::{Replicate, Shard}, ShardTensor, local_map};
/// use shardtensor::candle::Module;
/// Launcher::new().ranks(2).run(|world| {
///     let x = ShardTensor::rand(0f32, 1., (10, 4), &world.mesh(), &[Shard(0)])?;
///     let w = ShardTensor::rand(0f32, 1., (3, 4), &world.mesh(), &[Replicate])?.requires_grad();
///     let y = local_map(&[&x], &[&w], &[Shard(0)], |inputs, weights| {
///         candle_nn::Linear::new(weights[0].clone(), None).forward(&inputs[0])
///     })?;
///     assert_eq!(y.backward()?.get(&w).unwrap().dims(), [3, 4]);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[track_caller]
pub fn local_map(
    inputs: &[&ShardTensor],
    weights: &[&ShardTensor],
    output: impl Into<Sharding>,
    f: impl Fn(&[Tensor], &[Tensor]) -> candle_core::Result<Tensor>,
) -> Result<ShardTensor> {
    let lead = inputs.first().ok_or_else(|| Error::invalid(OP, "there must be an input"))?;
    check_meshes(
        OP,
        &inputs.iter().chain(weights).map(|operand| operand.spec()).collect::<Vec<_>>(),
    )?;
    let operands = inputs
        .iter()
        .chain(weights)
        .map(|operand| aligned(operand, lead))
        .collect::<Result<Vec<_>>>()?;
    let operands: Vec<&ShardTensor> = operands.iter().collect();
    let lineage = fingerprint(operands.iter().map(|operand| operand.lineage).collect::<Vec<_>>());
    let (_scope, output, taped) =
        (Scope::enter(OP, lineage), output.into(), tape::wanted(&operands));

    let fail = |error: &Error| lead.mesh().world().fail_unless_shared(error);
    operands.iter().try_for_each(|x| check_for_candle(OP, &x.local)).inspect_err(fail)?;

    let variable = |operand: &&ShardTensor| match taped
        && operand.track_op()
        && operand.local.elem_count() > 0
    {
        true => Ok(Var::from_tensor(&operand.local)?.into_inner()),
        false => Ok(operand.local.clone()),
    };
    let shares = operands.iter().map(variable).collect::<Result<Vec<_>>>()?;
    let result = match f(&shares[..inputs.len()], &shares[inputs.len()..]) {
        Err(_) if lead.local.elem_count() == 0 => {
            without_rows(&operands[..inputs.len()], &output, |rows| {
                f(rows, &shares[inputs.len()..])
            })
        }
        result => result.map_err(Error::from),
    };
    let result = result.inspect_err(fail)?;

    let mut joined = ShardTensor::from_local(compact(&result.detach())?, lead.mesh(), &output)?;
    joined.spec = joined.spec.with_sharding(OP, in_order_of(lead, &joined, &output)?)?;
    let mut outputs = [joined.with_lineage(fingerprint((OP, lineage)))];
    if taped {
        let specs: Vec<Spec> = operands.iter().map(|operand| operand.spec.clone()).collect();
        let spec = outputs[0].spec.clone();
        let rule = move |visit: Visit| {
            let Some(gradient) = &visit.gradients[0] else {
                return Ok(Step::Gradients(vec![None; specs.len()]));
            };
            tape::leave();
            let operands = shares.iter().zip(&specs).zip(visit.needed);
            backward(&result, &spec, &gradient.reduced()?.local, operands).map(Step::Gradients)
        };
        tape::record(OP, &operands, &mut outputs, rule);
    }
    let [joined] = outputs;
    Ok(joined)
}

/// An operand with no sum pending, and with the rows of `lead` on each axis where it has as many.
fn aligned(operand: &ShardTensor, lead: &ShardTensor) -> Result<ShardTensor> {
    let reduced = operand.sharding().reduced();
    let axes = reduced.axes().iter().zip(lead.spec.axes()).map(|(along, lead)| {
        match along.sharded().zip(lead.sharded()) {
            Some(((dim, own), (_, rows))) if own.len() == rows.len() => {
                Along::shard(dim, rows.clone())
            }
            _ => along.clone(),
        }
    });
    operand.redistribute(Sharding::from_axes(axes))
}

/// The sharding of a result whose rows follow those of `lead`, which matters if they are scattered.
fn in_order_of(lead: &ShardTensor, result: &ShardTensor, asked: &Sharding) -> Result<Sharding> {
    let mut sharding = result.sharding().clone();
    for ((along, lead), asked) in result.spec.axes().iter().zip(lead.spec.axes()).zip(asked.axes())
    {
        if let (Some((dim, split)), Some((_, rows)), None) =
            (along.sharded(), lead.sharded(), &asked.split)
            && rows.is_scattered()
        {
            let same = rows.resized(split.len()).filter(|rows| rows.shares() == split.shares());
            let unknown = || {
                Error::invalid(
                    OP,
                    format!(
                        "the result has {split:?}, which do not follow the input's {rows:?}; give its split"
                    ),
                )
            };
            sharding = sharding.with_split(dim, same.ok_or_else(unknown)?);
        }
    }
    Ok(sharding)
}

/// The result of a rank without rows. Many candle ops refuse those, so its shape comes from one
/// row of zeros.
fn without_rows(
    inputs: &[&ShardTensor],
    output: &Sharding,
    f: impl Fn(&[Tensor]) -> candle_core::Result<Tensor>,
) -> Result<Tensor> {
    let one_row = |input: &&ShardTensor| match input.local.elem_count() {
        0 => zeros(
            input.local.dims().iter().map(|&len| len.max(1)).collect::<Vec<_>>(),
            input.dtype(),
            input.device(),
        ),
        _ => Ok(input.local.clone()),
    };
    let sample = f(&inputs.iter().map(one_row).collect::<Result<Vec<_>>>()?)?;
    let mut dims = sample.dims().to_vec();
    for (along, placement) in inputs[0].spec.axes().iter().zip(output.placements()) {
        if let (Some((rows, _)), Placement::Shard(dim)) = (along.sharded(), placement)
            && inputs[0].local.dims()[rows] == 0
            && dim < dims.len()
        {
            dims = with_len(&dims, dim, 0);
        }
    }
    if let Some(op) = output.axes().iter().find_map(Along::partial) {
        return identity(op, &dims.into(), sample.dtype(), sample.device());
    }
    zeros(dims, sample.dtype(), sample.device())
}

fn backward<'a>(
    result: &Tensor,
    output: &Spec,
    gradient: &Tensor,
    operands: impl Iterator<Item = ((&'a Tensor, &'a Spec), &'a bool)> + Clone,
) -> Result<Vec<Option<ShardTensor>>> {
    let summed =
        output.axes().iter().all(|along| along.partial().is_none() || *along == Along::SUM);
    ensure!(
        summed,
        OP,
        "only a sum of the ranks' results has a gradient, not {:?}",
        output.sharding()
    );
    let idle =
        result.elem_count() == 0 || operands.clone().any(|((share, _), _)| share.elem_count() == 0);
    let store = (result.elem_count() > 0).then(|| result.mul(gradient)?.backward()).transpose()?;
    let of_operand = |(index, ((share, spec), &needed)): (usize, ((&Tensor, &Spec), &bool))| {
        let found = match store.as_ref().and_then(|store| store.get(share)) {
            _ if !needed => return Ok(None),
            Some(found) => found.detach(),
            None if idle => zeros(share.shape(), share.dtype(), share.device())?,
            None => {
                let reason = format!(
                    "candle gave no gradient for operand {index}: the closure ignores it, or uses an op without one, such as a fused norm or softmax"
                );
                return Err(Error::data(OP, reason));
            }
        };
        // Where the ranks computed different things from one replica, each has a term of its gradient.
        let terms =
            spec.axes().iter().zip(output.axes()).map(|(along, result)| match (along, result) {
                _ if *along == Along::REPLICATE && *result != Along::REPLICATE => Along::SUM,
                _ => along.clone(),
            });
        ShardTensor::from_share(found, spec.with_sharding(OP, Sharding::from_axes(terms))?)
            .map(Some)
    };
    operands.enumerate().map(of_operand).collect()
}
