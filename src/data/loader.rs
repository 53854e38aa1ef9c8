//! Takes batches from a dataset, and gives their gradients.

use std::fmt;

use super::dataset::{Dataset, Loading};
use super::order::Order;
use super::step::{OP, Step, check_alike};
use crate::autograd::Gradients;
use crate::checkpoint::{Checkpoint, Contents, Loaded, State, Stored};
use crate::dispatch::{Precision, autocast};
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::nn::{LossScaler, Param};
use crate::tensor::{ShardTensor, Spec};

/// In a checkpoint.
const NAMES: [&str; 5] =
    ["loader.samples", "loader.seed", "loader.step", "loader.epoch", "loader.taken"];

/// Goes through a dataset in batches, epoch after epoch, each in an order that follows from the seed
/// and the epoch. The last batch of an epoch may be short.
///
/// The replicas take a batch's samples in turn. Its place goes into a [checkpoint](crate::checkpoint),
/// and resumes on any replicas and ranks.
pub struct Loader<'a, S> {
    dataset: Dataset<'a, S>,
    batch: usize,
    order: Order,
    precision: Option<Precision>,
    /// Whether the last batch ran in f16.
    is_scaled: bool,
    scaler: LossScaler,
    /// The sample that this replica takes next, by its index.
    ahead: Option<(usize, Loading<'a, S>)>,
    has_compared: bool,
}

/// What [`Loader::backward`] found. It is the same in every replica.
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch {
    /// The mean of the samples' losses.
    pub loss: f64,
    /// Its gradients. There are none if the step is skipped, so an optimizer then changes nothing.
    pub gradients: Gradients,
    /// Whether a gradient overflowed in f16.
    pub is_skipped: bool,
    /// The samples, by their index in the dataset.
    pub indices: Vec<usize>,
    /// Counted from 0.
    pub epoch: usize,
}

impl<'a, S> Loader<'a, S> {
    /// A loader with the seed 0, whose batches have so many samples over all replicas. Does not
    /// communicate.
    pub fn new(dataset: Dataset<'a, S>, batch: usize) -> Result<Self> {
        ensure!(batch > 0, "loader", "a batch needs at least one sample");
        ensure!(!dataset.is_empty(), "loader", "the dataset has no samples");
        let (order, (precision, is_scaled, scaler, ahead, has_compared)) =
            (Order::new(dataset.len(), 0, [0; 3]), Default::default());
        Ok(Self { dataset, batch, order, precision, is_scaled, scaler, ahead, has_compared })
    }

