//! Ring attention against the dense formula, and its memory.

use shardtensor::Placement::Shard;
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::ops::AttentionOptions;
use shardtensor::testing::{Checker, sample};
use shardtensor::{Mesh, Result, ShardTensor, World};

use super::{assert_near, in_shares, replicated, split};
use crate::common::allocations::measure;
use crate::common::{assert_close, assert_fails, launcher, on_ranks, values};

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

/// Bytes of which about a quarter are 0.
fn bytes(dims: &[usize], seed: u64) -> Tensor {
    sample(dims, seed).gt(-0.5).unwrap()
}

/// By loops over plain numbers. `added` gives what is added to a score, and `kept` has each weight's factor.
fn by_definition(
    [q, k, v]: &[Tensor; 3],
    added: impl Fn([usize; 4]) -> f64,
    kept: &[f64],
) -> Vec<f64> {
    let ((samples, heads, len, width), (_, shared, count, depth)) =
        (q.dims4().unwrap(), v.dims4().unwrap());
    let ([q, k, v], mut result) = ([q, k, v].map(values), Vec::new());
    for row in 0..samples * heads * len {
        let (head, first) = (row / len, row / len / (heads / shared) * count);
        let weight = |key: usize| {
            let product: f64 =
                (0..width).map(|at| q[row * width + at] * k[(first + key) * width + at]).sum();
            (product / (width as f64).sqrt() + added([head / heads, head % heads, row % len, key]))
                .exp()
        };
        let weights = Vec::from_iter((0..count).map(weight));
        let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let term = |key: usize, at| {
            weights[key] / total * kept[row * count + key] * v[(first + key) * depth + at]
        };
        result.extend((0..depth).map(|at| (0..count).map(|key| term(key, at)).sum::<f64>()));
    }
    result
}

#[test]
fn masks_padding_and_dropout_give_the_definition_on_any_split() {
    // More tokens than a tile has on either device.
    let (queries, keys) = (200, 390);
    let whole =
        [sample(&[2, 4, queries, 3], 1), sample(&[2, 2, keys, 3], 2), sample(&[2, 2, keys, 2], 3)];
    let (bias, seen, padding) =
        (sample(&[4, 1, keys], 4), bytes(&[2, 1, queries, keys], 5), bytes(&[2, keys], 6));
    let [of_bias, of_seen, of_padding] = [&bias, &seen, &padding].map(values);
    let hidden = |is_hidden: bool| if is_hidden { f64::NEG_INFINITY } else { 0. };
    for (shape, dims) in [([1, 1], [0, 2]), ([3, 1], [2, 0]), ([2, 2], [1, 2]), ([3, 1], [0, 1])] {
        on_ranks(&[shape[0] * shape[1]], |world| {
            let mesh = Mesh::new(world, &[("a", shape[0]), ("b", shape[1])])?;
            let split =
                |x: &Tensor, dims: [usize; 2]| ShardTensor::from_full(x, &mesh, &dims.map(Shard));
            let [q, k, v] = whole.each_ref().map(|x| split(x, dims).unwrap());
            let check = |options: AttentionOptions, p, added: &dyn Fn([usize; 4]) -> f64| {
                mesh.set_seed(7);
                let ones =
                    ShardTensor::ones((2, 4, queries, keys), DType::F64, &mesh, mesh.replicated())?;
                let kept = values(&ones.dropout(p)?.full_tensor()?);
                mesh.set_seed(7);
                let y = q.scaled_dot_product_attention_with(&k, &v, &options.dropout(p))?;
                assert_close(
                    &values(&y.full_tensor()?),
                    &by_definition(&whole, added, &kept),
                    1e-11,
                );
                Result::<_>::Ok(())
            };
            // The first queries see nothing.
            let options =
                AttentionOptions::new().causal(true).key_padding(&split(&padding, [1, 0])?);
            check(options.mask(&split(&bias, [2, 0])?), 0.3, &|[sample, head, query, key]| {
                of_bias[head * keys + key]
                    + hidden(key > query || of_padding[sample * keys + key] != 0.)
            })?;
            let options = AttentionOptions::new().mask(&split(&seen, [3, 2])?);
            let is_seen = |[sample, _, query, key]: [usize; 4]| {
                of_seen[(sample * queries + query) * keys + key] != 0.
            };
            check(options.clone(), 0., &|at| hidden(!is_seen(at)))?;
            check(options.causal(true), 0.5, &|at| hidden(!is_seen(at) || at[3] > at[2]))
        });
    }
}

