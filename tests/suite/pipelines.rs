//! Transfers between meshes. The tests hold on any number of ranks from two up.

use rand::prelude::*;
use shardtensor::Placement::{Partial, Replicate, Shard};
use shardtensor::ReduceOp::{Max, Sum};
use shardtensor::candle::{DType, Tensor};
use shardtensor::comm::Kind;
use shardtensor::{Mesh, Result, ShardTensor, Sharding, Split, World};

use crate::common::{assert_fails, assert_same, counting, launcher, mpi, on_ranks, random, values};

const DTYPES: [DType; 7] =
    [DType::U8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64];

/// The first half of the ranks, and the rest.
fn halves(world: &World) -> Result<[Mesh; 2]> {
    let ranks: Vec<usize> = (0..world.size()).collect();
    let (first, second) = ranks.split_at(world.size() / 2);
    let line = |ranks: &[usize]| Mesh::from_ranks(world, ranks, &[("data", ranks.len())]);
    Ok([line(first)?, line(second)?])
}

fn is_in(mesh: &Mesh) -> bool {
    mesh.coordinate().is_some()
}

/// A tensor that counts from 1 within one of some even slices, and is `rest` elsewhere.
fn only_slice(dims: &[usize], slice: usize, slices: usize, rest: f64) -> Result<Tensor> {
    let len = dims.iter().product();
    let start = |slice: usize| slice * (len / slices) + slice.min(len % slices);
    let valid = start(slice)..start(slice + 1);
    let elements = (0..len).map(|at| if valid.contains(&at) { at as f64 + 1. } else { rest });
    Ok(Tensor::from_iter(elements, &shardtensor::candle::Device::Cpu)?.reshape(dims)?)
}

#[test]
fn a_partial_all_gather_completes_the_tensor() {
    on_ranks(&[1, 3, 4], |world| {
        for dtype in DTYPES {
            for dims in [&[][..], &[0, 3], &[2], &[3, 4], &[5, 7]] {
                let mine = only_slice(dims, world.rank(), world.size(), 99.)?.to_dtype(dtype)?;
                let whole = world.comm().partial_all_gather(&mine)?;
                assert_same(&whole, &counting(1, dims).to_dtype(dtype)?);
            }
        }
        Ok(())
    });
    let unequal = launcher(2).run(|world| {
        world.comm().partial_all_gather(&counting(0, &[[2, 3], [3, 2]][world.rank().min(1)]))
    });
    assert_fails(unequal, &["[2, 3]", "[3, 2]"]);
}

#[test]
fn partial_send_and_recv_move_one_slice_each() {
    on_ranks(&[2, 6], |world| {
        let (comm, width) = (world.comm(), world.size() / 2);
        let (stage, team) = (world.rank() / width, comm.split(world.rank() / width, 0)?);
        for (dtype, dims) in DTYPES.into_iter().zip([[5, 7], [1, 1], [0, 2]].iter().cycle()) {
            let whole = counting(1, dims).to_dtype(dtype)?;
            let slice = only_slice(dims, team.rank(), width, 0.)?;
            if stage == 0 {
                let before = world.traffic();
                comm.partial_send(&whole, &team, world.rank() + width, 4)?;
                let len = values(&slice).iter().filter(|&&value| value > 0.).count();
                assert_eq!(
                    (world.traffic() - before).bytes() as usize,
                    len * dtype.size_in_bytes()
                );
            } else if stage == 1 {
                let got = comm.partial_recv(&team, world.rank() - width, 4)?;
                assert_same(&got, &slice.to_dtype(dtype)?);
                assert_same(&team.partial_all_gather(&got)?, &whole);
            }
        }
        Ok(())
    });
    let misplaced = launcher(2).run(|world| match (world.comm(), world.rank()) {
        (comm, 0) => comm.partial_send(&counting(0, &[6]), comm, 1, 0),
        (comm, 1) => comm.partial_recv(comm, 0, 0).map(drop),
        _ => Ok(()),
    });
    assert_fails(misplaced, &["rank 0 sent slice 0 of", "this rank's is slice 1"]);
}

