//! Faults that users have met in other systems, and errors that users should get.

use shardtensor::Placement::{Partial, Replicate, Shard};
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::nn::loss;
use shardtensor::{Mesh, ReduceOp, Result, ShardTensor, Split, World};

use crate::common::{assert_fails, assert_same, counting, launcher, on_threads, values};

/// 0, 1, 2 and so on, with so many rows on each rank.
pub fn rows(world: &World, dims: &[usize], shares: &[usize]) -> Result<ShardTensor> {
    ShardTensor::from_full(&counting(0, dims), &world.mesh(), Split::from_shares(shares))
}

fn shares(x: &ShardTensor) -> Option<Vec<usize>> {
    x.sharding().split_of(0).map(Split::shares)
}

#[test]
fn uneven_and_empty_shares_give_the_serial_result() {
    on_threads(2, |world| {
        let sum = (rows(world, &[2, 3], &[0, 2])? + rows(world, &[2, 3], &[1, 1])?)?;
        assert_same(&sum.full_tensor()?, &(counting(0, &[2, 3]) * 2.)?);
        assert_eq!(rows(world, &[3, 4], &[2, 1])?.mean_all()?.to_scalar::<f64>()?, 5.5);
        assert_eq!(rows(world, &[1, 4], &[1, 0])?.mean_all()?.to_scalar::<f64>()?, 1.5);
        let x = rows(world, &[10], &[7, 3])?;
        assert!((loss::mse(&x, &x.zeros_like()?)?.to_scalar::<f64>()? - 28.5).abs() < 1e-12);
        assert_eq!(x.argmax(0)?.to_scalar::<u32>()?, 9);
        let terms = x.sum_keepdim(0)?;
        assert_eq!(terms.placements(), [Partial(ReduceOp::Sum)]);
        assert_eq!(values(&(terms + 10.)?.full_tensor()?), [55.]);
        assert_eq!(shares(&rows(world, &[3, 2], &[2, 1])?.flatten_all()?), Some(vec![4, 2]));
        assert_eq!(
            rows(world, &[3], &[3, 0])?.neg()?.affine(1., -1.)?.max(0)?.to_scalar::<f64>()?,
            -1.
        );
        Ok(())
    });
}

#[test]
fn ties_go_to_the_lowest_global_index_and_nan_wins() {
    on_threads(2, |world| {
        let split = Split::scattered(world.comm(), [vec![3, 2], vec![1, 0]][world.rank()].clone())?;
        let x = Tensor::new(&[[0., 1.], [5., 2.], [5., f64::NAN], [5., 9.]], &Device::Cpu)?;
        let x = ShardTensor::from_full(&x, &world.mesh(), split)?;
        assert_eq!(x.argmax(0)?.to_vec1::<u32>()?, [1, 2]);
        assert!(values(&x.max(0)?.full_tensor()?)[1].is_nan());
        Ok(())
    });
}

#[test]
fn random_numbers_have_the_same_bits_on_any_split() {
    let draw = |ranks, placement| {
        let drawn = launcher(ranks).run(|world| {
            world.mesh().set_seed(5);
            let uniform = ShardTensor::rand(0f32, 1., (300, 70), &world.mesh(), &[placement])?;
            let normal = ShardTensor::randn(0f32, 1., (300, 70), &world.mesh(), &[placement])?;
            let kept = uniform.ones_like()?.dropout(0.25)?;
            [uniform, normal, kept]
                .iter()
                .map(|x| Ok(values(&x.full_tensor()?)))
                .collect::<Result<Vec<_>>>()
        });
        drawn.unwrap().swap_remove(0)
    };
    let alone = draw(1, Replicate);
    assert!(alone == draw(3, Shard(0)) && alone == draw(4, Shard(1)));
    for (drawn, (mean, variance)) in alone.iter().zip([(0.5, 1. / 12.), (0., 1.), (1., 1. / 3.)]) {
        let moment =
            |power| drawn.iter().map(|x| (x - mean).powi(power)).sum::<f64>() / drawn.len() as f64;
        assert!(
            moment(1).abs() < 0.02 && (moment(2) / variance - 1.).abs() < 0.03,
            "{} {}",
            moment(1),
            moment(2)
        );
    }
}

#[test]
fn long_and_far_sums_keep_their_digits() {
    on_threads(2, |world| {
        let tenths = ShardTensor::full(0.1f32, (4_000_000, 2), &world.mesh(), &[Shard(0)])?;
        assert!(
            values(&tenths.sum(0)?.full_tensor()?).iter().all(|sum| (sum / 4e5 - 1.).abs() < 1e-5)
        );
        let far = rows(world, &[4], &[1, 3])?.affine(10., 1e4)?.to_dtype(DType::F32)?;
        assert!((far.var(0)?.to_scalar::<f32>()? - 500. / 3.).abs() < 1e-3);
        let halves = ShardTensor::ones(100_000, DType::F16, &world.mesh(), &[Shard(0)])?;
        assert_eq!(values(&halves.mean_all()?.full_tensor()?), [1.]);
        assert_eq!(values(&halves.log_sum_exp(0)?.round()?.full_tensor()?), [13.]);
        let large = rows(world, &[4], &[2, 2])?
            .affine(1., -1.5)?
            .sign()?
            .affine(4e4, 0.)?
            .to_dtype(DType::F16)?;
        assert_eq!(values(&large.sum_all()?.full_tensor()?), [0.]);
        let infinite = ShardTensor::full(f64::INFINITY, 1, &world.mesh(), &[Replicate])?;
        assert_eq!(
            values(&(rows(world, &[2], &[2, 0])?.sum_keepdim(0)? * infinite)?.full_tensor()?),
            [f64::INFINITY]
        );
        Ok(())
    });
}

