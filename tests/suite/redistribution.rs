//! Making, moving and reading sharded tensors, against the whole tensor.

use rand::prelude::*;
use shardtensor::Placement::{Partial, Replicate, Shard};
use shardtensor::candle::{Device, Tensor, Var};
use shardtensor::comm::Kind;
use shardtensor::{Mesh, ReduceOp, Result, Route, ShardTensor, Sharding, Split};

use crate::common::{
    assert_fails, assert_same, counting, launcher, mpi, on_ranks, on_threads, random, values,
};

/// Checks a share against the whole, element by element, without the library's own gathering.
#[track_caller]
fn assert_holds(tensor: &ShardTensor, whole: &Tensor) -> Result<()> {
    assert_same(&tensor.full_tensor()?, whole);
    if let Ok(share) = tensor.to_local() {
        let mut offsets = vec![0];
        for (dim, len) in whole.dims().iter().enumerate() {
            let ids = tensor.global_ids(dim)?;
            offsets = offsets
                .iter()
                .flat_map(|outer| ids.iter().map(move |id| outer * len + id))
                .collect();
        }
        let whole = values(whole);
        assert_eq!(
            values(&share),
            offsets.iter().map(|&at| whole[at]).collect::<Vec<_>>(),
            "{tensor}"
        );
    }
    Ok(())
}

#[test]
fn between_random_shardings_on_random_meshes() {
    let ops = [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product];
    on_ranks(&[1, 2, 3, 4, 6, 8], |world| {
        for seed in 0..if mpi::size().is_some() { 12 } else { 80 } {
            let rng = &mut StdRng::seed_from_u64(seed);
            let mesh = random::mesh(rng, world)?;
            let dims: Vec<usize> = (0..rng.random_range(0..4))
                .map(|_| *[0, 1, 2, 5, 5, 9].choose(rng).unwrap())
                .collect();
            let (whole, root) = (counting(1, &dims), rng.random_range(0..mesh.size()));
            let at_root = mesh.comm()?.rank() == root;
            let mut draw = || {
                let op = *ops.choose(rng).unwrap();
                random::sharding(rng, &dims, &mesh, op)
            };
            let mut tensor = match seed % 2 {
                0 => ShardTensor::from_full(&whole, &mesh, draw()?)?,
                _ => ShardTensor::from_root(at_root.then_some(&whole), root, &mesh, draw()?)?,
            };
            for _ in 0..3 {
                assert_holds(&tensor, &whole)?;
                let target = draw()?;
                tensor = tensor.redistribute(&target)?;
                assert_eq!(tensor.sharding(), &target);
            }
            assert_holds(&tensor.rebalance()?, &whole)?;
            let gathered = tensor.to_root(root)?.to_local()?;
            assert_eq!(
                values(&gathered),
                if at_root || dims.is_empty() { values(&whole) } else { vec![] }
            );
            if let Ok(share) = tensor.to_local() {
                assert_holds(&ShardTensor::from_local(share, &mesh, tensor.sharding())?, &whole)?;
            }
        }
        Ok(())
    });
}

#[test]
fn shares_are_told_and_never_guessed() {
    on_threads(2, |world| {
        let mine = counting(2 * world.rank(), &[2 - world.rank()]);
        let tensor = ShardTensor::from_local(mine, &world.mesh(), &[Shard(0)])?;
        assert_same(&tensor.full_tensor()?, &counting(0, &[3]));
        let uneven = tensor.redistribute(Split::from_shares(&[0, 3]))?;
        let shares = |tensor: ShardTensor| tensor.sharding().split_of(0).map(Split::shares);
        assert_eq!(shares(uneven.redistribute(&[Shard(0)])?), Some(vec![0, 3]));
        assert_eq!(shares(uneven.rebalance()?), Some(vec![2, 1]));
        Ok(())
    });
}

#[test]
fn each_move_is_one_collective_of_the_fewest_bytes() {
    on_threads(4, |world| {
        let (line, square) = (world.mesh(), Mesh::new(world, &[("x", 2), ("y", 2)])?);
        let cost = |from: ShardTensor, to: Sharding, kind| -> Result<_> {
            let before = world.traffic();
            from.redistribute(to)?;
            let used = world.traffic() - before;
            assert_eq!(used.calls(), used.calls_of(kind));
            Ok((used.calls(), used.bytes() / 8))
        };
        let on = |mesh, sharding: Sharding| {
            ShardTensor::from_full(&counting(0, &[8, 8]), mesh, sharding)
        };
        let [rows, columns, whole, terms] = [Shard(0), Shard(1), Replicate, Partial(ReduceOp::Sum)]
            .map(|one| Sharding::from(&[one]));
        assert_eq!(cost(on(&line, rows.clone())?, columns, Kind::AllToAll)?, (1, 12));
        assert_eq!(cost(on(&line, terms)?, rows.clone(), Kind::ReduceScatter)?, (1, 48));
        assert_eq!(cost(on(&line, whole)?, rows.clone(), Kind::AllToAll)?, (0, 0));
        let shifted = Split::from_shares(&[1, 3, 2, 2]).into();
        assert_eq!(
            cost(on(&line, rows)?, shifted, Kind::AllToAll)?,
            (1, [8, 0, 0, 0][world.rank()])
        );
        let swapped = cost(
            on(&square, (&[Shard(0), Shard(1)]).into())?,
            (&[Shard(1), Shard(0)]).into(),
            Kind::AllToAll,
        )?;
        assert_eq!(swapped, (1, [0, 16, 16, 0][world.rank()]));
        Ok(())
    });
}

