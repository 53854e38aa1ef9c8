//! Signed distance.

use shardtensor::Placement::{Replicate, Shard};
use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::geometry::{Distances, Surface, signed_distance};
use shardtensor::testing::{Checker, sample};
use shardtensor::{DeviceKind, Mesh, Result, ShardTensor, partition};

use super::{all, brute, points_of, sharded, torus};
use crate::common::{assert_close, assert_fails, bytes_moved, launcher, on_ranks};

fn fields(found: &Distances) -> [Vec<f64>; 4] {
    [&found.distance, &found.closest, &found.face, &found.winding].map(all)
}

/// A ring with a tenth of its faces missing, some twice, and some flat.
fn damaged() -> [Tensor; 2] {
    let [vertices, faces] = torus(30, 12);
    let mut faces = faces.to_vec2::<i64>().unwrap();
    faces.retain(|face| (face[0] * 7 + face[1]) % 10 != 3);
    faces.extend_from_within(40..60);
    faces.extend([vec![5, 5, 5], vec![9, 200, 9]]);
    [vertices, Tensor::new(faces, &Device::Cpu).unwrap()]
}

#[test]
fn it_is_brute_force_with_the_same_bits_on_any_split_and_device() {
    for ([vertices, faces], dtype, tolerance) in
        [(torus(24, 10), DType::F64, 1e-14), (damaged(), DType::F32, 2e-7)]
    {
        // Some points are vertices, and some are just off them.
        let near =
            (vertices.narrow(0, 0, 60).unwrap() + (sample(&[60, 3], 2) * 1e-3).unwrap()).unwrap();
        let points =
            Tensor::cat(&[sample(&[200, 3], 1), vertices.narrow(0, 70, 9).unwrap(), near], 0)
                .unwrap();
        let [points, vertices] = [points, vertices].map(|x| x.to_dtype(dtype).unwrap());
        let find = |mesh: &Mesh| {
            signed_distance(
                &sharded(&points, mesh),
                &sharded(&vertices, mesh),
                &sharded(&faces, mesh),
            )
        };
        let alone = launcher(1)
            .threads()
            .ranks(1)
            .device(DeviceKind::Cpu)
            .run(|world| Ok(fields(&find(&world.mesh())?)));
        let (alone, triangles) =
            (alone.unwrap().remove(0), brute::triangles(&points_of(&vertices), &points_of(&faces)));
        brute::check(&points_of(&points), &triangles, [&alone[0], &alone[1], &alone[2]], tolerance);
        for (row, p) in
            points_of(&points).into_iter().enumerate().filter(|(row, _)| alone[0][*row] != 0.)
        {
            let exact = brute::winding(p, &triangles);
            assert!(
                (alone[3][row] - exact).abs()
                    < if (exact.abs() - 0.5).abs() < 0.1 { 0.005 } else { 0.1 },
                "point {row}"
            );
        }
        on_ranks(&[2, 5], |world| {
            assert_eq!(fields(&find(&world.mesh())?), alone);
            let (mesh, points) = (world.mesh(), sharded(&points, &world.mesh()));
            let whole = |x: &Tensor| ShardTensor::from_full(x, &mesh, &[Replicate]);
            let (by_columns, scattered) = (
                ShardTensor::from_full(&faces, &mesh, &[Shard(1)])?,
                points.redistribute(partition::bisect(&points)?)?,
            );
            let found = signed_distance(&scattered, &whole(&vertices)?, &by_columns)?;
            assert_eq!(
                (fields(&found), found.distance.sharding()),
                (alone.clone(), scattered.sharding())
            );
            assert_eq!(
                fields(&signed_distance(
                    &points.redistribute(&[Replicate])?,
                    &sharded(&vertices, &mesh),
                    &whole(&faces)?
                )?),
                alone
            );
            // With the whole mesh on each rank, a search moves nothing.
            let surface = Surface::new(&whole(&vertices)?, &whole(&faces)?)?;
            assert_eq!(bytes_moved(world, || surface.signed_distance(&points))?, 0);
            assert_eq!(fields(&surface.signed_distance(&points)?), alone);
            Ok(())
        });
    }
}

/// A prism over an L, whose caps are not convex. Sides repeat corners, to have six each.
fn prism(mesh: &Mesh) -> Result<[ShardTensor; 2]> {
    let outline = [[2., 1.], [1., 1.], [1., 2.], [0., 2.], [0., 0.], [2., 0.]];
    let vertices =
        Vec::from_iter([0f64, 1.].into_iter().flat_map(|z| outline.map(|[x, y]| vec![x, y, z])));
    let sides = (0..6).map(|at| vec![at, (at + 1) % 6, (at + 1) % 6 + 6, at + 6, at + 6, at + 6]);
    let faces = Vec::from_iter(
        [vec![5u32, 4, 3, 2, 1, 0], vec![6, 7, 8, 9, 10, 11]].into_iter().chain(sides),
    );
    Ok([Tensor::new(vertices, &Device::Cpu)?, Tensor::new(faces, &Device::Cpu)?]
        .map(|x| sharded(&x, mesh)))
}

