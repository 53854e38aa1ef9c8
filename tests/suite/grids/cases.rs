//! Faults that other systems have, halos, what travels, and bad calls.

use shardtensor::Placement::Shard;
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::testing::sample;
use shardtensor::{Boundary, Halo, Mesh, ReduceOp, ShardTensor, Sharding, Split};

use super::{assert_near, in_shares, replicated, split};
use crate::common::{
    assert_close, assert_fails, assert_same, bytes_moved, counting, on_ranks, on_threads, values,
};

#[test]
fn a_stride_runs_through_the_shares_and_a_halo_needs_no_neighbor() {
    for shares in [&[5, 3][..], &[8], &[0, 1, 7, 0]] {
        on_threads(shares.len(), |world| {
            let x = in_shares(&counting(0, &[1, 1, 8]), world, 2, shares)?;
            let y = x.conv1d(&replicated(&counting(1, &[1, 1, 3]), world)?, 1, 2, 1, 1)?;
            assert_eq!(values(&y.full_tensor()?), [3., 14., 26., 38.]);
            Ok(())
        });
    }
}

#[test]
fn statistics_keep_their_digits_far_from_zero() {
    on_threads(2, |world| {
        let expected = [-15., -5., 5., 15.].map(|deviation| deviation / 125.00001f64.sqrt());
        for offset in [1e4, 1e7] {
            let whole = Tensor::new(&[[[0f32, 10., 20., 30.].map(|x| x + offset)]], &Device::Cpu)?;
            let x = in_shares(&whole, world, 2, &[1, 3])?;
            for y in [
                x.group_norm(1, None, None, 1e-5),
                x.instance_norm(None, None, 1e-5),
                x.batch_norm(None, None, 1e-5),
            ] {
                assert_close(&values(&y?.full_tensor()?), &expected, 1e-6);
            }
        }
        Ok(())
    });
}

#[test]
fn only_halos_travel() {
    on_threads(3, |world| {
        let x = split(&sample(&[1, 4, 24, 10], 1), world, 2)?.requires_grad();
        let weight = replicated(&sample(&[6, 4, 3, 3], 2), world)?;
        // Two edges between shares, and a row has 10 numbers of 8 bytes in each channel.
        let rows = |each_edge: usize, channels: usize| 2 * each_edge * channels * 80;
        assert_eq!(bytes_moved(world, || x.conv2d(&weight, 1, 1, 1, 1))?, rows(2, 4));
        assert_eq!(bytes_moved(world, || x.conv2d(&weight, 3, 1, 3, 1))?, rows(6, 4));
        assert_eq!(bytes_moved(world, || x.conv2d(&weight, 1, 2, 1, 1))?, rows(1, 4));
        assert_eq!(bytes_moved(world, || x.max_pool2d(2)?.upsample_nearest2d(24, 10))?, 0);
        assert_eq!(bytes_moved(world, || x.roll(1, 2))?, 3 * 4 * 80);
        let loss = x.conv2d(&weight, 1, 1, 1, 1)?.sum_all()?;
        assert_eq!(bytes_moved(world, || loss.backward())?, rows(2, 6));
        Ok(())
    });
}

#[test]
fn a_skip_connection_realigns() {
    on_threads(3, |world| {
        let whole = sample(&[1, 2, 16, 4], 1);
        let skip = in_shares(&whole, world, 2, &[5, 6, 5])?;
        let up = skip.avg_pool2d(4)?.upsample_nearest2d(16, 4)?;
        assert_ne!(up.sharding(), skip.sharding());
        let expected = Tensor::cat(&[&whole, &whole.avg_pool2d(4)?.upsample_nearest2d(16, 4)?], 1)?;
        assert_near(&ShardTensor::cat(&[skip, up], 1)?, &expected, 1e-14);
        Ok(())
    });
}

