//! Ring attention against the dense formula, and its memory.

use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::testing::sample;
use shardtensor::{Result, ShardTensor, World};

use super::{assert_near, in_shares, replicated, split};
use crate::common::allocations::measure;
use crate::common::launcher;

/// With all scores at once, and a copy of the keys and values for each of two heads.
fn dense([q, k, v]: &[ShardTensor; 3], causal: bool, world: &World) -> Result<ShardTensor> {
    let twice = |x: &ShardTensor| ShardTensor::stack(&[x, x], 2)?.flatten(1, 2);
    let (queries, keys) = (q.dims()[2], k.dims()[2]);
    let hidden = |at| if causal && at % keys > at / keys { -1e9 } else { 0. };
    let mask = Tensor::from_iter((0..queries * keys).map(hidden), &Device::Cpu)?
        .reshape((queries, keys))?;
    let scores = (q.matmul(&twice(k)?.t()?)? * 3.)?.broadcast_add(&replicated(&mask, world)?)?;
    scores.softmax(3)?.matmul(&twice(v)?)
}

#[test]
fn grouped_queries_on_uneven_shares_match_the_dense_formula() {
    let cases = [
        (&[450][..], &[450][..]),
        (&[500, 0, 21], &[1, 400, 120]),
        (&[2, 0, 1], &[0, 7, 0]),
        (&[3, 6], &[1, 1]),
    ];
    for (queries, keys) in cases {
        let run = |world: &World| {
            let input = |heads, shares: &[usize], width, seed| {
                let whole = sample(&[1, heads, shares.iter().sum(), width], seed);
                in_shares(&whole, world, 2, shares).unwrap().requires_grad()
            };
            let x = [input(4, queries, 5, 1), input(2, keys, 5, 2), input(2, keys, 3, 3)];
            for causal in [false, true] {
                let ring = x[0].scaled_dot_product_attention(&x[1], &x[2], causal, Some(3.))?;
                let dense = dense(&x, causal, world)?;
                assert_eq!(ring.sharding(), x[0].sharding());
                assert_near(&ring, &dense.full_tensor()?, 1e-12);
                let [got, expected] = [ring, dense].map(|y| y.sin()?.sum_all()?.backward());
                let (got, expected) = (got?, expected?);
                for x in &x {
                    assert_near(
                        got.get(x).unwrap(),
                        &expected.get(x).unwrap().full_tensor()?,
                        1e-11,
                    );
                }
            }
            Ok(())
        };
        launcher(1).threads().ranks(queries.len()).threads_per_rank(3).run(run).unwrap();
    }
}

#[test]
fn memory_is_linear_in_the_length() {
    let peak = |tokens: usize| {
        let run = |world: &World| {
            let x = split(&sample(&[1, 1, tokens, 4], 1).to_dtype(DType::F32)?, world, 2)?
                .requires_grad();
            let step = || x.scaled_dot_product_attention(&x, &x, true, None)?.sum_all()?.backward();
            let (gradients, allocated) = measure(step);
            gradients.map(|_| allocated.peak)
        };
        launcher(2)
            .device(shardtensor::DeviceKind::Cpu)
            .threads_per_rank(1)
            .run(run)
            .unwrap()
            .into_iter()
            .max()
            .unwrap()
    };
    // The scores between two shares would take 16 MiB.
    let (short, long) = (peak(2048), peak(4096));
    assert!(0 < short && long <= 2 * short && long < 4 << 20, "{short} {long}");
}
