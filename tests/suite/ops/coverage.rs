//! Every registered op passes the checker to second order, and its value on one rank is candle's.

use std::collections::BTreeSet;

use shardtensor::candle::{D, DType, Device, Tensor};
use shardtensor::nn::{self, Optimizer, Param, Weights};
use shardtensor::testing::{Checker, sample};
use shardtensor::{Result, ShardTensor, dispatch, geometry};

use crate::common::built_in_ops;
use crate::common::values;
use crate::graphs::messages::{graph_layers, graph_ops};

/// Runs the checker, and remembers the ops that it saw.
#[derive(Default)]
pub struct Coverage(BTreeSet<&'static str>);

impl Coverage {
    /// Gives the value on one rank.
    pub fn check(
        &mut self,
        name: &str,
        inputs: &[Tensor],
        f: fn(&[ShardTensor]) -> Result<ShardTensor>,
    ) -> Tensor {
        let checker =
            Checker::new().order(2).ranks(&[3, 4]).seed(name.bytes().map(u64::from).sum());
        let report = checker.check(inputs, f).unwrap_or_else(|error| panic!("{name}: {error}"));
        self.0.extend(report.ops);
        report.value
    }

    fn check_against(
        &mut self,
        name: &str,
        inputs: &[Tensor],
        f: fn(&[ShardTensor]) -> Result<ShardTensor>,
        expected: Tensor,
    ) {
        let got = self.check(name, inputs, f);
        assert_eq!((got.dims(), got.dtype()), (expected.dims(), expected.dtype()), "{name}");
        let tolerance = if got.dtype() == DType::F64 { 1e-9 } else { 1e-2 };
        let (got, expected) = (values(&got), values(&expected));
        assert!(
            got.iter().zip(&expected).all(|(a, b)| (a - b).abs() < tolerance),
            "{name}: {got:?} {expected:?}"
        );
    }
}

/// Compiles each expression once for `ShardTensor` and once for `Tensor`, as `T`.
macro_rules! like_candle {
    ($coverage:ident, $inputs:expr, |$x:ident| $($body:expr),+ $(,)?) => {$({
        let inputs: &[Tensor] = &$inputs;
        #[allow(unused)]
        let whole = |$x: &[Tensor]| -> shardtensor::candle::Result<Tensor> { type T = Tensor; $body };
        #[allow(unused)]
        $coverage.check_against(stringify!($body), inputs, |$x| { type T = ShardTensor; $body }, whole(inputs).unwrap());
    })+};
}

fn samples(shapes: &[&[usize]]) -> Vec<Tensor> {
    shapes.iter().zip(1..).map(|(dims, seed)| sample(dims, seed)).collect()
}

/// Integers below a bound, with repeats.
pub fn ids(dims: &[usize], bound: usize) -> Tensor {
    let half = bound as f64 / 2.;
    sample(dims, 9).affine(half, half).unwrap().to_dtype(DType::I64).unwrap()
}

fn pointwise(coverage: &mut Coverage) {
    like_candle!(
        coverage,
        samples(&[&[5, 3]]),
        |x| x[0].abs()?.sqrt()?.log()?.neg(),
        x[0].exp()?.powf(1.5)?.recip(),
        x[0].sin()?.cos()?.tanh()?.sqr(),
        x[0].affine(3., 0.2)?.gelu(),
        x[0].gelu_erf()?.erf(),
        x[0].relu()? + x[0].silu()?.elu(0.7)?,
        (&x[0] * 4.)?.ceil()? + (&x[0] * 3.)?.floor()?,
        (&x[0] * 5.)?.round()? * x[0].sign()?,
        (2. / (3. - (&x[0] / 4.)?)?)? - 1.,
        x[0].clamp(-0.3, 0.4),
        x[0].round_to(1),
        x[0].gt(0.1),
        x[0].le(0.)?.to_dtype(DType::F32),
    );
    like_candle!(
        coverage,
        samples(&[&[5, 3], &[5, 3]]),
        |x| &x[0] + &x[1],
        &x[0] - &x[1],
        &x[0] * &x[1],
        &x[0] / x[1].exp()?,
        x[0].minimum(&x[1]),
        x[0].maximum(&x[1]),
        x[0].exp()?.pow(&x[1]),
        x[0].lt(&x[1])?.where_cond(&x[0], &x[1].sqr()?),
        x[0].ge(&x[1])?.ne(&x[0].eq(&x[1])?),
    );
    like_candle!(
        coverage,
        samples(&[&[4, 1, 3], &[5, 1]]),
        |x| x[0].broadcast_add(&x[1]),
        x[1].broadcast_sub(&x[0]),
        x[0].broadcast_mul(&x[1]),
        x[0].broadcast_div(&x[1].exp()?),
        x[0].broadcast_maximum(&x[1]),
        x[0].broadcast_lt(&x[1]),
    );
    like_candle!(
        coverage,
        [ids(&[5, 3], 9), ids(&[3, 5], 4)],
        |x| (&x[0] * x[1].t()?)? - &x[0],
        &x[0] / (x[1].t()? + 1.)?,
        x[0].sum(0),
        x[0].max(1)
    );
    for dtype in [DType::F32, DType::BF16] {
        let narrow: Vec<_> =
            samples(&[&[5, 3], &[3]]).iter().map(|x| x.to_dtype(dtype).unwrap()).collect();
        like_candle!(
            coverage,
            narrow,
            |x| x[0].broadcast_mul(&x[1])?.tanh()?.mean(0),
            x[0].to_dtype(DType::F64)?.sum(1)
        );
    }
    let x = sample(&[5, 3], 1);
    let expected = shardtensor::candle_nn::ops::sigmoid(&x).unwrap();
    coverage.check_against("sigmoid", &[x], |x| x[0].sigmoid(), expected);
}

fn reductions(coverage: &mut Coverage) {
    like_candle!(
        coverage,
        samples(&[&[5, 3, 4]]),
        |x| x[0].sum(0),
        x[0].sum_keepdim((0, 2)),
        x[0].sum_all(),
        x[0].mean((1, 2)),
        x[0].mean_keepdim(D::Minus1),
        x[0].mean_all(),
        x[0].var(0),
        x[0].var_keepdim(2),
        x[0].min(1),
        x[0].max_keepdim(0),
        x[0].max_all(),
        x[0].argmin(0),
        x[0].argmax_keepdim(2),
        x[0].cumsum(0),
        x[0].cumsum(2),
        x[0].log_sum_exp((0, 1)),
        x[0].norm(),
    );
    use shardtensor::candle_nn::ops;
    let x = samples(&[&[5, 3, 4], &[4], &[4]]);
    coverage.check_against(
        "softmax 0",
        &x[..1],
        |x| x[0].softmax(0),
        ops::softmax(&x[0], 0).unwrap(),
    );
    coverage.check_against(
        "softmax 2",
        &x[..1],
        |x| x[0].softmax(2),
        ops::softmax(&x[0], 2).unwrap(),
    );
    coverage.check_against(
        "log_softmax",
        &x[..1],
        |x| x[0].log_softmax(2),
        ops::log_softmax(&x[0], 2).unwrap(),
    );
    let expected = ops::layer_norm_slow(&x[0], &x[1], &x[2], 0.25).unwrap();
    coverage.check_against("layer_norm", &x, |x| x[0].layer_norm(&x[1], &x[2], 0.25), expected);
    let rows = samples(&[&[5, 3, 4], &[5, 3, 4]]);
    let (one, zero) = (x[1].ones_like().unwrap(), x[1].zeros_like().unwrap());
    let expected = (ops::layer_norm_slow(&rows[0], &one, &zero, 0.25).unwrap() + &rows[1]).unwrap();
    let with_residual = |x: &[ShardTensor]| {
        let weights = Weights::seeded(0, x[0].mesh()).to_dtype(DType::F64);
        nn::LayerNorm::new(4, 0.25, &weights)?.forward_add(&x[0], &x[1])
    };
    coverage.check_against("layer_norm and a residual", &rows, with_residual, expected);
    coverage.check_against(
        "rms_norm",
        &x[..2],
        |x| x[0].rms_norm(&x[1], 0.25),
        ops::rms_norm_slow(&x[0], &x[1], 0.25).unwrap(),
    );
}

fn contractions(coverage: &mut Coverage) {
    like_candle!(
        coverage,
        samples(&[&[5, 3], &[3, 4]]),
        |x| x[0].matmul(&x[1]),
        x[1].t()?.matmul(&x[0].t()?)
    );
    like_candle!(coverage, samples(&[&[2, 5, 3], &[2, 3, 4]]), |x| x[0].matmul(&x[1]));
    like_candle!(
        coverage,
        samples(&[&[2, 1, 5, 3], &[4, 3, 2], &[3, 2]]),
        |x| x[0].broadcast_matmul(&x[1]),
        x[0].broadcast_matmul(&x[2])
    );
    // Long enough for threads to divide the rows, and in backward the contracted dim.
    like_candle!(coverage, samples(&[&[2100, 64], &[64, 64]]), |x| x[0]
        .matmul(&x[1])?
        .mean(1)?
        .narrow(0, 2000, 100));
    let x = samples(&[&[2, 5, 3], &[4, 3], &[4]]);
    let expected = x[0].broadcast_matmul(&x[1].t().unwrap()).unwrap().broadcast_add(&x[2]).unwrap();
    coverage.check_against("linear", &x, |x| x[0].linear(&x[1], Some(&x[2])), expected);
}

fn views(coverage: &mut Coverage) {
    like_candle!(
        coverage,
        samples(&[&[6, 1, 4, 3]]),
        |x| x[0].reshape((4, 18)),
        x[0].reshape((2, 3, 2, (), 1)),
        x[0].reshape((9, 8)),
        x[0].flatten_all(),
        x[0].flatten_from(2),
        x[0].flatten_to(2),
        x[0].flatten(1, 2),
        x[0].squeeze(1),
        x[0].unsqueeze(0)?.unsqueeze(3),
        x[0].transpose(0, 3),
        x[0].permute((2, 0, 3, 1))?.contiguous(),
        x[0].broadcast_as((2, 6, 5, 4, 3)),
        x[0].narrow(0, 1, 4),
        x[0].narrow(2, 3, 1),
        x[0].chunk(4, 0)?[1].sqr(),
        x[0].get(2),
        x[0].get_on_dim(3, 1),
    );
    like_candle!(
        coverage,
        samples(&[&[5, 3], &[2, 3], &[5, 3]]),
        |x| T::cat(&[&x[0], &x[1], &x[2]], 0),
        T::cat(&[&x[0], &x[2]], 1),
        T::stack(&[&x[0], &x[2]], 0),
        T::stack(&[&x[0], &x[2]], 2),
    );
}

fn indexing(coverage: &mut Coverage) {
    let with = |mut floats: Vec<Tensor>, indices| {
        floats.push(indices);
        floats
    };
    like_candle!(
        coverage,
        with(samples(&[&[5, 4, 2], &[7, 4, 2], &[5, 7, 2]]), ids(&[7], 4)),
        |x| x[0].index_select(&x[3], 0),
        x[0].index_select(&x[3], 1),
        x[0].index_add(&x[3], &x[1], 0),
        x[0].index_add(&x[3], &x[2], 1),
    );
    like_candle!(
        coverage,
        with(samples(&[&[5, 4, 2], &[5, 6, 2]]), ids(&[5, 6, 2], 4)),
        |x| x[0].gather(&x[2], 1),
        x[1].gather(&x[2].narrow(1, 0, 3)?.contiguous()?, 0),
        x[0].scatter_add(&x[2], &x[1], 1),
    );
}

fn rearranging(coverage: &mut Coverage) {
    use shardtensor::candle::IndexOp;

    let mut x = samples(&[&[5, 4, 3], &[2, 4, 3], &[3, 2, 3], &[4], &[3]]);
    x.push(ids(&[6], 4));
    like_candle!(
        coverage,
        x,
        |x| x[0].i(3),
        x[0].i((1..4, 2, ..=1)),
        x[0].i((.., &x[5], 1..)),
        x[0].i((vec![4u32, 0, 4], ..2)),
        x[0].repeat((2, 1, 3)),
        x[0].repeat(7),
        x[3].repeat((2, 2)),
        x[0].flip(&[0, 2]),
        x[0].unfold(0, 3, 2),
        x[0].unfold(2, 1, 4),
        x[0].slice_assign(&[1..4, 2..4, 0..3], &x[2]),
        x[0].slice_scatter0(&x[1], 2),
        x[0].slice_scatter(&x[0].narrow(1, 0, 2)?.sqr()?, 1, 1),
        T::stack(&T::meshgrid(&[&x[3], &x[4]], false)?, 0),
        T::stack(&T::meshgrid(&[&x[3], &x[4], &x[3]], true)?, 3),
    );
    let mut x = samples(&[&[5, 4, 2], &[5, 6, 2]]);
    x.push(ids(&[5, 6, 2], 4));
    like_candle!(coverage, x, |x| x[0].scatter(&x[2], &x[1], 1));
    let (x, cpu) = ([sample(&[5, 5], 1)], &Device::Cpu);
    let lower = |x: &[ShardTensor]| ShardTensor::tril2(5, DType::F64, x[0].mesh(), x[0].sharding());
    coverage.check_against("tril2", &x, lower, Tensor::tril2(5, DType::F64, cpu).unwrap());
    let upper = |x: &[ShardTensor]| ShardTensor::triu2(5, DType::U8, x[0].mesh(), x[0].sharding());
    coverage.check_against("triu2", &x, upper, Tensor::triu2(5, DType::U8, cpu).unwrap());
}

fn sorting(coverage: &mut Coverage) {
    like_candle!(
        coverage,
        samples(&[&[11], &[2, 9], &[5, 6]]),
        |x| Ok(x[0].sort_last_dim(true)?.0),
        x[0].arg_sort_last_dim(false),
        Ok(x[1].sort_last_dim(false)?.0),
        Ok(x[2].sort_last_dim(true)?.0),
        x[2].arg_sort_last_dim(true),
    );
    let x = [sample(&[7, 5], 1)];
    let sorted =
        x[0].t().unwrap().contiguous().unwrap().sort_last_dim(false).unwrap().0.t().unwrap();
    coverage.check_against("topk", &x, |x| Ok(x[0].topk(3, 0)?.0), sorted.narrow(0, 0, 3).unwrap());
    // The place is 1.8 of 6, from the least.
    let between = (sorted.get(5).unwrap() * 0.2).unwrap() + (sorted.get(4).unwrap() * 0.8).unwrap();
    coverage.check_against("quantile", &x, |x| x[0].quantile(0.3, 0), between.unwrap());
}

fn masks(coverage: &mut Coverage) {
    let x = [sample(&[4, 5], 1), ids(&[5], 2), ids(&[3, 2, 4], 2)];
    let (all, mask) = (values(&x[0]), values(&x[1]));
    let is_set = |at: usize| mask[at % 5] != 0.;
    let filled = coverage.check("masked_fill", &x[..2], |x| x[0].masked_fill(&x[1], 7.));
    assert_eq!(
        values(&filled),
        Vec::from_iter((0..20).map(|at| if is_set(at) { 7. } else { all[at] }))
    );
    let selected = coverage.check("masked_select", &x[..2], |x| x[0].masked_select(&x[1]));
    assert_eq!(
        values(&selected),
        Vec::from_iter((0..20).filter(|&at| is_set(at)).map(|at| all[at]))
    );
    let grown =
        coverage.check("a larger mask", &x[..2], |x| x[0].narrow(1, 0, 1)?.masked_select(&x[1]));
    assert_eq!(
        values(&grown),
        Vec::from_iter((0..20).filter(|&at| is_set(at)).map(|at| all[at / 5 * 5]))
    );
    let set = values(&x[2]).into_iter().zip(0..).filter(|(value, _)| *value != 0.);
    let places =
        Vec::from_iter(set.flat_map(|(_, at)| [at / 8, at / 4 % 2, at % 4].map(f64::from)));
    assert_eq!(values(&coverage.check("nonzero", &x[2..], |x| x[0].nonzero())), places);
}

fn einsums(coverage: &mut Coverage) {
    let x = samples(&[&[2, 5, 3], &[3, 4], &[4, 4], &[3], &[1, 3, 2]]);
    like_candle!(coverage, x, |x| x[3].dot(&x[3].sin()?), x[1].t()?.mv(&x[3]));
    macro_rules! cases {
        ($($equation:literal $operands:tt = $expected:expr;)+) => {$(
            let expected: &dyn Fn() -> shardtensor::candle::Result<Tensor> = &|| $expected;
            coverage.check_against($equation, &x, |x| ShardTensor::einsum($equation, &$operands.map(|at| &x[at])), expected().unwrap());
        )+};
    }
    let eye = Tensor::eye(4, DType::F64, &Device::Cpu).unwrap();
    cases! {
        "bij,jk->kbi" [0, 1] = x[0].broadcast_matmul(&x[1])?.permute((2, 0, 1));
        "...ij,...jk" [0, 4] = x[0].broadcast_matmul(&x[4]);
        "bij,kl,jk->lb" [0, 2, 1] = x[0].broadcast_matmul(&x[1].matmul(&x[2])?)?.sum(1)?.t();
        "bij,bij->b" [0, 0] = x[0].sqr()?.sum((1, 2));
        "i,j" [3, 3] = x[3].unsqueeze(1)?.broadcast_mul(&x[3]);
        "i,i" [3, 3] = x[3].sqr()?.sum_all();
        "ii" [2] = x[2].mul(&eye)?.sum_all();
        "jk,kk->jk" [1, 2] = x[1].broadcast_mul(&x[2].mul(&eye)?.sum(0)?);
        "kj" [1] = x[1].t();
    }
}

fn generated(coverage: &mut Coverage) {
    let x = [sample(&[5, 3], 1)];
    like_candle!(coverage, x, |x| x[0].zeros_like()? + x[0].ones_like()?);
    coverage.check("rand", &x, |x| x[0].rand_like(2., 3.)? * x[0].randn_like(1., 2.)?);
    coverage.check("dropout", &x, |x| x[0].dropout(0.4));
    let eye = Tensor::eye(5, DType::F64, &Device::Cpu).unwrap();
    let like = |x: &[ShardTensor]| ShardTensor::eye(5, DType::F64, x[0].mesh(), x[0].sharding());
    coverage.check_against("eye", &[sample(&[5, 5], 1)], like, eye);
    let steps = Tensor::arange_step(20i64, 1, -3, &Device::Cpu).unwrap();
    let like =
        |x: &[ShardTensor]| ShardTensor::arange_step(20i64, 1, -3, x[0].mesh(), x[0].sharding());
    coverage.check_against("arange", &[sample(&[7], 1)], like, steps);
}

fn searches(coverage: &mut Coverage) {
    let x = samples(&[&[12, 3], &[5, 3]]);
    coverage.check("knn", &x, |x| Ok(x[0].knn(&x[1], 3)?.distances));
    coverage.check("radius", &x, |x| Ok(x[0].radius(&x[1], 1.)?.distances));
    coverage.check("farthest", &x[..1], |x| {
        x[0].index_select(&geometry::farthest_points(&x[0], 4, &Default::default())?, 0)
    });
    coverage
        .check("voxels", &x[..1], |x| x[0].index_select(&geometry::voxel_points(&x[0], 1.)?, 0));
    coverage.check("signed distance", &x, |x| {
        let faces = ShardTensor::arange(0u32, 12, x[0].mesh(), x[0].mesh().replicated())?
            .reshape((4, 3))?;
        Ok(geometry::signed_distance(&x[1], &x[0], &faces)?.distance)
    });
}

fn grids(coverage: &mut Coverage) {
    like_candle!(
        coverage,
        samples(&[&[2, 4, 7, 6], &[4, 2, 3, 2], &[4, 3, 2, 3]]),
        |x| x[0].conv2d(&x[1], 1, 2, 1, 2),
        x[0].conv_transpose2d(&x[2], 1, 1, 2, 1),
        x[0].avg_pool2d_with_stride((3, 2), (2, 1)),
        x[0].max_pool2d_with_stride((3, 2), (2, 2)),
        x[0].upsample_nearest2d(14, 3),
        x[0].upsample_bilinear2d(10, 4, false),
        x[0].upsample_bilinear2d(3, 13, true),
        x[0].upsample_bilinear2d_with_scale(1.5, 0.6, false),
        x[0].pad_with_zeros(2, 3, 1)?.pad_with_same(1, 0, 5)?.roll(-9, 3),
    );
    let x = samples(&[&[3, 4, 5], &[4], &[4], &[4, 2, 3]]);
    coverage.check("group", &x[..3], |x| x[0].group_norm(2, Some(&x[1]), Some(&x[2]), 1e-5));
    coverage.check("batch", &x[..3], |x| x[0].batch_norm(Some(&x[1]), Some(&x[2]), 1e-5));
    coverage.check("dilated", &x, |x| x[0].conv_transpose1d(&x[3], 1, 2, 1, 3, 2));
    coverage.check("with a bias", &x[..1], |x| {
        let weights = Weights::seeded(0, x[0].mesh()).to_dtype(DType::F64);
        x[0].apply(&nn::Conv1d::new(4, 2, 2, nn::ConvOptions::new().stride(2), &weights)?)
    });
    coverage.check("transposed", &x, |x| x[0].conv_transpose1d(&x[3], 2, 1, 3, 2, 2));
}

fn sequences(coverage: &mut Coverage) {
    let x = samples(&[&[2, 4, 7, 3], &[2, 2, 5, 3], &[2, 2, 5, 2]]);
    coverage
        .check("attention", &x, |x| x[0].scaled_dot_product_attention(&x[1], &x[2], false, None));
    coverage
        .check("causal", &x, |x| x[0].scaled_dot_product_attention(&x[1], &x[2], true, Some(2.)));
    coverage.check("masked", &x, |x| {
        let bias = x[1].narrow(1, 0, 1)?.narrow(3, 0, 1)?.t()?;
        x[0].scaled_dot_product_attention_with(
            &x[1],
            &x[2],
            &shardtensor::ops::AttentionOptions::new().mask(&bias),
        )
    });
    let x = samples(&[&[3, 5, 4], &[3, 4, 2]]);
    coverage.check("rfftn", &x[..1], |x| x[0].rfftn(&[0, 2, 1]));
    coverage.check("irfftn", &x[1..], |x| x[0].irfftn(4, &[0, 1]));
}

fn interpolation(coverage: &mut Coverage) {
    use shardtensor::Boundary::{Replicate, Zeros};

    let x = samples(&[&[2, 3, 4, 5], &[2, 6, 2], &[2, 3, 6]]);
    coverage.check("grid_sample", &x[..2], |x| x[0].grid_sample(&x[1], Zeros, false));
    coverage.check("grid_splat", &x[1..], |x| {
        x[1].grid_splat(&x[0], (2, 3, 4, 5), &x[1].placements(), Replicate, true)
    });
    let x = samples(&[&[9, 2, 2], &[9, 3], &[5, 3]]);
    coverage.check("knn_interpolate", &x, |x| x[0].knn_interpolate(&x[1], &x[2], 3, 2.));
}

fn neighborhoods(coverage: &mut Coverage) {
    let x = samples(&[&[2, 2, 5, 4, 3], &[2, 2, 5, 4, 3], &[2, 2, 5, 4, 2]]);
    coverage.check("windows", &x, |x| x[0].neighborhood_attention(&x[1], &x[2], &[2, 3], &[2, 1]));
}

/// A step from parameters with any shardings, to their new values.
fn optimizers(coverage: &mut Coverage) {
    fn stepped<O: Optimizer>(x: &[ShardTensor], new: fn(Vec<Param>) -> O) -> Result<ShardTensor> {
        let params = [Param::new("a", &x[0])?, Param::new("b", &x[1])?];
        let mut optimizer = new(params.to_vec());
        let product = || params[0].tensor().matmul(&params[1].tensor());
        for _ in 0..2 {
            let mut gradients = product()?.sqr()?.sum_all()?.backward()?;
            assert!(nn::clip_grad_norm(&mut gradients, &params, 0.5)? > 0.5);
            optimizer.step(&gradients)?;
        }
        product()
    }

    let (x, checker) = (samples(&[&[5, 3], &[3, 4]]), Checker::new().without_gradients());
    let reports = [
        checker.check(&x, |x| stepped(x, |params| nn::AdamW::new(params, 0.1))),
        checker.check(&x, |x| stepped(x, |params| nn::Sgd::new(params, 0.1).momentum(0.9))),
    ];
    coverage.0.extend(reports.into_iter().flat_map(|report| report.unwrap().ops));
}

fn cross_products(coverage: &mut Coverage) {
    let x = samples(&[&[4, 3, 2], &[1, 3, 2]]);
    let found = values(&coverage.check("cross", &x, |x| x[0].cross(&x[1], 1)));
    let (a, b) = (values(&x[0]), values(&x[1]));
    for (at, found) in found.into_iter().enumerate() {
        let [j, k] = [1, 2].map(|step| (at / 2 + step) % 3 * 2 + at % 2);
        assert_eq!(found, a[at / 6 * 6 + j] * b[k] - a[at / 6 * 6 + k] * b[j]);
    }
}

fn empty_tensors(coverage: &mut Coverage) {
    let x = samples(&[&[0, 3], &[3, 2]]);
    assert_eq!(
        values(&coverage.check("no rows", &x, |x| {
            x[0].matmul(&x[1])?.softmax(1)?.flatten_all()?.cumsum(0)?.sum_all()
        })),
        [0.]
    );
    assert_eq!(values(&coverage.check("no terms", &x[..1], |x| x[0].t()?.matmul(&x[0]))), [0.; 9]);
}

#[test]
fn every_registered_op_passes_the_checker() {
    let families = [
        pointwise,
        reductions,
        contractions,
        views,
        indexing,
        rearranging,
        sorting,
        masks,
        einsums,
        generated,
        searches,
        graph_ops,
        graph_layers,
        grids,
        sequences,
        interpolation,
        neighborhoods,
        optimizers,
        cross_products,
        empty_tensors,
    ];
    let run = |family: fn(&mut Coverage)| {
        let mut coverage = Coverage::default();
        family(&mut coverage);
        coverage.0
    };
    let seen: BTreeSet<&str> = std::thread::scope(|scope| {
        let running = families.map(|family| scope.spawn(move || run(family)));
        running.into_iter().flat_map(|family| family.join().unwrap()).collect()
    });
    let registered = built_in_ops().map(|op| op.name);
    let missed: Vec<_> = registered.filter(|name| !seen.contains(name)).collect();
    assert!(missed.is_empty(), "the checker never ran {missed:?}");
}

#[test]
fn the_table_of_ops_is_current() {
    const MARK: &str = "| op | handlers, by falling priority |\n|---|---|\n";
    let row = |op: dispatch::OpInfo| {
        format!(
            "| `{}` | {} |\n",
            op.name,
            op.handlers
                .iter()
                .map(|handler| handler.name)
                .filter(|name| !name.starts_with("test_"))
                .collect::<Vec<_>>()
                .join(", ")
        )
    };
    let table: String = built_in_ops().map(row).collect();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/ops.md");
    let page = std::fs::read_to_string(path).unwrap();
    let current = format!("{}{MARK}{table}", page.split(MARK).next().unwrap());
    if std::env::var_os("SHARDTENSOR_UPDATE_DOCS").is_some() {
        return std::fs::write(path, &current).unwrap();
    }
    assert_eq!(page, current, "run this test once with SHARDTENSOR_UPDATE_DOCS=1");
}
