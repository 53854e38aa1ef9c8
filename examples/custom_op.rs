//! Registers a ring op with a gradient: the pull of all particles on each, without any rank ever
//! holding more than two blocks of them.

mod common;

use std::process::ExitCode;

use shardtensor::Placement::Shard;
use shardtensor::candle::Tensor;
use shardtensor::dispatch::{self, Backward, Handler, Op, Outputs};
use shardtensor::{Error, Result, ShardTensor, World};

/// `f[i] = Σ_j (x[j] - x[i]) exp(-|x[j] - x[i]|² / width²)`.
#[derive(Debug)]
struct Forces {
    width: f64,
}

impl Op for Forces {
    const NAME: &str = "forces";

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        // A pair pulls both ways, so its term depends on the difference of the two gradients.
        let of_x = sum_over_pairs(&[backward.input(0)?, &backward.grad()?], |differences| {
            let [d, g] = differences else { unreachable!() };
            let along = d.broadcast_mul(&(d * g)?.sum_keepdim(2)?)?;
            Ok((g - (along * (2. / self.width.powi(2)))?)?.broadcast_mul(&self.strength(d)?)?)
        });
        Ok(vec![Some(of_x?)])
    }
}

impl Forces {
    fn strength(&self, d: &Tensor) -> Result<Tensor> {
        Ok((d.sqr()?.sum_keepdim(2)? / -self.width.powi(2))?.exp()?)
    }
}

fn by_ring(op: &Forces, inputs: &[&ShardTensor]) -> Result<Outputs> {
    Ok(sum_over_pairs(inputs, |d| Ok(d[0].broadcast_mul(&op.strength(&d[0])?)?))?.into())
}

shardtensor::register!(
    Handler::new("ring", by_ring).when(|_, specs| specs[0].sharding().placements() == [Shard(0)])
);

/// For each row `i`, sums a term over all rows `j`. `term` gets `t[j] - t[i]` of each tensor `t`,
/// as `[mine, theirs, 3]`. The next block travels while this one is worked on.
fn sum_over_pairs(
    tensors: &[&ShardTensor],
    term: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<ShardTensor> {
    let comm = tensors[0].mesh().comm()?;
    let mine = tensors.iter().map(|tensor| tensor.to_local()).collect::<Result<Vec<_>>>()?;
    let (mut block, mut total) = (mine.clone(), mine[0].zeros_like()?);
    for step in 1..=comm.size() {
        let next = (step < comm.size()).then(|| comm.ring_shift(&block)).transpose()?;
        if total.elem_count() > 0 && block[0].elem_count() > 0 {
            let difference = |(mine, theirs): (&Tensor, &Tensor)| {
                theirs.unsqueeze(0)?.broadcast_sub(&mine.unsqueeze(1)?)
            };
            let differences =
                mine.iter().zip(&block).map(difference).collect::<Result<Vec<_>, _>>()?;
            total = (total + term(&differences)?.sum(1)?)?;
        }
        block = next.map_or(Ok(block), |next| next.wait())?;
    }
    ShardTensor::from_share(total, tensors[0].spec().clone())
}

/// Checks the op against the same sum in built-in ops, which hold all pairs at once.
fn check(world: &World) -> Result<()> {
    let x = ShardTensor::rand(0f64, 1., (203, 3), &world.mesh(), &[Shard(0)])?.requires_grad();
    let ring = dispatch::call(Forces { width: 0.3 }, &[&x])?;
    let d = x.unsqueeze(0)?.broadcast_sub(&x.unsqueeze(1)?)?;
    let dense = d.broadcast_mul(&(d.sqr()?.sum_keepdim(2)? / -0.09)?.exp()?)?.sum(1)?;

    let gradient = |forces: &ShardTensor| {
        let gradients = forces.sqr()?.mean_all()?.backward()?;
        gradients.get(&x).cloned().ok_or_else(|| Error::other("no gradient"))
    };
    let error =
        |a: &ShardTensor, b: &ShardTensor| ((a - b)?.norm()? / b.norm()?)?.to_scalar::<f64>();
    let errors = [error(&ring, &dense)?, error(&gradient(&ring)?, &gradient(&dense)?)?];
    if world.rank() == 0 {
        println!(
            "{}\nrelative error: {:.1e} in the forces, {:.1e} in their gradient",
            ring.diagram(),
            errors[0],
            errors[1]
        );
    }
    if errors.iter().all(|&error| error < 1e-12) {
        Ok(())
    } else {
        Err(Error::other("the ring disagrees with the dense sum"))
    }
}

fn main() -> ExitCode {
    common::main(check)
}