#[test]
fn ranks_that_compute_different_things_are_caught() {
    let result = launcher(2).run(|world| {
        let x = rows(world, &[4], &[2, 2])?;
        if world.rank() == 0 { (x * 2.)? } else { x }.sum_all()
    });
    assert_fails(result, &["sum", "different tensors"]);
}

#[test]
fn bad_calls_get_an_error_that_says_why() {
    on_threads(2, |world| {
        let (x, v) = (rows(world, &[4, 3], &[1, 3])?, rows(world, &[3], &[3, 0])?);
        assert_fails(&x + &v, &["add", "[4, 3] and [3]", "broadcast_add"]);
        assert_fails(x.broadcast_mul(&x.t()?), &["mul", "[4, 3]", "[3, 4]"]);
        assert_fails(&x + x.to_dtype(DType::F32)?, &["F64 and F32"]);
        assert_fails(x.matmul(&x), &["cannot multiply shapes [4, 3] and [4, 3]"]);
        assert_fails(x.sum(2), &["sum", "2", "[4, 3]"]);
        assert_fails(x.narrow(0, 0, 0)?.max(0), &["max", "no elements"]);
        assert_fails(x.narrow(0, 2, usize::MAX), &["narrow", "dim 0 of [4, 3]"]);
        assert_fails(x.reshape((5, ())), &["cannot reshape [4, 3]"]);
        assert_fails(x.reshape((5, 2)), &["[5, 2] has another number of elements"]);
        assert_fails(x.index_select(&v, 0), &["indices must be integers"]);
        assert_fails(x.to_dtype(DType::I64)?.exp(), &["exp", "needs floats"]);
        assert_fails(ShardTensor::cat(&[&x, &v], 0), &["cat", "input 1"]);
        assert_fails(x.chunk(0, 0), &["chunk"]);
        assert_fails(x.dropout(1.), &["probability"]);
        assert_fails(x.backward(), &["no tensor that requires a gradient"]);
        world.comm().barrier()
    });
}

#[test]
fn bad_values_fail_the_job() {
    let integers = |world: &World| rows(world, &[4], &[2, 2])?.to_dtype(DType::I64);
    let select = |world: &World| rows(world, &[3], &[2, 1])?.index_select(&integers(world)?, 0);
    assert_fails(
        launcher(2).run(select),
        &["rank 1: index_select: index 3 is out of range for dim 0 of [3]"],
    );
    assert_fails(
        launcher(2).run(|world| integers(world)? / integers(world)?),
        &["rank 0", "divided by zero"],
    );
}

#[test]
fn a_tensor_shows_where_it_lies_without_communicating() {
    on_threads(4, |world| {
        let mesh = Mesh::new(world, &[("data", 2), ("model", 2)])?;
        let x = ShardTensor::zeros((5, 8), DType::F32, &mesh, &[Shard(0), Replicate])?;
        if world.rank() == 1 {
            let lines = [
                "ShardTensor(f32 [5, 8] as [Shard(0) shares [3, 2], Replicate] on mesh [data = 2, model = 2])",
                "            all",
                "dim 0 0..3  ranks 0, 1",
                "dim 0 3..5  ranks 2, 3",
            ];
            assert_eq!((x.to_string().as_str(), x.diagram()), (lines[0], lines.join("\n")));
        }
        Ok(())
    });
}

#[test]
fn replicas_that_part_ways_are_caught_at_a_scalar() {
    let result = launcher(4).run(|world| {
        let mesh = Mesh::new(world, &[("data", 2), ("model", 2)])?;
        let x = ShardTensor::ones(4, DType::F32, &mesh, &[Shard(0), Replicate])?;
        if world.rank() % 2 == 1 { (x * 2.)? } else { x }.sum_all()
    });
    assert_fails(result, &["sum", "different tensors"]);
}

#[test]
fn a_seed_reaches_sub_meshes() {
    let draw = |side| {
        let job = launcher(side * side).run(|world| {
            let mesh = Mesh::new(world, &[("data", side), ("model", side)])?;
            mesh.set_seed(7);
            Ok(values(
                &ShardTensor::rand(0f32, 1., 5, &mesh.sub_mesh(&["data"])?, &[Shard(0)])?
                    .full_tensor()?,
            ))
        });
        job.unwrap().swap_remove(0)
    };
    assert_eq!(draw(1), draw(2));
}

#[test]
fn an_empty_view_is_a_share_like_any_other() {
    on_threads(2, |world| {
        let columns = counting(0, &[world.rank(), 3]).narrow(1, 1, 2)?;
        let x = ShardTensor::from_local(columns, &world.mesh(), &[Shard(0)])?;
        assert_eq!(
            values(&x.gt(1.)?.where_cond(&x, &x.neg()?)?.to_dtype(DType::I64)?.full_tensor()?),
            [-1., 2.]
        );
        Ok(())
    });
}
