//! Partitions by boxes of coordinates.

use candle_core::DType;

use super::owners::{send_to_owners, shard_rows};
use crate::comm::Scope;
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::cast::cast;
use crate::local::copy::to_host;
use crate::local::host::view;
use crate::sharding::Split;
use crate::tensor::ShardTensor;

/// The points with `min <= x < max` in every coordinate.
#[derive(Clone, Debug, PartialEq)]
pub struct Bounds {
    min: Vec<Option<f64>>,
    max: Vec<Option<f64>>,
}

impl Bounds {
    /// A box with these bounds for each coordinate. `None` leaves a side open.
    pub fn new(min: &[Option<f64>], max: &[Option<f64>]) -> Self {
        Self { min: min.to_vec(), max: max.to_vec() }
    }

    fn holds(&self, point: &[f64]) -> bool {
        let within = |((x, min), max): ((&f64, &Option<f64>), &Option<f64>)| {
            !x.is_nan() && min.is_none_or(|min| min <= *x) && max.is_none_or(|max| *x < max)
        };
        point.iter().zip(&self.min).zip(&self.max).all(within)
    }
}

/// The split in which rank `i` owns the rows of `[points, dim]` coordinates that lie in `boxes[i]`.
/// Where boxes overlap the last wins, and a point in none is an error. Communicates.
#[track_caller]
pub fn boxes(points: &ShardTensor, boxes: &[Bounds]) -> Result<Split> {
    const OP: &str = "boxes";
    let dim = points.dims().get(1).copied().unwrap_or(0);
    ensure!(
        points.rank() == 2 && dim > 0,
        OP,
        "points must have the shape [rows, coordinates], not {:?}",
        points.dims()
    );
    for (index, bounds) in boxes.iter().enumerate() {
        ensure!(
            bounds.min.len() == dim && bounds.max.len() == dim,
            OP,
            "box {index} is {bounds:?}, but points have {dim} coordinates"
        );
    }
    let (points, comm) = shard_rows(points)?;
    ensure!(
        boxes.len() == comm.size(),
        OP,
        "there are {} boxes for {} ranks",
        boxes.len(),
        comm.size()
    );
    let _scope = Scope::enter(OP, fingerprint((points.lineage, format!("{boxes:?}"))));
    let share = cast(&to_host(&points.local)?, DType::F64)?.contiguous()?;
    let (ids, share) = (points.spec.global_ids(0), view::<f64>(&share)?);
    let owners: Vec<_> = share
        .chunks_exact(dim)
        .map(|point| boxes.iter().rposition(|bounds| bounds.holds(point)))
        .collect();
    let stray = (0..ids.len()).filter(|&row| owners[row].is_none()).min_by_key(|&row| ids[row]);
    comm.settle_first(
        OP,
        stray.map(|row| {
            (
                ids[row],
                format!("node {} at {:?} is in no box", ids[row], &share[row * dim..][..dim]),
            )
        }),
    )?;
    send_to_owners(&comm, ids.into_iter().zip(owners.into_iter().flatten()))
}
