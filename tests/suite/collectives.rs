//! Each collective against what every rank can work out alone.

use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::comm::Kind;
use shardtensor::{ReduceOp, Result};

use crate::common::{assert_fails, assert_same, counting, launcher, on_ranks, values};

const RANKS: &[usize] = &[1, 2, 3, 7];
const DTYPES: [DType; 10] = {
    use DType::*;
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3]
};

/// What rank `from` has for rank `to`: uneven, sometimes empty, not contiguous, exact in any dtype.
fn part(from: usize, to: usize, dtype: DType) -> Tensor {
    let rows = (from + 2 * to) % 3;
    let values = (0..2 * rows).map(|at| ((at + from * 3 + to) % 16) as f32).collect();
    Tensor::from_vec(values, (2, rows), &Device::Cpu).unwrap().to_dtype(dtype).unwrap().t().unwrap()
}

#[track_caller]
fn assert_parts(got: &[Tensor], size: usize, expected: impl Fn(usize) -> Tensor) {
    assert_eq!(got.len(), size);
    got.iter().enumerate().for_each(|(rank, got)| assert_same(got, &expected(rank)));
}

#[test]
fn tensors_of_every_dtype_move_in_uneven_and_empty_shares() {
    on_ranks(RANKS, |world| {
        let (comm, me, size) = (world.comm(), world.rank(), world.size());
        for (root, dtype) in
            DTYPES.into_iter().enumerate().map(|(turn, dtype)| (turn % size, dtype))
        {
            let mine: Vec<Tensor> = (0..size).map(|to| part(me, to, dtype)).collect();
            assert_same(
                &comm.broadcast((me == root).then_some(&mine[0]), root)?,
                &part(root, 0, dtype),
            );
            assert_same(
                &comm.scatter((me == root).then_some(&mine), root)?,
                &part(root, me, dtype),
            );
            assert_parts(&comm.all_gather(&mine[0])?, size, |from| part(from, 0, dtype));
            assert_parts(&comm.all_to_all(&mine)?, size, |from| part(from, me, dtype));
            assert_parts(&comm.ring_shift(&mine)?.wait()?, size, |to| {
                part((me + size - 1) % size, to, dtype)
            });
            match comm.gather(&mine[0], root)? {
                Some(all) => assert_parts(&all, size, |from| part(from, 0, dtype)),
                None => assert_ne!(me, root),
            }
        }
        Ok(())
    });
}

#[test]
fn reductions_of_every_dtype_match_a_serial_fold() {
    type Fold = fn(f64, f64) -> f64;
    let ops: [(ReduceOp, Fold); 4] = [
        (ReduceOp::Sum, |a, b| a + b),
        (ReduceOp::Min, f64::min),
        (ReduceOp::Max, f64::max),
        (ReduceOp::Product, |a, b| a * b),
    ];
    on_ranks(RANKS, |world| {
        let (comm, me, size) = (world.comm(), world.rank(), world.size());
        for (dtype, (op, fold)) in DTYPES.into_iter().flat_map(|dtype| ops.map(|op| (dtype, op))) {
            let element =
                |rank: usize, at: usize| f64::from(1 + u8::from((rank + at).is_multiple_of(3)));
            let tensor = |len, f: &dyn Fn(usize) -> f64| {
                Tensor::from_iter((0..len).map(f), &Device::Cpu)?.to_dtype(dtype)
            };
            let term = |len| tensor(len, &|at| element(me, at));
            let total = |len| {
                tensor(len, &|at| (0..size).map(|rank| element(rank, at)).reduce(fold).unwrap())
            };
            // The longest is reduced in two rounds.
            for len in [0, 5, 30_001] {
                assert_same(&comm.all_reduce(&term(len)?, op)?, &total(len)?);
            }
            let at_root = comm.reduce(&term(5)?, op, size - 1)?;
            assert_eq!(
                at_root.as_ref().map(values),
                (me == size - 1).then_some(values(&total(5)?))
            );
            let parts = (0..size).map(|to| term(to % 3)).collect::<Result<Vec<_>, _>>()?;
            assert_same(&comm.reduce_scatter(&parts, op)?, &total(me % 3)?);
        }
        Ok(())
    });
}

#[test]
fn narrow_floats_are_summed_in_f32_and_nan_is_never_lost() {
    on_ranks(&[3], |world| {
        let (comm, me) = (world.comm(), world.rank());
        // In bf16, 256 + 1 is 256.
        let term = Tensor::new(if me == 0 { 256f32 } else { 1. }, world.device())?
            .to_dtype(DType::BF16)?;
        let exact =
            Tensor::new(255. + world.size() as f32, world.device())?.to_dtype(DType::BF16)?;
        assert_same(&comm.all_reduce(&term, ReduceOp::Sum)?, &exact);
        let term = Tensor::from_iter(
            (0..world.size()).map(|at| if at == me { f32::NAN } else { 1. }),
            world.device(),
        )?;
        for op in [ReduceOp::Min, ReduceOp::Max] {
            assert!(values(&comm.all_reduce(&term, op)?).iter().all(|value| value.is_nan()));
        }
        Ok(())
    });
}

