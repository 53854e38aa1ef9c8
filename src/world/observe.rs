//! Runs a rank under the timeline and the profile that its job asked for.

use std::path::{Path, PathBuf};

use crate::comm::Communicator;
use crate::error::{Error, Result, say};
use crate::trace::{self, Timeline};

/// Rank 0's count for all, as a launcher may hand variables only to the ranks of its own host.
pub(super) struct Observers {
    pub timeline: Option<PathBuf>,
    pub profile: bool,
}

impl Observers {
    /// Collective.
    pub fn watch<T>(&self, world: &Communicator, program: impl FnOnce() -> Result<T>) -> Result<T> {
        let timeline = self.open_timeline(world)?;
        if !self.profile || world.rank() > 0 {
            return trace::with_timeline(timeline, program);
        }
        let (result, profile) = trace::profile(|| trace::with_timeline(timeline, program));
        say!("the profile of rank 0:\n{profile}");
        result
    }

    fn open_timeline(&self, world: &Communicator) -> Result<Option<Timeline>> {
        let unfit = |path: &Path, error| Error::File {
            path: path.into(),
            reason: format!("cannot write the timeline: {error}"),
        };
        let create = |path: &PathBuf| {
            let created =
                std::path::absolute(path).and_then(|path| Ok((Timeline::create(&path)?, path)));
            created.map_err(|error| unfit(path, error))
        };
        let mine = self.timeline.as_ref().filter(|_| world.rank() == 0).map(create).transpose()?;
        let Some((zero, path)) =
            world.all_gather_object("the start of a run", &mine)?.swap_remove(0)
        else {
            return Ok(None);
        };
        Timeline::open(&path, zero, world.rank()).map(Some).map_err(|error| unfit(&path, error))
    }
}
