//! Farthest point sampling.

use candle_core::{DType, Shape, Tensor};

use crate::dispatch::{Cast, Handler, Op, Outputs, call, check_count, check_floats};
use crate::error::{Result, ensure};
use crate::local::copy::{join, reshape, to_device};
use crate::local::farthest::Sampler;
use crate::local::indices::vector;
use crate::local::search::Space;
use crate::ops::placement::row_sharding;
use crate::register;
use crate::sharding::Along;
use crate::tensor::{ShardTensor, Spec};

const OP: &str = "farthest_points";

/// The options of [`farthest_points`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FarthestOptions {
    first: Option<usize>,
    batch: Option<ShardTensor>,
}

impl FarthestOptions {
    /// Each cloud starts at its first finite point.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the point to start at. With batch ids, it holds for the cloud that has this row.
    pub fn first(self, first: usize) -> Self {
        Self { first: Some(first), ..self }
    }

    /// Sets the cloud of each row of `[points, dim]`, counted from 0, for clouds of different sizes.
    pub fn batch(self, ids: &ShardTensor) -> Self {
        Self { batch: Some(ids.clone()), ..self }
    }
}

/// So many rows of `[points, dim]`, each the farthest from all before it, exactly. Ties go to the lower row, and no row
/// comes twice or is not finite. The result is a replicated i64 vector. For `[clouds, points, dim]`, or with batch
/// ids, it has such a row for each cloud. Communicates one point of each cloud for each sample.
///
/// ```
/// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::Tensor};
/// # use shardtensor::geometry::{FarthestOptions, farthest_points};
/// Launcher::new().ranks(2).run(|world| {
///     let line = Tensor::new(&[[0f32], [1.], [4.], [9.]], world.device())?;
///     let points = ShardTensor::from_full(&line, &world.mesh(), &[Shard(0)])?;
///     assert_eq!(farthest_points(&points, 3, &FarthestOptions::new())?.to_vec1::<i64>()?, [0, 3, 2]);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[track_caller]
pub fn farthest_points(
    points: &ShardTensor,
    count: usize,
    options: &FarthestOptions,
) -> Result<ShardTensor> {
    let points = points.with_edge(None);
    call(
        FarthestPoints { count, first: options.first },
        &Vec::from_iter([&points].into_iter().chain(&options.batch)),
    )
}

/// The op of [`farthest_points`], from the points and perhaps their batch ids.
#[derive(Debug)]
#[non_exhaustive]
pub struct FarthestPoints {
    /// The samples of each cloud.
    pub count: usize,
    /// The point to start at.
    pub first: Option<usize>,
}

impl Op for FarthestPoints {
    const NAME: &str = OP;

    fn cast(&self) -> Cast {
        Cast::Never
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(OP, inputs, inputs.len().clamp(1, 2))?;
        check_floats(OP, &inputs[..1], 1)?;
        let (dims, count) = (inputs[0].dims(), self.count);
        let fits = matches!(dims, [_, (1..)] | [(1..=Space::BATCHES), _, (1..)]);
        ensure!(
            fits,
            OP,
            "the points must have the shape [points, dim] or [clouds, points, dim], not {dims:?}"
        );
        let len = dims[dims.len() - 2];
        ensure!((1..=len).contains(&count), OP, "there cannot be {count} samples of {len} points");
        ensure!(
            self.first.is_none_or(|first| first < len),
            OP,
            "the first point {} is not among the {len}",
            self.first.unwrap_or(0)
        );
        if let Some(ids) = inputs.get(1) {
            let fits = ids.dtype().is_int() && dims.len() == 2 && ids.dims() == [len];
            ensure!(
                fits,
                OP,
                "points {dims:?} cannot have batch ids of {:?} and shape {:?}",
                ids.dtype(),
                ids.dims()
            );
        }
        Ok(())
    }
}

fn by_proposals(
    &FarthestPoints { count, first }: &FarthestPoints,
    inputs: &[&ShardTensor],
) -> Result<Outputs> {
    let (given, mesh) = (inputs[0], inputs[0].mesh());
    let (len, dim) = (given.dims()[given.rank() - 2], given.dims()[given.rank() - 1]);
    let sharding = match given.sharding().reduced() {
        sharding if given.rank() == 2 => row_sharding(&given.spec.with_sharding(OP, sharding)?),
        sharding => sharding
            .map(|along| along.sharded().filter(|&(dim, _)| dim == 2).map(|_| Along::REPLICATE)),
    };
    let points = given.redistribute(&sharding)?;
    let rows = Spec::new(&points.dims()[..points.rank() - 1], DType::I64, mesh, points.sharding())?;
    let along = |dim| {
        vector(&rows.positions_along(dim, DType::I64)?.broadcast_into(&rows)?.moved(&rows)?.local)
    };
    let clouds = match inputs.get(1) {
        Some(ids) => {
            let ids = ids.redistribute(rows.sharding())?.to_dtype(DType::I64)?;
            let [low, high] =
                [ids.min_all()?.to_scalar::<i64>()?, ids.max_all()?.to_scalar::<i64>()?];
            let most = (len / count).min(Space::BATCHES);
            let fits = low >= 0 && high < most as i64;
            ensure!(
                fits,
                OP,
                "the batch ids run from {low} to {high}, but {len} points make at most {most} clouds of {count}"
            );
            Some((vector(&ids.local)?, high as usize + 1))
        }
        None if given.rank() == 3 => Some((along(0)?, given.dims()[0])),
        None => None,
    };
    let (ids, clouds) =
        (along(rows.dims().len() - 1)?, clouds.as_ref().map(|(of_rows, count)| (of_rows, *count)));
    let sampler =
        Sampler::new(&reshape(&points.local, &[ids.elem_count(), dim])?, &ids, clouds, count)?;

    let axes = (0..mesh.shape().len())
        .filter(|&axis| mesh.shape()[axis] > 1 && points.spec.axes()[axis].sharded().is_some());
    let comms = axes.map(|axis| mesh.axis_comm(axis)).collect::<Result<Vec<_>>>()?;
    let mut counts = sampler.counts.clone();
    for comm in &comms {
        let all = comm.all_gather_object(OP, &counts)?;
        counts = (0..counts.len()).map(|cloud| all.iter().map(|rank| rank[cloud]).sum()).collect();
    }
    if let Some(cloud) = counts.iter().position(|&finite| finite < count) {
        let which = if clouds.is_some() { format!("cloud {cloud}") } else { "the cloud".into() };
        ensure!(
            false,
            OP,
            "there cannot be {count} samples, as {which} has only {} finite points",
            counts[cloud]
        );
    }
    if let Some(first) = first {
        let is_finite = points
            .narrow(points.rank() - 2, first, 1)?
            .abs()?
            .lt(f64::INFINITY)?
            .min_all()?
            .to_scalar::<u8>()?;
        ensure!(is_finite != 0, OP, "the first point, {first}, is not finite");
    }

    let share = |own| {
        comms.iter().try_fold(own, |own: Tensor, comm| {
            join(&comm.all_gather_into(&own, &vec![own.shape().clone(); comm.size()])?, 0)
        })
    };
    let picks = to_device(&sampler.run(first.unwrap_or(usize::MAX), share)?, points.device())?;
    let shape = if clouds.is_some() { Shape::from((counts.len(), count)) } else { count.into() };
    Ok(ShardTensor::from_share(
        picks.reshape(&shape)?,
        Spec::new(shape, DType::I64, mesh, mesh.replicated())?,
    )?
    .into())
}

register!(Handler::new("proposals", by_proposals));
