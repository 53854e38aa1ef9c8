//! Faults that other libraries have, and calls that must be refused.

use std::sync::{Arc, Mutex};

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::{DType, Tensor};
use shardtensor::search::{Method, SearchIndex, SearchOptions};
use shardtensor::{Mesh, ShardTensor, Split};

use super::brute::{METHODS, by_rows, gathered, uniform};
use crate::common::{assert_fails, on_ranks, on_threads};

fn with(method: Method) -> SearchOptions {
    SearchOptions::new().method(method)
}

#[test]
fn a_point_is_excluded_by_id_and_its_duplicates_stay() {
    on_ranks(&[1, 2, 5], |world| {
        let points = by_rows(&Tensor::ones((3, 2), DType::F32, world.device())?, world)?;
        for options in METHODS.map(|method| with(method).exclude_self(true)) {
            assert_eq!(
                gathered(&points.knn_with(&points, 2, &options)?.indices),
                [1., 2., 0., 2., 0., 1.]
            );
            assert_eq!(
                gathered(&points.radius_with(&points, 0., &options)?.indices),
                [1., 2., 0., 2., 0., 1.]
            );
        }
        Ok(())
    });
}

#[test]
fn a_cap_keeps_the_nearest_and_no_neighbor_is_an_empty_list() {
    on_ranks(&[1, 3], |world| {
        let points = by_rows(&Tensor::new(&[[3f32], [2.], [1.]], world.device())?, world)?;
        let queries = by_rows(&Tensor::new(&[[100f32], [0.]], world.device())?, world)?;
        for method in METHODS {
            let near = points.radius_with(&queries, 4., &with(method).max_neighbors(1))?;
            assert_eq!(
                [&near.offsets, &near.indices, &near.distances].map(gathered),
                [vec![0., 0., 1.], vec![2.], vec![1.]]
            );
        }
        Ok(())
    });
}

#[test]
fn the_radius_is_inclusive_in_the_precision_of_the_points() {
    on_ranks(&[2], |world| {
        let points =
            by_rows(&Tensor::new(&[[0f32], [0.1], [0.1f32.next_up()]], world.device())?, world)?;
        assert_eq!(
            gathered(&points.radius_count(&points, 0.1, &SearchOptions::new())?),
            [2., 3., 2.]
        );
        Ok(())
    });
}

#[test]
fn a_radius_search_of_no_points_finds_nothing() {
    on_ranks(&[1, 3], |world| {
        let (none, some) = (by_rows(&uniform(0, 3), world)?, by_rows(&uniform(2, 3), world)?);
        for method in METHODS {
            assert_eq!(gathered(&none.radius_with(&some, 1., &with(method))?.offsets), [0.; 3]);
            assert_eq!(gathered(&none.radius_with(&none, 1., &with(method))?.offsets), [0.]);
        }
        Ok(())
    });
}

#[test]
fn a_result_too_big_for_memory_is_refused_with_its_size() {
    if !cfg!(target_os = "linux") {
        return;
    }
    on_ranks(&[2], |world| {
        let points = by_rows(&uniform(600_000, 1), world)?;
        assert_fails(
            points.radius(&points, 2.),
            &["radius", "360000000000 neighbors", "GiB", "max_neighbors"],
        );
        assert_fails(points.knn(&points, 600_000), &["knn", "360000000000 neighbors"]);
        world.comm().barrier()
    });
}

