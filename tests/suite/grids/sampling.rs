//! Between points and grids, and between clouds. `pytorch` compares these with PyTorch.

use shardtensor::Boundary::{Periodic, Reflect, Replicate as Border, Zeros};
use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::search::SearchOptions;
use shardtensor::testing::{Checker, sample};
use shardtensor::{Mesh, Precision, Result, ShardTensor, World, autocast, grad};

use super::{assert_near, replicated, split};
use crate::common::{assert_close, assert_fails, bytes_moved, on_ranks, on_threads, values};

fn tensor(values: &[f64], dims: &[usize], world: &World, dim: usize) -> Result<ShardTensor> {
    split(&Tensor::from_slice(values, dims, &Device::Cpu)?, world, dim)
}

fn all(x: &ShardTensor) -> Vec<f64> {
    values(&x.full_tensor().unwrap())
}

#[track_caller]
fn assert_values(got: &ShardTensor, expected: &[f64]) {
    let text = |values: &[f64]| format!("{:.9?}", Vec::from_iter(values.iter().map(|x| x + 0.)));
    assert_eq!(text(&all(got)), text(expected));
}

#[test]
fn any_layout_and_dtype_gives_the_result_of_one_rank() {
    let cases =
        [(DType::F64, Zeros), (DType::F32, Periodic), (DType::BF16, Border), (DType::F16, Reflect)];
    for (dtype, padding) in cases {
        let make = |dims: &[usize]| sample(dims, 1).to_dtype(dtype).unwrap();
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        let points = (sample(&[2, 3, 2, 3], 2) * 1.2).unwrap().to_dtype(wide).unwrap();
        let order = if dtype == DType::F64 { 2 } else { 1 };
        let checker = Checker::new().ranks(&[4, 8]).order(order).seed(dtype as u64);
        let (grid, values) = (make(&[2, 2, 3, 4, 5]), make(&[2, 2, 3, 2]));
        checker
            .check(&[grid.clone(), points.clone()], |x| x[0].grid_sample(&x[1], padding, false))
            .unwrap();
        // The third input only lends its sharding.
        let splat = |x: &[ShardTensor]| {
            x[0].grid_splat(&x[1], x[2].shape(), x[2].sharding(), padding, true)
        };
        checker.check(&[values, points, grid.to_dtype(DType::U8).unwrap()], splat).unwrap();
    }
}

#[test]
fn one_point_has_gradients_of_the_third_order_on_any_layout() {
    let x = [sample(&[1, 3, 4, 5], 1), sample(&[1, 2], 2)];
    let checker = Checker::new().ranks(&[4]).layouts(12).order(3);
    checker.check(&x, |x| x[0].grid_sample(&x[1], Zeros, true)?.sin()).unwrap();
}

#[test]
fn only_touched_cells_move_and_each_once() {
    on_threads(4, |world| {
        // Blocks of 8 x 8 cells, with 5 channels.
        let mesh = Mesh::new(world, &[("y", 2), ("x", 2)])?;
        let whole = sample(&[1, 5, 16, 16], 1);
        let grid = ShardTensor::from_full(&whole, &mesh, &[Shard(2), Shard(3)])?.requires_grad();
        let cells: [[f64; 2]; 12] = [
            // Rank 0 wants 6 cells of the block that is diagonally across.
            [12.5, 12.5],
            [12.2, 12.7],
            [13.5, 12.5],
            // Rank 1 wants the middle, of which it has a cell.
            [7.5, 7.5],
            [7.4, 7.6],
            [10.5, 2.5],
            // Rank 2 wants a corner cell. Its other points touch nothing.
            [-0.5, -0.5],
            [40., 3.],
            [f64::NAN, 3.],
            // Rank 3 has all that it wants.
            [9.5, 9.5],
            [8.5, 14.5],
            [15.5, 15.5],
        ];
        let points =
            Tensor::new(&cells, &Device::Cpu)?.affine(2. / 15., -1.)?.reshape((1, 2, 2, 3, 2))?;
        let points = ShardTensor::from_full(&points, &mesh, &[Shard(1), Shard(2)])?;
        let (numbers, rows) = ((6 + 3 + 1) * 8, (6 + 3 + 1) * 5 * 8);
        let take = |points: &ShardTensor| grid.grid_sample(points, Zeros, true);
        assert_eq!(bytes_moved(world, || take(&points))?, numbers + rows);
        // Backward keeps the route. The gradient of the points fetches the cells again.
        let (y, taped) = (take(&points)?, take(&points.requires_grad())?);
        let ones = y.ones_like()?;
        assert_eq!(bytes_moved(world, || y.backward_with(&ones))?, rows);
        assert_eq!(bytes_moved(world, || taped.backward_with(&ones))?, 2 * rows);
        let splat = || ones.grid_splat(&points, grid.shape(), grid.sharding(), Zeros, true);
        assert_eq!(bytes_moved(world, splat)?, numbers + rows);
        Ok(())
    });
}

