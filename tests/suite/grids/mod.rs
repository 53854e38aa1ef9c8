//! Convolutions, pooling, norms, attention and Fourier transforms on split grids and sequences.

mod attention;
mod cases;
mod convolutions;
mod fourier;
mod layers;
mod neighborhoods;
mod pytorch;
mod reference;
mod sampling;

use shardtensor::Placement::Shard;
use shardtensor::candle::Tensor;
use shardtensor::{Result, ShardTensor, Sharding, Split, World};

use crate::common::{assert_close, values};

/// A tensor with one dim split evenly over the world.
fn split(whole: &Tensor, world: &World, dim: usize) -> Result<ShardTensor> {
    ShardTensor::from_full(whole, &world.mesh(), &[Shard(dim)])
}

/// A tensor with one dim in these shares.
fn in_shares(whole: &Tensor, world: &World, dim: usize, shares: &[usize]) -> Result<ShardTensor> {
    let sharding = Sharding::from(&[Shard(dim)]).with_split(dim, Split::from_shares(shares));
    ShardTensor::from_full(whole, &world.mesh(), sharding)
}

fn replicated(whole: &Tensor, world: &World) -> Result<ShardTensor> {
    ShardTensor::from_full(whole, &world.mesh(), world.mesh().replicated())
}

#[track_caller]
fn assert_near(got: &ShardTensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(got.dims(), expected.dims());
    assert_close(&values(&got.full_tensor().unwrap()), &values(expected), tolerance);
}

/// Every index into a shape, in row-major order.
fn indices(dims: &[usize]) -> Vec<Vec<usize>> {
    let longer = |all: Vec<Vec<usize>>, &len: &usize| {
        all.iter().flat_map(|index| (0..len).map(move |at| [&index[..], &[at]].concat())).collect()
    };
    dims.iter().fold(vec![Vec::new()], longer)
}

fn flat(dims: &[usize], index: &[usize]) -> usize {
    dims.iter().zip(index).fold(0, |flat, (len, at)| flat * len + at)
}
