//! Meshes, and how ranks share a machine.

use shardtensor::Placement::Shard;
use shardtensor::{Launcher, Mesh, ShardTensor};

use crate::common::{assert_fails, assert_same, counting, on_threads};

#[test]
fn axes_and_sub_meshes_pass_through_the_caller() {
    on_threads(12, |world| {
        let (mesh, me) = (Mesh::new(world, &[("a", 2), ("b", 3), ("c", 2)])?, world.rank());
        assert_eq!(mesh.coordinate(), Some(&[me / 6, me / 2 % 3, me % 2][..]));
        assert_eq!(mesh.axis_comm(mesh.axis("b")?)?.rank(), me / 2 % 3);
        let (plane, base) = (mesh.sub_mesh(&["c", "a"])?, me / 2 % 3 * 2);
        assert_eq!(plane.ranks(), [base, base + 6, base + 1, base + 7]);
        assert_eq!(mesh.flatten(), world.mesh());
        let whole = counting(base, &[5, 3]);
        assert_same(
            &ShardTensor::from_full(&whole, &plane, &[Shard(1), Shard(0)])?.full_tensor()?,
            &whole,
        );
        Ok(())
    });
}

#[test]
fn a_mesh_may_exclude_the_caller() {
    on_threads(4, |world| {
        let stage = Mesh::new(world, &[("stage", 2), ("data", 2)])?.slice("stage", 1)?;
        assert_eq!((stage.ranks(), stage.coordinate().is_some()), (&[2, 3][..], world.rank() >= 2));
        let tensor = ShardTensor::from_local(counting(0, &[1, 1]), &stage, &[Shard(0), Shard(1)]);
        match world.rank() {
            0 | 1 => assert_fails(tensor, &["is not in mesh", "[2, 3]"]),
            _ => assert_eq!(tensor?.dims(), [1, 2]),
        }
        Ok(())
    });
}

#[test]
fn bad_meshes_are_refused() {
    on_threads(2, |world| {
        assert_fails(Mesh::new(world, &[("a", 3)]), &["room for 3 ranks, but there are 2"]);
        assert_fails(Mesh::new(world, &[("a", 1), ("a", 2)]), &["repeats a name"]);
        assert_fails(Mesh::from_ranks(world, &[1, 1], &[("a", 2)]), &["repeats a rank"]);
        assert_fails(Mesh::from_ranks(world, &[2], &[("a", 1)]), &["world's 2 ranks"]);
        assert_fails(world.mesh().sub_mesh(&["b"]), &["no axis \"b\""]);
        Ok(())
    });
}

#[test]
fn ranks_divide_the_cores() {
    let cores = std::thread::available_parallelism().unwrap().get();
    for ranks in [1, 2, 3] {
        let pools = Launcher::new().ranks(ranks).run(|_| Ok(rayon::current_num_threads())).unwrap();
        assert_eq!(pools, vec![(cores / ranks).max(1); ranks]);
    }
}
