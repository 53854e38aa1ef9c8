//! Opens a checkpoint, and reads tensors from it.

use std::fmt;
use std::path::{Path, PathBuf};

use candle_core::DType;

use super::blocks::{cells, common_runs, in_blocks, my_block};
use super::chunks::{CHUNK, Reader};
use super::folder::{find, manifest_path, part_path};
use super::manifest::{Entry, Manifest, Part};
use crate::disk::{agree, fault, on_root, refresh};
use crate::error::{Error, Result};
use crate::fingerprint::fingerprint;
use crate::local::host::Buffer;
use crate::sharding::{Along, Block, Sharding, Split};
use crate::tensor::{ShardTensor, Spec};
use crate::world::{Mesh, World};

const OP: &str = "load";

/// A saved checkpoint, from which to take some things. [`resume`](super::resume) takes all.
///
/// It can be read until the next save in its folder.
///
/// ```
/// # use shardtensor::checkpoint::{self, Checkpoint};
/// # use shardtensor::{Launcher, Placement::Shard, ShardTensor};
/// # let folder = tempfile::tempdir()?;
/// Launcher::new().ranks(3).run(|world| {
///     let rows = ShardTensor::rand(0f32, 1., (10, 6), &world.mesh(), &[Shard(0)])?;
///     checkpoint::save(&folder, world, 0, &[&("x", rows)])?;
///     let columns = Checkpoint::open(&folder, world)?.load("x", &world.mesh(), &[Shard(1)])?;
///     assert_eq!(columns.to_local()?.dims(), [10, 2]);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
pub struct Checkpoint {
    pub(super) folder: PathBuf,
    pub(super) world: World,
    pub(super) manifest: Manifest,
}

impl Checkpoint {
    /// Reads the manifest, and checks that every part is there. Communicates over the world.
    pub fn open(folder: impl AsRef<Path>, world: &World) -> Result<Self> {
        let folder = folder.as_ref();
        Self::find(folder, world)?.ok_or_else(|| fault(folder, "there is no checkpoint here"))
    }

    pub(super) fn find(folder: &Path, world: &World) -> Result<Option<Self>> {
        let comm = world.comm();
        let body = on_root(comm, folder, || find(folder))?.flatten();
        let Some(body) = comm.all_gather_object(OP, &body)?.swap_remove(0) else { return Ok(None) };
        let manifest = Manifest::decode(&body, &manifest_path(folder))?;
        refresh(folder);
        let mut mine = manifest.parts.iter().enumerate().skip(comm.rank()).step_by(comm.size());
        let checked =
            mine.try_for_each(|(rank, part)| check(part, part_path(folder, manifest.save, rank)));
        agree(comm, folder, checked)?;
        Ok(Some(Self { folder: folder.into(), world: world.clone(), manifest }))
    }

    /// The step that was given to [`save`](super::save). Does not communicate.
    pub fn step(&self) -> usize {
        self.manifest.step
    }

    /// Each tensor's name, dtype and dims, by name. Does not communicate.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, DType, &[usize])> {
        let tensors = self.manifest.tensors.iter();
        tensors.map(|(name, entry)| (name.as_str(), entry.dtype(), entry.shape.as_slice()))
    }

    /// One tensor, in any sharding. Communicates over `mesh`, whose ranks alone call it.
    pub fn load(
        &self,
        name: &str,
        mesh: &Mesh,
        sharding: impl Into<Sharding>,
    ) -> Result<ShardTensor> {
        let entry = self.entry(name)?;
        let spec = Spec::resolve(OP, entry.shape[..].into(), entry.dtype(), mesh, sharding.into())?;
        agree(mesh.comm()?, &self.folder, self.read_share(name, &spec))?.moved(&spec)
    }

    /// A fault of the checkpoint as a whole.
    pub(crate) fn fault(&self, reason: String) -> Error {
        fault(&self.folder, reason)
    }

    pub(crate) fn has_tensor(&self, name: &str) -> bool {
        self.manifest.tensors.contains_key(name)
    }

    pub(crate) fn number(&self, name: &str) -> Result<u64> {
        self.manifest.numbers.get(name).copied().ok_or_else(|| self.lacks(name))
    }

    pub(super) fn entry(&self, name: &str) -> Result<&Entry> {
        self.manifest.tensors.get(name).ok_or_else(|| self.lacks(name))
    }

    fn lacks(&self, name: &str) -> Error {
        fault(&self.folder, format!("the checkpoint has no {name:?}"))
    }

    /// A tensor in a sharding that is cheap to read, and to move to `goal`. Does not communicate.
    pub(super) fn read_share(&self, name: &str, goal: &Spec) -> Result<ShardTensor> {
        let spec = goal.with_sharding(OP, for_reading(goal))?;
        let mut share = Buffer::new(spec.local_shape(), spec.dtype())?;
        self.read_block(self.entry(name)?, &my_block(&spec), share.bytes_mut())?;
        let lineage = fingerprint((self.manifest.save, name, spec.fingerprint()));
        Ok(ShardTensor::from_share(share.into_tensor(), spec)?.with_lineage(lineage))
    }

    /// Reads only the chunks that hold some of the block.
    pub(super) fn read_block(&self, entry: &Entry, block: &Block, output: &mut [u8]) -> Result<()> {
        let size = entry.dtype().size_in_bytes();
        cells(&entry.cuts).iter().zip(&entry.pieces).try_for_each(|(cell, piece)| {
            let path = part_path(&self.folder, self.manifest.save, piece.rank);
            let mut reader = Reader::new(piece, path);
            common_runs(cell, block, |from, to, len| {
                reader.read(from * size, &mut output[to * size..][..len * size])
            })
        })
    }
}

fn check(part: &Part, path: PathBuf) -> Result<()> {
    let missing = |error| fault(&path, format!("this part of the checkpoint is missing: {error}"));
    let size = path.metadata().map_err(missing)?.len();
    if size != part.bytes as u64 {
        let reason = format!("damaged: has {size} bytes, but should have {}", part.bytes);
        return Err(fault(&path, reason));
    }
    Reader::new(&part.header, path).check()
}

/// Blocks, cut along an outer dim where their runs would be so short that every rank had to read
/// every chunk.
fn for_reading(goal: &Spec) -> Sharding {
    let (dims, mut sharding) = (goal.dims(), in_blocks(goal.sharding()));
    for dim in 1..dims.len() {
        let Some(axis) = sharding.axis_of(dim) else { continue };
        let ranks = goal.mesh().shape()[axis];
        let run = dims[dim..].iter().product::<usize>() * goal.dtype().size_in_bytes() / ranks;
        let free =
            (0..dim).find(|&outer| sharding.axis_of(outer).is_none() && dims[outer] >= ranks);
        if let Some(outer) = free.filter(|_| run < CHUNK && goal.bytes() > CHUNK) {
            sharding = sharding.with(axis, Along::shard(outer, Split::even(dims[outer], ranks)));
        }
    }
    sharding
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint(step {} in {})", self.step(), self.folder.display())
    }
}
