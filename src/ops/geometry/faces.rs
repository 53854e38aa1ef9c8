//! From vertices and faces as users have them, to checked triangles.

use candle_core::{DType, Device, Tensor};

use crate::comm::Scope;
use crate::dispatch::check_meshes;
use crate::error::{Result, ensure};
use crate::local::copy::{contiguous, to_device};
use crate::local::ids::tensor_ids;
use crate::local::indices::Indices;
use crate::local::surface::{Vector, from_rows, triangulate};
use crate::ops::placement::{evenly, row_sharding};
use crate::sharding::Split;
use crate::tensor::{ShardTensor, Spec};

/// `[rows, ..]`, with only the rows split, in ranges.
#[track_caller]
pub(super) fn in_ranges(x: &ShardTensor) -> Result<ShardTensor> {
    x.redistribute(row_sharding(x.spec()))?.in_order(0)
}

/// The `[rows, k, 3]` corners of `[rows, k]` ids in ranges, in f64 and split alike.
#[track_caller]
pub(super) fn corners_of(vertices: &ShardTensor, ids: &ShardTensor) -> Result<ShardTensor> {
    let corners = vertices
        .redistribute(row_sharding(vertices.spec()))?
        .index_select(&ids.flatten_all()?, 0)?;
    corners
        .reshape(ids.shape().clone().extend(&[3]))?
        .redistribute(ids.sharding())?
        .to_dtype(DType::F64)
}

/// Each face of `[faces, k]` as `k - 2` rows of i64 `[triangles, 3]`, in ranges. They are replicated only if
/// both inputs are.
#[track_caller]
pub(super) fn triangles(
    op: &'static str,
    vertices: &ShardTensor,
    faces: &ShardTensor,
) -> Result<ShardTensor> {
    check_meshes(op, &[vertices.spec(), faces.spec()])?;
    let fits = matches!(vertices.dims(), [_, 3]) && vertices.dtype().is_float();
    ensure!(fits, op, "the vertices must be floats of shape [vertices, 3], not {vertices}");
    let fits = matches!(faces.dims(), [_, (3..)]) && faces.dtype().is_int();
    ensure!(fits, op, "the faces must be integers of shape [faces, 3 or more], not {faces}");
    let ((count, sides), len) = (faces.dims2()?, vertices.dims()[0]);
    ensure!(count > 0, op, "the mesh has no faces");

    let mut faces = in_ranges(faces)?.to_dtype(DType::I64)?;
    if let (None, Some(axis)) =
        (faces.sharding().axis_of(0), row_sharding(vertices.spec()).axis_of(0))
    {
        faces = faces.redistribute(evenly(faces.spec(), axis))?;
    }
    let (first, comm, _scope) =
        (faces.spec.span(0).start, faces.mesh().comm()?, Scope::enter(op, faces.lineage));
    let stray =
        Indices::new(&faces.local)?.first_beyond(len)?.map(|(at, id)| (first + at / sides, id));
    comm.settle_first(
        op,
        stray.map(|(face, id)| {
            (face, format!("face {face} has the vertex {id}, but there are {len}"))
        }),
    )?;

    // The squares of the squares of lengths must not overflow.
    let corners = corners_of(&vertices.with_edge(None), &faces)?;
    let (is_bad, limit) =
        (corners.abs()?.le(1e60)?.eq(0)?.flatten_all()?, "not finite, or beyond 1e60");
    if is_bad.max(0)?.to_scalar::<u8>()? != 0 {
        let at = is_bad.argmax(0)?.to_dtype(DType::I64)?.to_scalar::<i64>()? as usize / 3;
        ensure!(
            false,
            op,
            "corner {} of face {} has a coordinate that is {limit}",
            at % sides,
            at / sides
        );
    }
    if sides == 3 {
        return Ok(faces);
    }

    let (corners, ids) =
        (from_rows::<Vector>(&contiguous(&corners.local)?)?, tensor_ids(&faces.local)?);
    let cut = |(corners, ids): (&[Vector], &[usize])| {
        Vec::from_iter(triangulate(corners).into_iter().flatten().map(|at| ids[at] as i64))
    };
    let own = Vec::from_iter(corners.chunks(sides).zip(ids.chunks(sides)).flat_map(cut));
    let own = Tensor::from_vec(own, (ids.len() / sides * (sides - 2), 3), &Device::Cpu)?;
    let mut sharding = faces.sharding().clone();
    if let Some(shares) = sharding.split_of(0).map(Split::shares) {
        sharding = sharding.with_split(
            0,
            Split::from_shares(&Vec::from_iter(shares.iter().map(|share| share * (sides - 2)))),
        );
    }
    let spec = Spec::new((count * (sides - 2), 3), DType::I64, faces.mesh(), sharding)?;
    Ok(ShardTensor::from_share(to_device(&own, faces.device())?, spec)?.with_lineage(faces.lineage))
}
