//! One-sided memory. Every test holds on any number of ranks from two up, on threads and under MPI.

use std::time::{Duration, Instant};

use rand::prelude::*;
use shardtensor::ReduceOp::{Max, Min, Product, Sum};
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::comm::{Kind, Window};
use shardtensor::{Placement::Shard, Result, RowStore, ShardTensor, World};

use crate::common::{assert_fails, assert_same, counting, launcher, mpi, on_ranks, random, values};

const MINUTE: Duration = Duration::from_secs(60);

/// A window in which rank 0 has a buffer of zeros for each key.
fn zeros_on_rank_0(world: &World, keys: &[&str], len: usize) -> Result<Window> {
    let zeros = Tensor::zeros(len, DType::I64, world.device())?;
    let mine: Vec<_> =
        keys.iter().filter(|_| world.rank() == 0).map(|&key| (key, &zeros)).collect();
    world.comm().publish(0, &mine)
}

fn one(value: i64) -> Tensor {
    Tensor::new(&[value], &Device::Cpu).unwrap()
}

#[test]
fn every_rank_learns_and_reads_every_buffer() {
    on_ranks(&[1, 2, 4], |world| {
        // Rank r has r buffers, and the first of them is empty.
        let of = |rank: usize| {
            (0..rank).map(move |at| (format!("{rank}.{at}"), rank, counting(rank, &[at, 7])))
        };
        let mine: Vec<_> = of(world.rank()).collect();
        let mine: Vec<_> = mine.iter().map(|(key, _, tensor)| (key.as_str(), tensor)).collect();
        let window = world.comm().publish(3, &mine)?;
        let all: Vec<_> = (0..world.size()).flat_map(of).collect();
        assert_eq!(window.buffers().count(), all.len());
        for (info, (key, owner, tensor)) in window.buffers().zip(&all) {
            assert_eq!((&info.key, info.owner, info.len), (key, *owner, tensor.elem_count()));
            assert_same(&window.get(key, ..)?, &tensor.flatten_all()?);
            if info.len > 0 {
                assert_same(&window.get(key, 2..=4)?, &counting(owner + 2, &[3]));
            }
        }
        window.close()
    });
}

#[test]
fn every_dtype_is_put_and_accumulated() {
    use DType::{BF16, F16, F32, F64, I16, I32, I64, U8, U32};
    on_ranks(&[3], |world| {
        let (rank, size) = (world.rank(), world.size());
        let dtypes = [U8, U32, I16, I32, I64, F16, BF16, F32, F64];
        let ones = dtypes
            .map(|dtype| Tensor::ones(size + 4, dtype, &shardtensor::candle::Device::Cpu).unwrap());
        let mine: Vec<_> = dtypes.iter().map(DType::as_str).zip(&ones).collect();
        let mut window = world.comm().publish(0, if rank == 1 { &mine } else { &[] })?;
        for dtype in dtypes {
            let term = counting(rank + 2, &[1]).to_dtype(dtype)?;
            window.put(dtype.as_str(), 4 + rank, &term)?;
            for (at, op) in [Sum, Product, Min, Max].into_iter().enumerate() {
                window.accumulate(dtype.as_str(), at, &term, op)?;
            }
        }
        window.fence()?;
        let terms = values(&counting(2, &[size]));
        let reduced = [1. + terms.iter().sum::<f64>(), terms.iter().product(), 1., terms[size - 1]];
        for dtype in dtypes {
            let got = window.get(dtype.as_str(), ..)?;
            assert_eq!((got.dtype(), values(&got)), (dtype, [&reduced[..], &terms].concat()));
        }
        Ok(())
    });
}

