//! Where a cloud lies, and how much of it is nowhere.

use shardtensor::candle::{DType, Device, Tensor};
use shardtensor::{ReduceOp, Result, ShardTensor};

/// How many values are widened at a time.
const BATCH: usize = 1 << 16;

pub struct Extent {
    /// The least and the greatest of each coordinate over the finite points, if there are any.
    pub bounds: Option<[Vec<f64>; 2]>,
    /// How many points have a coordinate that is NaN or infinite.
    pub non_finite: usize,
}

impl Extent {
    /// `points` is sharded by rows. Communicates.
    pub fn of(points: &ShardTensor) -> Result<Self> {
        let mine = points.to_local()?.to_device(&Device::Cpu)?;
        let (count, width) = points.shape().dims2()?;
        if count == 0 {
            return Ok(Self { bounds: None, non_finite: 0 });
        }
        let (mut min, mut max, mut non_finite) =
            (vec![f64::INFINITY; width], vec![f64::NEG_INFINITY; width], 0i64);
        let (rows, step) = (mine.dim(0)?, BATCH.div_ceil(width));
        for start in (0..rows).step_by(step) {
            let batch = mine.narrow(0, start, step.min(rows - start))?.to_dtype(DType::F64)?;
            for point in batch.flatten_all()?.to_vec1::<f64>()?.chunks(width) {
                if !point.iter().all(|x| x.is_finite()) {
                    non_finite += 1;
                    continue;
                }
                for (axis, &x) in point.iter().enumerate() {
                    (min[axis], max[axis]) = (min[axis].min(x), max[axis].max(x));
                }
            }
        }
        let (comm, device) = (points.mesh().comm()?, points.device());
        let min = comm.all_reduce(&Tensor::new(min, device)?, ReduceOp::Min)?.to_vec1()?;
        let max = comm.all_reduce(&Tensor::new(max, device)?, ReduceOp::Max)?.to_vec1()?;
        let non_finite = comm
            .all_reduce(&Tensor::new(non_finite, device)?, ReduceOp::Sum)?
            .to_scalar::<i64>()? as usize;
        Ok(Self { bounds: (non_finite < count).then_some([min, max]), non_finite })
    }
}