#[test]
fn nothing_moves_if_each_rank_has_its_points_cells() {
    on_threads(3, |world| {
        let (grid, points) = (sample(&[3, 6, 4, 5], 1), sample(&[3, 7, 2], 2));
        for [of_grid, of_points] in
            [[Shard(0); 2], [Shard(0), Replicate], [Shard(1), Replicate], [Replicate, Shard(1)]]
        {
            let grid = ShardTensor::from_full(&grid, &world.mesh(), &[of_grid])?;
            let points = ShardTensor::from_full(&points, &world.mesh(), &[of_points])?;
            let before = world.traffic();
            grid.grid_sample(&points, Zeros, false)?;
            assert_eq!((world.traffic() - before).calls(), 0);
        }
        Ok(())
    });
}

#[test]
fn a_point_that_is_not_finite_gives_nan_and_spoils_no_other() {
    on_ranks(&[1, 3], |world| {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let grid = tensor(&[1., 2., 4., 8., 16.], &[1, 1, 5], world, 2)?.requires_grad();
        let points = tensor(&[nan, 0.25, inf, -inf], &[1, 4, 1], world, 1)?.requires_grad();
        for padding in [Zeros, Border, Reflect, Periodic] {
            let y = grid.grid_sample(&points, padding, true)?;
            assert_values(&y, &[nan, 6., nan, nan]);
            let (composed, fused) = (grad(&y, &[&grid, &points])?, y.backward()?);
            for (of_grid, of_points) in [
                (&composed[0], &composed[1]),
                (fused.get(&grid).unwrap(), fused.get(&points).unwrap()),
            ] {
                assert_values(of_grid, &[0., 0., 0.5, 0.5, 0.]);
                assert_values(of_points, &[nan, 8., nan, nan]);
            }
        }
        // Zeros are zeros whatever the edge holds, however far out.
        let grid = tensor(&[inf, 2., nan], &[1, 1, 3], world, 2)?;
        let far = tensor(&[-3., 3., f64::MAX, f64::MIN], &[1, 4, 1], world, 1)?;
        assert_values(&grid.grid_sample(&far, Zeros, false)?, &[0.; 4]);
        Ok(())
    });
}

#[test]
fn a_periodic_grid_is_its_own_neighbor() {
    on_ranks(&[1, 3], |world| {
        let (grid, points) = (split(&sample(&[1, 2, 3, 4], 1), world, 3)?, sample(&[1, 40, 2], 2));
        let (points, tiled) = (split(&points, world, 1)?, grid.repeat((1, 1, 5, 5))?);
        let expected = tiled.grid_sample(&(&points * 0.8)?, Zeros, false)?.full_tensor()?;
        assert_near(&grid.grid_sample(&(points * 4.)?, Periodic, false)?, &expected, 1e-12);
        Ok(())
    });
}

#[test]
fn narrow_grids_keep_their_points_digits_and_sum_in_f32() {
    on_ranks(&[1, 3], |world| {
        let stripes = Vec::from_iter((0..4097).map(|at| f64::from(at % 2)));
        let grid = tensor(&stripes, &[1, 1, 4097], world, 2)?.to_dtype(DType::BF16)?;
        let point = tensor(&[4000.25 / 2048. - 1.], &[1, 1, 1], world, 1)?.to_dtype(DType::F32)?;
        let y = autocast(Precision::BF16, || grid.grid_sample(&point, Zeros, true))?;
        assert_eq!((y.dtype(), all(&y)), (DType::BF16, vec![0.25]));
        let (points, ones) = (point.repeat((1, 4096, 1))?, grid.narrow(2, 1, 4096)?.ones_like()?);
        let sums = ones.grid_splat(&points, grid.shape(), &[Shard(2)], Zeros, true)?;
        assert_eq!(all(&sums.narrow(2, 3999, 4)?), [0., 3072., 1024., 0.]);
        Ok(())
    });
}

