//! Fourier transforms against the direct sum.

use std::f64::consts::TAU;

use shardtensor::Placement::Shard;
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::nn::{Module, SpectralConv, Weights};
use shardtensor::testing::{Checker, sample};
use shardtensor::{Mesh, ShardTensor};

use super::{assert_near, flat, indices, split};
use crate::common::{assert_fails, launcher, on_ranks, on_threads, values};

/// The real transform over the dims from `first` on.
fn direct(x: &Tensor, first: usize) -> Tensor {
    let (dims, elements, mut shape) = (x.dims(), values(x), x.dims().to_vec());
    shape[dims.len() - 1] = dims[dims.len() - 1] / 2 + 1;
    let places = indices(&dims[first..]);
    let coefficient = |mode: &Vec<usize>| {
        places.iter().fold([0.; 2], |[re, im], place| {
            let turns = (first..dims.len())
                .map(|dim| (mode[dim] * place[dim - first]) as f64 / dims[dim] as f64);
            let (sin, cos) = (-TAU * turns.sum::<f64>()).sin_cos();
            let value = elements[flat(dims, &[&mode[..first], place].concat())];
            [re + value * cos, im + value * sin]
        })
    };
    let pairs = indices(&shape).iter().flat_map(coefficient).collect();
    Tensor::from_vec(pairs, [shape, vec![2]].concat(), &Device::Cpu).unwrap()
}

#[test]
fn transforms_in_one_to_three_dims_match_the_direct_sum_and_invert() {
    let check = |mesh: &Mesh, shape: [usize; 3]| {
        let whole = sample(&shape, 1);
        for (first, sharded) in (0..9).map(|case| (case / 3, case % 3)) {
            let placements = [Shard(sharded), Shard((sharded + 1) % 3)];
            let x = ShardTensor::from_full(&whole, mesh, &placements[..mesh.shape().len()])?;
            let dims: Vec<usize> = (first..3).collect();
            let spectrum = x.rfftn(&dims)?;
            assert_eq!(spectrum.placements(), x.placements());
            assert_near(&spectrum, &direct(&whole, first), 1e-13);
            assert_near(&spectrum.irfftn(shape[2], &dims)?, &whole, 1e-13);
        }
        Ok(())
    };
    on_ranks(&[1, 3, 7], |world| check(&world.mesh(), [5, 7, 9]));
    on_threads(6, |world| check(&Mesh::new(world, &[("y", 2), ("x", 3)])?, [3, 2, 6]));
}

#[test]
fn a_single_sharded_line_is_gathered_only_if_that_is_allowed() {
    let whole = sample(&[11], 1);
    let transform = |strict| {
        launcher(2).strict(strict).run(|world| split(&whole, world, 0)?.rfft(0)?.full_tensor())
    };
    crate::common::assert_close(
        &values(&transform(false).unwrap()[0]),
        &values(&direct(&whole, 0)),
        1e-13,
    );
    assert_fails(transform(true), &["fft", "strict"]);
}

#[test]
fn a_spectral_convolution_multiplies_low_frequencies_and_drops_the_rest() {
    let layer = |mesh: &Mesh| {
        SpectralConv::new(2, 3, &[2, 3], &Weights::seeded(1, mesh).to_dtype(DType::F64))
    };
    let whole = sample(&[2, 2, 7, 9], 1);
    let checker = Checker::new().ranks(&[4]);
    let report = checker
        .check(std::slice::from_ref(&whole), |x| layer(x[0].mesh())?.forward(&x[0]))
        .unwrap();
    on_threads(1, |world| {
        let weight = layer(&world.mesh())?.weight().tensor().full_tensor()?;
        let (x, w, y) =
            (values(&direct(&whole, 2)), values(&weight), values(&direct(&report.value, 2)));
        for index in indices(&[2, 3, 7, 5]) {
            let [sample, output, row, column] = index[..] else { unreachable!() };
            // The inverse makes column 0 symmetric, which mixes its rows.
            let Some(kept) =
                [0, 1, 5, 6].iter().position(|&kept| kept == row).filter(|_| column < 3)
            else {
                assert!(column == 0 || y[2 * flat(&[2, 3, 7, 5], &index)].abs() < 1e-12);
                continue;
            };
            let expected = (0..2).fold([0.; 2], |[re, im], input| {
                let x = &x[2 * flat(&[2, 2, 7, 5], &[sample, input, row, column])..];
                let w = &w[2 * flat(weight.dims(), &[input, output, kept, column])..];
                [re + x[0] * w[0] - x[1] * w[1], im + x[0] * w[1] + x[1] * w[0]]
            });
            if column > 0 {
                crate::common::assert_close(
                    &y[2 * flat(&[2, 3, 7, 5], &index)..][..2],
                    &expected,
                    1e-11,
                );
            }
        }
        Ok(())
    });
}
