//! Inverse-distance interpolation from the nearest neighbors.

use candle_core::{DType, Shape};

use super::knn::Neighbors;
use crate::dispatch::{Backward, Cast, Handler, Keep, Op, call, check_count, check_floats};
use crate::error::{Result, ensure};
use crate::local::dims::with_len;
use crate::local::number::accumulator;
use crate::register;
use crate::tensor::{ShardTensor, Spec};

const OP: &str = "knn_interpolate";

/// The mean of some rows of its first input for each query, weighted by inverse distances. The other
/// two inputs are the indices and the distances of [`Neighbors`].
#[derive(Debug)]
#[non_exhaustive]
pub struct KnnInterpolate {
    /// A weight is the distance to the minus this.
    pub power: f64,
}

/// The neighbors of each query, as `[queries, k, 1]`.
struct Terms {
    /// A vector of their rows, in which row 0 stands in for none.
    rows: ShardTensor,
    /// Whether one has a part in the mean, and whether that part changes with its distance.
    counts: ShardTensor,
    moves: ShardTensor,
    /// Positive and finite, but true only where a part `moves`.
    distances: ShardTensor,
    weights: ShardTensor,
    /// Whether a query has no neighbor, as `[queries, 1, 1]`.
    is_alone: ShardTensor,
}

impl Terms {
    fn new(power: f64, [values, indices, distances]: [&ShardTensor; 3]) -> Result<Self> {
        let found = indices.ge(0)?.unsqueeze(2)?;
        let distances = distances.to_dtype(accumulator(distances.dtype()))?.unsqueeze(2)?;
        // Dividing by it keeps powers in range, and cancels in the weights.
        let nearest = distances.with_edge(None).min_keepdim(1)?.reduced()?;
        let is_alone = found.max_keepdim(1)?.eq(0)?;
        let moves = found.broadcast_mul(&nearest.gt(0.)?)?;
        let counts = moves.maximum(&distances.eq(0.)?)?;
        let nearest = nearest.masked_fill(&nearest.eq(0.)?.maximum(&is_alone)?, 1.)?;
        let distances = moves.where_cond(&distances, &nearest.broadcast_into(distances.spec())?)?;
        let parts = nearest.broadcast_div(&distances)?.powf(power)?.masked(&counts)?;
        let total = parts.sum_keepdim(1)?.reduced()?.masked_fill(&is_alone, 1.)?;
        let weights = parts.broadcast_div(&total)?.to_dtype(accumulator(values.dtype()))?;
        let rows = indices.relu()?.flatten_all()?;
        Ok(Self { rows, counts, moves, distances, weights, is_alone })
    }

    /// Their values as `[queries, k, width]`, and zeros for those that do not count.
    fn pick(&self, values: &ShardTensor) -> Result<ShardTensor> {
        let dims = with_len(self.weights.dims(), 2, width(values));
        let picked = values.index_select(&self.rows, 0)?.reshape(dims)?;
        picked.to_dtype(self.weights.dtype())?.masked(&self.counts)
    }
}

fn width(values: &ShardTensor) -> usize {
    values.dims()[1..].iter().product()
}

impl Op for KnnInterpolate {
    const NAME: &str = OP;

