//! A group of ranks, and the calls that move no tensors.

use std::fmt;
use std::sync::Arc;

use candle_core::Device;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::agreement::agree;
use super::backend::{Backend, Transfers};
use super::context::Context;
use super::endpoint::Endpoint;
use super::header::Header;
use super::messenger::Messenger;
use super::traffic::{Kind, Traffic};
use super::transport::Group;
use crate::error::{Error, Result, ensure};

/// A group of ranks that communicate.
///
/// Unless its doc says otherwise, a method is a collective: every rank of the group must call it,
/// in the same order. Ranks that do not get an error, not a hang. Ranks count from 0 within the
/// group. Results lie on the rank's device, and may share memory with other ranks' arguments, so
/// change neither in place.
///
/// ```
/// # use shardtensor::{Launcher, ReduceOp, candle::Tensor};
/// let sums = Launcher::new().ranks(3).run(|world| {
///     let mine = Tensor::new(world.rank() as f32, world.device())?;
///     Ok(world.comm().all_reduce(&mine, ReduceOp::Sum)?.to_scalar::<f32>()?)
/// })?;
/// assert_eq!(sums, [3., 3., 3.]);
/// # Ok::<(), shardtensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Communicator {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) group: Arc<Group>,
}

impl Communicator {
    /// What errors call the first collectives of a job.
    pub(crate) const START: &str = "the start of the job";

    /// All ranks of an endpoint's world.
    pub(crate) fn world(endpoint: Endpoint) -> Self {
        let (rank, size) = (endpoint.transport.rank(), endpoint.transport.size());
        let group = Group::new((0..size).collect(), rank).expect("a rank is in its world");
        Self { endpoint: Arc::new(endpoint), group: Arc::new(group) }
    }

    /// The caller's rank in the group. Does not communicate.
    pub fn rank(&self) -> usize {
        self.group.me
    }

    /// The number of ranks in the group. Does not communicate.
    pub fn size(&self) -> usize {
        self.group.ranks.len()
    }

    /// What the caller has sent so far, in all groups. Does not communicate.
    pub fn traffic(&self) -> Traffic {
        self.endpoint.traffic()
    }

