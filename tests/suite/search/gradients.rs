//! The gradient of distances, against finite differences and on any sharding.

use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::search::{SearchIndex, SearchOptions};
use shardtensor::testing::{Checker, sample};

use super::brute::{METHODS, by_rows, gathered};
use crate::common::on_ranks;

#[test]
fn distances_pass_the_checker_with_every_option() {
    let batch =
        |rows: i64| Tensor::from_iter((0..rows).map(|row| row % 4 / 3), &Device::Cpu).unwrap();
    let inputs = [sample(&[11, 2], 1), sample(&[5, 2], 2), batch(11), batch(5)];
    let checker = Checker::new().order(2).ranks(&[2, 4]);
    for method in METHODS {
        let plain = SearchOptions::new().method(method);
        let periodic = plain.clone().periodic(&[0.7, f64::INFINITY]);
        let others = plain.clone().exclude_self(true);
        // The second batch has two points, so its rows are padded.
        let padded = checker.check(&inputs, |x| {
            let near = x[0].knn_with(&x[1], 3, &periodic.clone().batches(&x[2], &x[3]))?;
            near.distances.clamp(0., 10.)
        });
        padded.unwrap();
        checker
            .check(&inputs[..1], |x| Ok(x[0].radius_with(&x[0], 0.8, &others)?.distances))
            .unwrap();
        checker
            .check(&inputs[..2], |x| {
                Ok(SearchIndex::new(&x[0], &periodic)?.radius(&x[1], 0.5)?.distances)
            })
            .unwrap();
    }
}

#[test]
fn the_gradient_is_zero_at_distance_zero_and_for_rows_that_are_not_finite() {
    on_ranks(&[1, 3], |world| {
        let rows = Tensor::new(&[[0f32, 0.], [0., 0.], [f32::NAN, 1.], [3., 4.]], world.device())?;
        for dtype in [DType::F32, DType::F16] {
            let points = by_rows(&rows.to_dtype(dtype)?, world)?.requires_grad();
            let gradients = points.knn(&points, 2)?.distances.sum_all()?.backward()?;
            // Only the last point has a neighbor elsewhere: the first, by the tie.
            let expected = [-0.6, -0.8, 0., 0., 0., 0., 0.6, 0.8];
            let got = gathered(gradients.get(&points).unwrap());
            assert!(
                got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= b.abs() * 1e-3),
                "{got:?}"
            );
        }
        Ok(())
    });
}
