//! Scattered splits, and the sharded directory that finds an id's row in one.
//!
//! A row's *position* is its index when the parts are laid end to end, which tells both its owner
//! and its local row. Each rank keeps the positions of an even range of the ids.

use candle_core::{Device, Tensor};

use crate::comm::{Communicator, Scope};
use crate::error::Result;
use crate::fingerprint::fingerprint;
use crate::local::binary::Binary;
use crate::local::copy::{flatten, to_device};
use crate::local::ids::{id_tensor, into_id_tensor, sequence, tensor_ids};
use crate::local::indices::with_each;
use crate::local::memory::with_capacity;
use crate::local::rows::Rows;
use crate::sharding::{Scatter, Split};

impl Split {
    /// The split in which each rank of `comm`, a mesh axis, owns the rows with the ids that it
    /// lists, in that order. Together the lists hold each of `0..n` once. Communicates.
    ///
    /// ```
    /// # use shardtensor::{Launcher, ShardTensor, Split, candle::Tensor};
    /// Launcher::new().ranks(2).run(|world| {
    ///     let split = Split::scattered(world.comm(), [vec![3, 0], vec![1, 2]][world.rank()].clone())?;
    ///     let whole = Tensor::new(&[0f32, 10., 20., 30.], world.device())?;
    ///     let x = ShardTensor::from_full(&whole, &world.mesh(), split)?;
    ///     assert_eq!(x.to_local()?.to_vec1::<f32>()?, [[30., 0.], [10., 20.]][world.rank()]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn scattered(comm: &Communicator, ids: Vec<usize>) -> Result<Self> {
        const OP: &str = "scattered";
        let _scope = Scope::enter(OP, 0);
        let lists =
            comm.all_gather_object("the lengths of the lists", &(ids.len(), fingerprint(&ids)))?;
        let shares: Vec<usize> = lists.iter().map(|&(len, _)| len).collect();
        let laid_out = Self::from_shares(&shares);
        let (len, me) = (laid_out.len(), comm.rank());
        let stray = ids.iter().find(|&&id| id >= len);
        comm.settle(
            OP,
            stray.map(|id| {
                format!(
                    "rank {me} lists id {id}, but the lists hold {len} ids, which must be 0..{len}"
                )
            }),
        )?;

        let pages = Self::even(len, comm.size());
        // An entry is a run of consecutive ids, as the edges of a node often are.
        let (mut entries, mut position) = (vec![Vec::new(); comm.size()], laid_out.span(me).start);
        for mut run in ids.chunk_by(|a, b| a + 1 == *b) {
            while let [first, ..] = *run {
                let page = pages.part_at(first);
                let len = run.len().min(pages.span(page).end - first);
                entries[page].extend([first - pages.span(page).start, position, len]);
                (run, position) = (&run[len..], position + len);
            }
        }
        let (mut directory, mut complaint) = (with_capacity(pages.share(me))?, None);
        directory.resize(pages.share(me), usize::MAX);
        for &[first, position, len] in
            exchange_ids(comm, &entries)?.iter().flat_map(|entries| entries.as_chunks().0)
        {
            for (entry, position) in (first..first + len).zip(position..) {
                let earlier = std::mem::replace(&mut directory[entry], position);
                if earlier != usize::MAX && complaint.is_none() {
                    let [first, second] =
                        [earlier, position].map(|position| laid_out.part_at(position));
                    let id = pages.span(me).start + entry;
                    complaint =
                        Some(format!("id {id} is listed twice, by ranks {first} and {second}"));
                }
            }
        }
        comm.settle(OP, complaint)?;
        let scatter = Scatter {
            fingerprint: fingerprint(lists),
            group: comm.id(),
            part: me,
            ids: into_id_tensor(ids, &Device::Cpu)?,
            list: Default::default(),
            directory: into_id_tensor(directory, comm.device())?,
        };
        Ok(Self::from_scatter(&shares, scatter))
    }

    /// How the directory of a scattered split is divided.
    pub(super) fn pages(&self, block: usize) -> Self {
        Self::even(self.len() / block, self.parts())
    }

    /// [`ids`](Self::ids) for a kernel on the rank's device.
    pub(crate) fn rows(&self, part: usize, device: &Device) -> Result<Rows> {
        let Some((scatter, block)) = self.scatter() else {
            return Ok(Rows::Range(self.span(part)));
        };
        let ids = scatter.list(device)?;
        if block == 1 {
            return Ok(Rows::List(ids));
        }
        let (firsts, shape) = (with_each(&ids, Binary::Mul, block)?, (ids.elem_count(), block));
        let steps = sequence(0, 1, block, device)?.broadcast_as(shape)?;
        Ok(Rows::List(flatten(
            &Binary::Add.apply(&firsts.unsqueeze(1)?.broadcast_as(shape)?, &steps)?,
        )?))
    }
}

impl Scatter {
    fn list(&self, device: &Device) -> Result<Tensor> {
        match self.list.get() {
            Some(list) if list.device().same_device(device) => Ok(list.clone()),
            _ => to_device(&self.ids, device).inspect(|list| drop(self.list.set(list.clone()))),
        }
    }
}

/// An all-to-all of lists of ids.
pub(crate) fn exchange_ids(comm: &Communicator, lists: &[Vec<usize>]) -> Result<Vec<Vec<usize>>> {
    let parts = lists.iter().map(|list| id_tensor(list, comm.device()));
    comm.all_to_all(&parts.collect::<Result<Vec<_>>>()?)?.iter().map(tensor_ids).collect()
}
