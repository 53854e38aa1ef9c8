//! The one thing that changes.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::DType;
use parking_lot::{Mutex, RwLock};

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
    is_frozen: AtomicBool,
    /// While blends are deferred, those since they were last taken.
    deferred: Mutex<Option<Vec<Blend>>>,
}

/// A step of a running average: the value becomes `kept` times itself, plus `added`.
pub(crate) struct Blend {
    pub kept: f64,
    pub added: ShardTensor,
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
            is_frozen: false.into(),
            deferred: Mutex::default(),
        })))
    }

    /// Its name, such as `encoder.0.weight`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn is_statistic(&self) -> bool {
        self.0.is_statistic
    }

    pub(crate) fn id(&self) -> u64 {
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
        ensure!(
            !gradients.is_of_one_replica,
            "step",
            "these are the gradients of one replica, so the replicas would drift apart; get them from `Loader::backward`"
        );
        Ok(gradients.by_id.get(&self.id()).filter(|_| !self.is_frozen()))
    }

    /// The current value, on the tape unless it is frozen. Take it anew after each step. Does not
    /// communicate.
    pub fn tensor(&self) -> ShardTensor {
        let value = self.0.value.read();
        if self.is_frozen() { value.with_edge(None) } else { value.clone() }
    }

    /// Sets whether it is left out of training. Then it gets no gradient, and no step changes it.
    pub fn set_frozen(&self, frozen: bool) {
        self.0.is_frozen.store(frozen, Ordering::Relaxed);
    }

    /// Whether it is [frozen](Self::set_frozen).
    pub fn is_frozen(&self) -> bool {
        self.0.is_frozen.load(Ordering::Relaxed)
    }

    /// Takes a step of a running average, or notes it if those are deferred.
    pub(crate) fn blend(&self, blend: Blend) -> Result<()> {
        if self.is_frozen() {
            return Ok(());
        }
        if let Some(deferred) = &mut *self.0.deferred.lock() {
            deferred.push(blend);
            return Ok(());
        }
        ensure!(
            self.tensor().mesh().replica_count() == 1,
            "param",
            "each replica would update \"{}\" from its own samples; list it for `Loader::backward`, freeze it, or call `set_training(false)`",
            self.name()
        );
        self.apply(blend)
    }

    /// Takes a step that all replicas have agreed on.
    pub(crate) fn apply(&self, blend: Blend) -> Result<()> {
        let old = self.tensor().with_edge(None);
        let new = (old.to_dtype(accumulator(old.dtype()))? * blend.kept)?.add(&blend.added)?;
        self.set(&new.to_dtype(old.dtype())?)
    }

    /// Sets whether blends are deferred, and gives those that were.
    pub(crate) fn defer_blends(&self, defer: bool) -> Vec<Blend> {
        std::mem::replace(&mut *self.0.deferred.lock(), defer.then(Vec::new)).unwrap_or_default()
    }

    /// Replaces the value, and keeps the sharding. Communicates if `value` has another.
    pub fn set(&self, value: &ShardTensor) -> Result<()> {
        let old = self.0.value.read().clone();
        let value = value.detach().to_dtype(self.holds(value.dtype()))?;
        let fits =
            (value.dims(), value.dtype(), value.mesh()) == (old.dims(), old.dtype(), old.mesh());
        ensure!(fits, "param", "cannot set {self:?} to {value}");
        // An equal mesh may not know of the replicas.
        let value = ShardTensor { spec: old.spec.clone(), ..value.moved(old.spec())? };
        *self.0.value.write() = value.as_leaf(self.0.id);
        old.edge.iter().for_each(|edge| edge.node.retire());
        Ok(())
    }
}

/// Each parameter once, as tied weights may be listed by several layers.
pub(crate) fn distinct(params: &[Param]) -> impl Iterator<Item = &Param> {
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
