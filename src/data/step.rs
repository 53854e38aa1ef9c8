//! What the replicas find in the samples of one batch, and how that comes together.

use std::collections::{BTreeSet, HashMap};

use candle_core::DType;
use serde::{Deserialize, Serialize};

use super::failure::Failure;
use crate::autograd::{BatchSum, Gradients, Total};
use crate::comm::Scope;
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::checksum::checksum;
use crate::local::number::accumulator;
use crate::nn::{Blend, Param, distinct};
use crate::tensor::{ShardTensor, Spec};
use crate::world::Mesh;

pub(super) const OP: &str = "Loader::backward";

type Blends = Vec<(Param, Blend)>;

/// One replica's side of a batch. Parameters are named by their place in the list, and samples by
/// theirs in the batch.
pub(super) struct Step {
    mesh: Mesh,
    params: Vec<Param>,
    /// What all replicas call the batch.
    label: u64,
    sum: BatchSum,
    losses: Vec<(usize, ShardTensor)>,
    /// By the sample and the parameter, in the order in which they were made.
    blends: Vec<(usize, usize, Blend)>,
    pub failure: Option<Failure>,
}

/// What the first rank of a replica tells all.
#[derive(Default, Serialize, Deserialize)]
struct Report {
    losses: Vec<(usize, f64)>,
    found: Vec<usize>,
    stale: Vec<usize>,
    /// What each blend keeps.
    blends: Vec<(usize, usize, f64)>,
    failure: Option<Failure>,
}

fn total(param: &Param, spec: Spec, label: u64) -> Total {
    Total {
        id: param.id(),
        label: fingerprint((label, param.name(), spec.dims(), spec.sharding())),
        spec,
    }
}

/// Checks that all replicas have the same values. Communicates over them.
pub(super) fn check_alike(mesh: &Mesh, params: &[Param]) -> Result<()> {
    let mine =
        params.iter().map(|param| checksum(&param.tensor().local)).collect::<Result<Vec<_>>>()?;
    let all = mesh.comm_of_replicas()?.all_gather_object(OP, &mine)?;
    for (at, param) in params.iter().enumerate() {
        let is_alike = (mesh.size()..all.len())
            .all(|rank| all[rank].get(at) == all[rank % mesh.size()].get(at));
        ensure!(
            is_alike,
            OP,
            "the replicas start from different values of {:?}; give them one seed",
            param.name()
        );
    }
    Ok(())
}

impl Step {
    pub fn new(mesh: &Mesh, params: &[Param], label: u64) -> Result<Self> {
        let (params, mut totals) = (Vec::from_iter(distinct(params).cloned()), Vec::new());
        for param in &params {
            let spec = param.tensor().spec;
            let is_here = spec.mesh().ranks() == mesh.ranks()
                && spec.mesh().ranks_of_replicas() == mesh.ranks_of_replicas();
            ensure!(
                is_here,
                OP,
                "{param:?} is not on the dataset's {mesh:?}; make the weights and the dataset on the same replica"
            );
            totals.extend(
                (!param.is_frozen() && !param.is_statistic()).then(|| total(param, spec, label)),
            );
        }
        let sum = BatchSum::new(&totals, mesh.comm()?.is_asynchronous());
        Ok(Self {
            mesh: mesh.clone(),
            params,
            label,
            sum,
            losses: Vec::new(),
            blends: Vec::new(),
            failure: None,
        })
    }

    /// Adds the gradients of `weight` times a sample's loss.
    #[track_caller]
    pub fn add(
        &mut self,
        place: usize,
        weight: f64,
        is_last: bool,
        loss: impl FnOnce() -> Result<ShardTensor>,
    ) -> Result<()> {
        self.params.iter().for_each(|param| drop(param.defer_blends(true)));
        let loss = loss();
        for (at, param) in self.params.iter().enumerate() {
            self.blends
                .extend(param.defer_blends(false).into_iter().map(|blend| (place, at, blend)));
        }
        let loss = loss?;
        ensure!(
            loss.elem_count() == 1,
            OP,
            "the loss of a sample must be one number, but is {loss}"
        );
        ensure!(loss.track_op(), OP, "{loss} depends on no tensor that requires a gradient");
        let loss = loss.to_dtype(accumulator(loss.dtype()))?;
        self.losses.push((place, loss.detach().reshape(())?.reduced()?.to_dtype(DType::F64)?));
        self.sum.backward(&loss, weight, is_last)
    }

    /// The sum of the losses, that of the gradients, and a step for each running statistic.
    /// Communicates over all replicas.
    #[track_caller]
    pub fn finish(self) -> Result<(f64, Gradients, Blends)> {
        let Self { mesh, params, label, sum, losses, blends, failure } = self;
        let places = |ids: &BTreeSet<u64>| {
            Vec::from_iter((0..params.len()).filter(|&at| ids.contains(&params[at].id())))
        };
        let (found, stale) = (places(&sum.found), places(&sum.stale));
        let mut sums = sum.finish()?;
        let mut report = Report::default();
        if mesh.comm()?.rank() == 0 {
            let losses = losses
                .iter()
                .map(|(place, loss)| Ok((*place, loss.to_scalar()?)))
                .collect::<Result<_>>()?;
            let blends =
                blends.iter().map(|(place, at, blend)| (*place, *at, blend.kept)).collect();
            report = Report { losses, found, stale, blends, failure };
        }
        let reports = {
            let _scope = Scope::enter(OP, label);
            mesh.comm_of_replicas()?.all_gather_object(OP, &report)?
        };
        let (mut all, mut gradients, mut failures) =
            (Report::default(), Gradients::default(), Vec::new());
        for report in reports {
            let ids = |places: Vec<usize>| places.into_iter().map(|at| params[at].id());
            gradients.by_id.extend(ids(report.found).filter_map(|id| sums.remove_entry(&id)));
            gradients.stale.extend(ids(report.stale));
            all.losses.extend(report.losses);
            all.blends.extend(report.blends);
            failures.extend(report.failure);
        }
        Failure::first(failures)?;
        all.losses.sort_by_key(|loss| loss.0);
        all.blends.sort_by_key(|blend| blend.0);
        let blends = blend_in_order(&params, &all.blends, blends, !label)?;
        Ok((all.losses.iter().map(|loss| loss.1).sum(), gradients, blends))
    }
}

/// Joins all replicas' blends as if they came in turn: what each adds is kept by all that come after it.
fn blend_in_order(
    params: &[Param],
    all: &[(usize, usize, f64)],
    mut mine: Vec<(usize, usize, Blend)>,
    label: u64,
) -> Result<Blends> {
    let wide = |at: usize| {
        let x = params[at].tensor();
        Ok(total(
            &params[at],
            Spec::new(x.shape(), accumulator(x.dtype()), x.mesh(), x.sharding())?,
            label,
        ))
    };
    let blended = BTreeSet::from_iter(all.iter().map(|blend| blend.1));
    let mut sum =
        BatchSum::new(&blended.iter().copied().map(wide).collect::<Result<Vec<_>>>()?, false);
    let mut kept = HashMap::new();
    for &(place, at, factor) in all.iter().rev() {
        let later = kept.entry(at).or_insert(1.);
        if let Some((.., blend)) = mine.pop_if(|own| own.0 == place) {
            sum.add(params[at].id(), (blend.added * *later)?)?;
        }
        *later *= factor;
    }
    let sums = sum.finish()?;
    let joined = |at: usize| Blend { kept: kept[&at], added: sums[&params[at].id()].clone() };
    Ok(blended.into_iter().map(|at| (params[at].clone(), joined(at))).collect())
}
