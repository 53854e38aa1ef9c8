//! The checker's random layouts, drawn from a test's own generator.

use rand::prelude::*;
use shardtensor::testing::Layouts;
use shardtensor::{Mesh, ReduceOp, Result, Sharding, Split, World};

pub fn mesh(rng: &mut StdRng, world: &World) -> Result<Mesh> {
    Layouts::new(rng.random()).mesh(world)
}

pub fn split(rng: &mut StdRng, len: usize, mesh: &Mesh, axis: usize) -> Result<Split> {
    Layouts::new(rng.random()).split(len, mesh, axis)
}

pub fn sharding(rng: &mut StdRng, dims: &[usize], mesh: &Mesh, op: ReduceOp) -> Result<Sharding> {
    Layouts::new(rng.random()).sharding(dims, mesh, op)
}
