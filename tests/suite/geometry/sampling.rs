//! Farthest points, voxels, and points by area.

use std::collections::HashSet;

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::geometry::{FarthestOptions, farthest_points, surface_points, voxel_points};
use shardtensor::testing::{Checker, sample};
use shardtensor::{Mesh, Result, ShardTensor, partition};

use super::{all, brute, points_of, sharded, torus};
use crate::common::{assert_fails, bytes_moved, launcher, on_ranks};

/// Among these rows, from the `first`.
fn farthest(
    points: &[Vec<f64>],
    rows: impl Iterator<Item = usize>,
    first: Option<usize>,
    count: usize,
) -> Vec<f64> {
    let mut left = Vec::from_iter(
        rows.filter(|&row| points[row].iter().all(|x| x.is_finite()))
            .map(|row| (row, f64::INFINITY)),
    );
    let mut picks = vec![first.unwrap_or(left[0].0)];
    while picks.len() < count {
        let last = picks[picks.len() - 1];
        left.retain(|entry| entry.0 != last);
        for (row, least) in &mut left {
            *least = least
                .min(points[*row].iter().zip(&points[last]).map(|(a, b)| (a - b) * (a - b)).sum());
        }
        picks.push(
            left.iter().fold(left[0], |best, &entry| if entry.1 > best.1 { entry } else { best }).0,
        );
    }
    picks.into_iter().map(|row| row as f64).collect()
}

/// Half lie on a coarse grid, which makes ties and repeats, and a few are not finite.
fn cloud(len: usize, dim: usize) -> Vec<Vec<f64>> {
    let mut points = sample(&[len, dim], 1)
        .to_dtype(DType::F32)
        .unwrap()
        .to_dtype(DType::F64)
        .unwrap()
        .to_vec2::<f64>()
        .unwrap();
    points.iter_mut().step_by(2).flatten().for_each(|x| *x = (*x * 2.).round() / 2.);
    (points[0][0], points[17][dim - 1]) = (f64::NAN, f64::NEG_INFINITY);
    points
}

#[test]
fn farthest_points_are_those_of_brute_force_on_any_split() {
    for (len, dim, count, dtype) in
        [(1500, 3, 60, DType::F32), (40, 1, 38, DType::F64), (200, 7, 20, DType::F64)]
    {
        let rows = cloud(len, dim);
        let whole = Tensor::new(rows.clone(), &Device::Cpu).unwrap().to_dtype(dtype).unwrap();
        on_ranks(&[1, 3], |world| {
            let (x, options) = (sharded(&whole, &world.mesh()), FarthestOptions::new);
            let by_thirds = sharded(
                &Tensor::from_iter(
                    (0..len as i64).map(|row| row % world.size() as i64),
                    &Device::Cpu,
                )?,
                &world.mesh(),
            );
            for x in [
                x.redistribute(partition::by_owner(&by_thirds)?)?,
                x.redistribute(&[Shard(1)])?,
                x.redistribute(&[Replicate])?,
            ] {
                assert_eq!(
                    all(&farthest_points(&x, count, &options())?),
                    farthest(&rows, 0..len, None, count)
                );
            }
            assert_eq!(
                all(&farthest_points(&x, count, &options().first(33))?),
                farthest(&rows, 0..len, Some(33), count)
            );
            // A proposal for each sample goes to each other rank.
            let [few, many] = [1, 11].map(|count| {
                bytes_moved(world, || farthest_points(&x, count, &options())).unwrap()
            });
            assert_eq!(many - few, 10 * 8 * (2 + dim) * world.size() * (world.size() - 1));
            Ok(())
        });
    }
}

#[test]
fn each_cloud_of_a_batch_is_sampled_by_itself() {
    let rows = cloud(300, 2);
    let whole = Tensor::new(rows.clone(), &Device::Cpu).unwrap();
    on_ranks(&[4], |world| {
        let mesh = Mesh::new(world, &[("a", 2), ("b", 2)])?;
        let dense = (0..3).flat_map(|cloud| farthest(&rows[100 * cloud..], 0..100, Some(5), 9));
        for dims in [[0, 1], [2, 1]] {
            let x = ShardTensor::from_full(&whole.reshape((3, 100, 2))?, &mesh, &dims.map(Shard))?;
            assert_eq!(
                all(&farthest_points(&x, 9, &FarthestOptions::new().first(5))?),
                Vec::from_iter(dense.clone())
            );
        }
        let of = |row: usize| (row % 7).min(2);
        let ids = sharded(
            &Tensor::from_iter((0..300).map(|row| of(row) as u32), &Device::Cpu)?,
            &world.mesh(),
        );
        let ragged = (0..3).flat_map(|cloud| {
            farthest(&rows, (0..300).filter(|&row| of(row) == cloud), (cloud == 1).then_some(8), 9)
        });
        let found = farthest_points(
            &sharded(&whole, &world.mesh()),
            9,
            &FarthestOptions::new().batch(&ids).first(8),
        )?;
        assert_eq!((found.dims(), all(&found)), (&[3, 9][..], Vec::from_iter(ragged)));
        Ok(())
    });
}

