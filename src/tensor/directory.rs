//! Scattered splits, and the sharded directory that finds an id's row in one.
//!
//! A row's *position* is its index when the parts are laid end to end, which tells both its owner
//! and its local row. Each rank keeps the positions of an even range of the ids.

use rayon::prelude::*;

use crate::comm::{Communicator, Scope};
use crate::error::Result;
use crate::fingerprint::fingerprint;
use crate::local::memory::with_room;
use crate::local::rows::{id_tensor, tensor_ids};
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
        let lists = comm.share("the lengths of the lists", &(ids.len(), fingerprint(&ids)))?;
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
        let (mut directory, mut complaint) = (with_room(pages.share(me)), None);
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
        let scatter =
            Scatter { fingerprint: fingerprint(lists), group: comm.id(), part: me, ids, directory };
        Ok(Self::from_scatter(&shares, scatter))
    }

    /// The position of each of some ids, which are in range. Communicates if the split is scattered.
    pub(crate) fn positions(&self, comm: &Communicator, ids: &[usize]) -> Result<Vec<usize>> {
        let Some((scatter, _)) = self.scatter() else { return Ok(ids.to_vec()) };
        self.look_up(ids, |pages, entries| {
            let mut questions = exchange_ids(comm, &pages.local_rows(entries))?;
            questions.iter_mut().flatten().for_each(|entry| *entry = scatter.directory[*entry]);
            Ok(exchange_ids(comm, &questions)?.concat())
        })
    }

    /// The same, where `read` gets ascending entries of a directory that is split into these pages.
    pub(super) fn look_up(
        &self,
        ids: &[usize],
        read: impl FnOnce(&Self, &[usize]) -> Result<Vec<usize>>,
    ) -> Result<Vec<usize>> {
        let Some((_, block)) = self.scatter() else { return Ok(ids.to_vec()) };
        let (entries, places) = distinct(&ids.iter().map(|id| id / block).collect::<Vec<_>>());
        let answers = read(&Self::even(self.len() / block, self.parts()), &entries)?;
        Ok(ids.iter().zip(places).map(|(id, place)| answers[place] * block + id % block).collect())
    }

    /// Ascending positions, as rows of each part.
    pub(super) fn local_rows(&self, positions: &[usize]) -> Vec<Vec<usize>> {
        let rows = |part| {
            let span = self.span(part);
            let [from, to] =
                [span.start, span.end].map(|bound| positions.partition_point(|&at| at < bound));
            positions[from..to].iter().map(|position| position - span.start).collect()
        };
        (0..self.parts()).map(rows).collect()
    }
}

/// An all-to-all of lists of ids.
pub(crate) fn exchange_ids(comm: &Communicator, lists: &[Vec<usize>]) -> Result<Vec<Vec<usize>>> {
    let parts = lists.iter().map(|list| id_tensor(list, comm.device()));
    comm.all_to_all(&parts.collect::<Result<Vec<_>>>()?)?.iter().map(tensor_ids).collect()
}

/// The distinct values in ascending order, and the place of each value among them.
pub(crate) fn distinct(values: &[usize]) -> (Vec<usize>, Vec<usize>) {
    let (Some(&low), Some(&high)) = (values.iter().min(), values.iter().max()) else {
        return Default::default();
    };
    if (high - low) / 4 > values.len() {
        let mut sorted = values.to_vec();
        sorted.par_sort_unstable();
        sorted.dedup();
        let places =
            values.par_iter().map(|value| sorted.partition_point(|other| other < value)).collect();
        return (sorted, places);
    }
    // Values this dense are quicker to tick off in a table.
    let mut table = vec![0; high - low + 1];
    values.iter().for_each(|value| table[value - low] = 1);
    let mut sorted = Vec::new();
    for (value, slot) in (low..).zip(&mut table).filter(|(_, slot)| **slot == 1) {
        *slot = sorted.len();
        sorted.push(value);
    }
    let mut places = with_room(values.len());
    places.extend(values.iter().map(|value| table[value - low]));
    (sorted, places)
}
