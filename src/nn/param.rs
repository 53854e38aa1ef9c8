//! The one thing that changes.

use std::fmt;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::checkpoint::{Checkpoint, Contents, Loaded, State, Stored};
use crate::error::{Result, ensure};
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
}

impl Param {
    /// A parameter that starts at `value`. Communicates only to reduce a `Partial` tensor.
    pub fn new(name: impl Into<String>, value: &ShardTensor) -> Result<Self> {
        let (name, id) = (name.into(), tape::next_id());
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
        })))
    }

    /// Its name, such as `encoder.0.weight`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub(super) fn id(&self) -> u64 {
        self.0.id
    }

    /// The current value, on the tape. Does not communicate.
    pub fn tensor(&self) -> ShardTensor {
        self.0.value.read().clone()
    }

    /// Replaces the value, and keeps the sharding. Communicates if `value` has another.
    pub fn set(&self, value: &ShardTensor) -> Result<()> {
        let old = self.tensor();
        let fits =
            (value.dims(), value.dtype(), value.mesh()) == (old.dims(), old.dtype(), old.mesh());
        ensure!(fits, "param", "cannot set {self:?} to {value}");
        *self.0.value.write() = value.moved(old.spec())?.as_leaf(self.0.id);
        Ok(())
    }
}

impl State for Param {}

impl Stored for Param {
    fn list_state(&self, contents: &mut Contents) {
        contents.tensors.push((self.name().into(), self.tensor()));
    }

    fn wanted_state(&self, _: &Checkpoint) -> Result<Vec<(String, Spec)>> {
        Ok(vec![(self.name().into(), self.tensor().spec)])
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
