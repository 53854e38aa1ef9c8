//! Sorting against the standard library's, what it moves, and the refusals of the ops around it.

use std::cmp::Ordering;

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::testing::{Layouts, sample};
use shardtensor::{Result, ShardTensor};

use crate::common::{assert_fails, bytes_moved, counting, on_ranks, on_threads, values};

/// The indices that sort each line.
fn by_hand(all: &[f64], len: usize, ascending: bool) -> Vec<usize> {
    let order = |a: f64, b: f64| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
    let sort = |line: &[f64]| {
        let mut ids = Vec::from_iter(0..len);
        let turn = |order: Ordering| if ascending { order } else { order.reverse() };
        ids.sort_by(|&a, &b| turn(order(line[a], line[b])));
        ids
    };
    all.chunks(len.max(1)).flat_map(sort).collect()
}

fn bits(values: impl IntoIterator<Item = f64>) -> Vec<u64> {
    values.into_iter().map(|value| if value.is_nan() { 0 } else { !value.to_bits() }).collect()
}

#[test]
fn it_is_stable_with_the_same_bits_on_any_layout() {
    const FLOATS: [f64; 9] =
        [f64::NAN, -0., 0., f64::INFINITY, -f64::NAN, f64::NEG_INFINITY, 1.5, -2., 1e-40];
    let integers = [i64::MIN, -40_000, -1, 0, 1, 200, 1 << 31, 1 << 52, i64::MAX];
    on_ranks(&[1, 2, 5, 6], |world| {
        let mut layouts = Layouts::new(world.size() as u64);
        for dims in [&[0][..], &[1], &[300], &[2, 41], &[7, 13], &[2, 0], &[0, 4], &[2, 3, 9]] {
            let picks =
                Vec::from_iter(values(&sample(dims, 3)).iter().map(|x| (4.5 * (x + 1.)) as usize));
            let floats = Tensor::from_iter(picks.iter().map(|&at| FLOATS[at]), &Device::Cpu)?;
            let integers = Tensor::from_iter(picks.iter().map(|&at| integers[at]), &Device::Cpu)?;
            use DType::*;
            for (turn, dtype) in
                [F64, F32, BF16, F16, I64, I32, I16, U32, U8].into_iter().enumerate()
            {
                let whole = if dtype.is_int() { &integers } else { &floats }
                    .to_dtype(dtype)?
                    .reshape(dims)?;
                let (mesh, last) = (layouts.mesh(world)?, dims.len() - 1);
                let x = match turn % 2 {
                    0 => ShardTensor::from_full(&whole, &world.mesh(), &[Shard(last)])?,
                    _ => {
                        let sharding = layouts.sharding(dims, &mesh, shardtensor::ReduceOp::Sum)?;
                        ShardTensor::from_full(&whole, &mesh, sharding.reduced())?
                    }
                };
                let (all, len) = (values(&whole), dims[last]);
                let check = |(sorted, ids): (ShardTensor, ShardTensor), ascending, keep: usize| {
                    let order = by_hand(&all, len, ascending).into_iter().enumerate();
                    let order = Vec::from_iter(order.filter(|(at, _)| at % len < keep));
                    let expected = Vec::from_iter(order.iter().map(|&(_, id)| id as f64));
                    assert_eq!(values(&ids.full_tensor()?), expected, "{x}");
                    let expected = order.iter().map(|&(at, id)| all[at / len * len + id]);
                    assert_eq!(bits(values(&sorted.full_tensor()?)), bits(expected), "{x}");
                    assert_eq!(sorted.placements(), x.placements());
                    Result::<()>::Ok(())
                };
                check(x.sort_last_dim(true)?, true, len)?;
                check(x.sort_last_dim(false)?, false, len)?;
                check(x.topk(len / 3, last)?, false, len / 3)?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_value_moves_at_most_once_and_the_shares_stay() {
    const LEN: usize = 400_000;
    on_threads(4, |world| {
        let random = ShardTensor::rand(0f32, 1., LEN, &world.mesh(), &[Shard(0)])?;
        let rising = ShardTensor::arange(0f32, LEN as f32, &world.mesh(), &[Shard(0)])?;
        // The part of the values that change rank. Each takes its index along.
        for (x, part) in
            [(&random, 0.75), (&rising, 0.), (&rising.neg()?, 1.), (&rising.ones_like()?, 0.)]
        {
            let moved = bytes_moved(world, || x.sort_last_dim(true))? as f64 / (8 * LEN) as f64;
            assert!((moved - part).abs() < 0.02, "{moved} of {part}");
            assert_eq!(x.sort_last_dim(true)?.0.sharding(), x.sharding());
        }
        assert!(bytes_moved(world, || random.topk(10, 0))? < LEN / 8);
        Ok(())
    });
}

#[test]
fn many_lines_take_a_few_collectives_on_any_mesh() {
    on_threads(4, |world| {
        let mesh = shardtensor::Mesh::new(world, &[("rows", 2), ("columns", 2)])?;
        let x = ShardTensor::rand(0f32, 1., (1000, 64), &mesh, &[Shard(0), Shard(1)])?;
        let before = world.traffic();
        x.topk(4, 1)?;
        let sent = world.traffic() - before;
        assert_eq!((sent.calls(), sent.bytes()), (4, 250 * (4 + 2) * 8));
        Ok(())
    });
}

#[test]
fn rearranging_moves_only_what_changes_rank() {
    on_threads(2, |world| {
        let x = ShardTensor::from_full(&counting(0, &[100, 50]), &world.mesh(), &[Shard(0)])?;
        let row = 50 * 8;
        assert_eq!(bytes_moved(world, || x.flip(&[0, 1]))?, 100 * row);
        assert_eq!(bytes_moved(world, || x.slice_scatter0(&x.narrow(0, 40, 20)?, 43))?, 3 * row);
        assert_eq!(bytes_moved(world, || x.unfold(0, 3, 1))?, 2 * (row + 8));
        assert_eq!(bytes_moved(world, || x.repeat((1, 3))?.i((5..70, 7)))?, 0);
        assert_eq!(bytes_moved(world, || x.masked_select(&x.gt(77.)?))?, 0);
        assert_eq!(bytes_moved(world, || ShardTensor::einsum("ij,ik->kij", &[&x, &x]))?, 0);
        Ok(())
    });
}

#[test]
fn a_quantile_is_nan_if_any_value_is_and_may_be_infinite() {
    on_ranks(&[1, 3], |world| {
        let (nan, inf) = (f32::NAN, f32::INFINITY);
        let rows = Tensor::new(&[[1., nan, 2.], [inf, 0., inf], [3., 1., 2.]], world.device())?;
        let x = ShardTensor::from_full(&rows, &world.mesh(), &[Shard(1)])?;
        let constants = ShardTensor::arange_step(0.1f32, 10., 0.1, &world.mesh(), &[Shard(0)])?;
        assert_eq!(
            constants
                .broadcast_left(2)?
                .quantile(0.9, 0)?
                .ne(&constants)?
                .sum_all()?
                .to_scalar::<u8>()?,
            0
        );
        for (q, expected) in [(0., [nan, 0., 1.]), (0.75, [nan, inf, 2.5]), (1., [nan, inf, 3.])] {
            assert_eq!(
                bits(values(&x.quantile(q, 1)?.full_tensor()?)),
                bits(expected.map(f64::from))
            );
        }
        Ok(())
    });
}

#[test]
fn bad_arguments_are_refused() {
    on_ranks(&[2], |world| {
        let x = ShardTensor::from_full(&counting(0, &[4, 3]), &world.mesh(), &[Shard(0)])?;
        let mask = ShardTensor::ones((2, 4, 3), DType::U8, &world.mesh(), &[Replicate])?;
        let einsum = |equation| ShardTensor::einsum(equation, &[&x, &x]);
        assert_fails(x.topk(5, 0), &["topk", "k = 5", "[4, 3]"]);
        assert_fails(x.quantile(1.5, 0), &["quantile", "1.5"]);
        assert_fails(x.quantile(f64::NAN, 0), &["quantile", "NaN"]);
        assert_fails(x.narrow(0, 0, 0)?.quantile(0.5, 0), &["quantile", "no elements"]);
        assert_fails(x.sum_all()?.sort_last_dim(true), &["sort"]);
        assert_fails(x.i((0, 0, 0)), &["3 indices", "[4, 3]"]);
        assert_fails(x.i(4), &["from 4 on", "[4, 3]"]);
        assert_fails(x.i((.., ..=usize::MAX)), &["dim 1 of [4, 3]"]);
        assert_fails(x.flip(&[2]), &["flip", "2"]);
        assert_fails(x.repeat((usize::MAX, 2)), &["repeat", "too large"]);
        assert_fails(x.unfold(0, 5, 1), &["unfold", "window of 5"]);
        assert_fails(x.unfold(0, 2, 0), &["unfold", "step"]);
        assert_fails(x.slice_assign(&[0..4, 1..4], &x), &["slice_assign", "no block"]);
        assert_fails(x.slice_assign(&[0..2, 0..3], &x), &["slice_assign", "[2, 3]", "[4, 3]"]);
        assert_fails(x.slice_scatter(&x, 1, usize::MAX), &["no block"]);
        assert_fails(x.scatter(&x, &x, 0), &["scatter", "integers"]);
        assert_fails(x.masked_fill(&x, 0.), &["masked_fill", "integers"]);
        assert_fails(x.masked_fill(&mask, 0.), &["masked_fill", "[2, 4, 3]"]);
        assert_fails(x.t()?.masked_select(&mask), &["masked_select", "[3, 4]"]);
        assert_fails(x.masked_fill(&mask.i(0)?, &x.i(0)?), &["masked_fill", "scalar"]);
        x.masked_fill(&mask.i(0)?, &x.sum_all()?)?;
        assert_fails(x.dot(&x), &["dot", "vectors"]);
        assert_fails(x.mv(&x), &["mv", "[4, 3]"]);
        assert_fails(ShardTensor::meshgrid(&[&x, &x], false), &["meshgrid", "vectors"]);
        assert_fails(einsum("ij,jk->ik"), &["einsum", "j has two lengths"]);
        assert_fails(einsum("ij,ij->ii"), &["einsum", "twice"]);
        assert_fails(einsum("ij,ij->k"), &["einsum", "no input has k"]);
        assert_fails(einsum("ij"), &["einsum", "a term for each"]);
        assert_fails(ShardTensor::einsum("", &[&x; 0]), &["einsum"]);
        Ok(())
    });
}