#[test]
fn locked_increments_under_contention_all_count() {
    on_ranks(&[4], |world| {
        let mut window = zeros_on_rank_0(world, &["total"], 1)?;
        for _ in 0..1000 {
            let _guard = window.lock("total")?;
            let seen = window.get("total", ..)?.to_vec1::<i64>()?[0];
            window.put("total", 0, &one(seen + 1))?;
        }
        window.fence()?;
        let (counts, expected) = (window.counts("total")?, 1000 * world.size() as u64);
        assert_eq!((counts.sent, counts.received), (expected, expected));
        window.fence()?;
        assert_same(&window.get("total", ..)?, &one(expected as i64));
        Ok(())
    });
}

#[test]
fn fetch_add_hands_out_each_ticket_once() {
    on_ranks(&[4], |world| {
        let window = zeros_on_rank_0(world, &["next"], 2)?;
        let mine = (0..100).map(|_| window.fetch_add("next", 1, 1i64));
        let mine = Tensor::new(mine.collect::<Result<Vec<_>>>()?, world.device())?;
        let mut all = values(&Tensor::cat(&world.comm().all_gather(&mine)?, 0)?);
        all.sort_by(f64::total_cmp);
        assert_eq!(all, values(&counting(0, &[100 * world.size()])));
        Ok(())
    });
}

#[test]
fn nobody_sees_half_a_transfer() {
    const LEN: usize = 1 << 15;
    on_ranks(&[4], |world| {
        let window = zeros_on_rank_0(world, &["page"], LEN)?;
        for turn in 0..30 {
            let stamp = (turn * world.size() + world.rank()) as i64;
            window.put("page", 0, &Tensor::full(stamp, LEN, world.device())?)?;
            let page = window.get("page", ..)?.to_vec1::<i64>()?;
            assert!(page.iter().all(|&value| value == page[0]));
        }
        Ok(())
    });
}