#[test]
fn a_voxel_keeps_its_first_point() {
    let rows = cloud(700, 3);
    for size in [0.25, 0.3, 1e-4, 9.] {
        let mut seen = HashSet::new();
        let is_first = |&row: &usize| {
            rows[row].iter().all(|x| x.is_finite())
                && seen.insert(Vec::from_iter(rows[row].iter().map(|x| (x / size).floor() as i64)))
        };
        let expected = Vec::from_iter((0..700).filter(is_first).map(|row| row as f64));
        on_ranks(&[1, 3], |world| {
            let x = sharded(&Tensor::new(rows.clone(), &Device::Cpu)?, &world.mesh());
            assert_eq!(all(&voxel_points(&x, size)?), expected);
            assert_eq!(all(&voxel_points(&x.narrow(0, 0, 2)?, size)?), [1.]);
            assert_eq!(all(&voxel_points(&(x.narrow(0, 1, 9)?.abs()? * 0.)?, size)?), [0.]);
            assert_eq!(voxel_points(&x.narrow(0, 0, 0)?, size)?.dims(), [0]);
            Ok(())
        });
    }
}

#[test]
fn points_on_a_surface_follow_its_area_with_the_same_bits_on_any_ranks() {
    const COUNT: usize = 6000;
    let [vertices, faces] = torus(5, 4);
    let faces =
        Tensor::cat(&[Tensor::new(&[[3i64, 3, 7]], &Device::Cpu).unwrap(), faces], 0).unwrap();
    let draw = |mesh: &Mesh| {
        mesh.set_seed(3);
        let drawn = surface_points(&sharded(&vertices, mesh), &sharded(&faces, mesh), COUNT)?;
        Result::<_>::Ok([drawn.points, drawn.normals, drawn.face].each_ref().map(all))
    };
    let alone = launcher(1).threads().ranks(1).run(|world| draw(&world.mesh())).unwrap().remove(0);
    on_ranks(&[4], |world| draw(&world.mesh()).map(|drawn| assert_eq!(drawn, alone)));

    let triangles = brute::triangles(&points_of(&vertices), &points_of(&faces));
    let normal =
        |[a, b, c]: [brute::Point; 3]| brute::cross(brute::minus(b, a), brute::minus(c, a));
    let total: f64 = triangles.iter().map(|&triangle| brute::length(normal(triangle))).sum();
    for (face, &triangle) in triangles.iter().enumerate() {
        let share = COUNT as f64 * brute::length(normal(triangle)) / total;
        let count = alone[2].iter().filter(|&&found| found == face as f64).count();
        assert!(
            (count as f64 - share).abs() < 2. && (count == 0) == (face == 0),
            "face {face}: {count} for {share}"
        );
    }
    // A quarter lie in each corner's part of a triangle that is cut at the middles of its sides.
    let mut in_corners = [0; 3];
    for ((&p, &found), &face) in
        alone[0].as_chunks().0.iter().zip(alone[1].as_chunks().0).zip(&alone[2])
    {
        let (triangle, normal) = (triangles[face as usize], normal(triangles[face as usize]));
        assert!(
            brute::distance(p, triangle) < 1e-14
                && (brute::dot(found, normal) / brute::length(normal) - 1.).abs() < 1e-14
        );
        for (corner, count) in in_corners.iter_mut().enumerate() {
            let [b, c] = [1, 2].map(|step| brute::minus(triangle[(corner + step) % 3], p));
            *count += usize::from(brute::length(brute::cross(b, c)) > brute::length(normal) / 2.);
        }
    }
    assert!(in_corners.iter().all(|count| count.abs_diff(COUNT / 4) < 140), "{in_corners:?}");
}

#[test]
fn points_on_a_surface_move_with_its_vertices() {
    let [vertices, faces] = torus(3, 3);
    let draw = |x: &[ShardTensor]| {
        x[0].mesh().set_seed(1);
        let drawn = surface_points(
            &x[0],
            &ShardTensor::from_full(&faces, x[0].mesh(), x[0].mesh().replicated())?,
            5,
        )?;
        ShardTensor::cat(&[drawn.points, drawn.normals], 1)
    };
    Checker::new().ranks(&[3, 4]).check(&[vertices], draw).unwrap();
}

#[test]
fn bad_input_is_named_and_the_job_goes_on() {
    on_ranks(&[1, 3], |world| {
        let (x, new) = (
            sharded(&Tensor::new(cloud(20, 3), &Device::Cpu)?, &world.mesh()),
            FarthestOptions::new,
        );
        assert_fails(farthest_points(&x, 21, &new()), &["21 samples of 20 points"]);
        assert_fails(farthest_points(&x, 0, &new()), &["0 samples"]);
        assert_fails(farthest_points(&x, 19, &new()), &["only 18 finite points"]);
        assert_fails(farthest_points(&x, 2, &new().first(20)), &["first point 20"]);
        assert_fails(farthest_points(&x, 2, &new().first(17)), &["17, is not finite"]);
        let ids = ShardTensor::arange(0i64, 20, &world.mesh(), &[Shard(0)])?;
        assert_fails(farthest_points(&x, 2, &new().batch(&ids)), &["from 0 to 19"]);
        assert_fails(
            farthest_points(&x, 2, &new().batch(&((&ids / 10.)? * 2.)?)),
            &["cloud 1 has only 0"],
        );
        assert_fails(voxel_points(&x, 0.), &["above zero"]);
        assert_fails(voxel_points(&x, 1e-9), &["too many"]);
        let [vertices, faces] = torus(3, 3).map(|x| sharded(&x, &world.mesh()));
        assert_fails(surface_points(&vertices, &faces, 0), &["0 points"]);
        assert_fails(surface_points(&vertices.zeros_like()?, &faces, 4), &["no area"]);
        surface_points(&vertices, &faces, 1).map(drop)
    });
}
