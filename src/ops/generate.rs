//! Tensors whose elements follow from their global position. Each rank makes only its share, and
//! none of these communicates.

use candle_core::op::CmpOp;
use candle_core::{DType, Device, Shape, Tensor, WithDType};

use super::compare::Cmp;
use crate::dispatch::{Handler, Op, Outputs, call};
use crate::error::{Result, ensure};
use crate::local::cast::cast;
use crate::local::dims::with_len;
use crate::local::generate::{Pattern, Stream};
use crate::register;
use crate::sharding::{Along, Sharding};
use crate::tensor::{ShardTensor, Spec};
use crate::world::Mesh;

/// Makes a tensor from no input: a constant, a range or random numbers.
#[derive(Debug)]
#[non_exhaustive]
pub struct Generate {
    /// That of the result.
    pub spec: Spec,
    pattern: Pattern,
}

impl Op for Generate {
    const NAME: &str = "generate";
}

fn generate(&Generate { ref spec, pattern }: &Generate, _: &[&ShardTensor]) -> Result<Outputs> {
    let values = spec.with_sharding(Generate::NAME, spec.sharding().reduced())?;
    let (shape, device) = (values.local_shape(), spec.mesh().world().device());
    let share = pattern.at(|| values.positions(), shape, spec.dtype(), device)?;
    Ok(ShardTensor::from_share(share, values)?.moved(spec)?.into())
}

register!(Handler::new("by_position", generate));

fn make(
    op: &'static str,
    pattern: Pattern,
    shape: Shape,
    dtype: DType,
    mesh: &Mesh,
    sharding: Sharding,
) -> Result<ShardTensor> {
    if let Pattern::Uniform(..) | Pattern::Normal(..) = pattern {
        ensure!(dtype.is_float(), op, "needs a float dtype, but got {dtype:?}");
    }
    call(Generate { spec: Spec::resolve(op, shape, dtype, mesh, sharding)?, pattern }, &[])
}

/// A number as an integer, without the rounding of a detour through f64.
fn integer<T: WithDType>(value: T) -> Result<i64> {
    Ok(Tensor::new(value, &Device::Cpu)?.to_dtype(DType::I64)?.to_scalar()?)
}

fn float<T: WithDType>(value: T) -> Result<f64> {
    Ok(cast(&Tensor::new(value, &Device::Cpu)?, DType::F64)?.to_scalar()?)
}

impl ShardTensor {
    /// Zeros. Like the other constructors, it takes a mesh and a sharding where candle takes a
    /// device, and does not communicate.
    pub fn zeros(
        shape: impl Into<Shape>,
        dtype: DType,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        make("zeros", Pattern::Zeros, shape.into(), dtype, mesh, sharding.into())
    }

    /// Ones. Does not communicate.
    pub fn ones(
        shape: impl Into<Shape>,
        dtype: DType,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        make("ones", Pattern::Floats(1., 0.), shape.into(), dtype, mesh, sharding.into())
    }

    /// One value everywhere. Does not communicate.
    pub fn full<T: WithDType>(
        value: T,
        shape: impl Into<Shape>,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        let pattern = if T::DTYPE.is_int() {
            Pattern::Integers(integer(value)?, 0)
        } else {
            Pattern::Floats(float(value)?, 0.)
        };
        make("full", pattern, shape.into(), T::DTYPE, mesh, sharding.into())
    }

    /// The identity matrix. Does not communicate.
    pub fn eye(n: usize, dtype: DType, mesh: &Mesh, sharding: impl Into<Sharding>) -> Result<Self> {
        make(
            "eye",
            Pattern::Every((n as u64).saturating_add(1)),
            (n, n).into(),
            dtype,
            mesh,
            sharding.into(),
        )
    }

    /// A square matrix with ones on and below its diagonal. Does not communicate.
    pub fn tril2(
        n: usize,
        dtype: DType,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        Spec::resolve("tril2", (n, n).into(), dtype, mesh, sharding.into())?.triangle(CmpOp::Ge)
    }

    /// A square matrix with ones on and above its diagonal. Does not communicate.
    pub fn triu2(
        n: usize,
        dtype: DType,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        Spec::resolve("triu2", (n, n).into(), dtype, mesh, sharding.into())?.triangle(CmpOp::Le)
    }

    /// The numbers from `start` up to `end`, without it. Does not communicate.
    pub fn arange<T: WithDType>(
        start: T,
        end: T,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        Self::arange_step(start, end, T::one(), mesh, sharding)
    }