#[test]
fn bad_calls_are_refused_on_every_rank_and_the_job_goes_on() {
    on_threads(3, |world| {
        let rows: Vec<f32> =
            (0..36).map(|i| if i % 12 == 1 { f32::NAN } else { i as f32 }).collect();
        let whole = Tensor::from_vec(rows, (12, 3), world.device())?;
        let points = ShardTensor::from_full(&whole, &world.mesh(), Split::from_shares(&[5, 0, 7]))?;
        let knn =
            |queries: &Tensor, options| points.knn_with(&by_rows(queries, world)?, 1, &options);
        let plain = SearchOptions::new;

        for method in METHODS {
            let message =
                "knn: k = 10, but points has only 9 finite rows (shape [12, 3], shares [5, 0, 7])";
            assert_fails(points.knn_with(&points, 10, &with(method)), &[message]);
        }
        assert_fails(points.knn_with(&points, 9, &plain().exclude_self(true)), &["leaves one out"]);
        assert_fails(points.knn(&points, usize::MAX), &["only 12 rows"]);
        assert_fails(points.knn(&points, 0), &["at least 1"]);
        assert_fails(knn(&uniform(4, 2), plain()), &["[12, 3]", "[4, 2]", "dimension"]);
        assert_fails(knn(&whole.flatten_all()?, plain()), &["queries", "[36]"]);
        assert_fails(knn(&whole.to_dtype(DType::F64)?, plain()), &["f32", "f64"]);
        assert_fails(knn(&whole.to_dtype(DType::I64)?, plain()), &["not i64"]);
        assert_fails(knn(&uniform(4, 3), plain().exclude_self(true)), &["a query for each"]);
        assert_fails(knn(&whole, plain().periodic(&[1., 1.])), &["2 periods"]);
        assert_fails(knn(&whole, plain().periodic(&[1., 0., 1.])), &["positive"]);
        for radius in [-1., f64::NAN, f64::INFINITY] {
            assert_fails(points.radius(&points, radius), &["the radius must be"]);
        }
        assert_fails(
            points.radius_with(&points, 1., &plain().max_neighbors(0)),
            &["max_neighbors"],
        );

        let batch = by_rows(&Tensor::arange(-1i64, 11, world.device())?, world)?;
        assert_fails(knn(&whole, plain().batches(&batch, &batch)), &["row 0 of the points", "-1"]);
        assert_fails(knn(&uniform(4, 3), plain().batches(&batch, &batch)), &["4 integers"]);
        assert_fails(
            SearchIndex::new(&points, &plain())?.with_query_batch(&batch),
            &["without batch ids"],
        );

        let reversed = Mesh::from_ranks(world, &[2, 1, 0], &[("x", 3)])?;
        assert_fails(
            points.knn(&ShardTensor::from_full(&whole, &reversed, &[Shard(0)])?, 1),
            &["different meshes"],
        );
        assert_eq!(
            gathered(&points.knn(&points, 9)?.indices)[..10],
            [-1., -1., -1., -1., -1., -1., -1., -1., -1., 1.]
        );
        Ok(())
    });
}

#[test]
fn an_index_serves_queries_of_other_batches() {
    on_ranks(&[2], |world| {
        let ids = |ids: &[i64]| by_rows(&Tensor::new(ids, world.device())?, world);
        let points = by_rows(&Tensor::new(&[[0f32], [5.], [9.]], world.device())?, world)?;
        let (batch, queries) = (ids(&[0, 1, 1])?, by_rows(&uniform(2, 1), world)?);
        let index = SearchIndex::new(&points, &SearchOptions::new().batches(&batch, &batch))?;
        assert_eq!(
            gathered(&index.with_query_batch(&ids(&[1, 0])?)?.knn(&queries, 2)?.indices),
            [1., 2., 0., -1.]
        );
        Ok(())
    });
}

#[test]
fn the_specs_choose_the_handler() {
    on_threads(8, |world| {
        let handler = |rows: usize, dim: usize, placement| {
            let whole = Tensor::zeros((1, 1), DType::F32, world.device())?;
            let spec =
                shardtensor::Spec::new((rows, dim), DType::F32, &world.mesh(), &[placement])?;
            let points = ShardTensor::from_share(whole.broadcast_as(spec.local_shape())?, spec)?;
            let op = shardtensor::search::Knn::new(16, &SearchOptions::new());
            shardtensor::dispatch::handler_for(&op, &[&points, &points])
        };
        assert_eq!(handler(1_000_000, 3, Replicate)?, "local");
        assert_eq!(handler(1_000_000, 3, Shard(0))?, "routed");
        assert_eq!(handler(1_000_000, 64, Shard(0))?, "ring");
        assert_eq!(handler(200, 3, Shard(0))?, "ring");
        Ok(())
    });
}

#[test]
fn progress_reaches_one_on_the_rank_that_watches() {
    let program = |world: &shardtensor::World| {
        let points = by_rows(&uniform(3000, 3), world)?;
        for method in METHODS {
            let seen = Arc::new(Mutex::new(Vec::new()));
            let log = seen.clone();
            let watched = with(method).on_progress(move |done| log.lock().unwrap().push(done));
            points.radius_with(
                &points,
                0.05,
                &if world.rank() == 0 { watched } else { with(method) },
            )?;
            // A GPU reports once for each kernel.
            let (seen, least) =
                (seen.lock().unwrap(), if world.device().is_cpu() { 11 } else { 2 });
            assert!(
                world.rank() > 0
                    || seen.len() >= least && seen.iter().copied().reduce(f64::max) == Some(1.)
            );
        }
        Ok(())
    };
    on_threads(1, program);
    on_threads(3, program);
}