#[test]
fn polygons_need_not_be_convex_and_ties_go_to_the_lower_face() {
    on_ranks(&[1, 3], |world| {
        let [vertices, faces] = prism(&world.mesh())?;
        // In the notch; inside; off an edge; off a corner; in the middle between the caps; and not finite.
        let points = [
            [1.25, 1.5, 1.],
            [0.5, 1.5, 0.75],
            [-3., 1., 5.],
            [3., -2., -2.],
            [0.5, 0.5, 0.5],
            [0., f64::INFINITY, 0.],
        ];
        let points = sharded(&Tensor::new(&points, &Device::Cpu)?, &world.mesh());
        let [distance, closest, face, _] = fields(&signed_distance(&points, &vertices, &faces)?);
        assert_eq!(
            (&distance[..5], &face[..]),
            (&[0.25, -0.25, 5., 3., -0.5][..], &[1., 1., 1., 0., 0., -1.][..])
        );
        assert_eq!(closest[..3], [1., 1.5, 1.]);
        assert!(distance[5].is_nan() && closest[15..].iter().all(|x| x.is_nan()));
        // Faces that all look inward enclose the same.
        assert_eq!(
            all(&signed_distance(&points, &vertices, &faces.flip(&[1])?)?.distance)[..5],
            distance[..5]
        );
        assert_eq!(
            signed_distance(&points.narrow(0, 0, 0)?, &vertices, &faces)?.closest.dims(),
            [0, 3]
        );
        Ok(())
    });
}

#[test]
fn gradients_are_those_of_finite_differences() {
    // Faces, sides and corners are nearest, from inside and outside.
    let [vertices, faces] = torus(4, 3);
    let inside = Tensor::new(&[[0.36, 0.33, 0.02]], &Device::Cpu).unwrap();
    let inputs = [
        Tensor::cat(&[sample(&[14, 3], 3), inside], 0).unwrap(),
        (vertices + (sample(&[12, 3], 4) * 0.02).unwrap()).unwrap(),
    ];
    let find = |x: &[ShardTensor]| {
        let found = signed_distance(
            &x[0],
            &x[1],
            &ShardTensor::from_full(&faces, x[0].mesh(), x[0].mesh().replicated())?,
        )?;
        ShardTensor::cat(&[found.distance.unsqueeze(1)?, found.closest], 1)
    };
    Checker::new().order(2).ranks(&[3, 4]).check(&inputs, find).unwrap();
}

#[test]
fn on_a_face_the_slope_is_its_normal_and_a_point_that_is_not_finite_pulls_nothing() {
    on_ranks(&[2], |world| {
        let [vertices, faces] =
            prism(&world.mesh())?.map(|x| if x.dtype().is_float() { x.requires_grad() } else { x });
        let points = Tensor::new(&[[0.3, 0.4, 0.], [0., 0.3, 0.6], [f64::NAN; 3]], &Device::Cpu)?;
        let points = sharded(&points, &world.mesh()).requires_grad();
        let gradients = signed_distance(&points, &vertices, &faces)?
            .distance
            .narrow(0, 0, 2)?
            .sum_all()?
            .backward()?;
        assert_close(
            &all(gradients.get(&points).unwrap()),
            &[0., 0., -1., -1., 0., 0., 0., 0., 0.],
            1e-12,
        );
        assert_close(&all(&gradients.get(&vertices).unwrap().sum(0)?), &[1., 0., 1.], 1e-12);
        Ok(())
    });
}

#[test]
fn the_diagonal_of_a_flat_face_has_the_slopes_of_that_face() {
    on_ranks(&[2], |world| {
        let square = [[0., 0., 0.], [1., 0., 0.], [1., 1., 0.], [0., 1., 0.]];
        let [vertices, faces, points] = [
            Tensor::new(&square, &Device::Cpu)?,
            Tensor::new(&[[0i64, 1, 2, 3]], &Device::Cpu)?,
            Tensor::new(&[[0.3, 0.3, 1.], [0.3, 0.3, 0.]], &Device::Cpu)?,
        ]
        .map(|x| sharded(&x, &world.mesh()));
        let points = points.requires_grad();
        let found = signed_distance(&points, &vertices, &faces)?;
        let gradients = found.closest.get_on_dim(1, 0)?.add(&found.distance)?.backward()?;
        assert_close(&all(gradients.get(&points).unwrap()), &[1., 0., 1., 1., 0., 1.], 1e-12);
        Ok(())
    });
}

#[test]
fn bad_input_is_named_and_the_job_goes_on() {
    on_ranks(&[1, 3], |world| {
        let ([vertices, faces], mesh) =
            (torus(4, 3).map(|x| sharded(&x, &world.mesh())), world.mesh());
        let find = |vertices: &ShardTensor, faces: &ShardTensor| {
            signed_distance(&sharded(&sample(&[2, 3], 1), &mesh), vertices, faces)
        };
        assert_fails(
            find(&vertices.narrow(0, 0, 11)?, &faces),
            &["face 14 has the vertex 11", "there are 11"],
        );
        assert_fails(find(&vertices, &(&faces - 1.)?), &["face 0 has the vertex -1"]);
        assert_fails(find(&vertices, &faces.narrow(0, 0, 0)?), &["no faces"]);
        assert_fails(find(&vertices, &faces.narrow(1, 0, 2)?), &["[faces, 3 or more]"]);
        assert_fails(find(&vertices.narrow(1, 0, 2)?, &faces), &["[vertices, 3]"]);
        assert_fails(
            find(&vertices.masked_fill(&vertices.lt(-0.9)?, f64::NAN)?, &faces),
            &["corner 1 of face 6", "not finite"],
        );
        assert_fails(find(&(&vertices * 1e-80)?, &faces), &["scale the mesh"]);
        assert_fails(signed_distance(&faces, &vertices, &faces), &["the points must be floats"]);
        find(&vertices, &faces).map(drop)
    });
}
