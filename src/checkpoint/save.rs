//! Saves a checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::folder::{Transaction, draft_path, part_path};
use super::manifest::Manifest;
use super::part::{self, Report, file_order};
use super::random::Random;
use super::state::{Contents, State};
use crate::disk::{agree, fault, on_root, refresh};
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::checksum::checksum;
use crate::tensor::ShardTensor;
use crate::trace::Span;
use crate::world::World;

const OP: &str = "save";

/// Saves `state`, the step and the random generator in a folder, in place of the checkpoint that
/// is there. Communicates: every rank of the world calls it, with the state that it has, which may
/// lie on any meshes.
///
/// When it returns, the checkpoint is on disk. If it fails or is killed, the folder still holds a
/// whole checkpoint if it held one before. It makes the folder, and leaves other files in it alone.
#[track_caller]
pub fn save(
    folder: impl AsRef<Path>,
    world: &World,
    step: usize,
    state: &[&dyn State],
) -> Result<()> {
    let _span = Span::op(OP, None);
    let (folder, comm, mut contents) = (folder.as_ref(), world.comm(), Contents::default());
    state.iter().for_each(|state| state.list_state(&mut contents));
    comm.settle(OP, complaint(world, &contents))?;
    let numbers = compare_offers(world, step, &contents)?;
    let random = Random::gather(OP, world)?;
    contents.tensors.retain(|(_, tensor)| tensor.mesh().replica_index() == 0);
    // One order for all ranks also keeps meshes that overlap from waiting for each other.
    contents.tensors.sort_by_cached_key(|(name, tensor)| file_order(name, tensor.dtype()));

    let mut transaction = on_root(comm, folder, || Transaction::begin(folder))?;
    let save = comm.all_gather_object(OP, &transaction.as_ref().map_or(0, |begun| begun.save))?[0];
    refresh(folder);
    let seen = draft_path(folder, save).metadata().map_err(|error| {
        let rank = world.rank();
        fault(folder, format!("rank {rank} does not see the folder that rank 0 does: {error}"))
    });
    agree(comm, folder, seen)?;
    // A rank that has stalled may make its part after rank 0 has tidied up.
    let remove = |_: &_| _ = std::fs::remove_file(part_path(folder, save, world.rank()));
    let report = part::write(world, folder, save, step, &contents.tensors).inspect_err(remove)?;
    let reports = comm.gather_object(report)?;
    let committed = transaction.as_mut().map_or(Ok(()), |transaction| {
        let (parts, tensors) = Default::default();
        let mut manifest = Manifest { save, step, parts, tensors, numbers, random };
        fill(&mut manifest, reports);
        transaction.commit(&manifest)
    });
    drop(transaction);
    agree(comm, folder, committed)
}

/// What one rank can tell is wrong.
fn complaint(world: &World, contents: &Contents) -> Option<String> {
    let tensors = contents.tensors.iter().map(|(name, _)| name);
    let numbers = contents.numbers.iter().map(|(name, _)| name);
    if let Some(name) = repeated(tensors).or_else(|| repeated(numbers)) {
        return Some(format!("two things are named {name:?}; give each model its own `pp`"));
    }
    contents.tensors.iter().find_map(|(name, tensor)| match name.as_str() {
        "__metadata__" => Some(format!("safetensors does not allow the name {name:?}")),
        _ => (tensor.mesh().world() != world).then(|| format!("{name:?} is of another job")),
    })
}

pub(super) fn repeated<'a>(names: impl Iterator<Item = &'a String>) -> Option<&'a String> {
    let mut names: Vec<_> = names.collect();
    names.sort_unstable();
    names.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0])
}

/// What the ranks that hold a tensor must agree on.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Offer {
    mesh: u64,
    ranks: usize,
    spec: u64,
    lineage: Option<u64>,
    /// Of a replica: the rank's place in it, and the checksum of its share.
    share: Option<(usize, u64)>,
}