    /// Starts anew from a seed, for the order and for the random numbers of the losses.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { order: Order::new(self.dataset.len(), seed, [0; 3]), ..self }
    }

    /// Runs the losses under [`autocast`], and in f16 scales them. Otherwise they run in
    /// the precision of the caller of [`backward`](Self::backward).
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), is_scaled: precision == Precision::F16, ..self }
    }

    /// Takes the next batch, and gives the mean of `loss` over its samples, with its gradients in
    /// `params`. Communicates over all replicas.
    ///
    /// Each sample goes to one replica, whose ranks call `loss` together. Its random numbers follow
    /// from the seed, the step and the sample's place in the batch. Running statistics among `params`
    /// are updated at the end, in the order of the batch.
    ///
    /// If a sample gives an `Invalid` or a `File` error, all replicas get one that names it. Nothing
    /// has then changed, but the next call takes the next batch.
    #[track_caller]
    pub fn backward(
        &mut self,
        params: &[Param],
        mut loss: impl FnMut(S) -> Result<ShardTensor>,
    ) -> Result<Batch> {
        let (mesh, &Order { seed, step, epoch, .. }) = (self.dataset.mesh.clone(), &self.order);
        let mut sums =
            Step::new(&mesh, params, fingerprint((seed, step, self.batch, self.dataset.len())))?;
        if !self.has_compared && mesh.replica_count() > 1 && mesh.world().settings().checks {
            check_alike(&mesh, params)?;
        }
        self.has_compared = true;
        let precision = self.precision.unwrap_or_else(Precision::current);
        let (indices, is_scaled) = (self.order.take(self.batch), precision == Precision::F16);
        self.is_scaled = is_scaled;
        let weight = if is_scaled { self.scaler.scale() } else { 1. } / indices.len() as f64;
        for (place, &index) in
            indices.iter().enumerate().skip(mesh.replica_index()).step_by(mesh.replica_count())
        {
            let next = indices.get(place + mesh.replica_count()).copied();
            let added = self.load(index, next).and_then(|sample| {
                let loss = || autocast(precision, || loss(sample));
                let add = || sums.add(place, weight, next.is_none(), loss);
                mesh.world().with_seed(fingerprint((OP, seed, step, place)), add)
            });
            if let Err(error) = added {
                sums.failure = Some(self.dataset.failure(error, place, index)?);
                break;
            }
        }
        let (total, gradients, blends) =
            sums.finish().inspect_err(|error| mesh.world().fail_unless_shared(error))?;
        let gradients = if is_scaled { self.scaler.unscale(gradients)? } else { Some(gradients) };
        let (loss, is_skipped) = (total / indices.len() as f64, gradients.is_none());
        if !is_skipped {
            blends.into_iter().try_for_each(|(statistic, blend)| statistic.apply(blend))?;
        }
        Ok(Batch { loss, gradients: gradients.unwrap_or_default(), is_skipped, indices, epoch })
    }

    /// Gives a sample, and begins to read the `next`, or else this replica's first of a later batch.
    fn load(&mut self, index: usize, next: Option<usize>) -> Result<S> {
        let ahead = self.ahead.take().filter(|ahead| ahead.0 == index);
        let sample = self
            .dataset
            .finish(index, ahead.map_or_else(|| self.dataset.begin(index), |ahead| ahead.1));
        // The last batch of an epoch may have none for this replica.
        let (mut order, replica) = (self.order.clone(), self.dataset.mesh.replica_index());
        let later = || (0..2).find_map(|_| order.take(self.batch).get(replica).copied());
        self.ahead = next.or_else(later).map(|next| (next, self.dataset.begin(next)));
        sample
    }

    fn saved_order(&self, saved: &Checkpoint) -> Result<Order> {
        let [len, seed, step, epoch, taken] = NAMES.map(|name| saved.number(name));
        let (len, own) = (len? as usize, self.dataset.len());
        let place = [step?, epoch?, taken?].map(|number| number as usize);
        if len != own || place[2] >= len {
            let advice = "to start on other data, restore the weights and the optimizer alone";
            return Err(saved.fault(format!(
                "its loader was among {len} samples, but this one has {own}; {advice}"
            )));
        }
        Ok(Order::new(len, seed?, place))
    }
}

impl<S> State for Loader<'_, S> {}

impl<S> Stored for Loader<'_, S> {
    fn list_state(&self, contents: &mut Contents) {
        let Order { seed, step, epoch, taken, .. } = self.order;
        let numbers = [self.dataset.len() as u64, seed, step as u64, epoch as u64, taken as u64];
        contents.numbers.extend(NAMES.map(String::from).into_iter().zip(numbers));
        if self.is_scaled {
            self.scaler.list_state(contents);
        }
    }

    fn wanted_state(&self, saved: &Checkpoint) -> Result<Vec<(String, Spec)>> {
        self.saved_order(saved).map(|_| Vec::new())
    }

    fn put_state(&mut self, saved: &Checkpoint, loaded: &Loaded) -> Result<()> {
        self.order = self.saved_order(saved)?;
        self.scaler.put_state(saved, loaded)
    }
}

impl<S> fmt::Debug for Loader<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Loader(step {} of batches of {} from {:?})",
            self.order.step, self.batch, self.dataset
        )
    }
}