#[test]
fn a_halo_is_a_block_of_the_extended_grid_and_reverses_as_its_transpose() {
    // The rows -3..8 of a dim of 5, counted from 1.
    let boundaries = [
        (Boundary::Zeros, [0, 0, 0, 1, 2, 3, 4, 5, 0, 0, 0]),
        (Boundary::Replicate, [1, 1, 1, 1, 2, 3, 4, 5, 5, 5, 5]),
        (Boundary::Reflect, [4, 3, 2, 1, 2, 3, 4, 5, 4, 3, 2]),
        (Boundary::Periodic, [3, 4, 5, 1, 2, 3, 4, 5, 1, 2, 3u32]),
    ];
    on_threads(6, |world| {
        let mesh = Mesh::new(world, &[("y", 3), ("x", 2)])?;
        let splits = [Split::from_shares(&[1, 0, 4]), Split::from_shares(&[3, 2])];
        let sharding = Sharding::from(&[Shard(0), Shard(1)])
            .with_split(0, splits[0].clone())
            .with_split(1, splits[1].clone());
        let whole = sample(&[5, 5], 1);
        let x = ShardTensor::from_full(&whole, &mesh, sharding)?;
        let [rows, columns] =
            [0, 1].map(|dim| splits[dim].range(mesh.coordinate().unwrap()[dim]).unwrap());
        for (boundary, sources) in boundaries {
            let sources = Tensor::new(&sources, &Device::Cpu)?;
            let extended = whole.pad_with_zeros(0, 1, 0)?.pad_with_zeros(1, 1, 0)?;
            let extended = extended.index_select(&sources, 0)?.index_select(&sources, 1)?;
            assert_same(
                &x.pad(0, 3, 3, boundary)?.pad(1, 3, 3, boundary)?.full_tensor()?,
                &extended,
            );

            let halo = Halo::new(x.spec()).along(0, 3, 2, boundary)?.along(1, 1, 3, boundary)?;
            let wide = halo.forward(&x)?;
            let block = extended.narrow(0, rows.start, rows.len() + 5)?;
            assert_same(&wide, &block.narrow(1, columns.start + 2, columns.len() + 4)?);

            let g = sample(wide.dims(), world.rank() as u64).to_device(world.device())?;
            let there = world.comm().all_reduce(&(&wide * &g)?.sum_all()?, ReduceOp::Sum)?;
            assert_near(&halo.reverse(&g)?.mul(&x)?.sum_all()?, &there, 1e-12);
        }
        Ok(())
    });
}

#[test]
fn the_first_of_equal_maxima_gets_the_gradient() {
    on_ranks(&[1, 2], |world| {
        let x = split(&Tensor::new(&[[[[0f32, 1.], [1., 1.]]]], &Device::Cpu)?, world, 2)?
            .requires_grad();
        let gradients = x.max_pool2d(2)?.sum_all()?.backward()?;
        assert_eq!(values(&gradients.get(&x).unwrap().full_tensor()?), [0., 1., 0., 0.]);
        Ok(())
    });
}

#[test]
fn other_dtypes_and_empty_batches_work() {
    on_ranks(&[2], |world| {
        let labels = split(&Tensor::new(&[[[1i64 << 60, 1, 2]]], &Device::Cpu)?, world, 2)?;
        let moved = labels.roll(1, 2)?.upsample_nearest1d(6)?.max_pool1d(2, 2)?;
        assert_eq!(moved.full_tensor()?.to_vec3::<i64>()?, [[[2, 1 << 60, 1]]]);

        let model = |batch, dtype| {
            let x =
                split(&sample(&[batch, 2, 6, 4], 1), world, 2)?.to_dtype(dtype)?.requires_grad();
            let y = x.conv2d(
                &replicated(&sample(&[2, 2, 3, 3], 2), world)?.to_dtype(dtype)?,
                1,
                1,
                1,
                1,
            )?;
            let y = y.group_norm(1, None, None, 1e-5)?.avg_pool2d(2)?.rfft(2)?.irfft(3, 2)?;
            let y = y.scaled_dot_product_attention(&y, &y, true, None)?;
            y.sqr()?.sum_all()?.backward()?.get(&x).unwrap().full_tensor()
        };
        assert_close(&values(&model(2, DType::F16)?), &values(&model(2, DType::F64)?), 1e-2);
        assert_eq!(model(0, DType::F32)?.dims(), [0, 2, 6, 4]);
        Ok(())
    });
}