/// Some ranks in one or two axes. Two such meshes may overlap.
fn random_mesh(rng: &mut StdRng, world: &World) -> Result<Mesh> {
    let mut ranks: Vec<usize> = (0..world.size()).collect();
    ranks.shuffle(rng);
    ranks.truncate(rng.random_range(1..=world.size()));
    match (1..=ranks.len()).filter(|&len| ranks.len().is_multiple_of(len)).choose(rng) {
        Some(rows) if rng.random() => {
            Mesh::from_ranks(world, &ranks, &[("x", rows), ("y", ranks.len() / rows)])
        }
        _ => Mesh::from_ranks(world, &ranks, &[("x", ranks.len())]),
    }
}

/// Any sharding in ranges, which ranks outside the mesh can draw too.
fn random_target(rng: &mut StdRng, dims: &[usize], mesh: &Mesh) -> Sharding {
    let mut choices: Vec<_> = (0..dims.len()).map(Shard).collect();
    choices.extend([Replicate, Replicate, Partial(Sum)]);
    choices.shuffle(rng);
    let mut sharding = Sharding::from(&choices[..mesh.shape().len()]);
    for (&placement, &parts) in choices.iter().zip(mesh.shape()) {
        if let Shard(dim) = placement {
            let mut shares = vec![0; parts];
            (0..dims[dim]).for_each(|_| shares[rng.random_range(0..parts)] += 1);
            sharding = sharding.with_split(dim, Split::from_shares(&shares));
        }
    }
    sharding
}

#[test]
fn a_tensor_crosses_between_any_meshes_and_shardings() {
    on_ranks(&[2, 4, 6], |world| {
        for seed in 0..if mpi::size().is_some() { 20 } else { 150 } {
            let rng = &mut StdRng::seed_from_u64(seed);
            let (from, to) = (random_mesh(rng, world)?, random_mesh(rng, world)?);
            let dims: Vec<usize> = (0..rng.random_range(0..4))
                .map(|_| *[0, 1, 2, 5, 5, 6].choose(rng).unwrap())
                .collect();
            let whole = counting(1, &dims).to_dtype(*DTYPES.choose(rng).unwrap())?;
            let target = random_target(rng, &dims, &to);
            if is_in(&from) {
                let op = *[Sum, Max].choose(rng).unwrap();
                let source = random::sharding(rng, &dims, &from, op)?;
                ShardTensor::from_full(&whole, &from, source)?.send_to(&to, &target)?;
            }
            if is_in(&to) {
                let got = ShardTensor::recv_from(&from, &to)?;
                assert_eq!(got.sharding(), &target, "seed {seed}");
                assert_same(&got.full_tensor()?, &whole);
            }
        }
        Ok(())
    });
}

#[test]
fn a_replicated_tensor_crosses_once() {
    on_ranks(&[4, 5, 8], |world| {
        let ([first, second], whole) = (halves(world)?, counting(0, &[60, 7]));
        for target in [Replicate, Shard(1)] {
            let before = world.traffic();
            if is_in(&first) {
                ShardTensor::from_full(&whole, &first, &[Replicate])?
                    .send_to(&second, &[target])?;
                // An equal part from each sender, and so the tensor once from all of them.
                assert_eq!((world.traffic() - before).bytes() as usize * first.size(), 60 * 7 * 8);
            } else {
                let got = ShardTensor::recv_from(&first, &second)?;
                let used = world.traffic() - before;
                assert_eq!(used.calls(), u64::from(target == Replicate && second.size() > 1));
                assert_eq!(used.calls(), used.calls_of(Kind::AllGather));
                assert_same(&got.full_tensor()?, &whole);
            }
        }
        Ok(())
    });
}

#[test]
fn transfers_that_do_not_match_are_errors() {
    let send = |world: &World, start: usize| -> Result<[Mesh; 2]> {
        let [first, second] = halves(world)?;
        if is_in(&first) {
            let x = ShardTensor::from_full(&counting(start, &[4]), &first, &[Replicate])?;
            assert_fails(x.send_to(&second, &[Shard(1)]), &["send_to", "shards dim 1"]);
            x.send_to(&second, &[Shard(0)])?;
        }
        Ok([first, second])
    };
    let unread = launcher(4).run(|world| send(world, 0));
    if mpi::size().is_none() || unread.is_err() {
        assert_fails(unread, &["never received", "`recv_from`"]);
    }
    let unsent = launcher(4).run(|world| {
        let [first, second] = send(world, 0)?;
        (0..2)
            .filter(|_| is_in(&second))
            .try_for_each(|_| ShardTensor::recv_from(&first, &second).map(drop))
    });
    assert_fails(unsent, &["waits for rank", "recv_from"]);
    let spliced = launcher(4).threads().ranks(4).run(|world| send(world, world.rank()));
    assert_fails(spliced, &["send_to", "replicated data that differs"]);
}