    /// Waits for every rank.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.meet("barrier")?;
        self.endpoint.state.lock().traffic.count(Kind::Barrier, 0);
        Ok(())
    }

    /// Divides the ranks into groups by `color`, each ordered by `key` and then by rank.
    #[track_caller]
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        let choices = self.all_gather_object("split", &(color, key))?;
        let mut members: Vec<usize> =
            (0..self.size()).filter(|&rank| choices[rank].0 == color).collect();
        members.sort_by_key(|&rank| choices[rank].1);
        let ranks = members.iter().map(|&member| self.group.ranks[member]).collect();
        Ok(self.among(ranks).expect("a rank has its own color"))
    }

    /// The group of these ranks of the world, if the caller is one. Does not communicate.
    pub(crate) fn among(&self, ranks: Vec<usize>) -> Option<Self> {
        let group = Group::new(ranks, self.endpoint.transport.rank())?;
        Some(Self { endpoint: self.endpoint.clone(), group: Arc::new(group) })
    }

    /// The same for the same ranks in the same order.
    pub(crate) fn id(&self) -> u64 {
        self.group.id
    }

    /// The members, by their rank in the world.
    pub(crate) fn members(&self) -> &[usize] {
        &self.group.ranks
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub(crate) fn device(&self) -> &Device {
        self.endpoint.device.get().unwrap_or(&Device::Cpu)
    }

    pub(crate) fn is_of_processes(&self) -> bool {
        self.endpoint.transport.name() == "mpi"
    }

    pub(crate) fn transport(&self) -> &'static str {
        if self.is_asynchronous() { "nccl" } else { self.endpoint.transport.name() }
    }

    /// A number that is new in this group, and the same on all its ranks. A collective that
    /// moves nothing.
    pub(crate) fn serial(&self, call: &'static str) -> Result<u64> {
        self.endpoint.call(call, |context| Ok(context.next_sequence(self.group.id)))
    }

    /// The backend, if it carries this group's tensors. In a world of one rank it has been asked
    /// for, to test it, and so it carries what the rank sends to itself.
    pub(super) fn backend(&self) -> Option<&dyn Backend> {
        self.endpoint.backend().filter(|_| self.size() > 1 || self.endpoint.transport.size() == 1)
    }

    /// Whether the device computes on while a collective runs. The same on every rank.
    pub(crate) fn is_asynchronous(&self) -> bool {
        self.endpoint.backend().is_some()
    }

    /// A collective that only compares headers, even if checks are off.
    #[track_caller]
    pub(crate) fn meet(&self, call: &'static str) -> Result<()> {
        self.endpoint.call(call, |context| self.agree_on(context, call, None).map(drop))
    }

    /// The last collective of a run, which all ranks must leave with the same `refusal` or none.
    /// Once it is through, every transfer of every rank has arrived.
    pub(crate) fn finish(&self, end: &'static str, refusal: Option<&Error>) -> Result<()> {
        // A rank may work on alone for any time. Only after this have all transfers been started.
        self.endpoint.call(end, |context| {
            context.is_patient = refusal.is_none();
            let call =
                refusal.map_or(end.into(), |error| format!("{end}, with the error \"{error}\""));
            self.agree_on(context, &call, None).map(drop)
        })?;
        if self.is_asynchronous() {
            self.endpoint.wait_for(Transfers::All)?;
            self.meet(end)?;
        }
        Ok(())
    }

    /// Gives every rank each rank's small value, in rank order. It counts as a header.
    #[track_caller]
    pub(crate) fn all_gather_object<T: Serialize + DeserializeOwned>(
        &self,
        call: &'static str,
        value: &T,
    ) -> Result<Vec<T>> {
        self.endpoint.call(call, |context| {
            let note = postcard::to_stdvec(value).map_err(Error::other)?;
            let notes = self.agree_on(context, call, Some(note))?;
            notes.iter().map(|note| postcard::from_bytes(note).map_err(Error::other)).collect()
        })
    }

    pub(super) fn agree_on(
        &self,
        context: &mut Context,
        call: &str,
        note: Option<Vec<u8>>,
    ) -> Result<Vec<Vec<u8>>> {
        let header = context.header(&self.group, format_args!("{call}"));
        agree(context, &header, &self.group, note)
    }

    /// Makes the lowest rank's complaint, if any has one, a recoverable error on every rank.
    #[track_caller]
    pub(crate) fn settle(&self, op: &'static str, complaint: Option<String>) -> Result<()> {
        self.settle_first(op, complaint.map(|reason| (self.rank(), reason)))
    }

    /// The same for complaints about numbered things, of which the lowest is reported.
    #[track_caller]
    pub(crate) fn settle_first(
        &self,
        op: &'static str,
        complaint: Option<(usize, String)>,
    ) -> Result<()> {
        match self.all_gather_object(op, &complaint)?.into_iter().flatten().min() {
            Some((_, reason)) => Err(Error::invalid(op, reason)),
            None => Ok(()),
        }
    }

    /// Begins a collective that sends `bytes` to other ranks: counts it, compares its header
    /// unless checks are off, and then runs `transfer`.
    #[track_caller]
    pub(super) fn collective<T>(
        &self,
        kind: Kind,
        details: fmt::Arguments,
        bytes: usize,
        transfer: impl FnOnce(&mut Context, Header) -> Result<T>,
    ) -> Result<T> {
        self.endpoint.call(kind.name(), |context| {
            context.count(kind, bytes);
            let header = context.header(&self.group, format_args!("{} {details}", kind.name()));
            if context.settings.checks {
                agree(context, &header, &self.group, None)?;
            }
            transfer(context, header)
        })
    }

    pub(super) fn check_rank(&self, op: &'static str, rank: usize) -> Result<()> {
        ensure!(rank < self.size(), op, "there is no rank {rank} among {}", self.size());
        Ok(())
    }

    /// Poisons the world for a fault that only this rank may see.
    pub(crate) fn fail(&self, op: &'static str, reason: String) -> Error {
        let error = Error::data(op, reason);
        self.endpoint.poison(&error);
        error
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator{:?}", self.group.ranks)
    }
}