#[test]
fn bad_calls_say_what_is_wrong() {
    on_ranks(&[2], |world| {
        let x = split(&sample(&[1, 4, 5, 6], 1), world, 2)?;
        let weight = replicated(&sample(&[2, 4, 3, 3], 2), world)?;
        assert_fails(x.conv2d(&weight, 0, 0, 1, 1), &["conv", "above zero"]);
        assert_fails(x.conv2d(&weight, usize::MAX, 1, 1, 1), &["conv", "huge"]);
        assert_fails(x.conv2d(&weight, 0, 1, 1, 2), &["2 groups", "4 channels"]);
        assert_fails(x.conv2d(&weight, 0, 1, 3, 1), &["does not fit dim 2"]);
        assert_fails(x.conv1d(&weight, 0, 1, 1, 1), &["1 spatial dims", "[1, 4, 5, 6]"]);
        assert_fails(x.conv_transpose2d(&weight, 0, 2, 2, 1), &["output padding"]);
        assert_fails(x.max_pool2d(6), &["max_pool", "window of 6", "dim 2"]);
        assert_fails(x.avg_pool2d_with_stride(2, 0), &["avg_pool", "stride"]);
        assert_fails(x.upsample_nearest2d(0, 3), &["0 rows"]);
        assert_fails(x.pad(2, 5, 0, Boundary::Reflect), &["Reflect", "4 rows at most"]);
        assert_fails(x.group_norm(3, None, None, 1e-5), &["4 channels", "3 equal groups"]);
        assert_fails(
            x.scaled_dot_product_attention(&weight, &weight, true, None),
            &["attention", "[2, 4, 3, 3]"],
        );
        assert_fails(x.fft(2), &["last dim of 2"]);
        assert_fails(x.rfft(4), &["dim 4"]);
        assert_fails(x.rfftn(&[2, 2]), &["distinct"]);
        assert_fails(Halo::new(x.spec()).along(7, 1, 1, Boundary::Zeros), &["no dim 7"]);
        assert_fails(Halo::new(x.spec()).forward(&weight), &["does not fit"]);
        Ok(())
    });
}

#[test]
fn a_pool_over_a_whole_dim_is_a_reduction_and_long_windows_keep_their_digits() {
    on_threads(4, |world| {
        let x = split(&Tensor::full(0.1f32, (1, 1, 40_000), &Device::Cpu)?, world, 2)?;
        assert!(bytes_moved(world, || x.avg_pool1d(40_000, 1)?.full_tensor())? < 100);
        assert!(bytes_moved(world, || x.max_pool1d(40_000, 1)?.full_tensor())? < 400);
        assert_close(&values(&x.avg_pool1d(39_999, 1)?.full_tensor()?), &[0.1; 2], 1e-7);
        Ok(())
    });
}

#[test]
fn resizing_follows_candle_where_rounding_and_infinity_decide() {
    on_ranks(&[3], |world| {
        let whole = counting(0, &[1, 1, 18]);
        let resized = split(&whole, world, 2)?.upsample_nearest1d(66)?;
        assert_same(&resized.full_tensor()?, &whole.upsample_nearest1d(66)?);
        let whole = Tensor::new(&[[[[1., f64::INFINITY]]]], &Device::Cpu)?;
        assert_same(
            &split(&whole, world, 3)?.upsample_bilinear2d(1, 2, false)?.full_tensor()?,
            &whole,
        );
        Ok(())
    });
}

#[test]
fn one_rank_may_plan_a_halo_and_few_heads_of_keys_leave_no_rank_idle() {
    on_threads(2, |world| {
        let queries = split(&sample(&[1, 4, 6, 2], 1), world, 1)?;
        if world.rank() == 0 {
            drop(Halo::new(queries.spec()).along(1, 1, 1, Boundary::Zeros)?);
        }
        let keys = replicated(&sample(&[1, 1, 6, 2], 2), world)?;
        let y = queries.scaled_dot_product_attention(&keys, &keys, false, None)?;
        assert_eq!(y.to_local()?.elem_count(), y.elem_count() / 2);
        assert_fails(keys.irfft(usize::MAX, 2), &[]);
        Ok(())
    });
}