#[test]
fn there_may_be_no_points_no_samples_or_no_channels() {
    on_ranks(&[1, 3], |world| {
        for [batch, channels, count] in [[2, 3, 0], [0, 3, 4], [2, 0, 4]] {
            let grid = split(&sample(&[batch, channels, 4, 5], 1), world, 2)?.requires_grad();
            let points = split(&sample(&[batch, count, 2], 2), world, 1)?.requires_grad();
            let y = grid.grid_sample(&points, Zeros, false)?;
            assert_eq!(y.dims(), [batch, channels, count]);
            let found = y.backward()?;
            for x in [grid, points] {
                assert_eq!(all(found.get(&x).unwrap()), vec![0.; x.elem_count()]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_query_on_a_point_gets_its_value_and_finite_gradients() {
    on_ranks(&[1, 3], |world| {
        let column =
            |at: &[f64]| Result::<_>::Ok(tensor(at, &[at.len(), 1], world, 0)?.requires_grad());
        let (points, queries) = (column(&[0., 1., 5., 5.])?, column(&[1., 5., f64::NAN, 0.5])?);
        let x = column(&[0.1, 0.7, 2., 4.])?;
        let y = x.knn_interpolate(&points, &queries, 2, 2.)?;
        assert_eq!(all(&y)[..2], [0.7, 3.]);
        assert_values(&y, &[0.7, 3., f64::NAN, 0.4]);
        let slopes = grad(&y, &[&x, &points, &queries])?;
        assert_values(&slopes[0], &[0.5, 1.5, 0.5, 0.5]);
        assert_values(&slopes[1], &[-0.6, -0.6, 0., 0.]);
        assert_values(&slopes[2], &[0., 0., 0., 1.2]);
        let second = slopes[2].sqr()?.backward()?;
        assert!(
            [x, points, queries]
                .iter()
                .flat_map(|x| all(second.get(x).unwrap()))
                .all(f64::is_finite)
        );
        Ok(())
    });
}

#[test]
fn inverse_distances_keep_their_digits_at_any_scale() {
    on_ranks(&[2], |world| {
        let column = |at: &[f64]| tensor(at, &[at.len(), 1], world, 0)?.to_dtype(DType::F32);
        let x = column(&[100., 101.])?;
        for scale in [1e-15, 1e15] {
            let y = x.knn_interpolate(&column(&[0., 3. * scale])?, &column(&[scale])?, 2, 4.)?;
            assert_close(&all(&y), &[100. + 1. / 17.], 1e-6);
        }
        // Here the mean is 100 + q², to first order.
        let query = column(&[1e-6])?.requires_grad();
        let found = x.knn_interpolate(&column(&[0., 1.])?, &query, 2, 2.)?.backward()?;
        assert_close(&all(found.get(&query).unwrap()), &[2e-6], 1e-4);
        Ok(())
    });
}

#[test]
fn a_batch_with_few_points_interpolates_from_those() {
    on_ranks(&[1, 3], |world| {
        let vector = |at: &[f64]| tensor(at, &[at.len()], world, 0);
        let ids = |at: &[f64]| vector(at)?.to_dtype(DType::I64);
        let options = SearchOptions::new().batches(&ids(&[0., 0., 0., 1., 1.])?, &ids(&[1., 2.])?);
        let points = vector(&[0., 1., 2., 0., 4.])?.unsqueeze(1)?;
        let near = points.knn_with(&vector(&[1., 1.])?.unsqueeze(1)?, 3, &options)?;
        let x = vector(&[f64::INFINITY, 0., 0., 8., 4.])?;
        assert_values(&near.interpolate(&x, 1.)?, &[7., f64::NAN]);
        assert_values(&near.interpolate(&x, 0.)?, &[6., f64::NAN]);
        Ok(())
    });
}

#[test]
fn bad_input_is_named() {
    on_ranks(&[2], |world| {
        let make = |dims: &[usize]| replicated(&sample(dims, 1), world).unwrap();
        let take =
            |grid: &[usize], points: &[usize]| make(grid).grid_sample(&make(points), Zeros, true);
        assert_fails(
            take(&[2, 3, 4, 5], &[2, 7, 3]),
            &["grid_sample", "[2, any dims.., 2]", "[2, 7, 3]"],
        );
        assert_fails(take(&[2, 3, 4, 5], &[1, 7, 2]), &["[1, 7, 2]"]);
        assert_fails(take(&[2, 3, 4, 5], &[2]), &["but are [2]"]);
        assert_fails(take(&[2, 3], &[2, 7, 1]), &["1 to 3 spatial dims", "[2, 3]"]);
        assert_fails(take(&[1; 6], &[1, 4]), &["1 to 3 spatial dims"]);
        assert_fails(take(&[2, 3, 0], &[2, 7, 1]), &["no spatial dim empty"]);
        let (x, points) = (make(&[2, 3, 7]), make(&[2, 7, 1]));
        assert_fails(x.grid_sample(&points.to_dtype(DType::I64)?, Zeros, true), &["needs floats"]);
        let splat = |dims: &[usize], dim| x.grid_splat(&points, dims, &[Shard(dim)], Zeros, true);
        assert_fails(splat(&[2, 4, 9], 2), &["grid_splat", "must be [2, 4, 7], but are [2, 3, 7]"]);
        assert_fails(splat(&[2, 3, 9], 3), &["shards dim 3"]);

        let (x, points) = (make(&[5, 2]), make(&[5, 3]));
        assert_fails(make(&[6]).knn_interpolate(&points, &points, 2, 2.), &["[6]", "[5, 3]"]);
        assert_fails(x.knn_interpolate(&points, &points, 6, 2.), &["k = 6"]);
        assert_fails(x.knn_interpolate(&points, &points, 2, -1.), &["power", "-1"]);
        assert_fails(x.knn_interpolate(&points, &points, 2, f64::NAN), &["power", "NaN"]);
        Ok(())
    });
}