impl Offer {
    fn new(tensor: &ShardTensor) -> Result<Self> {
        let (mesh, checks) = (tensor.mesh(), tensor.mesh().world().settings().checks);
        // Each replica has lineages of its own, so their values are compared.
        let (is_replica, ranks) = (mesh.replica_count() > 1, mesh.ranks_of_replicas());
        let share = || Result::<_>::Ok((mesh.comm()?.rank(), checksum(&tensor.local)?));
        Ok(Self {
            mesh: fingerprint((ranks, mesh.shape())),
            ranks: ranks.len(),
            spec: fingerprint((tensor.dims(), tensor.dtype(), tensor.sharding())),
            lineage: (checks && !is_replica).then_some(tensor.lineage),
            share: (checks && is_replica && !tensor.sharding().is_partial())
                .then(share)
                .transpose()?,
        })
    }
}

/// The named things that one rank is to compare with the other ranks'.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Offers {
    tensors: Vec<(String, Offer)>,
    numbers: Vec<(String, u64)>,
}

/// Checks that the ranks save the same things, and gives the first rank the numbers of them all.
/// Each name is checked by one rank.
fn compare_offers(world: &World, step: usize, mine: &Contents) -> Result<BTreeMap<String, u64>> {
    let comm = world.comm();
    let steps = comm.all_gather_object(OP, &step)?;
    for (rank, &theirs) in steps.iter().enumerate() {
        ensure!(
            theirs == steps[0],
            OP,
            "the step is {} on rank 0, but {theirs} on rank {rank}",
            steps[0]
        );
    }
    let (mut offers, judge) = (vec![Offers::default(); comm.size()], |name: &String| {
        fingerprint(name) as usize % comm.size()
    });
    for (name, tensor) in &mine.tensors {
        offers[judge(name)].tensors.push((name.clone(), Offer::new(tensor)?));
    }
    mine.numbers.iter().for_each(|number| offers[judge(&number.0)].numbers.push(number.clone()));
    let numbers = agreed_numbers(comm.all_to_all_object(&offers)?);
    comm.settle(OP, numbers.as_ref().err().cloned())?;
    Ok(comm.gather_object(numbers.unwrap_or_default())?.into_iter().flatten().collect())
}

fn agreed_numbers(all: Vec<Offers>) -> Result<BTreeMap<String, u64>, String> {
    let (mut tensors, mut numbers, mut shares) =
        (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for (rank, offers) in all.into_iter().enumerate() {
        for (name, offer) in offers.tensors {
            let (other, first, count) = tensors.entry(name.clone()).or_insert((rank, offer, 0));
            *count += 1;
            if offer.mesh != first.mesh {
                return Err(format!(
                    "ranks {other} and {rank} have {name:?} on different meshes; give each its own name"
                ));
            }
            if (offer.spec, offer.lineage) != (first.spec, first.lineage) {
                return Err(format!(
                    "ranks {other} and {rank} have different tensors as {name:?}: they ran different ops, or were given replicated data that differs"
                ));
            }
            if let Some((place, share)) = offer.share
                && share != *shares.entry((name.clone(), place)).or_insert(share)
            {
                return Err(format!("the replicas differ in {name:?}, first on rank {rank}"));
            }
        }
        for (name, value) in offers.numbers {
            if value != *numbers.entry(name.clone()).or_insert(value) {
                return Err(format!("rank {rank} differs from the ranks before it in {name:?}"));
            }
        }
    }
    match tensors.into_iter().find(|(_, (_, offer, count))| *count != offer.ranks) {
        Some((name, (_, Offer { ranks, .. }, count))) => {
            Err(format!("{name:?} lies on {ranks} ranks, but only {count} saved it"))
        }
        None => Ok(numbers),
    }
}

fn fill(manifest: &mut Manifest, reports: Vec<Report>) {
    let mut pieces = Vec::new();
    for report in reports {
        manifest.parts.push(report.part);
        manifest.tensors.extend(report.entries);
        pieces.extend(report.pieces);
    }
    pieces.sort_by(|(_, one, _), (_, other, _)| one.cmp(other));
    for (name, _, piece) in pieces {
        manifest.tensors.get_mut(&name).expect("all ranks of a mesh offered it").pieces.push(piece);
    }
}