#[test]
fn the_owner_need_not_help() {
    let folder = std::env::temp_dir();
    on_ranks(&[2], |world| {
        let id = world.comm().broadcast(Some(&one(rand::rng().random())), 0)?;
        let flag = folder.join(format!("shardtensor-{}", id.to_vec1::<i64>()?[0]));
        let window = zeros_on_rank_0(world, &["inbox"], 1)?;
        if world.rank() == 1 {
            window.put("inbox", 0, &one(5))?;
            assert_same(&window.get("inbox", ..)?, &one(5));
            std::fs::write(&flag, "")?;
        } else if world.rank() == 0 {
            // The owner stays out of the library until the transfers are over.
            let start = Instant::now();
            while std::fs::remove_file(&flag).is_err() {
                assert!(start.elapsed() < MINUTE, "the transfers waited for their owner");
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        Ok(())
    });
}

#[test]
fn a_lock_keeps_others_out_of_its_own_buffer_alone() {
    on_ranks(&[2], |world| {
        let window = zeros_on_rank_0(world, &["a", "b", "c"], 1)?;
        if world.rank() == 1 {
            let _guards = (window.lock("a")?, window.lock("b")?);
            assert_fails(window.lock("a"), &["already locked", "\"a\""]);
            world.comm().barrier()?;
            window.wait_received("c", world.size() as u64 - 1, MINUTE)?;
            // Long enough for the others to probe for a deadlock, which this is not.
            std::thread::sleep(Duration::from_millis(250));
            window.put("a", 0, &one(9))
        } else {
            world.comm().barrier()?;
            let guard = window.lock("c")?;
            window.put("c", 0, &one(1))?;
            drop(guard);
            assert_same(&window.get("a", ..)?, &one(9));
            Ok(())
        }
    });
}

#[test]
fn a_wait_for_a_count_ends_with_the_message_or_the_timeout() {
    on_ranks(&[2], |world| {
        let window = zeros_on_rank_0(world, &["slot"], 1)?;
        let early = window.wait_received("slot", 1, Duration::from_millis(20));
        assert_fails(early, &["timed out after 0.02 s", "\"slot\"", "0 of 1"]);
        world.comm().barrier()?;
        if world.rank() == 1 {
            window.put("slot", 0, &one(4))?;
            return window.wait_sent("slot", world.size() as u64 - 1, MINUTE);
        }
        window.wait_received("slot", 1, Duration::MAX)?;
        assert_same(&window.get("slot", ..)?, &one(4));
        Ok(())
    });
}

#[test]
fn a_buffer_is_destroyed_at_the_next_fence() {
    on_ranks(&[3], |world| {
        let mut window = zeros_on_rank_0(world, &["old", "new"], 1)?;
        if world.rank() == 1 {
            window.destroy("old")?;
            window.destroy("old")?;
        }
        world.comm().barrier()?;
        assert_same(&window.get("old", ..)?, &one(0));
        window.fence()?;
        assert_fails(window.get("old", ..), &["\"old\" of window 0 has been destroyed"]);
        assert_fails(window.put("old", 0, &one(1)), &["destroyed"]);
        assert_fails(window.lock("old"), &["destroyed"]);
        window.destroy("old")?;
        window.fence()?;
        assert_eq!(window.buffers().map(|info| &info.key).collect::<Vec<_>>(), ["new"]);
        assert_same(&window.get("new", ..)?, &one(0));
        Ok(())
    });
}

#[test]
fn bad_calls_are_refused_and_the_job_goes_on() {
    on_ranks(&[2], |world| {
        let comm = world.comm();
        assert_fails(comm.publish(0, &[("x", &one(0))]), &["\"x\" is published twice", "0 and 1"]);
        assert_fails(comm.publish(world.rank() as u32, &[]), &["tag 0", "rank 1 tag 1"]);
        let window = zeros_on_rank_0(world, &["x"], 4)?;
        assert_fails(comm.publish(0, &[]), &["tag 0 is in use"]);
        assert_fails(window.get("y", ..), &["window 0 has no buffer \"y\""]);
        assert_fails(window.destroy("y"), &["no buffer"]);
        assert_fails(window.get("x", 2..5), &["2..5 is not within the 4 elements", "rank 0"]);
        assert_fails(window.get("x", 5..), &["not within"]);
        assert_fails(window.get("x", ..=usize::MAX), &["not within"]);
        assert_fails(window.put("x", usize::MAX, &one(1)), &["not within"]);
        assert_fails(window.fetch_add("x", 4, 1i64), &["not within"]);
        assert_fails(window.fetch_add("x", 0, 1f32), &["holds I64, not F32"]);
        let foreign = std::thread::scope(|scope| scope.spawn(|| window.get("x", ..)).join());
        assert_fails(foreign.unwrap(), &["only the thread that runs the rank"]);
        assert_eq!(window.counts("x")?.received, 0);
        window.close()?;
        comm.publish(0, &[])?.close()
    });
}

#[test]
fn dropping_a_window_on_one_rank_harms_nobody() {
    let kept = launcher(2).run(|world| {
        let window = Some(zeros_on_rank_0(world, &["x"], 1)?).filter(|_| world.rank() > 0);
        assert_fails(world.comm().publish(0, &[]), &["tag 0 is in use"]);
        if let Some(window) = window {
            assert!(window.fetch_add("x", 0, 1i64)? < world.size() as i64);
        }
        zeros_on_rank_0(world, &["x"], 1)
    });
    assert_fails(kept.unwrap()[0].get("x", ..), &["job has ended"]);
}

#[test]
fn groups_have_windows_of_their_own_under_one_tag() {
    on_ranks(&[4], |world| {
        let half = world.comm().split(world.rank() / 2, 0)?;
        for turn in 0..20 {
            let (key, mine) = (half.rank().to_string(), one(turn + 10 * world.rank() as i64));
            world.comm().barrier()?;
            let window = half.publish(0, &[(&key, &mine)])?;
            assert_same(&window.get("0", ..)?, &one(turn + 20 * (world.rank() / 2) as i64));
        }
        Ok(())
    });
}

#[test]
fn waits_for_locks_that_cannot_end_are_errors() {
    let crossed = launcher(2).run(|world| {
        let window = zeros_on_rank_0(world, &["0", "1"], 1)?;
        let key = |rank: usize| (rank % 2).to_string();
        let _first = (world.rank() < 2).then(|| window.lock(&key(world.rank()))).transpose()?;
        world.comm().barrier()?;
        window.lock(&key(world.rank() + 1)).map(drop)
    });
    assert_fails(crossed, &["rank 0 waits for rank 1 in lock on buffer \"1\""]);

    let forgotten = launcher(2).run(|world| {
        let window = zeros_on_rank_0(world, &["x"], 1)?;
        if world.rank() == 1 {
            std::mem::forget(window.lock("x")?);
        }
        world.comm().barrier()?;
        window.get("x", ..)
    });
    assert_fails(forgotten, &["rank 0 waits for rank 1 in get on buffer \"x\""]);

    let failed = launcher(2).run(|world| {
        let window = zeros_on_rank_0(world, &["x"], 1)?;
        assert!(world.rank() != 1, "no ink");
        window.wait_received("x", 1, Duration::MAX)
    });
    assert_fails(failed, &["rank 1: panicked: no ink"]);

    let mixed_up = launcher(2).run(|world| {
        let mut windows = [world.comm().publish(5, &[])?, world.comm().publish(6, &[])?];
        windows[world.rank().min(1)].fence()
    });
    assert_fails(mixed_up, &["rank 0 is at window 5, but rank 1 at window 6"]);
}

#[test]
fn a_row_store_gives_the_rows_of_any_table() {
    on_ranks(&[1, 2, 4, 6], |world| {
        for seed in 0..if mpi::size().is_some() { 8 } else { 60 } {
            let rng = &mut StdRng::seed_from_u64(seed);
            let mesh = random::mesh(rng, world)?;
            let shapes: [&[usize]; 5] = [&[23], &[23, 3], &[9, 2, 5], &[4, 0], &[0, 3]];
            let dims = shapes[seed as usize % shapes.len()];
            let sharding = random::sharding(rng, dims, &mesh, Sum)?;
            let store =
                RowStore::new(&ShardTensor::from_full(&counting(0, dims), &mesh, sharding)?)?;
            let width: usize = dims[1..].iter().product();
            // Each rank makes another number of fetches, so none can lean on a collective.
            let rng = &mut StdRng::seed_from_u64(seed + 1000 * world.rank() as u64);
            for len in (0..=world.rank()).map(|turn| (turn + 1) % 3 * dims[0]) {
                let ids: Vec<usize> = (0..len).map(|_| rng.random_range(0..dims[0])).collect();
                let rows = store.fetch(&ids)?;
                assert_eq!(rows.dims(), [&[len], &dims[1..]].concat());
                let expected = ids.iter().flat_map(|id| id * width..(id + 1) * width);
                assert_eq!(values(&rows), expected.map(|at| at as f64).collect::<Vec<_>>());
            }
        }
        Ok(())
    });
}

#[test]
fn a_fetch_moves_each_row_once_in_one_transfer_for_each_owner() {
    on_ranks(&[3], |world| {
        let size = world.size();
        let table =
            ShardTensor::from_full(&counting(0, &[10 * size, 4]), &world.mesh(), &[Shard(0)])?;
        let store = RowStore::new(&table)?;
        let ids: Vec<usize> = [7, 1, 7, 2, 1]
            .iter()
            .flat_map(|row| (0..size).map(move |owner| 10 * owner + row))
            .collect();
        let before = world.traffic();
        store.fetch(&ids)?;
        let used = world.traffic() - before;
        assert_eq!((used.calls(), used.calls_of(Kind::Get)), (size as u64, size as u64));
        assert_eq!(used.bytes(), (size as u64 - 1) * 3 * 4 * 8);
        assert_fails(store.fetch(&[0, 10 * size]), &[&format!("no row {}", 10 * size)]);
        store.close()
    });
}
