//! Samples by their index, each loaded in two halves.
//!
//! The first half reads on a thread of its own, and so may not communicate. The second makes the
//! sharded tensors on the rank's thread.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::failure::Failure;
use crate::dispatch::{Precision, autocast};
use crate::error::{Error, Result, ensure};
use crate::fingerprint::fingerprint;
use crate::world::Mesh;

const OP: &str = "dataset";

/// The second half of a sample whose reading has begun.
pub(super) type Loading<'a, S> = Box<dyn FnOnce() -> Result<S> + Send + 'a>;
pub(super) type Start<'a, S> = Arc<dyn Fn(usize) -> Loading<'a, S> + Send + Sync + 'a>;

/// Samples of the type `S`, which any replica can load on its mesh. Cloning is cheap.
///
/// Every rank of every replica makes the same calls.
pub struct Dataset<'a, S> {
    pub(super) mesh: Mesh,
    /// What each sample is called by `start`, and in `paths`.
    ids: Arc<[usize]>,
    paths: Arc<[PathBuf]>,
    start: Start<'a, S>,
}

/// Which part of a sample a rank is to read.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Part {
    /// The rank's place along the first axis of the mesh.
    pub index: usize,
    /// The length of that axis.
    pub count: usize,
}

impl Part {
    pub(super) fn of(mesh: &Mesh) -> Self {
        Self { index: mesh.coordinate().map_or(0, |here| here[0]), count: mesh.shape()[0] }
    }

    /// Its even share of so many rows.
    pub fn rows(&self, len: usize) -> std::ops::Range<usize> {
        crate::sharding::Split::even(len, self.count).span(self.index)
    }
}

/// Starts `read` on a thread, and gives the way to wait for it.
pub(super) fn in_background<R: Send + 'static>(
    read: impl FnOnce() -> R + Send + 'static,
) -> impl FnOnce() -> Result<R> + Send {
    let thread = std::thread::Builder::new().name("loader".into()).stack_size(8 << 20).spawn(read);
    move || Ok(thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

impl<'a, S: 'a> Dataset<'a, S> {
    pub(super) fn new(len: usize, mesh: &Mesh, paths: Arc<[PathBuf]>, start: Start<'a, S>) -> Self {
        Self { mesh: mesh.clone(), ids: (0..len).collect(), paths, start }
    }

    /// So many samples, which `make` gives by their index. It runs on all ranks of one replica, when
    /// the sample is due. Its random numbers follow from the index. Does not communicate.
    pub fn from_fn(
        len: usize,
        mesh: &Mesh,
        make: impl Fn(usize, &Mesh) -> Result<S> + Send + Sync + 'a,
    ) -> Self {
        let (own, make) = (mesh.clone(), Arc::new(make));
        let start = move |id| -> Loading<'a, S> {
            let (mesh, make) = (own.clone(), make.clone());
            Box::new(move || make(id, &mesh))
        };
        Self::new(len, mesh, [].into(), Arc::new(start))
    }

    /// [`from_fn`](Self::from_fn) for a store of your own. While the sample before trains, `read` gets
    /// a rank's part of this one on another thread, where it must use no `ShardTensor`. Then `make`
    /// joins the parts. An error of `read` on any rank is one of all. Does not communicate.
    pub fn from_reader<R: Send + 'static>(
        len: usize,
        mesh: &Mesh,
        read: impl Fn(usize, Part) -> Result<R> + Send + Sync + 'static,
        make: impl Fn(R, &Mesh) -> Result<S> + Send + Sync + 'a,
    ) -> Self {
        let (own, read, make) = (mesh.clone(), Arc::new(read), Arc::new(make));
        let start = move |id| -> Loading<'a, S> {
            let (mesh, read, make, part) =
                (own.clone(), read.clone(), make.clone(), Part::of(&own));
            let wait = in_background(move || read(id, part));
            Box::new(move || {
                let part = wait()?;
                mesh.comm()?.settle("read", part.as_ref().err().map(Error::to_string))?;
                make(part?, &mesh)
            })
        };
        Self::new(len, mesh, [].into(), Arc::new(start))
    }

    /// The same samples, each with what `plan` made of it when this replica first loaded it, such as
    /// a partition or a graph. Those stay in memory. Does not communicate.
    pub fn with_plans<P: Clone + Send + 'a>(
        &self,
        plan: impl Fn(&S) -> Result<P> + Send + Sync + 'a,
    ) -> Dataset<'a, (S, P)> {
        let (inner, world) = (self.start.clone(), self.mesh.world().clone());
        let shared = Arc::new((plan, Mutex::new(HashMap::<usize, P>::new()), world));
        let start = move |id| -> Loading<'a, (S, P)> {
            let (load, shared) = (inner(id), shared.clone());
            Box::new(move || {
                let ((plan, plans, world), sample) = (&*shared, load()?);
                let kept = plans.lock().get(&id).cloned();
                // Whether a plan is made now depends on the replicas, and other draws must not.
                let made = kept.map_or_else(
                    || world.with_seed(fingerprint(("plan", id)), || plan(&sample)),
                    Ok,
                )?;
                plans.lock().insert(id, made.clone());
                Ok((sample, made))
            })
        };
        Dataset {
            mesh: self.mesh.clone(),
            ids: self.ids.clone(),
            paths: self.paths.clone(),
            start: Arc::new(start),
        }
    }
}

impl<'a, S> Dataset<'a, S> {
    /// The number of samples. Does not communicate.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Whether there are none. Does not communicate.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// The file of a sample, if it has one. Does not communicate.
    pub fn path(&self, index: usize) -> Option<&Path> {
        self.paths.get(*self.ids.get(index)?).map(PathBuf::as_path)
    }

    /// The samples at these indices, as to hold some out. Does not communicate.
    pub fn subset(&self, indices: impl IntoIterator<Item = usize>) -> Result<Self> {
        let ids = indices.into_iter().map(|index| self.check(index).map(|()| self.ids[index]));
        Ok(Self { ids: ids.collect::<Result<_>>()?, ..self.clone() })
    }

    /// Loads one sample now. Communicates over the caller's replica, which may call it alone.
    pub fn get(&self, index: usize) -> Result<S> {
        self.check(index)?;
        self.finish(index, self.begin(index))
            .or_else(|error| Err(self.failure(error, 0, index)?.into()))
    }

    fn check(&self, index: usize) -> Result<()> {
        ensure!(index < self.len(), OP, "there is no sample {index} among {}", self.len());
        Ok(())
    }

    pub(super) fn begin(&self, index: usize) -> Loading<'a, S> {
        (self.start)(self.ids[index])
    }

    pub(super) fn finish(&self, index: usize, loading: Loading<'a, S>) -> Result<S> {
        let loading = || autocast(Precision::F32, loading);
        self.mesh.world().with_seed(fingerprint((OP, self.ids[index])), loading)
    }

    pub(super) fn failure(&self, error: Error, place: usize, index: usize) -> Result<Failure> {
        Failure::new(error, place, index, self.path(index))
            .inspect_err(|error| self.mesh.world().fail_unless_shared(error))
    }
}

impl<S> Clone for Dataset<'_, S> {
    fn clone(&self) -> Self {
        Self {
            mesh: self.mesh.clone(),
            ids: self.ids.clone(),
            paths: self.paths.clone(),
            start: self.start.clone(),
        }
    }
}

impl<S> fmt::Debug for Dataset<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dataset({} samples on {:?})", self.len(), self.mesh)
    }
}