    /// The numbers from `start` towards `end`, without it, in steps. Does not communicate.
    pub fn arange_step<T: WithDType>(
        start: T,
        end: T,
        step: T,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        let (pattern, steps) = if T::DTYPE.is_int() {
            let span = i128::from(integer(end)?) - i128::from(integer(start)?);
            (Pattern::Integers(integer(start)?, integer(step)?), span as f64 / float(step)?)
        } else {
            (
                Pattern::Floats(float(start)?, float(step)?),
                (float(end)? - float(start)?) / float(step)?,
            )
        };
        ensure!(steps.is_finite(), "arange", "steps of {step} never lead from {start} to {end}");
        make("arange", pattern, (steps.ceil() as usize).into(), T::DTYPE, mesh, sharding.into())
    }

    /// Uniform numbers from `low` up to `high`: the same on any ranks and any split, as they follow
    /// from [the seed](Mesh::set_seed), the number of draws so far and the global position. Does
    /// not communicate.
    pub fn rand<T: WithDType>(
        low: T,
        high: T,
        shape: impl Into<Shape>,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        let pattern = Pattern::Uniform(mesh.next_stream(), float(low)?, float(high)?);
        make("rand", pattern, shape.into(), T::DTYPE, mesh, sharding.into())
    }

    /// Normal numbers, which are the same on any ranks as [`rand`](Self::rand)'s are.
    pub fn randn<T: WithDType>(
        mean: T,
        std: T,
        shape: impl Into<Shape>,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<Self> {
        let pattern = Pattern::Normal(mesh.next_stream(), float(mean)?, float(std)?);
        make("randn", pattern, shape.into(), T::DTYPE, mesh, sharding.into())
    }

    /// [`zeros`](Self::zeros) of this shape, dtype and sharding.
    pub fn zeros_like(&self) -> Result<Self> {
        self.spec.zeros()
    }

    /// [`ones`](Self::ones) of this shape, dtype and sharding.
    pub fn ones_like(&self) -> Result<Self> {
        self.spec.generate("ones_like", Pattern::Floats(1., 0.))
    }

    /// [`rand`](Self::rand) of this shape, dtype and sharding.
    pub fn rand_like(&self, low: f64, high: f64) -> Result<Self> {
        self.spec.uniform(self.mesh().next_stream(), low, high)
    }

    /// [`randn`](Self::randn) of this shape, dtype and sharding.
    pub fn randn_like(&self, mean: f64, std: f64) -> Result<Self> {
        self.spec.normal(self.mesh().next_stream(), mean, std)
    }
}

impl Spec {
    /// Zeros, with no sum pending.
    pub(crate) fn zeros(&self) -> Result<ShardTensor> {
        self.generate("zeros_like", Pattern::Zeros)
    }

    /// The index along a dim, in a tensor that broadcasts to such a one without communication.
    pub(crate) fn positions_along(&self, dim: usize, dtype: DType) -> Result<ShardTensor> {
        let dims = with_len(&vec![1; self.dims().len()], dim, self.dims()[dim]);
        let sharding = self.sharding().map(|along| {
            along.sharded().is_none_or(|(other, _)| other != dim).then_some(Along::REPLICATE)
        });
        make("arange", Pattern::Integers(0, 1), dims.into(), dtype, self.mesh(), sharding)
    }

    /// Ones where the row compares so with the column.
    fn triangle(&self, op: CmpOp) -> Result<ShardTensor> {
        let [rows, columns] = [0, 1].map(|dim| self.positions_along(dim, DType::I64));
        call(Cmp { op }, &[&rows?, &columns?])?.to_dtype(self.dtype())?.moved(self)
    }

    fn generate(&self, op: &'static str, pattern: Pattern) -> Result<ShardTensor> {
        make(
            op,
            pattern,
            self.shape().clone(),
            self.dtype(),
            self.mesh(),
            self.sharding().reduced(),
        )
    }

    pub(crate) fn constant(&self, value: f64) -> Result<ShardTensor> {
        self.generate("full", Pattern::Floats(value, 0.))
    }

    pub(crate) fn uniform(&self, stream: Stream, low: f64, high: f64) -> Result<ShardTensor> {
        self.generate("rand", Pattern::Uniform(stream, low, high))
    }

    pub(crate) fn normal(&self, stream: Stream, mean: f64, std: f64) -> Result<ShardTensor> {
        self.generate("randn", Pattern::Normal(stream, mean, std))
    }
}