#[test]
fn masks_and_dropout_have_the_gradients_of_finite_differences() {
    let x = [
        sample(&[2, 2, 4, 2], 1),
        sample(&[2, 1, 5, 2], 2),
        sample(&[2, 1, 5, 3], 3),
        sample(&[2, 4, 5], 4),
    ];
    let padding = Tensor::new(&[[1u8, 0, 0, 1, 0], [0, 0, 1, 0, 0]], &Device::Cpu).unwrap();
    // A mask that is learned takes another path than a fixed one.
    for learned in [4, 3] {
        let attend = |inputs: &[ShardTensor]| {
            let mesh = inputs[0].mesh();
            let fixed = |x: &Tensor| ShardTensor::from_full(x, mesh, mesh.replicated());
            let mask = inputs
                .get(3)
                .cloned()
                .map_or_else(|| fixed(&x[3]), Ok)?
                .to_dtype(inputs[0].dtype())?;
            let options =
                AttentionOptions::new().causal(true).mask(&mask).key_padding(&fixed(&padding)?);
            mesh.set_seed(1);
            inputs[0].scaled_dot_product_attention_with(
                &inputs[1],
                &inputs[2],
                &options.dropout(0.25),
            )
        };
        Checker::new().order(2).check(&x[..learned], attend).unwrap();
    }
}

#[test]
fn a_row_under_a_huge_finite_mask_is_the_mean_on_any_split() {
    on_ranks(&[1, 3], |world| {
        let x = split(&sample(&[1, 1, 7, 2], 1).to_dtype(DType::F32)?, world, 2)?;
        let mask = replicated(&Tensor::new(-1e30f32, &Device::Cpu)?, world)?;
        let v = x.requires_grad();
        let y =
            x.scaled_dot_product_attention_with(&x, &v, &AttentionOptions::new().mask(&mask))?;
        assert_near(&y, &x.mean_keepdim(2)?.full_tensor()?.broadcast_as(x.shape())?, 1e-6);
        assert_near(
            y.sum_all()?.backward()?.get(&v).unwrap(),
            &x.ones_like()?.full_tensor()?,
            1e-6,
        );
        Ok(())
    });
}

#[test]
fn a_mask_that_does_not_fit_is_named() {
    on_ranks(&[2], |world| {
        let x = split(&sample(&[1, 2, 4, 3], 1), world, 2)?;
        let attend =
            |options: AttentionOptions| x.scaled_dot_product_attention_with(&x, &x, &options);
        let (new, make) = (AttentionOptions::new, |x: Tensor| replicated(&x, world).unwrap());
        assert_fails(
            attend(new().mask(&make(bytes(&[4, 3], 1)))),
            &["[1, 1, 4, 3]", "[1, 2, 4, 4]"],
        );
        assert_fails(attend(new().mask(&make(bytes(&[1; 5], 1)))), &["does not broadcast"]);
        assert_fails(
            attend(new().mask(&make(sample(&[4], 1).to_dtype(DType::F32)?))),
            &["F32", "F64"],
        );
        assert_fails(attend(new().key_padding(&make(bytes(&[4], 1)))), &["[batch, keys]"]);
        assert_fails(attend(new().key_padding(&make(sample(&[1, 4], 1)))), &["must be U8"]);
        assert_fails(attend(new().dropout(1.)), &["dropout", "below 1"]);
        Ok(())
    });
}
