//! Parallel coordinate bisection, against a serial one.

use rand::prelude::*;
use shardtensor::candle::{Device, Tensor};
use shardtensor::partition::bisect;
use shardtensor::{ShardTensor, Split};

use super::brute::by_rows;
use crate::common::{assert_fails, on_ranks, random};

/// The ids of each part, by sorting.
fn serial(points: &[[f64; 3]], mut ids: Vec<usize>, shares: &[usize]) -> Vec<Vec<usize>> {
    ids.sort_unstable();
    if shares.len() == 1 {
        return vec![ids];
    }
    let length = |axis: usize| {
        let along = || ids.iter().map(|&id| points[id][axis]);
        along().fold(f64::MIN, f64::max) - along().fold(f64::MAX, f64::min)
    };
    let axis = (0..3).rev().max_by(|&a, &b| length(a).total_cmp(&length(b))).unwrap();
    ids.sort_by(|&a, &b| points[a][axis].partial_cmp(&points[b][axis]).unwrap());
    let (left, right) = shares.split_at(shares.len() / 2);
    let upper = ids.split_off(left.iter().sum());
    [serial(points, ids, left), serial(points, upper, right)].concat()
}

#[test]
fn the_parts_are_even_and_those_of_a_serial_bisection() {
    on_ranks(&[1, 2, 3, 7], |world| {
        let rng = &mut StdRng::seed_from_u64(5);
        for (len, kind) in
            [0, 1, 3, 8, 1000].into_iter().flat_map(|len| (0..4).map(move |kind| (len, kind)))
        {
            let mut value = |row: usize| match kind {
                0 => rng.random::<f64>() - 0.5,
                1 => *[-1., -0., 0., 2.].choose(rng).unwrap(),
                2 if row.is_multiple_of(100) => rng.random_range(-1e300..1e300),
                2 => (row % 3) as f64 + rng.random::<f64>() * 1e-9,
                _ => 4.,
            };
            let rows: Vec<[f64; 3]> = (0..len).map(|row| [(); 3].map(|()| value(row))).collect();
            let whole = Tensor::from_slice(rows.as_flattened(), (len, 3), &Device::Cpu)?;
            let mesh = world.mesh();
            let points = ShardTensor::from_full(&whole, &mesh, random::split(rng, len, &mesh, 0)?)?;
            let expected =
                serial(&rows, (0..len).collect(), &Split::even(len, world.size()).shares());
            assert_eq!(
                points.redistribute(bisect(&points)?)?.global_ids(0)?,
                expected[world.rank()],
                "{len} of kind {kind}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_point_that_is_not_finite_is_named() {
    on_ranks(&[1, 3], |world| {
        let whole = Tensor::new(&[[0f32], [1.], [f32::NAN], [f32::INFINITY]], world.device())?;
        assert_fails(bisect(&by_rows(&whole, world)?), &["row 2", "not finite"]);
        Ok(())
    });
}
