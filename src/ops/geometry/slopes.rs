//! The gradients of a signed distance. Once it is known which triangle, side or vertex is nearest, the closest
//! point is a projection on that, which ops can spell out. So there are gradients of any order.

use candle_core::DType;

use crate::error::Result;
use crate::ops::placement::row_sharding;
use crate::tensor::ShardTensor;

fn dot(a: &ShardTensor, b: &ShardTensor) -> Result<ShardTensor> {
    a.mul(b)?.sum_keepdim(1)
}

/// The length of each row, and whether it has any. If not, the length is a stand-in with no slope.
fn length(x: &ShardTensor) -> Result<(ShardTensor, ShardTensor)> {
    let squares = dot(x, x)?;
    let is_long = squares.gt(0.)?;
    Ok((squares.root_where(&is_long)?, is_long))
}

/// Each row at length 1, or 0.
pub(super) fn unit(x: &ShardTensor) -> Result<ShardTensor> {
    let (length, is_long) = length(x)?;
    x.broadcast_div(&length)?.masked(&is_long)
}

/// The distance and the closest point with the values that were `found`, on the tape.
pub(super) fn differentiable(
    points: &ShardTensor,
    vertices: &ShardTensor,
    found: &[ShardTensor; 2],
    face: &ShardTensor,
    support: &ShardTensor,
) -> Result<[ShardTensor; 2]> {
    let (rows, is_finite) = (support.sharding(), face.ge(0)?.unsqueeze(1)?);
    let vertices = vertices.redistribute(row_sharding(vertices.spec()))?.to_dtype(DType::F64)?;
    let corner = |at| {
        vertices
            .index_select(&support.get_on_dim(1, at)?, 0)?
            .redistribute(rows)?
            .masked(&is_finite)
    };
    let (a, p) = (corner(0)?, points.redistribute(rows)?.to_dtype(DType::F64)?.masked(&is_finite)?);
    let (offset, first) = (p.sub(&a)?, unit(&corner(1)?.sub(&a)?)?);
    let normal = unit(&first.cross(&corner(2)?.sub(&a)?, 1)?)?;
    let along = |way: &ShardTensor| way.broadcast_mul(&dot(&offset, way)?);
    let foot = along(&first)?.add(&along(&normal.cross(&first, 1)?)?)?;

    // Within a triangle the slope is its normal, which also holds on the surface itself.
    let (height, sign) = (
        dot(&offset, &normal)?,
        found[0].lt(0.)?.to_dtype(DType::F64)?.affine(-2., 1.)?.unsqueeze(1)?,
    );
    let fixed = |x: &ShardTensor| x.with_edge(None);
    let is_on = fixed(&height).abs()?.le(&(fixed(&p)
        .abs()?
        .add(&fixed(&offset).abs()?)?
        .sum_keepdim(1)?
        * 1e-14)?)?;
    let within = height.mul(&fixed(&height).sign()?.mul(&sign)?.masked_fill(&is_on, 1)?)?;
    let (gap, is_apart) = length(&offset.sub(&foot)?)?;
    let distance =
        length(&fixed(&normal))?.1.where_cond(&within, &gap.masked(&is_apart)?.mul(&sign)?)?;

    let with_slopes = |value: &ShardTensor, x: ShardTensor| {
        value.add(&x.sub(&fixed(&x))?.to_dtype(value.dtype())?)
    };
    Ok([with_slopes(&found[0], distance.squeeze(1)?)?, with_slopes(&found[1], a.add(&foot)?)?])
}
