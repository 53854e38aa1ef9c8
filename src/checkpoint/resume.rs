//! Puts a checkpoint back into a program's state, all of it or none.

use std::path::Path;

use candle_core::{DType, Device, Tensor};

use super::load::Checkpoint;
use super::save::repeated;
use super::state::{Loaded, State};
use crate::disk::{agree, fault};
use crate::error::{Result, say};
use crate::local::ids::tensor_ids;
use crate::sharding::ReduceOp;
use crate::tensor::Spec;
use crate::trace::Span;
use crate::world::World;

/// Sets `state` and the random generator to what [`save`](super::save) left in a folder, and gives
/// the step. Gives `None` if nothing has been saved there. Communicates over the world.
///
/// Tensors keep the meshes and shardings that they have now. It is an error if their names, shapes
/// or dtypes are not those of the checkpoint, and after an error nothing has changed.
#[track_caller]
pub fn resume(
    folder: impl AsRef<Path>,
    world: &World,
    state: &mut [&mut dyn State],
) -> Result<Option<usize>> {
    let _span = Span::op("resume", None);
    let Some(saved) = Checkpoint::find(folder.as_ref(), world)? else { return Ok(None) };
    let wanted = saved.wanted(state)?;
    saved.check_all_wanted(&wanted)?;
    saved.put(&wanted, state)?;
    let random = &saved.manifest.random;
    if random.is_ambiguous_for(world) && world.rank() == 0 {
        let (then, now) = (random.ranks(), world.size());
        say!(
            "warning: resume: sub-meshes of {then} ranks drew random numbers, and cannot be matched with those of {now}; their next numbers are new, but not those of an unbroken run"
        );
    }
    random.restore(world);
    Ok(Some(saved.step()))
}

impl Checkpoint {
    /// Sets `state` as [`resume`] does, but ignores the rest of the checkpoint and the random
    /// generator, as to take the weights alone. Communicates over the world.
    pub fn restore(&self, state: &mut [&mut dyn State]) -> Result<()> {
        self.put(&self.wanted(state)?, state)
    }

    pub(crate) fn dtype_of(&self, name: &str) -> Result<DType> {
        Ok(self.entry(name)?.dtype())
    }

    /// The tensors to load, by name, once all ranks have found theirs.
    fn wanted(&self, state: &[&mut dyn State]) -> Result<Vec<(String, Spec)>> {
        let list = || {
            let mut wanted = Vec::new();
            for state in state {
                let more = state.wanted_state(self)?;
                more.iter().try_for_each(|(name, spec)| self.check_fit(name, spec))?;
                wanted.extend(more);
            }
            wanted.sort_by(|(one, _), (other, _)| one.cmp(other));
            match repeated(wanted.iter().map(|(name, _)| name)) {
                Some(name) => Err(fault(&self.folder, format!("two things are named {name:?}"))),
                None => Ok(wanted),
            }
        };
        agree(self.world.comm(), &self.folder, list())
    }

    fn check_fit(&self, name: &str, spec: &Spec) -> Result<()> {
        let entry = self.entry(name)?;
        if (entry.dtype(), &entry.shape[..]) == (spec.dtype(), spec.dims()) {
            return Ok(());
        }
        let reason = format!(
            "{name:?} is {} {:?} in the checkpoint, but {} {:?} in this program",
            entry.dtype().as_str(),
            entry.shape,
            spec.dtype().as_str(),
            spec.dims()
        );
        Err(fault(&self.folder, reason))
    }

    /// A tensor that no rank wants is of another model, and the next save would lose it.
    fn check_all_wanted(&self, wanted: &[(String, Spec)]) -> Result<()> {
        let names = self.manifest.tensors.keys();
        let wants = |name: &String| wanted.binary_search_by(|(other, _)| other.cmp(name)).is_ok();
        let mine = Tensor::from_iter(names.clone().map(wants).map(u8::from), &Device::Cpu)?;
        let any = tensor_ids(&self.world.comm().all_reduce(&mine, ReduceOp::Max)?)?;
        any.into_iter().zip(names).find(|&(wanted, _)| wanted == 0).map_or(Ok(()), |(_, name)| {
            let reason = format!("the checkpoint has {name:?}, but this program does not");
            Err(fault(&self.folder, reason))
        })
    }

    fn put(&self, wanted: &[(String, Spec)], state: &mut [&mut dyn State]) -> Result<()> {
        let shares = wanted.iter().map(|(name, spec)| self.read_share(name, spec));
        let shares = agree(self.world.comm(), &self.folder, shares.collect::<Result<Vec<_>>>())?;
        let moved = (wanted.iter().zip(shares))
            .map(|((name, spec), share)| Ok((name.clone(), share.moved(spec)?)));
        let loaded = moved.collect::<Result<Loaded>>()?;
        state.iter_mut().try_for_each(|state| state.put_state(self, &loaded))
    }
}
