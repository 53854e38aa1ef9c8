//! Random points on a surface.

use candle_core::DType;

use super::faces::{corners_of, triangles};
use super::slopes::unit;
use crate::dispatch::{Precision, autocast};
use crate::error::{Result, ensure};
use crate::sharding::{Along, Placement};
use crate::tensor::ShardTensor;

const OP: &str = "surface_points";

/// What [`surface_points`] draws. Rows are split evenly, and floats have the vertices' dtype and are
/// differentiable in those.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SurfacePoints {
    /// `[count, 3]`.
    pub points: ShardTensor,
    /// `[count, 3]`, of length 1. Seen from their side, a face's vertices run counterclockwise.
    pub normals: ShardTensor,
    /// The face of each, as i64. They ascend.
    pub face: ShardTensor,
}

/// So many random points, spread evenly by area, on a mesh as [`Surface::new`](super::Surface::new) takes it.
/// Each comes from its own equal part of the area, so a face gets its share of them to within two. They follow
/// the seed as [`rand`](ShardTensor::rand) does. Communicates.
#[track_caller]
pub fn surface_points(
    vertices: &ShardTensor,
    faces: &ShardTensor,
    count: usize,
) -> Result<SurfacePoints> {
    ensure!((1..1 << 48).contains(&count), OP, "there cannot be {count} points");
    autocast(Precision::F32, || {
        let (triangles, mesh) = (triangles(OP, vertices, faces)?, faces.mesh());
        let rows = mesh
            .replicated()
            .with(triangles.sharding().axis_of(0).unwrap_or(0), Along::bare(Placement::Shard(0)));
        // The first corner of each, and its sides from there.
        let frames = |vertices: &ShardTensor, triangles: &ShardTensor| {
            let corners = corners_of(vertices, triangles)?;
            let first = corners.get_on_dim(1, 0)?;
            let side = |corner| corners.get_on_dim(1, corner)?.sub(&first);
            Result::<_>::Ok([side(1)?, side(2)?, first])
        };
        let [b, c, _] = frames(&vertices.with_edge(None), &triangles)?;
        let areas = b.cross(&c, 1)?.sqr()?.sum(1)?.sqrt()?;
        let largest = areas.max_all()?.to_scalar::<f64>()?;
        ensure!(largest > 0., OP, "the mesh has no area");

        // Whole numbers add up alike on any split.
        let scale = ((1u64 << 62) / areas.elem_count() as u64).min(1 << 52) as f64;
        let ends = ((areas / largest)? * scale)?.to_dtype(DType::I64)?.cumsum(0)?;
        let total = ends.max_all()?.to_scalar::<i64>()? as f64;
        let ends = ((ends.to_dtype(DType::F64)? / total)? * count as f64)?;
        // Point `j` lies at `j` plus its draw. Each triangle marks the first point past its end.
        let draws = ShardTensor::rand(0f64, 1., (count + 1, 3), mesh, &rows)?;
        let (whole, parts) = (ends.floor()?, draws.get_on_dim(1, 0)?);
        let is_before =
            parts.index_select(&whole.to_dtype(DType::I64)?, 0)?.lt(&ends.sub(&whole)?)?;
        let past = whole.to_dtype(DType::I64)?.add(&is_before.to_dtype(DType::I64)?)?;
        let marks = ShardTensor::zeros(count + 1, DType::I64, mesh, &rows)?.index_add(
            &past,
            &past.ones_like()?,
            0,
        )?;
        let evenly = |x: ShardTensor| x.narrow(0, 0, count)?.rebalance();
        let (picks, draws) = (evenly(marks.cumsum(0)?)?, evenly(draws)?);

        let [b, c, a] = frames(vertices, &triangles.index_select(&picks, 0)?)?;
        let (far, across) = (draws.narrow(1, 1, 1)?.sqrt()?, draws.narrow(1, 2, 1)?);
        let points = a.add(&b.add(&c.sub(&b)?.broadcast_mul(&across)?)?.broadcast_mul(&far)?)?;
        let [points, normals] =
            [points, unit(&b.cross(&c, 1)?)?].map(|x| x.to_dtype(vertices.dtype()));
        Ok(SurfacePoints {
            points: points?,
            normals: normals?,
            face: (picks / (faces.dims()[1] - 2) as f64)?,
        })
    })
}
