//! Random programs on random shardings, against one rank.

use rand::prelude::*;
use shardtensor::testing::{Checker, sample};
use shardtensor::{Placement, Result, ShardTensor, Sharding};

/// One op on the newest of `values`, and perhaps on an older one.
fn step(rng: &mut StdRng, values: &[ShardTensor]) -> Result<ShardTensor> {
    let x = &values[values.len() - 1];
    if x.rank() == 0 {
        return values[rng.random_range(0..2)].broadcast_mul(x);
    }
    let (dim, other) = (rng.random_range(0..x.rank()), rng.random_range(0..x.rank()));
    let len = x.dims()[dim];
    let fits = |y: &&ShardTensor| x.shape().broadcast_shape_binary_op(y.shape(), "").is_ok();
    let y = values.iter().filter(fits).choose(rng).unwrap();
    let picks = ShardTensor::rand(0f64, len as f64, 4, x.mesh(), x.mesh().replicated())?
        .to_dtype(shardtensor::candle::DType::I64)?;
    match rng.random_range(0..20) {
        0 => x.tanh(),
        1 => x.affine(0.7, [0., 0.3][dim % 2]),
        2 | 3 => x.broadcast_add(y),
        4 => x.broadcast_mul(y),
        5 => x.broadcast_div(&y.exp()?),
        6 => x.sum(dim),
        7 => x.mean_keepdim(dim),
        8 => x.softmax(dim),
        9 => x.log_sum_exp(dim),
        10 => x.cumsum(dim),
        11 => x.transpose(dim, other),
        12 => x.flatten(dim.min(other), dim.max(other)),
        13 => x.reshape((len, ())),
        14 => x.narrow(dim, len / 3, len - len / 3),
        15 => ShardTensor::cat(&[x, &x.sin()?], dim),
        16 => x.index_select(&picks, dim),
        17 => x.index_add(&picks, &x.index_select(&picks, dim)?.cos()?, dim),
        18 if x.rank() >= 2 => x.matmul(&x.t()?)?.tanh(),
        _ => {
            let mut placements = vec![Placement::Replicate; x.mesh().shape().len()];
            placements[0] = Placement::Shard(dim);
            x.redistribute(Sharding::from(&placements))
        }
    }
}

#[test]
fn random_programs_give_the_values_and_gradients_of_one_rank() {
    let inputs = [sample(&[4, 3], 1), sample(&[3], 2), sample(&[2, 4, 3], 3)];
    for seed in 0..120 {
        let program = |inputs: &[ShardTensor]| {
            let (rng, mut values) = (&mut StdRng::seed_from_u64(seed), inputs.to_vec());
            for _ in 0..rng.random_range(3..=8) {
                values.push(step(rng, &values)?);
            }
            Ok(values.swap_remove(values.len() - 1))
        };
        let checker =
            Checker::new().ranks(&[[2, 3, 4, 4, 6][seed as usize % 5]]).layouts(4).seed(seed);
        checker.check(&inputs, program).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
}
