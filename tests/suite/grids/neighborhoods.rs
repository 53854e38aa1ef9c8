//! Neighborhood attention. `pytorch` compares it with PyTorch.

use shardtensor::Placement::Shard;
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::ops::AttentionOptions;
use shardtensor::testing::{Checker, sample};
use shardtensor::{Mesh, Precision, Result, ShardTensor, autocast};

use super::{assert_near, in_shares, split};
use crate::common::allocations::heap;
use crate::common::{assert_fails, bytes_moved, on_host, on_ranks, on_threads, values};

/// The value, and the gradients of the sum of its squares.
fn with_gradients(y: ShardTensor, inputs: &[ShardTensor]) -> Result<Vec<ShardTensor>> {
    let found = y.sqr()?.sum_all()?.backward()?;
    Ok(inputs.iter().map(|x| found.get(x).unwrap().clone()).chain([y]).collect())
}

#[test]
fn every_small_window_is_masked_attention() {
    on_threads(4, |world| {
        for (len, shares) in [(1, [0, 1, 0, 0]), (7, [1, 0, 1, 5]), (12, [5, 1, 4, 2])] {
            let make = |seed| in_shares(&sample(&[1, 1, len, 2], seed), world, 2, &shares);
            let x = [make(1)?, make(2)?, make(3)?].map(|x| x.requires_grad());
            for dilation in 1..=len {
                for size in 1..=len / dilation {
                    // The nearest of the query's group. Of two that are as near, the earlier.
                    let mut mask = vec![0u8; len * len];
                    for query in 0..len {
                        let mut group = Vec::from_iter((query % dilation..len).step_by(dilation));
                        group.sort_by_key(|key| key.abs_diff(query));
                        group[..size].iter().for_each(|key| mask[query * len + key] = 1);
                    }
                    let mask = split(&Tensor::from_vec(mask, (len, len), &Device::Cpu)?, world, 0)?;
                    let options = AttentionOptions::new().mask(&mask);
                    let dense = x[0].scaled_dot_product_attention_with(&x[1], &x[2], &options)?;
                    let y = x[0].neighborhood_attention(&x[1], &x[2], &[size], &[dilation])?;
                    assert_eq!(y.sharding(), x[0].sharding());
                    for (got, expected) in
                        with_gradients(y, &x)?.iter().zip(with_gradients(dense, &x)?)
                    {
                        let gaps = values(&got.sub(&expected)?.full_tensor()?);
                        assert!(
                            gaps.iter().all(|gap| gap.abs() < 1e-12),
                            "{len} {size} {dilation}"
                        );
                    }
                }
            }
        }
        Ok(())
    });
}

#[test]
fn any_layout_and_dtype_gives_the_result_of_one_rank() {
    for dtype in [DType::F64, DType::F32, DType::BF16, DType::F16] {
        let make = |seed, width| sample(&[2, 1, 3, 4, 5, width], seed).to_dtype(dtype).unwrap();
        let attend =
            |x: &[ShardTensor]| x[0].neighborhood_attention(&x[1], &x[2], &[2, 3, 2], &[1, 1, 2]);
        let checker = Checker::new().ranks(&[4, 8]).layouts(4).seed(dtype as u64);
        let order = if dtype == DType::F64 { 2 } else { 1 };
        checker.order(order).check(&[make(1, 2), make(2, 2), make(3, 3)], attend).unwrap();
    }
}

#[test]
fn only_halos_move() {
    on_threads(4, |world| {
        let costs = |x: ShardTensor, window: &[usize], dilation: &[usize]| {
            let (x, mut y) = (x.requires_grad(), None);
            let forward = bytes_moved(world, || {
                x.neighborhood_attention(&x, &x, window, dilation).map(|found| y = Some(found))
            })?;
            Result::<_>::Ok([
                forward,
                bytes_moved(world, || y.unwrap().backward_with(&x.detach()))?,
            ])
        };
        // Keys and values of 2 heads and 3 columns. Backward fetches them again, and returns their sums.
        let of_tokens = |tokens: usize| [1, 2].map(|ways| ways * tokens * 2 * 2 * 3 * 8);
        let line = sample(&[1, 2, 40, 3], 1);
        assert_eq!(costs(split(&line, world, 2)?, &[5], &[1])?, of_tokens(3 * (2 + 2)));
        assert_eq!(costs(split(&line, world, 2)?, &[4], &[2])?, of_tokens(3 * (4 + 2)));
        assert_eq!(costs(split(&line, world, 1)?, &[5], &[1])?, [0, 0]);
        // The first two shares reach past the empty one, to row 7.
        let uneven = in_shares(&line, world, 2, &[1, 2, 0, 37])?;
        assert_eq!(costs(uneven, &[7], &[1])?, of_tokens(6 + 5 + 3));
        let mesh = Mesh::new(world, &[("y", 2), ("x", 2)])?;
        let image = sample(&[1, 2, 16, 20, 3], 1);
        let image = ShardTensor::from_full(&image, &mesh, &[Shard(2), Shard(3)])?;
        assert_eq!(costs(image, &[3, 5], &[1, 1])?, of_tokens(4 * (9 * 12 - 8 * 10)));
        Ok(())
    });
}

