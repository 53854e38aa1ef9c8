//! Random meshes and shardings. With the same seed, every rank draws the same.

use rand::prelude::*;
use shardtensor::Placement::{Partial, Replicate, Shard};
use shardtensor::{Mesh, ReduceOp, Result, Sharding, Split, World};

/// The world's ranks, shuffled, in one to three axes.
pub fn mesh(rng: &mut StdRng, world: &World) -> Result<Mesh> {
    let (mut axes, mut left) = (Vec::new(), world.size());
    for name in &["x", "y"][..rng.random_range(0..3)] {
        let len = (1..=left).filter(|len| left % len == 0).choose(rng).unwrap();
        axes.push((*name, len));
        left /= len;
    }
    axes.push(("z", left));
    let mut ranks: Vec<usize> = (0..world.size()).collect();
    ranks.shuffle(rng);
    Mesh::from_ranks(world, &ranks, &axes)
}

/// Even, uneven or scattered, often with empty parts.
pub fn split(rng: &mut StdRng, len: usize, mesh: &Mesh, axis: usize) -> Result<Split> {
    let comm = mesh.axis_comm(axis)?;
    let mut cuts: Vec<usize> =
        (1..comm.size()).map(|_| rng.random_range(0..=len)).chain([0, len]).collect();
    cuts.sort_unstable();
    let mut ids: Vec<usize> = (0..len).collect();
    ids.shuffle(rng);
    match rng.random_range(0..3) {
        0 => Ok(Split::even(len, comm.size())),
        1 => {
            Ok(Split::from_shares(&cuts.windows(2).map(|cut| cut[1] - cut[0]).collect::<Vec<_>>()))
        }
        _ => Split::scattered(comm, ids[cuts[comm.rank()]..cuts[comm.rank() + 1]].to_vec()),
    }
}

/// Any sharding of a tensor with these dims, whose partial axes reduce by `op`.
pub fn sharding(rng: &mut StdRng, dims: &[usize], mesh: &Mesh, op: ReduceOp) -> Result<Sharding> {
    let mut free: Vec<usize> = (0..dims.len()).collect();
    free.shuffle(rng);
    let mut draw = |_| match rng.random_range(0..5) {
        0 => Partial(op),
        1 => Replicate,
        _ => free.pop().map_or(Replicate, Shard),
    };
    let placements: Vec<_> = mesh.shape().iter().map(&mut draw).collect();
    let mut sharding = Sharding::from(&placements);
    for (axis, placement) in placements.into_iter().enumerate() {
        if let Shard(dim) = placement {
            sharding = sharding.with_split(dim, split(rng, dims[dim], mesh, axis)?);
        }
    }
    Ok(sharding)
}
