//! Where layers get their parameters.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Shape};
use candle_nn::VarBuilder;
use candle_nn::init::NormalOrUniform;
use parking_lot::Mutex;

use super::param::Param;
use crate::checkpoint::{Checkpoint, Contents, Loaded, State, Stored};
use crate::error::{Error, Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::generate::Stream;
use crate::local::number::accumulator;
use crate::sharding::{Along, Placement, Sharding};
use crate::tensor::{ShardTensor, Spec, tape};
use crate::world::{LayerKey, Mesh};

/// How a new parameter starts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// One value everywhere.
    Const(f64),
    /// Uniform in a range.
    Uniform {
        /// Its lower end.
        lo: f64,
        /// Its upper end.
        up: f64,
    },
    /// Normal.
    Randn {
        /// The mean.
        mean: f64,
        /// The standard deviation.
        stdev: f64,
    },
}

/// Makes a model's parameters by name, as candle's `VarBuilder` does, and keeps the list of them.
/// No method communicates.
///
/// Parameters are f32 and replicated unless [`to_dtype`](Self::to_dtype) or [`sharded`](Self::sharded)
/// says otherwise. Copies made by those and by [`pp`](Self::pp) share one list.
#[derive(Clone)]
pub struct Weights<'a> {
    source: Source<'a>,
    mesh: Mesh,
    dtype: DType,
    sharding: Sharding,
    prefix: String,
    made: Arc<Mutex<Made>>,
    pub(super) training: Arc<AtomicBool>,
}

#[derive(Default)]
struct Made {
    params: Vec<Param>,
    by_name: HashMap<String, Param>,
    /// For each prefix, the keys under which the world counts the draws of its layers.
    random_layers: BTreeMap<String, Vec<LayerKey>>,
}

impl Made {
    /// Each with the names of its seed and its count in a checkpoint.
    fn random_layers(&self) -> impl Iterator<Item = (LayerKey, [String; 2])> {
        self.random_layers.iter().flat_map(|(prefix, keys)| {
            let names =
                move |index| ["seed", "count"].map(|what| format!("random.{what}.{prefix}{index}"));
            keys.iter().copied().zip((0..).map(names))
        })
    }
}

#[derive(Clone)]
enum Source<'a> {
    Seed(u64),
    Builder(VarBuilder<'a>),
}

impl<'a> Weights<'a> {
    /// Draws each parameter from the seed and its name, so that it is the same on any ranks.
    pub fn seeded(seed: u64, mesh: &Mesh) -> Self {
        Self::new(Source::Seed(seed), DType::F32, mesh)
    }

    /// Loads each parameter by name, as from a safetensors file that PyTorch saved. Every rank
    /// reads one whole parameter at a time, and keeps its share.
    pub fn from_builder(builder: VarBuilder<'a>, mesh: &Mesh) -> Self {
        let dtype = builder.dtype();
        Self::new(Source::Builder(builder), dtype, mesh)
    }

    fn new(source: Source<'a>, dtype: DType, mesh: &Mesh) -> Self {
        let (prefix, made) = Default::default();
        Self {
            source,
            mesh: mesh.clone(),
            dtype,
            sharding: mesh.replicated(),
            prefix,
            made,
            training: Arc::new(true.into()),
        }
    }

    /// The same, with `name.` before every name.
    #[must_use]
    pub fn pp(&self, name: impl ToString) -> Self {
        Self { prefix: format!("{}{}.", self.prefix, name.to_string()), ..self.clone() }
    }

    /// The same, for parameters of another dtype.
    #[must_use]
    pub fn to_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// The same, for sharded parameters. One that lacks a sharded dim is replicated on that axis,
    /// so a bias follows its weight.
    #[must_use]
    pub fn sharded(&self, sharding: impl Into<Sharding>) -> Self {
        Self { sharding: sharding.into(), ..self.clone() }
    }

    /// The parameter of this name. Asking again gives the same one, which ties weights.
    pub fn get(&self, shape: impl Into<Shape>, name: &str, init: Init) -> Result<Param> {
        self.make(shape.into(), name, init, Param::new)
    }

    /// The same for [a running statistic](Param::statistic).
    pub(crate) fn statistic(&self, len: usize, name: &str, value: f64) -> Result<Param> {
        self.to_dtype(accumulator(self.dtype)).make(
            len.into(),
            name,
            Init::Const(value),
            Param::statistic,
        )
    }

    fn make(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        new: fn(String, &ShardTensor) -> Result<Param>,
    ) -> Result<Param> {
        const OP: &str = "weights";
        let name = format!("{}{name}", self.prefix);
        let lacks =
            |along: &Along| matches!(along.placement, Placement::Shard(dim) if dim >= shape.rank());
        let sharding = self.sharding.map(|along| lacks(along).then_some(Along::REPLICATE));
        let spec = Spec::resolve(OP, shape, self.dtype, &self.mesh, sharding)?;
        if let Some(known) = self.made.lock().by_name.get(&name) {
            let held =
                Spec::new(spec.shape(), known.holds(spec.dtype()), spec.mesh(), spec.sharding())?;
            ensure!(
                *known.tensor().spec() == held,
                OP,
                "{known:?} is asked for again as {spec:?}; give each layer its own `pp`"
            );
            return Ok(known.clone());
        }
        let stream = Stream(fingerprint((self.seed(), &name)));
        let value = match (&self.source, init) {
            (Source::Seed(_), Init::Const(value)) => spec.constant(value)?,
            (Source::Seed(_), Init::Uniform { lo, up }) => spec.uniform(stream, lo, up)?,
            (Source::Seed(_), Init::Randn { mean, stdev }) => spec.normal(stream, mean, stdev)?,
            (Source::Builder(builder), _) => {
                let whole =
                    builder.get_with_hints_dtype(spec.shape(), &name, init.hint(), self.dtype);
                let whole = whole.map_err(|error| {
                    Error::data(OP, format!("cannot load \"{name}\": {}", Error::from(error)))
                })?;
                ShardTensor::from_full(&whole, &self.mesh, spec.sharding())?
            }
        };
        let (param, mut made) = (new(name.clone(), &value)?, self.made.lock());
        made.params.push(param.clone());
        made.by_name.insert(name, param.clone());
        Ok(param)
    }

