//! The signed distance from points to a surface.

use candle_core::{DType, Shape};

use super::faces::triangles;
use super::index::Index;
use super::slopes::differentiable;
use crate::comm::Scope;
use crate::dispatch::{Cast, Handler, Op, Outputs, Precision, autocast, call_many, check_count};
use crate::error::{Error, Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::cast::cast;
use crate::local::copy::reshape;
use crate::local::number::accumulator;
use crate::ops::placement::{evenly, row_sharding};
use crate::register;
use crate::tensor::tape::{self, Recording};
use crate::tensor::{ShardTensor, Spec};

const OP: &str = "signed_distance";

/// A mesh of polygons with its index, for many calls. No rank holds all of it, unless both its tensors are
/// replicated. Cloning is cheap.
///
/// ```
/// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::Tensor, geometry::Surface};
/// Launcher::new().ranks(2).run(|world| {
///     let sharded = |x: Tensor| ShardTensor::from_full(&x, &world.mesh(), &[Shard(0)]);
///     let vertices = sharded(Tensor::new(&[[0f32, 0., 0.], [4., 0., 0.], [0., 4., 0.], [0., 0., 4.]], world.device())?)?;
///     let faces = sharded(Tensor::new(&[[0u32, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]], world.device())?)?;
///     let points = sharded(Tensor::new(&[[1f32, 1., 0.5], [-2., 1., 1.]], world.device())?)?;
///     let found = Surface::new(&vertices, &faces)?.signed_distance(&points)?;
///     assert_eq!(found.distance.full_tensor()?.to_vec1::<f32>()?, [-0.5, 2.]);
///     assert_eq!(found.face.full_tensor()?.to_vec1::<i64>()?, [0, 2]);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Surface {
    vertices: ShardTensor,
    faces: ShardTensor,
    index: Index,
}

/// What [`signed_distance`] finds. Each has a row for each point, and is split as those are. Floats have the
/// points' dtype. A point that is not finite gets NaN and the face -1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Distances {
    /// Negative inside. It is differentiable in the points and the vertices.
    pub distance: ShardTensor,
    /// `[points, 3]`: the nearest point of the surface. It is differentiable too.
    pub closest: ShardTensor,
    /// The face that this lies on, as i64. Of several, the lowest.
    pub face: ShardTensor,
    /// The generalized winding number, to within about 0.1, and 0.005 near one half. A point is inside where its
    /// size is above that.
    pub winding: ShardTensor,
}

/// [`Surface::signed_distance`] for one call. Communicates.
#[track_caller]
pub fn signed_distance(
    points: &ShardTensor,
    vertices: &ShardTensor,
    faces: &ShardTensor,
) -> Result<Distances> {
    check_points(points.spec())?;
    Surface::new(vertices, faces)?.signed_distance(points)
}

impl Surface {
    /// Indexes `[vertices, 3]` floats and `[faces, 3 or more]` integers, each row of which has a face's
    /// vertices in order. Communicates.
    #[track_caller]
    pub fn new(vertices: &ShardTensor, faces: &ShardTensor) -> Result<Self> {
        let (_scope, _untaped) = (
            Scope::enter(OP, fingerprint((vertices.lineage, faces.lineage))),
            Recording::set(false),
        );
        let index = triangles(OP, vertices, faces)
            .and_then(|triangles| Index::new(OP, vertices, &triangles, faces.dims()[1] - 2));
        let index = index.inspect_err(|error| faces.mesh().world().fail_unless_shared(error))?;
        Ok(Self { vertices: vertices.clone(), faces: faces.clone(), index })
    }

    /// The exact distance of each of `[points, 3]` from the surface. Communicates each rank's part of the index to
    /// every other, one part at a time.
    #[track_caller]
    pub fn signed_distance(&self, points: &ShardTensor) -> Result<Distances> {
        let inputs = [points, &self.vertices, &self.faces].map(|input| input.with_edge(None));
        let outputs = call_many(SignedDistance { index: self.index.clone() }, &inputs.each_ref())?;
        let [distance, closest, face, winding, support] = outputs
            .try_into()
            .map_err(|_| Error::invalid(OP, "a handler must give five tensors"))?;
        let mut found = [distance, closest];
        if tape::wanted(&[points, &self.vertices]) {
            found = autocast(Precision::F32, || {
                differentiable(points, &self.vertices, &found, &face, &support)
            })?;
        }
        let [distance, closest] = found;
        Ok(Distances { distance, closest, face, winding })
    }
}

/// The op of [`Surface::signed_distance`], from the points, the vertices and the faces. It gives the fields of
/// [`Distances`], and i64 `[points, 3]` vertices from which gradients follow: those of the triangle, the side or
/// the vertex on which the closest point lies, with the first repeated.
#[derive(Debug)]
#[non_exhaustive]
pub struct SignedDistance {
    index: Index,
}

fn check_points(points: &Spec) -> Result<()> {
    let (dims, dtype) = (points.dims(), points.dtype());
    let fits = matches!(dims, [_, 3]) && dtype.is_float();
    ensure!(
        fits,
        OP,
        "the points must be floats of shape [points, 3], not {dtype:?} of shape {dims:?}"
    );
    Ok(())
}

fn shapes(points: &Spec) -> [(Shape, DType); 5] {
    let (one, three, float) = (Shape::from(points.dims()[0]), points.shape(), points.dtype());
    [
        (one.clone(), float),
        (three.clone(), float),
        (one.clone(), DType::I64),
        (one, float),
        (three.clone(), DType::I64),
    ]
}

impl Op for SignedDistance {
    const NAME: &str = OP;

    fn cast(&self) -> Cast {
        Cast::Never
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(OP, inputs, 3)?;
        check_points(inputs[0])
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(shapes(inputs[0]).into())
    }
}

fn by_ring(op: &SignedDistance, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (spec, own) = (inputs[0].spec(), row_sharding(inputs[0].spec()));
    // Replicated points are divided among the ring, or each of its ranks would do all the work.
    let working = op
        .index
        .axis
        .filter(|_| own.axis_of(0).is_none())
        .map_or(own.clone(), |axis| evenly(spec, axis));
    let found = op.index.search(OP, &inputs[0].redistribute(&working)?.local)?;
    let mut outputs = Vec::new();
    for (values, (shape, dtype)) in found.iter().zip(shapes(spec)) {
        let spec = Spec::new(shape, dtype, spec.mesh(), &working)?;
        let share =
            reshape(&cast(&cast(values, accumulator(dtype))?, dtype)?, spec.local_shape().dims())?;
        outputs.push(ShardTensor::from_share(share, spec)?.redistribute(&own)?);
    }
    Ok(outputs.into())
}

register!(Handler::new("ring", by_ring));
