//! One point for each voxel.

use candle_core::DType;

use super::faces::in_ranges;
use crate::dispatch::{Cast, Handler, Op, Outputs, call, check_floats};
use crate::error::{Result, ensure};
use crate::register;
use crate::tensor::{ShardTensor, Spec};

const OP: &str = "voxel_points";

/// The rows of `[points, dim]` that are the first in their voxel: a cube of this `size`, in a grid with a corner
/// at the origin. They ascend, and are i64. A point that is not finite is in no voxel. Communicates as a sort does.
#[track_caller]
pub fn voxel_points(points: &ShardTensor, size: f64) -> Result<ShardTensor> {
    call(VoxelPoints { size }, &[&points.with_edge(None)])
}

/// The op of [`voxel_points`].
#[derive(Debug)]
#[non_exhaustive]
pub struct VoxelPoints {
    /// The side of a voxel.
    pub size: f64,
}

impl Op for VoxelPoints {
    const NAME: &str = OP;

    fn cast(&self) -> Cast {
        Cast::Never
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(OP, inputs, 1)?;
        let (dims, size) = (inputs[0].dims(), self.size);
        ensure!(
            matches!(dims, [_, (1..)]),
            OP,
            "the points must have the shape [points, dim], not {dims:?}"
        );
        ensure!(
            size > 0. && size.is_finite(),
            OP,
            "the size of a voxel must be above zero, but is {size}"
        );
        Ok(())
    }
}

fn by_sorting(&VoxelPoints { size }: &VoxelPoints, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let points = in_ranges(inputs[0])?.to_dtype(DType::F64)?;
    let finite = points.abs()?.lt(f64::INFINITY)?.min(1)?.nonzero()?.squeeze(1)?;
    if finite.elem_count() < 2 {
        return Ok(finite.into());
    }
    let cells = (points.index_select(&finite, 0)? / size)?.floor()?;
    let ends = |ends: ShardTensor| ends.replicated()?.to_vec1::<f64>();
    let (lows, highs) = (ends(cells.min(0)?)?, ends(cells.max(0)?)?);
    let counts = Vec::from_iter(lows.iter().zip(&highs).map(|(low, high)| high - low + 1.));
    let fits = counts.iter().product::<f64>() < 9e18
        && lows.iter().chain(&highs).all(|end| end.abs() < 4e15);
    ensure!(
        fits,
        OP,
        "the points span {counts:?} voxels of size {size}, which are too many to number"
    );

    let mut keys = finite.zeros_like()?;
    for (axis, (low, count)) in lows.into_iter().zip(counts).enumerate() {
        keys = (keys * count)?.add(&(cells.get_on_dim(1, axis)? - low)?.to_dtype(DType::I64)?)?;
    }
    // The sort is stable, so each voxel's first point leads its run.
    let (keys, order) = keys.sort_last_dim(true)?;
    let leads =
        keys.ne(&keys.roll(1, 0)?)?.maximum(&keys.spec.positions_along(0, DType::I64)?.eq(0)?)?;
    let leaders = finite.index_select(&order.masked_select(&leads)?, 0)?;
    Ok(leaders.sort_last_dim(true)?.0.rebalance()?.into())
}

register!(Handler::new("sort", by_sorting));
