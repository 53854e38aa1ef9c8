//! Training on many samples.

mod loading;
mod optimizers;
mod precision;
mod replicas;

use shardtensor::Placement::Shard;
use shardtensor::candle::Tensor;
use shardtensor::data::Dataset;
use shardtensor::testing::sample;
use shardtensor::{Mesh, ShardTensor};

use crate::common::values;

/// A sample, of a size of its own.
fn cloud(index: usize) -> Tensor {
    sample(&[3 + index * 5 % 7, 4], index as u64).affine(1. + index as f64, 0.3).unwrap()
}

/// Each with its index.
fn clouds<'a>(len: usize, mesh: &Mesh) -> Dataset<'a, (usize, ShardTensor)> {
    Dataset::from_fn(len, mesh, |index, mesh| {
        let mut placements = mesh.replicated().placements();
        placements[0] = Shard(0);
        Ok((index, ShardTensor::from_full(&cloud(index), mesh, &placements)?))
    })
}

fn all(x: &ShardTensor) -> Vec<f64> {
    values(&x.full_tensor().unwrap())
}
