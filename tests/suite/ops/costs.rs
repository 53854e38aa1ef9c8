//! What ops move and allocate.

use shardtensor::Placement::{Partial, Replicate, Shard};
use shardtensor::candle::{DType, Tensor};
use shardtensor::{ReduceOp, Result, ShardTensor, Split};

use crate::common::{allocations, bytes_moved, counting, launcher, on_threads};

#[test]
fn aligned_ops_move_nothing() {
    on_threads(3, |world| {
        let mesh = world.mesh();
        let scattered =
            Split::scattered(world.comm(), (0..12).filter(|id| id % 3 == world.rank()).collect())?;
        for split in [Split::from_shares(&[5, 0, 7]), scattered] {
            let x = ShardTensor::from_full(&counting(0, &[12, 4]), &mesh, split)?;
            let w = ShardTensor::ones((4, 4), DType::F64, &mesh, &[Replicate])?;
            let before = world.traffic();
            let y = (x.matmul(&w)?.gelu()? * &x)?
                .broadcast_add(&w.get(0)?)?
                .softmax(1)?
                .flatten_all()?
                .reshape((12, 2, 2))?;
            let terms = ShardTensor::cat(&[&y, &y], 1)?.sum(0)?.t()?.affine(2., 0.)?;
            assert_eq!((&terms + &terms)?.placements(), [Partial(ReduceOp::Sum)]);
            assert_eq!((y.sharding(), world.traffic()), (x.sharding(), before));
        }
        Ok(())
    });
}

#[test]
fn operands_that_disagree_move_the_smaller() {
    on_threads(2, |world| {
        let on = |dims: &[usize], dim| {
            ShardTensor::from_full(&counting(0, dims), &world.mesh(), &[Shard(dim)])
        };
        let (x, w) = (on(&[100, 4], 0)?, on(&[4, 6], 0)?);
        assert_eq!(bytes_moved(world, || x.matmul(&w))?, 4 * 6 * 8);
        let (wide, row) = (on(&[100, 4], 1)?, on(&[100, 1], 0)?);
        assert_eq!(bytes_moved(world, || row.broadcast_mul(&wide))?, 100 * 8);
        Ok(())
    });
}

#[test]
fn a_lookup_moves_each_remote_row_once() {
    on_threads(2, |world| {
        let table = ShardTensor::from_full(&counting(0, &[1000, 50]), &world.mesh(), &[Shard(0)])?;
        let mine = Tensor::new(
            &[[999i64, 3, 999, 999], [600, 700, 800, 900]][world.rank()],
            world.device(),
        )?;
        let ids = ShardTensor::from_local(mine, &world.mesh(), &[Shard(0)])?;
        // One row, and its id.
        assert_eq!(bytes_moved(world, || table.index_select(&ids, 0))?, 50 * 8 + 8);
        let rows = table.index_select(&ids, 0)?;
        assert_eq!(bytes_moved(world, || table.index_add(&ids, &rows, 0))?, 50 * 8 + 8);
        Ok(())
    });
}

#[test]
fn backward_never_allocates_a_sharded_tensors_global_size() {
    const ROWS: usize = 8000;
    let job = launcher(4).threads_per_rank(1).run(|world| {
        let mesh = world.mesh();
        let scattered = Split::scattered(
            world.comm(),
            (0..ROWS).filter(|id| id % 4 == world.rank()).collect(),
        )?;
        for split in [Split::even(ROWS, 4), scattered] {
            let x = ShardTensor::rand(0f32, 1., (ROWS, 32), &mesh, split)?.requires_grad();
            let w = ShardTensor::rand(0f32, 1., (32, 32), &mesh, &[Replicate])?.requires_grad();
            let ids = ShardTensor::arange_step(0i64, ROWS as i64, 2, &mesh, &[Shard(0)])?;
            let centered = x
                .sub(&x.mean_keepdim(0)?.broadcast_as(x.shape())?)?
                .add(&w.get(0)?.broadcast_as(x.shape())?)?
                .matmul(&w)?
                .softmax(0)?;
            let losses: [Result<ShardTensor>; 5] = [
                centered.sum_all(),
                x.max(0)?.mean_all(),
                x.var(0)?.sum_all(),
                x.narrow(0, 5, 10)?.sum_all(),
                x.index_select(&ids, 0)?.mean_all(),
            ];
            let loss = losses.into_iter().reduce(|total, loss| total? + loss).unwrap()?;
            let (gradients, allocated) = allocations::measure(|| loss.backward());
            assert_eq!(gradients?.get(&x).unwrap().sharding(), x.sharding());
            assert!(allocated.largest < ROWS * 32 * 4 / 2, "{}", allocated.largest);
        }
        Ok(())
    });
    job.unwrap();
}
