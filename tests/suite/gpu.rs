//! The CUDA kernels against the CPU's, bit for bit, on sizes that end warps, blocks, tiles and
//! levels unevenly. They need a GPU, or the emulator of `kernels/host`.

use rand::prelude::*;
use shardtensor::Placement::Shard;
use shardtensor::candle::{DType, Device, DeviceLocation, Tensor};
use shardtensor::graph::{Aggregation, Graph};
use shardtensor::search::{Method, SearchOptions};
use shardtensor::{DeviceKind, Result, Route, ShardTensor, World};

use crate::common::{launcher, values};

/// Asserts that a program gives the same bits on both devices.
#[track_caller]
fn assert_twins(ranks: usize, case: &str, program: impl Fn(&World) -> Result<Vec<Tensor>> + Sync) {
    let bits = |tensor: &Tensor| values(tensor).into_iter().map(f64::to_bits).collect::<Vec<_>>();
    let [cpu, cuda] = [DeviceKind::Cpu, DeviceKind::Cuda].map(|device| {
        let outputs = launcher(ranks).device(device).run(|world| {
            let outputs = program(world)?;
            assert!(outputs.iter().all(|output| output.device().same_device(world.device())));
            Ok(outputs.iter().map(bits).collect::<Vec<_>>())
        });
        outputs.unwrap_or_else(|error| panic!("{case}, on {device}: {error}"))
    });
    assert!(cpu == cuda, "{case}: the devices differ");
}

/// Random values below `scale`, half of them on a coarse grid, which makes ties.
fn random(
    world: &World,
    seed: u64,
    dims: &[usize],
    scale: f64,
    dtype: DType,
) -> Result<ShardTensor> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut value = |at: usize| match rng.random::<f64>() {
        x if (at / dims[1]).is_multiple_of(2) => scale * x,
        x => scale * (x * 4.).floor() / 4.,
    };
    let whole = (0..dims.iter().product()).map(&mut value).collect();
    let whole = Tensor::from_vec(whole, dims, &Device::Cpu)?.to_dtype(dtype)?;
    ShardTensor::from_full(&whole, &world.mesh(), &[Shard(0)])
}

/// kNN, and then a radius search and a count whose radius is the mean k-th distance.
fn assert_searches_agree(ranks: usize, [n, m, dim, k]: [usize; 4], options: &SearchOptions) {
    for dtype in [DType::F32, DType::F64] {
        let case = format!("{n} points, {m} queries, {dim} dims, k = {k}, {dtype:?}, {options:?}");
        assert_twins(ranks, &case, |world| {
            let points = random(world, 1, &[n, dim], 1., dtype)?;
            let queries = random(world, 1 + u64::from(m != n), &[m, dim], 1., dtype)?;
            let near = points.knn_with(&queries, k, options)?;
            let distances = values(&near.distances.full_tensor()?);
            let radius = distances.chunks(k).map(|list| list[k - 1]).sum::<f64>() / m as f64;
            let within = points.radius_with(&queries, radius, options)?;
            let counts = points.radius_count(&queries, radius, options)?;
            let all = [near.indices, near.distances, within.indices, within.distances, counts];
            all.iter().map(ShardTensor::to_local).collect()
        });
    }
}

#[test]
fn the_tree_search_equals_the_cpus() {
    // 33,000 points have three levels of boxes, and 700 neighbors do not fit in shared memory.
    let sizes = [
        [1, 1, 1, 1],
        [31, 5, 2, 31],
        [33, 33, 3, 16],
        [1025, 67, 12, 33],
        [2049, 3, 3, 700],
        [33_000, 41, 3, 16],
    ];
    sizes.into_iter().for_each(|sizes| assert_searches_agree(1, sizes, &SearchOptions::new()));
}

#[test]
fn the_tiled_search_equals_the_cpus() {
    let sizes =
        [[1, 1, 13, 1], [127, 31, 16, 5], [129, 129, 17, 33], [700, 33, 64, 16], [300, 9, 131, 90]];
    sizes.into_iter().for_each(|sizes| assert_searches_agree(1, sizes, &SearchOptions::new()));
}

#[test]
fn merges_between_ranks_equal_the_cpus() {
    for method in [Method::Ring, Method::Routed] {
        let options = SearchOptions::new().method(method);
        assert_searches_agree(3, [2, 7, 3, 2], &options);
        assert_searches_agree(3, [1100, 4, 2, 1000], &options);
        assert_searches_agree(3, [161, 161, 20, 40], &options.clone().exclude_self(true));
        assert_searches_agree(2, [200, 50, 2, 9], &options.periodic(&[0.7, f64::INFINITY]));
    }
}