#[test]
fn no_scores_are_stored() {
    on_host(1, |world| {
        let x = ShardTensor::rand(0f32, 1., (1, 1, 64, 64, 4), &world.mesh(), &[Shard(2)])?;
        let x = x.requires_grad();
        let (found, bytes) =
            heap(|| x.neighborhood_attention(&x, &x, &[21, 21], &[1, 1])?.backward());
        // The scores would be 110 times the input.
        assert!(bytes <= 12 * 4 * x.elem_count(), "{bytes}");
        found.map(drop)
    });
}

#[test]
fn huge_scores_pick_one_key_and_nan_stays_in_its_windows() {
    on_ranks(&[1, 3], |world| {
        let line =
            |at: &[f32]| split(&Tensor::new(at, &Device::Cpu)?.reshape((1, 1, (), 1))?, world, 2);
        let (q, v) = (line(&[1e30; 7])?, line(&[1., 2., 3., 4., 5., 6., 7.])?);
        let y = q.neighborhood_attention(&v, &v, &[3], &[1])?;
        assert_eq!(values(&y.full_tensor()?), [3., 3., 4., 5., 6., 7., 7.]);
        let k = line(&[f32::NAN, 0., 0., 0., 0., 0., 0.])?.requires_grad();
        let y = v.neighborhood_attention(&k, &v, &[3], &[1])?;
        let nans = |x: &ShardTensor| Result::<_>::Ok(values(&x.ne(x)?.full_tensor()?));
        assert_eq!(nans(&y)?, [1., 1., 0., 0., 0., 0., 0.]);
        assert_eq!(nans(y.backward()?.get(&k).unwrap())?, [1., 1., 1., 0., 0., 0., 0.]);
        Ok(())
    });
}

#[test]
fn autocast_narrows_it_and_an_empty_batch_works() {
    on_ranks(&[2], |world| {
        let attend = |x: &ShardTensor| x.neighborhood_attention(x, x, &[3], &[2]);
        let x = split(&sample(&[1, 2, 9, 4], 1).to_dtype(DType::F32)?, world, 2)?;
        let y = autocast(Precision::BF16, || attend(&x))?;
        assert_eq!(y.dtype(), DType::BF16);
        assert_near(&y, &attend(&x)?.full_tensor()?, 1e-2);
        let none = x.narrow(0, 0, 0)?.requires_grad();
        assert_eq!(attend(&none)?.backward()?.get(&none).unwrap().dims(), [0, 2, 9, 4]);
        Ok(())
    });
}

#[test]
fn bad_input_is_named() {
    on_ranks(&[2], |world| {
        let x = split(&sample(&[1, 2, 6, 5, 3], 1), world, 2)?;
        let attend = |window: &[usize], dilation: &[usize]| {
            x.neighborhood_attention(&x, &x, window, dilation)
        };
        assert_fails(attend(&[3, 7], &[1, 1]), &["window of 7", "dim 3 of [1, 2, 6, 5, 3]"]);
        assert_fails(attend(&[3, 3], &[2, 2]), &["window of 3 with dilation 2", "dim 3"]);
        assert_fails(attend(&[2, 2], &[usize::MAX, 1]), &["wider than dim 2"]);
        assert_fails(attend(&[0, 3], &[1, 1]), &["above zero"]);
        assert_fails(attend(&[3, 3], &[1, 0]), &["above zero"]);
        assert_fails(attend(&[3], &[1, 1]), &["[3]", "2 spatial dims"]);
        let with = |q: &ShardTensor, k, v| q.neighborhood_attention(k, v, &[3, 3], &[1, 1]);
        let (short, flat) = (x.narrow(2, 0, 4)?, x.flatten_from(2)?);
        let (single, whole) = (x.to_dtype(DType::F32)?, x.to_dtype(DType::I64)?);
        assert_fails(with(&x, &short, &x), &["the keys [1, 2, 4, 5, 3]"]);
        assert_fails(with(&x, &x, &flat), &["the values [1, 2, 90]"]);
        assert_fails(with(&flat, &flat, &flat), &["1 to 3 spatial dims"]);
        assert_fails(with(&x, &single, &x), &["F64", "F32"]);
        assert_fails(with(&whole, &whole, &whole), &["needs floats"]);
        Ok(())
    });
}
