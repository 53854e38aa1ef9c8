//! Signed distance and sampling, against brute force.

pub mod brute;
mod distance;
mod sampling;

use shardtensor::Placement::Shard;
use shardtensor::candle::{Device, Tensor};
use shardtensor::{Mesh, ShardTensor};

use self::brute::Point;
use crate::common::values;

fn sharded(x: &Tensor, mesh: &Mesh) -> ShardTensor {
    ShardTensor::from_full(x, mesh, &[Shard(0)]).unwrap()
}

fn all(x: &ShardTensor) -> Vec<f64> {
    values(&x.full_tensor().unwrap())
}

pub fn points_of(x: &Tensor) -> Vec<Point> {
    values(x).as_chunks().0.to_vec()
}

/// The vertices and the outward triangles of a ring with radii 0.7 and 0.25, in so many steps along and around.
pub fn torus(along: usize, around: usize) -> [Tensor; 2] {
    let (mut vertices, mut faces) = (Vec::new(), Vec::new());
    for (i, j) in (0..along).flat_map(|i| (0..around).map(move |j| (i, j))) {
        let [a, b] = [(i, along), (j, around)]
            .map(|(at, steps)| std::f64::consts::TAU * at as f64 / steps as f64);
        let radius = 0.7 + 0.25 * b.cos();
        vertices.extend([radius * a.cos(), radius * a.sin(), 0.25 * b.sin()]);
        let id = |di: usize, dj: usize| ((i + di) % along * around + (j + dj) % around) as i64;
        faces.extend([id(0, 0), id(1, 0), id(1, 1), id(0, 0), id(1, 1), id(0, 1)]);
    }
    [Tensor::new(vertices, &Device::Cpu), Tensor::new(faces, &Device::Cpu)]
        .map(|x| x.unwrap().reshape(((), 3)).unwrap())
}