    // The dtypes need not agree, and sums are in f32.
    fn cast(&self) -> Cast {
        Cast::Never
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(OP, inputs, 3)?;
        [0, 2].into_iter().try_for_each(|input| check_floats(OP, &[inputs[input]], 1))?;
        let [values, indices, distances] = [0, 1, 2].map(|input| inputs[input].dims());
        ensure!(
            values.first().is_some_and(|&rows| rows > 0),
            OP,
            "the values must have a row for each point, but are {values:?}"
        );
        ensure!(
            matches!(indices, &[_, k] if k > 0)
                && indices == distances
                && inputs[1].dtype() == DType::I64,
            OP,
            "the indices {indices:?} and the distances {distances:?} must both be [queries, k], and the former i64"
        );
        let power = self.power;
        ensure!(
            power.is_finite() && power >= 0.,
            OP,
            "the power must be finite and not negative, but is {power}"
        );
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(with_len(inputs[0].dims(), 0, inputs[1].dims()[0]).into(), inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (values, distances) = (backward.input(0)?, backward.input(2)?);
        let terms = Terms::new(self.power, [values, backward.input(1)?, distances])?;
        let (weights, wide) = (&terms.weights, terms.weights.dtype());
        let g =
            backward.grad()?.to_dtype(wide)?.reshape((distances.dims()[0], 1, width(values)))?;
        backward.each(|input| {
            if input == 0 {
                let dims = with_len(values.dims(), 0, terms.rows.elem_count());
                let parts = g.broadcast_mul(weights)?.masked(&terms.counts)?.reshape(dims)?;
                let zeros = values.spec().zeros()?.to_dtype(wide)?;
                return zeros.index_add(&terms.rows, &parts, 0)?.to_dtype(values.dtype());
            }
            // Close to a point the mean is nearly its value, so only gaps from that keep their digits.
            let picked = terms.pick(values)?;
            let gaps = picked.broadcast_sub(&picked.narrow(1, 0, 1)?)?;
            let gaps = gaps.broadcast_mul(&g)?.sum_keepdim(2)?.reduced()?;
            let mean = gaps.mul(weights)?.sum_keepdim(1)?.reduced()?;
            let slopes =
                gaps.broadcast_sub(&mean)?.mul(weights)?.to_dtype(terms.distances.dtype())?;
            let slopes = (slopes.div(&terms.distances)? * -self.power)?.masked(&terms.moves)?;
            slopes.squeeze(2)?.to_dtype(distances.dtype())
        })
    }

    fn keep(&self) -> Keep {
        Keep::Inputs
    }
}

register!(Handler::<KnnInterpolate>::new("composed", |op, inputs| {
    let (values, terms) = (inputs[0], Terms::new(op.power, [inputs[0], inputs[1], inputs[2]])?);
    let means = terms.pick(values)?.broadcast_mul(&terms.weights)?.sum_keepdim(1)?;
    let means = means.masked_fill(&terms.is_alone, f64::NAN)?.to_dtype(values.dtype())?;
    Ok(means.reshape(with_len(values.dims(), 0, inputs[1].dims()[0]))?.into())
}));

impl Neighbors {
    /// For each query, the mean of its neighbors' rows of `values`, weighted by `distance^-power`.
    /// Communicates each remote row once to each rank that wants it.
    ///
    /// A query that lies on points gets the plain mean of those, and one with no neighbor gets NaN.
    #[track_caller]
    pub fn interpolate(&self, values: &ShardTensor, power: f64) -> Result<ShardTensor> {
        call(KnnInterpolate { power }, &[values, &self.indices, &self.distances])
    }
}

impl ShardTensor {
    /// Carries these values, a row for each of `points`, to `queries`: [`knn`](Self::knn), and then
    /// [`Neighbors::interpolate`]. With a power of 2 it is PyTorch Geometric's. Communicates as those do.
    ///
    /// ```
    /// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::Tensor};
    /// Launcher::new().ranks(2).run(|world| {
    ///     let line = |at: &[f32]| ShardTensor::from_full(&Tensor::new(at, world.device())?.unsqueeze(1)?, &world.mesh(), &[Shard(0)]);
    ///     let (points, values) = (line(&[0., 2., 9.])?, line(&[10., 20., 50.])?);
    ///     let found = values.knn_interpolate(&points, &line(&[1., 9.])?, 2, 2.)?;
    ///     assert_eq!(found.full_tensor()?.to_vec2::<f32>()?, [[15.], [50.]]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn knn_interpolate(
        &self,
        points: &Self,
        queries: &Self,
        k: usize,
        power: f64,
    ) -> Result<Self> {
        let (values, of_points) = (self.dims(), points.dims());
        ensure!(
            values.first() == of_points.first(),
            OP,
            "the values {values:?} must have a row for each of the points {of_points:?}"
        );
        points.knn(queries, k)?.interpolate(self, power)
    }
}