#[test]
fn tags_pick_messages_and_keep_their_order() {
    on_ranks(RANKS, |world| {
        let (comm, me, size) = (world.comm(), world.rank(), world.size());
        let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
        // Large enough that a blocking send would deadlock.
        let message = |rank, number| counting(rank * 10 + number, &[100_000]);
        for (number, tag) in [7, u32::MAX, 7].into_iter().enumerate() {
            comm.send(&message(me, number), next, tag)?;
        }
        for (number, tag) in [(1, u32::MAX), (0, 7), (2, 7)] {
            assert_same(&comm.recv(previous, tag)?, &message(previous, number));
        }
        Ok(())
    });
}

#[test]
fn a_ring_shift_stays_in_flight_across_other_collectives() {
    on_ranks(RANKS, |world| {
        let (comm, previous) = (world.comm(), (world.rank() + world.size() - 1) % world.size());
        let first = comm.ring_shift(&[counting(world.rank(), &[50_000])])?;
        let second = comm.ring_shift(&[counting(world.rank(), &[2])])?;
        comm.all_gather(&counting(0, &[3]))?;
        assert_same(&second.wait()?[0], &counting(previous, &[2]));
        assert_same(&first.wait()?[0], &counting(previous, &[50_000]));
        Ok(())
    });
}

#[test]
fn groups_are_ordered_by_key_and_independent() {
    // More ranks than one level of the header tree has.
    on_ranks(&[5, 37], |world| {
        let (me, size) = (world.rank(), world.size());
        let group = world.comm().split(me % 2, size - me)?;
        let members: Vec<f64> =
            (0..size).rev().filter(|rank| rank % 2 == me % 2).map(|rank| rank as f64).collect();
        for _ in 0..=me % 2 {
            assert_eq!(
                group.all_gather(&counting(me, &[]))?.iter().flat_map(values).collect::<Vec<_>>(),
                members
            );
        }
        assert_eq!(members[group.rank()], me as f64);
        Ok(())
    });
}

#[test]
fn calls_and_bytes_are_counted_by_kind() {
    on_ranks(&[3], |world| {
        let (comm, others, tensor) = (world.comm(), world.size() as u64 - 1, counting(0, &[10]));
        let before = world.traffic();
        comm.all_gather(&tensor)?;
        comm.all_reduce(&tensor, ReduceOp::Sum)?;
        comm.all_reduce(&tensor, ReduceOp::Max)?;
        comm.barrier()?;
        let used = world.traffic() - before;
        assert_eq!(
            [Kind::AllGather, Kind::AllReduce]
                .map(|kind| (used.calls_of(kind), used.bytes_of(kind))),
            [(1, 80 * others), (2, 160)]
        );
        assert_eq!((used.calls(), used.bytes()), (4, 80 * others + 160));
        assert!(used.bytes_of(Kind::Header) > 0);
        Ok(())
    });
}

#[test]
fn a_call_that_is_invalid_everywhere_is_recoverable() {
    on_ranks(&[2], |world| {
        assert_fails(world.comm().broadcast(None, 99), &["broadcast", "no rank 99"]);
        assert_fails(world.comm().broadcast(None, 0), &["rank 0, passed nothing"]);
        world.comm().barrier()
    });
}

#[test]
fn threads_hand_tensors_over_without_copying() {
    let on_cpus = launcher(2).threads().ranks(2).device(shardtensor::DeviceKind::Cpu);
    let job = on_cpus.run(|world| {
        let tensor = Tensor::ones(1000, DType::F32, world.device())?;
        let address =
            |tensor: &Tensor| std::ptr::from_ref(&*tensor.storage_and_layout().0).addr() as i64;
        let got = world
            .comm()
            .ring_shift(&[tensor.clone(), Tensor::new(address(&tensor), world.device())?])?
            .wait()?;
        assert_eq!(address(&got[0]), got[1].to_scalar::<i64>()?);
        Ok(())
    });
    job.unwrap();
}

#[test]
fn many_ranks_trade_the_shapes_of_an_all_to_all() {
    on_ranks(&[17], |world| {
        let part = |from: usize, to: usize| counting(from, &[(from + 2 * to) % 4, 2]);
        let parts: Vec<_> = (0..world.size()).map(|to| part(world.rank(), to)).collect();
        for (from, got) in world.comm().all_to_all(&parts)?.iter().enumerate() {
            assert_same(got, &part(from, world.rank()));
        }
        Ok(())
    });
}