#[test]
fn the_gradient_crosses_back() {
    on_ranks(&[1, 4, 6], |world| {
        for seed in 0..if mpi::size().is_some() { 12 } else { 80 } {
            let rng = &mut StdRng::seed_from_u64(seed);
            let (from, to) = (random_mesh(rng, world)?, random_mesh(rng, world)?);
            let dims = &[5, 3][..seed as usize % 3];
            let (whole, factors) = (counting(1, dims), counting(100, dims));
            let target = random_target(rng, dims, &to);
            let mut sent = None;
            if is_in(&from) {
                let source = random::sharding(rng, dims, &from, Sum)?;
                let x = ShardTensor::from_full(&whole, &from, source)?.requires_grad();
                sent = Some((x.send_to(&to, &target)?, x));
            }
            if is_in(&to) {
                let sharding = random::sharding(&mut StdRng::seed_from_u64(seed), dims, &to, Sum)?;
                let factors = ShardTensor::from_full(&factors, &to, sharding)?;
                ShardTensor::recv_from(&from, &to)?.sqr()?.mul(&factors)?.sum_all()?.backward()?;
            }
            if let Some((token, x)) = sent {
                let gradient = token.backward()?.get(&x).expect("a gradient").full_tensor()?;
                assert_same(&gradient, &((whole * factors)? * 2.)?);
            }
        }
        Ok(())
    });
}

#[test]
fn tokens_add_to_a_loss_and_run_in_any_order() {
    on_ranks(&[4], |world| {
        let ([first, second], whole) = (halves(world)?, counting(1, &[5]));
        if is_in(&second) {
            let [a, b] = [(); 2].map(|()| ShardTensor::recv_from(&first, &second));
            let (a, b) = (a?, b?);
            (&b * 7.)?.backward()?;
            return (&a * 3.)?.send_to(&first, &[Shard(0)])?.backward().map(drop);
        }
        let x = ShardTensor::from_full(&whole, &first, &[Shard(0)])?.requires_grad();
        let (there, aside) = (x.send_to(&second, &[Replicate])?, x.send_to(&second, &[Shard(0)])?);
        let back = ShardTensor::recv_from(&second, &first)?;
        // The sum of (3x)², and the sum of 7x.
        let loss = ((back.sqr()?.sum_all()? + there)? + aside)?;
        let gradient = loss.backward()?.get(&x).expect("a gradient").full_tensor()?;
        assert_same(&gradient, &whole.affine(18., 7.)?);
        Ok(())
    });
}

#[test]
fn only_a_tracked_tensor_has_a_gradient_to_wait_for() {
    let job = |sender_goes_back: bool, receiver_goes_back: bool| {
        launcher(2).run(move |world| {
            let [first, second] = halves(world)?;
            if is_in(&first) {
                let x = ShardTensor::from_full(&counting(0, &[8]), &first, &[Shard(0)])?
                    .requires_grad();
                assert!(!shardtensor::no_grad(|| x.send_to(&second, &[Shard(0)]))?.track_op());
                let token = x.send_to(&second, &[Shard(0)])?;
                sender_goes_back.then(|| token.backward()).transpose().map(drop)
            } else {
                assert!(!ShardTensor::recv_from(&first, &second)?.track_op());
                let y = ShardTensor::recv_from(&first, &second)?;
                receiver_goes_back.then(|| y.backward()).transpose().map(drop)
            }
        })
    };
    job(false, false).unwrap();
    assert_fails(job(true, false), &["waits for rank", "the backward of send_to"]);
    let unread = job(false, true);
    if mpi::size().is_none() || unread.is_err() {
        assert_fails(unread, &["never received", "the `backward` of a token"]);
    }
}

#[test]
fn a_scaled_token_is_refused() {
    let job = launcher(2).run(|world| {
        let [first, second] = halves(world)?;
        if is_in(&second) {
            return ShardTensor::recv_from(&first, &second)?.backward();
        }
        let x = ShardTensor::from_full(&counting(0, &[8]), &first, &[Shard(0)])?.requires_grad();
        (x.send_to(&second, &[Shard(0)])? / 4.)?.backward()
    });
    assert_fails(job, &["the token counts 0.25 times"]);
}