#[test]
fn routes_pick_and_add_rows_as_the_cpu_does() {
    use DType::*;
    let sizes = [(1, 1, 1), (9, 3, 130), (300, 4, 2500), (40, 33, 64)];
    for (dtype, (len, width, wanted)) in [U8, I32, I64, BF16, F32, F64]
        .into_iter()
        .flat_map(|dtype| sizes.map(|sizes| (dtype, sizes)))
    {
        assert_twins(2, &format!("{wanted} of {len} x {width} {dtype:?}"), |world| {
            let x = random(world, 3, &[len, width], 200., dtype)?;
            let mut rng = StdRng::seed_from_u64(world.rank() as u64);
            let wanted: Vec<usize> = (0..wanted).map(|_| rng.random_range(0..len)).collect();
            let route = Route::to_rows_of(x.spec(), 0, &wanted)?;
            let rows = route.forward(&x, 0)?;
            Ok(vec![route.reverse(&rows, 0)?, rows])
        });
    }
}

#[test]
fn reductions_equal_the_cpus() {
    for dtype in [DType::U8, DType::I16, DType::I64, DType::F16, DType::F64] {
        assert_twins(2, &format!("{dtype:?}"), |world| {
            // Whole numbers, whose sum is the same in any order.
            let x = random(world, 5, &[3, 17, 259], 3., DType::U8)?.to_dtype(dtype)?;
            let all = [x.sum(2)?, x.sum((0, 2))?, x.sum(1)?, x.max(2)?, x.min(0)?, x.sum_all()?];
            all.iter().map(ShardTensor::full_tensor).collect()
        });
    }
}

#[test]
fn message_passing_equals_the_cpus() {
    for (dtype, nodes, edges) in [(DType::F32, 67, 301), (DType::F64, 67, 40), (DType::F32, 2, 130)]
    {
        assert_twins(3, &format!("{edges} edges among {nodes} nodes, {dtype:?}"), |world| {
            let ends =
                |seed| random(world, seed, &[edges, 1], nodes as f64, DType::I64)?.flatten_all();
            let graph = Graph::from_edges(&ends(6)?, &ends(7)?, nodes)?;
            let x = random(world, 8, &[nodes, 3, 11], 1., dtype)?;
            let on_edges = random(world, 9, &[edges, 3], 1., dtype)?;
            let mut all =
                vec![graph.sum_sources(&x, None)?, graph.sum_sources(&x, Some(&on_edges))?];
            for how in [Aggregation::Sum, Aggregation::Max, Aggregation::Min] {
                all.push(graph.aggregate(&on_edges, how)?);
            }
            all.iter().map(ShardTensor::full_tensor).collect()
        });
    }
}

#[test]
fn ranks_get_the_gpus_in_turn_and_nccl_if_they_share_none() -> Result<()> {
    let gpus = (0..).take_while(|&gpu| Device::new_cuda_with_stream(gpu).is_ok()).count();
    for ranks in [2, 3] {
        launcher(ranks).threads().ranks(ranks).device(DeviceKind::Cuda).run(|world| {
            assert_eq!(
                world.device().location(),
                DeviceLocation::Cuda { gpu_id: world.rank() % gpus }
            );
            assert_eq!(world.transport() == "nccl", ranks <= gpus && cfg!(feature = "nccl"));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator, with 5 GPUs"]
fn a_ring_step_on_nccl_copies_nothing_to_the_host() -> Result<()> {
    let this = libloading::os::unix::Library::this();
    // SAFETY: the emulator defines this function, which counts the calling thread's copies.
    let copies =
        unsafe { this.get::<extern "C" fn() -> usize>("emulator_copies_to_host") }.unwrap();
    let in_a_search = |ranks| {
        launcher(ranks).device(DeviceKind::Cuda).run(|world| {
            let (points, before) = (random(world, 4, &[200, 3], 1., DType::F32)?, copies());
            points.knn_with(&points, 4, &SearchOptions::new().method(Method::Ring))?;
            Ok(copies() - before)
        })
    };
    // The one copy tells how many rows are finite.
    assert_eq!((in_a_search(2)?, in_a_search(5)?), (vec![1; 2], vec![1; 5]));
    Ok(())
}