#[test]
fn terms_are_reduced() {
    on_ranks(&[3], |world| {
        let terms = ShardTensor::from_local(
            counting(world.rank(), &[4]),
            &world.mesh(),
            &[Partial(ReduceOp::Sum)],
        )?;
        let size = world.size() as f64;
        assert_fails(terms.to_local(), &["terms, not values"]);
        assert_holds(
            &terms.redistribute(&[Shard(0)])?,
            &counting(0, &[4]).affine(size, size * (size - 1.) / 2.)?,
        )
    });
}

#[test]
fn a_route_gathers_rows_and_its_reverse_adds_them() {
    on_ranks(&[1, 3, 4], |world| {
        for seed in 0..10 {
            let (rng, mesh) = (&mut StdRng::seed_from_u64(seed), world.mesh());
            let len = if seed % 2 == 0 { 9 } else { 900 };
            let sharding =
                Sharding::from(&[Shard(1)]).with_split(1, random::split(rng, len, &mesh, 0)?);
            let table = ShardTensor::from_full(&counting(0, &[1, len, 1]), &mesh, sharding)?;
            let wants: Vec<Vec<usize>> = (0..mesh.size())
                .map(|rank| (0..rank * 5 % 7 + rank).map(|_| rng.random_range(0..len)).collect())
                .collect();
            let mine = &wants[world.rank()];
            let route = Route::to_rows_of(table.spec(), 1, mine)?;
            let rows = route.forward(&table, 1)?;
            assert_eq!(values(&rows), mine.iter().map(|&id| id as f64).collect::<Vec<_>>());
            let sum =
                |id| wants.iter().flatten().filter(|&&wanted| wanted == id).sum::<usize>() as f64;
            assert_eq!(
                values(&route.reverse(&rows, 1)?),
                table.global_ids(1)?.into_iter().map(sum).collect::<Vec<_>>()
            );
        }
        Ok(())
    });
}

#[test]
fn bad_shardings_are_refused_alike_on_every_rank() {
    on_threads(2, |world| {
        let (mesh, x, me) = (world.mesh(), counting(0, &[4, 2]), world.rank());
        let square = Mesh::new(world, &[("x", 2), ("y", 1)])?;
        assert_fails(
            ShardTensor::from_full(&x, &mesh, &[Shard(2)]),
            &["shards dim 2", "has 2 dims"],
        );
        assert_fails(
            ShardTensor::from_full(&x, &square, &[Shard(0)]),
            &["1 placements", "needs 2"],
        );
        assert_fails(ShardTensor::from_full(&x, &square, &[Shard(0), Shard(0)]), &["two axes"]);
        assert_fails(
            ShardTensor::from_full(&x, &mesh, Split::from_shares(&[1, 2])),
            &["3 rows", "has 4"],
        );
        assert_fails(
            ShardTensor::from_local(counting(0, &[1, 2 + me]), &mesh, &[Shard(0)]),
            &["rank 1 gave [1, 3]"],
        );
        assert_fails(
            ShardTensor::from_local(x.clone(), &mesh, &[Shard(me)]),
            &["different meshes or shardings"],
        );
        assert_fails(
            Split::scattered(world.comm(), vec![0]),
            &["id 0 is listed twice, by ranks 0 and 1"],
        );
        assert_fails(Split::scattered(world.comm(), vec![2 * me]), &["rank 1 lists id 2"]);
        assert_fails(
            ShardTensor::from_full(&x, &mesh, &[Shard(0)])?.to_vec2::<f64>(),
            &["not replicated", "full_tensor"],
        );
        world.comm().barrier()
    });
}

#[test]
fn a_route_from_another_world_is_refused() {
    let make = |world: &shardtensor::World| {
        ShardTensor::from_full(&counting(0, &[4]), &world.mesh(), &[Shard(0)])
    };
    let routes = launcher(1).run(|world| Route::to_rows_of(make(world)?.spec(), 0, &[0])).unwrap();
    assert_fails(
        launcher(1).run(|world| routes[0].forward(&make(world)?, 0)),
        &["different worlds"],
    );
}

#[test]
fn a_variable_is_copied() {
    on_ranks(&[2], |world| {
        let variable = Var::new(&[1f64, 2.], &Device::Cpu)?;
        let tensor = ShardTensor::from_full(&variable, &world.mesh(), &[Replicate])?;
        variable.set(&counting(7, &[2]))?;
        assert_eq!(tensor.to_vec1::<f64>()?, [1., 2.]);
        Ok(())
    });
}

#[test]
fn another_ranks_scattered_split_is_refused() {
    let job = || launcher(2).threads().ranks(2);
    let splits = job().run(|world| Split::scattered(world.comm(), vec![1 - world.rank()])).unwrap();
    let placed =
        job().run(|world| ShardTensor::from_full(&counting(0, &[2]), &world.mesh(), &splits[0]));
    assert_fails(placed, &["rank 1: from_full", "has the ids of rank 0"]);
}
