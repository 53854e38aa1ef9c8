//! Views that reorder or repeat dims.

use candle_core::shape::{Dim, Dims};
use candle_core::{DType, Shape};

use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call, check_count};
use crate::error::{Result, ensure};
use crate::local::copy::contiguous;
use crate::register;
use crate::rules::Rule;
use crate::sharding::{Along, Sharding};
use crate::tensor::{ShardTensor, Spec, check_size, refused};

/// A sharding with each sharded dim renumbered, or replicated if it gets no number.
fn renumber(sharding: &Sharding, number: impl Fn(usize) -> Option<usize>) -> Sharding {
    sharding.map(|along| {
        let (dim, split) = along.sharded()?;
        Some(number(dim).map_or(Along::REPLICATE, |dim| Along::shard(dim, split.clone())))
    })
}

/// Reorders the dims.
#[derive(Debug)]
#[non_exhaustive]
pub struct Permute {
    /// The input's dim for each dim of the result.
    pub dims: Vec<usize>,
}

impl Permute {
    fn place_of(&self, dim: usize) -> Option<usize> {
        self.dims.iter().position(|&old| old == dim)
    }
}

impl Op for Permute {
    const NAME: &str = "permute";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(Self::NAME, inputs, 1)?;
        let dims = inputs[0].dims();
        ensure!(
            self.dims.len() == dims.len(),
            Self::NAME,
            "{:?} is no order of the dims of {dims:?}",
            self.dims
        );
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(
            Vec::from_iter(self.dims.iter().map(|&dim| inputs[0].dims()[dim])).into(),
            inputs[0].dtype(),
        )])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let inverse: Vec<usize> =
            (0..self.dims.len()).filter_map(|dim| self.place_of(dim)).collect();
        backward.each(|_| backward.grad()?.permute(inverse.as_slice()))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

register!(Handler::<Permute>::new("view", |op, inputs| {
    let x = inputs[0];
    let dims: Vec<usize> = op.dims.iter().map(|&dim| x.dims()[dim]).collect();
    let spec =
        Spec::new(dims, x.dtype(), x.mesh(), renumber(x.sharding(), |dim| op.place_of(dim)))?;
    Ok(ShardTensor::from_share(x.local.permute(op.dims.as_slice())?, spec)?.into())
}));

/// Repeats a tensor along new dims and dims of length 1, without copying.
#[derive(Debug)]
#[non_exhaustive]
pub struct BroadcastAs {
    /// The shape of the result.
    pub shape: Shape,
    /// Its sharding. By default the repeated dims are whole.
    pub sharding: Option<Sharding>,
}

impl Op for BroadcastAs {
    const NAME: &str = "broadcast_as";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(Self::NAME, inputs, 1)?;
        let (from, to) = (inputs[0].dims(), self.shape.dims());
        let fits = from.len() <= to.len()
            && from.iter().rev().zip(to.iter().rev()).all(|(from, to)| from == to || *from == 1);
        ensure!(fits, Self::NAME, "cannot broadcast {from:?} to {to:?}");
        check_size(Self::NAME, to, inputs[0].dtype())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(self.shape.clone(), inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward.each(|_| backward.grad()?.sum_to(backward.spec(0)?.dims()))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

fn broadcast(op: &BroadcastAs, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let x = inputs[0];
    let labels = Rule::broadcast_labels(x.dims(), op.shape.dims());
    // Terms would be reduced later, with all their repeats.
    let grows = op.shape.elem_count() > x.elem_count();
    let held = if grows { &x.sharding().reduced() } else { x.sharding() };
    let sharding = op.sharding.clone().unwrap_or_else(|| renumber(held, |dim| labels[dim]));
    let spec = Spec::resolve(BroadcastAs::NAME, op.shape.clone(), x.dtype(), x.mesh(), sharding)?;
    let x = x.redistribute(renumber(spec.sharding(), |dim| {
        labels.iter().position(|&label| label == Some(dim))
    }))?;
    Ok(ShardTensor::from_share(x.local.broadcast_as(spec.local_shape())?, spec)?.into())
}

register!(Handler::new("view", broadcast));

impl ShardTensor {
    /// Reorders the dims. Does not communicate.
    #[track_caller]
    pub fn permute(&self, dims: impl Dims) -> Result<Self> {
        let dims = dims
            .to_indexes(self.shape(), Permute::NAME)
            .map_err(|error| refused(Permute::NAME, error))?;
        call(Permute { dims }, &[self])
    }

    /// Swaps two dims. Does not communicate.
    #[track_caller]
    pub fn transpose(&self, a: impl Dim, b: impl Dim) -> Result<Self> {
        let mut dims: Vec<usize> = (0..self.rank()).collect();
        dims.swap(self.dim_index("transpose", a)?, self.dim_index("transpose", b)?);
        call(Permute { dims }, &[self])
    }

    /// Swaps the last two dims. Does not communicate.
    #[track_caller]
    pub fn t(&self) -> Result<Self> {
        ensure!(self.rank() >= 2, "t", "shape {:?} has fewer than two dims", self.dims());
        self.transpose(self.rank() - 2, self.rank() - 1)
    }

    /// Repeats along new leading dims and dims of length 1, without copying. Communicates only if
    /// such a dim is sharded, or the tensor `Partial`.
    #[track_caller]
    pub fn broadcast_as(&self, shape: impl Into<Shape>) -> Result<Self> {
        call(BroadcastAs { shape: shape.into(), sharding: None }, &[self])
    }

    /// The same as [`broadcast_as`](Self::broadcast_as).
    #[track_caller]
    pub fn expand(&self, shape: impl Into<Shape>) -> Result<Self> {
        self.broadcast_as(shape)
    }

    /// Repeats along new leading dims, without copying. Communicates only to reduce a `Partial`
    /// tensor.
    #[track_caller]
    pub fn broadcast_left(&self, left: impl Into<Shape>) -> Result<Self> {
        self.broadcast_as(left.into().extend(self.dims()))
    }

    /// The same tensor with each share in row-major memory. No op needs this. Does not communicate.
    pub fn contiguous(&self) -> Result<Self> {
        Ok(Self { local: contiguous(&self.local)?, ..self.clone() })
    }

    /// Broadcasts a gradient straight into the shares of its value, and so never to global size.
    pub(crate) fn broadcast_into(&self, value: &Spec) -> Result<Self> {
        call(
            BroadcastAs {
                shape: value.shape().clone(),
                sharding: Some(value.sharding().of_gradient(self.sharding())),
            },
            &[self],
        )
    }
}
