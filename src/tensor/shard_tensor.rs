//! The tensor itself.

use std::fmt;

use candle_core::shape::Dim;
use candle_core::{DType, Device, Shape, Tensor};

use super::node::Edge;
use super::spec::Spec;
use crate::error::{Error, Result, ensure};
use crate::local::cast::cast;
use crate::local::copy::{compact, to_device};
use crate::sharding::{Placement, Sharding};
use crate::world::Mesh;

/// One global, immutable tensor whose elements are spread over the ranks of a mesh.
///
/// A method means what it means on the whole tensor. Every rank of the mesh calls the same
/// methods in the same order, unless the method's doc says that it does not communicate, as the
/// accessors here do not. Cloning is cheap.
#[derive(Clone)]
pub struct ShardTensor {
    pub(crate) local: Tensor,
    pub(crate) spec: Spec,
    /// A hash of how the tensor came about. Ranks compare it before they communicate.
    pub(crate) lineage: u64,
    /// Where its gradient goes, if it is on the tape.
    pub(crate) edge: Option<Edge<Self>>,
}

impl ShardTensor {
    /// Wraps this rank's share of a tensor whose spec is known, as a handler does with its result.
    /// Does not communicate, so it cannot check that the ranks' specs and replicas agree.
    ///
    /// A term of a 16-bit `Partial(Sum)` tensor is kept in f32.
    pub fn from_share(share: Tensor, spec: Spec) -> Result<Self> {
        let is_exact = share.dtype() == spec.dtype();
        if share.shape() != spec.local_shape() || !(is_exact || share.dtype() == spec.local_dtype())
        {
            let reason = format!(
                "got {} {:?}, but this rank's share of {spec:?} is {:?}",
                share.dtype().as_str(),
                share.dims(),
                spec.local_shape()
            );
            return Err(spec.mesh().comm()?.fail("from_share", reason));
        }
        let mut local = own(share, spec.mesh().world().device())?;
        if is_exact && spec.dtype().size_in_bytes() < 4 {
            local = cast(&local, spec.local_dtype())?;
        }
        Ok(Self { local, lineage: spec.fingerprint(), spec, edge: None })
    }

    /// The same for sums in f32, which are rounded unless other ranks' are still to be added.
    pub(crate) fn from_sums(sums: &Tensor, spec: Spec) -> Result<Self> {
        Self::from_share(cast(sums, spec.local_dtype())?, spec)
    }

    /// The global shape, dtype, mesh and sharding.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The global shape.
    pub fn shape(&self) -> &Shape {
        self.spec.shape()
    }

    /// The global dims.
    pub fn dims(&self) -> &[usize] {
        self.spec.dims()
    }

    /// The global length of one dim.
    pub fn dim(&self, dim: impl Dim) -> Result<usize> {
        Ok(self.dims()[self.dim_index("dim", dim)?])
    }

    /// The index of a dim that may be counted from the end, where -1 is the last.
    pub fn normalize_axis(&self, axis: i64) -> Result<usize> {
        let rank = self.rank() as i64;
        ensure!(
            (-rank..rank).contains(&axis),
            "normalize_axis",
            "shape {:?} has no dim {axis}",
            self.dims()
        );
        Ok(axis.rem_euclid(rank) as usize)
    }

    /// The number of dims, as in candle. The rank of a process is [`World::rank`](crate::World::rank).
    pub fn rank(&self) -> usize {
        self.dims().len()
    }

    /// The global number of elements.
    pub fn elem_count(&self) -> usize {
        self.shape().elem_count()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.spec.dtype()
    }

    /// The device of this rank's share.
    pub fn device(&self) -> &Device {
        self.local.device()
    }

    /// The ranks that hold the tensor.
    pub fn mesh(&self) -> &Mesh {
        self.spec.mesh()
    }

    /// The placements, with a split for each `Shard`.
    pub fn sharding(&self) -> &Sharding {
        self.spec.sharding()
    }

    /// The placement on each mesh axis.
    pub fn placements(&self) -> Vec<Placement> {
        self.sharding().placements()
    }

    pub(crate) fn dim_index(&self, op: &'static str, dim: impl Dim) -> Result<usize> {
        dim.to_index(self.shape(), op).map_err(|error| refused(op, error))
    }

    pub(crate) fn with_lineage(self, lineage: u64) -> Self {
        Self { lineage, ..self }
    }
}

/// candle's complaint about global shapes, which every rank gets alike.
pub(crate) fn refused(op: &'static str, error: candle_core::Error) -> Error {
    let message = Error::from(error).to_string();
    Error::invalid(op, message.trim_start_matches(&format!("{op}: ")))
}

/// A user's tensor on the rank's device, cut off from candle's autograd. A `Var` or a view of one
/// is copied, because an optimizer overwrites it, and so is an empty view, on which candle panics.
pub(super) fn own(tensor: Tensor, device: &Device) -> Result<Tensor> {
    match tensor.track_op() || tensor.elem_count() == 0 {
        true => to_device(&compact(&tensor.detach())?, device),
        false if tensor.device().same_device(device) => Ok(tensor),
        false => to_device(&tensor, device),
    }
}

macro_rules! dims_methods {
    ($($name:ident -> $type:ty),+) => {
        impl ShardTensor {
            $(#[doc = concat!("The global dims, as candle's `", stringify!($name), "` gives them.")]
            pub fn $name(&self) -> Result<$type> {
                self.shape().$name().map_err(|error| refused(stringify!($name), error))
            })+
        }
    };
}
dims_methods!(
    dims1 -> usize,
    dims2 -> (usize, usize),
    dims3 -> (usize, usize, usize),
    dims4 -> (usize, usize, usize, usize),
    dims5 -> (usize, usize, usize, usize, usize)
);

impl AsRef<ShardTensor> for ShardTensor {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// Shows the spec, and so does not communicate.
impl fmt::Display for ShardTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ShardTensor({:?})", self.spec)
    }
}

impl fmt::Debug for ShardTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
