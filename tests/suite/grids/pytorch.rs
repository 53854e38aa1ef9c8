//! Interpolation and neighborhood attention against PyTorch, whose results `tests/peers/interpolation.py` printed.

use serde_json::Value;
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::testing::Layouts;
use shardtensor::{Boundary, ReduceOp, Result, ShardTensor, grad};

use crate::common::{assert_close, on_ranks, values};

fn numbers(dims: &[usize], seed: usize) -> Tensor {
    let number = |at| (((31 * at * at + 17 * at + 101 * seed) % 1009) as f64 + 0.3) / 504.5 - 1.;
    let all = (0..dims.iter().product::<usize>()).map(number).collect();
    Tensor::from_vec(all, dims, &Device::Cpu).unwrap()
}

macro_rules! get {
    ($case:ident.$name:ident: $type:ty) => {
        serde_json::from_value::<$type>($case[stringify!($name)].clone()).unwrap()
    };
}

/// Runs each case of a kind on random layouts. `results` gets the case, its inputs and a source of
/// weights, and gives the value and the gradients.
fn compare(
    kind: &str,
    results: impl Fn(&Value, &[ShardTensor], &Weigh) -> Result<Vec<ShardTensor>> + Sync,
) {
    let all: Value =
        serde_json::from_str(include_str!("../../fixtures/interpolation.json")).unwrap();
    let cases = all[kind].as_array().unwrap();
    on_ranks(&[1, 3, 4], |world| {
        let mut layouts = Layouts::new(world.size() as u64);
        for (case, (dtype, tolerance)) in
            cases.iter().flat_map(|case| [(case, (DType::F64, 1e-9)), (case, (DType::F32, 5e-5))])
        {
            let mesh = layouts.mesh(world)?;
            let mut inputs = Vec::new();
            for (seed, dims) in get!(case.shapes: Vec<Vec<usize>>).iter().enumerate() {
                let sharding = layouts.sharding(dims, &mesh, ReduceOp::Sum)?.reduced();
                let whole = numbers(dims, seed).to_dtype(dtype)?;
                inputs.push(ShardTensor::from_full(&whole, &mesh, sharding)?.requires_grad());
            }
            let weigh = |dims: &[usize]| {
                ShardTensor::from_full(&numbers(dims, 9).to_dtype(dtype)?, &mesh, mesh.replicated())
            };
            let (found, expected) =
                (results(case, &inputs, &weigh)?, get!(case.expected: Vec<Vec<f64>>));
            assert_eq!(found.len(), expected.len());
            for (found, expected) in found.iter().zip(expected) {
                assert_close(&values(&found.full_tensor()?), &expected, tolerance);
            }
        }
        Ok(())
    });
}

type Weigh<'a> = dyn Fn(&[usize]) -> Result<ShardTensor> + 'a;

/// Compares a function with both the fused gradients of `backward` and the composed ones of `grad`.
fn compare_both(kind: &str, f: impl Fn(&Value, &[ShardTensor]) -> Result<ShardTensor> + Sync) {
    for is_recorded in [false, true] {
        compare(kind, |case, inputs, weigh| {
            let y = f(case, inputs)?;
            let loss = y.mul(&weigh(y.dims())?)?.sum_all()?;
            let gradients = if is_recorded {
                grad(&loss, &Vec::from_iter(inputs))?
            } else {
                let found = loss.backward()?;
                inputs.iter().map(|input| found.get(input).unwrap().clone()).collect()
            };
            Ok([y].into_iter().chain(gradients).collect())
        });
    }
}

fn sampling(case: &Value, points: &ShardTensor) -> Result<(ShardTensor, Boundary, bool)> {
    let padding = match &*get!(case.padding: String) {
        "zeros" => Boundary::Zeros,
        "border" => Boundary::Replicate,
        _ => Boundary::Reflect,
    };
    Ok(((points * get!(case.reach: f64))?, padding, get!(case.aligned: bool)))
}

#[test]
fn grid_sample() {
    compare_both("grid_sample", |case, x| {
        let (points, padding, aligned) = sampling(case, &x[1])?;
        x[0].grid_sample(&points, padding, aligned)
    });
}

/// Splatting the weights gives PyTorch's gradient of the grid, and weighing that by the grid gives its loss.
#[test]
fn grid_splat() {
    compare("grid_sample", |case, x, weigh| {
        let (points, padding, aligned) = sampling(case, &x[1])?;
        let dims = [&x[0].dims()[..2], &points.dims()[1..points.rank() - 1]].concat();
        let weights = weigh(&dims)?.requires_grad();
        let grid = weights.grid_splat(&points, x[0].shape(), x[0].sharding(), padding, aligned)?;
        assert_eq!(grid.sharding(), x[0].sharding());
        let found = grid.mul(&x[0])?.sum_all()?.backward()?;
        let [of_weights, of_points] = [&weights, &x[1]].map(|x| found.get(x).unwrap().clone());
        Ok(vec![of_weights, grid, of_points])
    });
}

#[test]
fn neighborhood_attention() {
    compare_both("attention", |case, x| {
        let (window, dilation) = (get!(case.window: Vec<usize>), get!(case.dilation: Vec<usize>));
        x[0].neighborhood_attention(&x[1], &x[2], &window, &dilation)
    });
}

#[test]
fn knn_interpolate() {
    compare_both("interpolate", |case, x| {
        x[0].knn_interpolate(&x[1], &x[2], get!(case.k: usize), get!(case.power: f64))
    });
}
