//! Tensors in `.npy` and safetensors files, and the safetensors writer.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use shardtensor::Placement::{Partial, Replicate, Shard};
use shardtensor::candle::{self, DType, Device, Tensor};
use shardtensor::io::{DataFile, write_safetensors};
use shardtensor::{Launcher, Mesh, ReduceOp, Result, ShardTensor, Sharding, Split, World};

use super::{assert_refused, npy, read, read_bytes, scratch_file};
use crate::common::{assert_same, counting, values};

fn on_ranks<T: Send>(ranks: usize, program: impl Fn(&World) -> Result<T> + Sync) -> Vec<T> {
    Launcher::new().threads().ranks(ranks).run(program).unwrap()
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn each_rank_keeps_only_its_rows() {
    let (_folder, path) = scratch_file("a.npy", npy("|i1", &[5, 1], &[0, 1, 2, 3, 0xff]));
    let shares = on_ranks(4, |world| {
        let mesh = Mesh::new(world, &[("rows", 2), ("copies", 2)])?;
        let points = DataFile::open(&path, &mesh)?.points()?;
        assert_eq!(world.traffic().bytes(), 0);
        Ok(points.to_local()?.flatten_all()?.to_vec1::<f64>()?)
    });
    assert_eq!(shares, [&[0., 1., 2.][..], &[0., 1., 2.], &[3., -1.], &[3., -1.]]);
}

#[test]
fn integers_that_candle_lacks_are_widened_or_refused() {
    let tensor =
        read_bytes("a.npy", npy(">u2", &[2], &[0xff, 0xfe, 0, 1])).unwrap().tensor.unwrap();
    assert_eq!((tensor.dtype, tensor.values), (DType::I32, vec![65534., 1.]));
    assert_refused(
        "a.npy",
        npy("<u8", &[1], &[0xff; 8]),
        "18446744073709551615 is out of range for i64",
    );
}

#[test]
fn a_column_major_array_is_read_in_rows() {
    for dims in [[4, 3, 2], [30_000, 2, 2]] {
        let array = counting(0, &dims);
        let mut bytes =
            npy("<f8", &dims, bytemuck::cast_slice(&values(&array.permute((2, 1, 0)).unwrap())));
        let at = bytes.windows(5).position(|word| word == b"False").unwrap();
        bytes[at..at + 5].copy_from_slice(b"True ");
        assert!(read_bytes("a.npy", bytes).unwrap().values() == values(&array));
    }
}

#[test]
fn ranks_that_see_different_files_get_an_error() {
    let files = [4, 5].map(|rows| scratch_file("a.npy", npy("|u1", &[rows, 1], &[0; 5])));
    for message in on_ranks(2, |world| {
        Ok(DataFile::open(&files[world.rank()].1, &world.mesh()).unwrap_err().to_string())
    }) {
        assert!(message.contains("ranks 0 and 1 see different files"), "{message}");
    }
}

#[test]
fn the_file_is_the_same_for_any_ranks_and_sharding() {
    let dtypes = [DType::U8, DType::BF16, DType::I64, DType::F32];
    let mut tensors: Vec<_> = dtypes
        .map(|dtype| (dtype.as_str(), counting(0, &[5, 4, 3]).to_dtype(dtype).unwrap()))
        .into();
    tensors.extend([
        ("flat", counting(0, &[1, 7, 9])),
        ("long runs", counting(0, &[3, 60_000, 1])),
        ("none", counting(0, &[5, 0, 2])),
    ]);
    type Layout = fn(&World) -> Result<(Mesh, Sharding)>;
    fn grid(world: &World) -> Result<Mesh> {
        Mesh::new(world, &[("a", 2), ("b", 3)])
    }
    let layouts: [(usize, Layout); 8] = [
        (1, |world| Ok((world.mesh(), (&[Shard(0)]).into()))),
        (7, |world| Ok((world.mesh(), (&[Shard(0)]).into()))),
        (3, |world| Ok((world.mesh(), (&[Shard(1)]).into()))),
        (2, |world| Ok((world.mesh(), (&[Replicate]).into()))),
        (2, |world| Ok((world.mesh(), (&[Partial(ReduceOp::Sum)]).into()))),
        (6, |world| Ok((grid(world)?, (&[Shard(2), Shard(0)]).into()))),
        (6, |world| Ok((grid(world)?, (&[Shard(1), Shard(2)]).into()))),
        (6, |world| Ok((grid(world)?, (&[Replicate, Shard(1)]).into()))),
    ];
    let (folder, path) = scratch_file("a.safetensors", "old");
    let files = layouts.map(|(ranks, layout)| {
        on_ranks(ranks, |world| {
            let (mesh, sharding) = layout(world)?;
            let spread = |tensor| ShardTensor::from_full(tensor, &mesh, sharding.clone());
            let mut sharded = tensors
                .iter()
                .map(|(name, tensor)| Ok((*name, spread(tensor)?)))
                .collect::<Result<Vec<_>>>()?;
            sharded.push((
                "scalar",
                ShardTensor::from_full(&counting(0, &[]), &mesh, mesh.replicated())?,
            ));
            sharded.rotate_left(ranks);
            write_safetensors(
                &path,
                &sharded.iter().map(|(name, tensor)| (*name, tensor)).collect::<Vec<_>>(),
            )
        });
        std::fs::read(&path).unwrap()
    });
    assert!(files.iter().all(|file| *file == files[0]));
    assert_eq!(names_in(folder.path()), ["a.safetensors"]);

    let (theirs, ours) =
        (candle::safetensors::load(&path, &Device::Cpu).unwrap(), read(&path).unwrap());
    assert_eq!(theirs.len(), 8);
    for (name, tensor) in tensors {
        assert_same(&theirs[name], &tensor);
        assert!(ours.fields[name].values == values(&tensor), "{name}");
    }
}

#[test]
fn a_scattered_or_empty_share_is_written_in_global_order() {
    let (_folder, path) = scratch_file("a.safetensors", "");
    on_ranks(3, |world| {
        let ids = [vec![3, 0], vec![], vec![2, 4, 1]][world.rank()].clone();
        let mine = Tensor::from_iter(ids.iter().map(|&id| 10 * id as i64), &Device::Cpu)?;
        let sharding =
            Sharding::from(&[Shard(0)]).with_split(0, Split::scattered(world.comm(), ids)?);
        write_safetensors(&path, &[("a", &ShardTensor::from_local(mine, &world.mesh(), sharding)?)])
    });
    assert_eq!(read(&path).unwrap().values(), [0., 10., 20., 30., 40.]);
}

#[test]
fn a_write_that_fails_leaves_the_old_file_and_nothing_else() {
    let (folder, path) = scratch_file("a.safetensors", "old");
    let rows =
        |world: &World| ShardTensor::from_full(&counting(0, &[4, 2]), &world.mesh(), &[Shard(0)]);
    on_ranks(2, |world| {
        let tensor = rows(world)?;
        let refusal = |path: &Path, names: [&str; 2]| {
            write_safetensors(path, &names.map(|name| (name, &tensor))).unwrap_err().to_string()
        };
        assert!(refusal(&path, ["a", "a"]).contains("two tensors are named \"a\""));
        assert!(refusal(&path, ["a", ["b", "c"][world.rank()]]).contains("the ranks differ"));
        assert!(refusal(folder.path(), ["a", "b"]).contains("not a regular file"));
        assert!(refusal(&folder.path().join("missing/a"), ["a", "b"]).contains("cannot write in"));
        Ok(())
    });
    // The ranks diverge only when the second tensor moves, after the first has been written.
    let diverged = Launcher::new().threads().ranks(2).run(|world| {
        let placement = [Shard(1), Shard(0)][world.rank()];
        let odd = ShardTensor::from_full(&counting(0, &[4, 2]), &world.mesh(), &[placement])?;
        write_safetensors(&path, &[("a", &rows(world)?), ("b", &odd)])
    });
    assert!(diverged.is_err());
    assert_eq!(names_in(folder.path()), ["a.safetensors"]);
    assert_eq!(std::fs::read(path).unwrap(), b"old");
}

#[test]
fn a_replaced_file_keeps_its_link_and_its_permissions() {
    let (folder, path) = scratch_file("a.safetensors", "old");
    let link = folder.path().join("link");
    symlink(&path, &link).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    on_ranks(2, |world| {
        write_safetensors(
            &link,
            &[("a", &ShardTensor::from_full(&counting(0, &[2]), &world.mesh(), &[Shard(0)])?)],
        )
    });
    assert!(link.is_symlink());
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(read(&path).unwrap().values(), [0., 1.]);
}