    /// The same, with no prefix.
    pub(crate) fn root(&self) -> Self {
        Self { prefix: String::new(), ..self.clone() }
    }

    pub(crate) fn prefix(&self) -> &str {
        self.prefix.strip_suffix('.').unwrap_or_default()
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// Whether a parameter of this name has been made, or can be loaded.
    pub(crate) fn contains(&self, name: &str) -> bool {
        let name = format!("{}{name}", self.prefix);
        matches!(&self.source, Source::Builder(builder) if builder.contains_tensor(&name))
            || self.made.lock().by_name.contains_key(&name)
    }

    /// Every parameter made so far, in order.
    pub fn params(&self) -> Vec<Param> {
        self.made.lock().params.clone()
    }

    /// Those whose names are `prefix`, or start with it and a dot, after these weights' own prefix.
    /// It is an error if there are none.
    pub fn params_under(&self, prefix: impl ToString) -> Result<Vec<Param>> {
        let prefix = self.pp(prefix.to_string().trim_end_matches('.')).prefix;
        let mut params = self.params();
        params.retain(|param| format!("{}.", param.name()).starts_with(&prefix));
        ensure!(!params.is_empty(), "weights", "no parameter has been made under {prefix:?}");
        Ok(params)
    }

    /// Switches the layers made from these weights between training, as they start, and inference.
    pub fn set_training(&self, training: bool) {
        self.training.store(training, Ordering::Relaxed);
    }

    /// Notes a layer under this prefix that draws random numbers, whose count checkpoints then hold.
    pub(super) fn random_layer(&self) -> LayerKey {
        let seed = fingerprint((self.seed(), &self.prefix));
        let key = (seed, tape::next_id());
        self.made.lock().random_layers.entry(self.prefix.clone()).or_default().push(key);
        key
    }

    pub(super) fn is_seeded(&self) -> bool {
        matches!(self.source, Source::Seed(_))
    }

    fn seed(&self) -> u64 {
        if let Source::Seed(seed) = self.source { seed } else { 0 }
    }
}

impl State for Weights<'_> {}

impl Stored for Weights<'_> {
    fn list_state(&self, contents: &mut Contents) {
        self.params().list_state(contents);
        // A rank outside the mesh may have made a layer, but never runs it.
        for (key, names) in
            self.made.lock().random_layers().filter(|_| self.mesh.coordinate().is_some())
        {
            let counter = self.mesh.world().draws().layers.get(&key).copied();
            let (seed, count) = counter.unwrap_or((key.0, 0));
            contents.numbers.extend(names.into_iter().zip([seed, count]));
        }
    }

    fn wanted_state(&self, saved: &Checkpoint) -> Result<Vec<(String, Spec)>> {
        self.params().wanted_state(saved)
    }

    fn put_state(&mut self, saved: &Checkpoint, loaded: &Loaded) -> Result<()> {
        for (key, names) in self.made.lock().random_layers() {
            // A layer that the checkpoint does not know is new, and goes on as it is.
            if let [Ok(seed), Ok(count)] = names.map(|name| saved.number(&name)) {
                self.mesh.world().draws().layers.insert(key, (seed, count));
            }
        }
        self.params().put_state(saved, loaded)
    }
}

impl Init {
    /// As PyTorch starts a layer with so many inputs.
    pub(super) fn for_fan_in(inputs: usize) -> Self {
        let bound = (inputs.max(1) as f64).sqrt().recip();
        Self::Uniform { lo: -bound, up: bound }
    }

    /// As candle starts a parameter of this shape.
    pub(crate) fn from_hint(hint: candle_nn::Init, shape: &Shape) -> Self {
        match hint {
            candle_nn::Init::Const(value) => Self::Const(value),
            candle_nn::Init::Uniform { lo, up } => Self::Uniform { lo, up },
            candle_nn::Init::Randn { mean, stdev } => Self::Randn { mean, stdev },
            candle_nn::Init::Kaiming { dist, fan, non_linearity } => {
                let stdev = non_linearity.gain() / (fan.for_shape(shape).max(1) as f64).sqrt();
                let bound = 3f64.sqrt() * stdev;
                match dist {
                    NormalOrUniform::Normal => Self::Randn { mean: 0., stdev },
                    NormalOrUniform::Uniform => Self::Uniform { lo: -bound, up: bound },
                }
            }
        }
    }

    fn hint(self) -> candle_nn::Init {
        match self {
            Self::Const(value) => candle_nn::Init::Const(value),
            Self::Uniform { lo, up } => candle_nn::Init::Uniform { lo, up },
            Self::Randn { mean, stdev } => candle_nn::Init::Randn { mean, stdev },
        }
    }
}
