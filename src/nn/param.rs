//! The one thing that changes.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use candle_core::DType;
use parking_lot::RwLock;

use crate::autograd::Gradients;
use crate::checkpoint::{Checkpoint, Contents, Loaded, State, Stored};
use crate::error::{Result, ensure};
use crate::local::number::accumulator;
use crate::tensor::{ShardTensor, Spec, tape};

/// A named weight whose value an optimizer replaces. Clones are the same parameter.
///
/// A tape that holds the old value keeps it, so a step never changes a gradient under way.
#[derive(Clone)]
pub struct Param(Arc<Inner>);

struct Inner {
    name: String,
    /// Under which its gradient is filed, whatever its value.
    id: u64,
    value: RwLock<ShardTensor>,
    is_statistic: bool,
}

impl Param {
    /// A parameter that starts at `value`. Communicates only to reduce a `Partial` tensor.
    pub fn new(name: impl Into<String>, value: &ShardTensor) -> Result<Self> {
        Self::make(name.into(), value, false)
    }

    /// A running statistic. It is in at least f32, and takes 16-bit values too, as the programs and
    /// checkpoints of release 1 have them.
    pub(crate) fn statistic(name: String, value: &ShardTensor) -> Result<Self> {
        Self::make(name, value, true)
    }

    fn make(name: String, value: &ShardTensor, is_statistic: bool) -> Result<Self> {
        let id = tape::next_id();
        ensure!(
            value.dtype().is_float(),
            "param",
            "\"{name}\" must be of floats, but is {:?}",
            value.dtype()
        );
        Ok(Self(Arc::new(Inner {
            name,
            id,
            value: RwLock::new(value.detach().reduced()?.as_leaf(id)),
            is_statistic,
        })))
    }

    /// Its name, such as `encoder.0.weight`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn is_statistic(&self) -> bool {
        self.0.is_statistic
    }

    pub(super) fn id(&self) -> u64 {
        self.0.id
    }

    /// The dtype in which it would hold a value of this one.
    pub(super) fn holds(&self, dtype: DType) -> DType {
        if self.0.is_statistic { accumulator(dtype) } else { dtype }
    }

    /// Its gradient, unless that is of a value that had been replaced before it was used.
    pub(super) fn gradient<'a>(&self, gradients: &'a Gradients) -> Result<Option<&'a ShardTensor>> {
        ensure!(
            !gradients.stale.contains(&self.id()),
            "step",
            "the loss uses an old value of \"{}\"; call `tensor()` again after each step, or `detach` the old one",
            self.name()
        );
        Ok(gradients.by_id.get(&self.id()))
    }

    /// The current value, on the tape. Take it anew after each step. Does not communicate.
    pub fn tensor(&self) -> ShardTensor {
        self.0.value.read().clone()
    }

    /// Replaces the value, and keeps the sharding. Communicates if `value` has another.
    pub fn set(&self, value: &ShardTensor) -> Result<()> {
        let (old, value) = (self.tensor(), value.detach().to_dtype(self.holds(value.dtype()))?);
        let fits =
            (value.dims(), value.dtype(), value.mesh()) == (old.dims(), old.dtype(), old.mesh());
        ensure!(fits, "param", "cannot set {self:?} to {value}");
        *self.0.value.write() = value.moved(old.spec())?.as_leaf(self.0.id);
        old.edge.iter().for_each(|edge| edge.node.retire());
        Ok(())
    }
}

/// Each parameter once, as tied weights may be listed by several layers.
pub(super) fn distinct(params: &[Param]) -> impl Iterator<Item = &Param> {
    let mut seen = HashSet::new();
    params.iter().filter(move |param| seen.insert(param.id()))
}

impl State for Param {}

impl Stored for Param {
    fn list_state(&self, contents: &mut Contents) {
        contents.tensors.push((self.name().into(), self.tensor()));
    }

    fn wanted_state(&self, saved: &Checkpoint) -> Result<Vec<(String, Spec)>> {
        let (value, stored) = (self.tensor(), saved.dtype_of(self.name())?);
        let dtype = if self.holds(stored) == value.dtype() { stored } else { value.dtype() };
        Ok(vec![(
            self.name().into(),
            Spec::new(value.shape(), dtype, value.mesh(), value.sharding())?,
        )])
    }

    fn put_state(&mut self, _: &Checkpoint, loaded: &Loaded) -> Result<()> {
        self.set(&loaded[self.name()])
    }
}

impl From<&Param> for ShardTensor {
    fn from(param: &Param) -> Self {
        param.tensor()
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Param(\"{}\", {:?})", self.name(), self.tensor().spec())
    }
}
