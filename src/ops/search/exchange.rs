//! Sends chosen rows to other ranks, and brings the answers back.

use candle_core::{DType, Shape, Tensor};

use crate::comm::Communicator;
use crate::error::Result;
use crate::local::add_rows::add_rows;
use crate::local::binary::Binary;
use crate::local::cast::cast;
use crate::local::copy::join;
use crate::local::dims::{part_of, with_len};
use crate::local::ids::{into_id_tensor, tensor_ids};
use crate::local::indices::{offsets, vector, with_each};
use crate::local::rows::{Rows, cut, read_at};
use crate::local::search::{Cloud, Ids, Lists, Packed, Space};
use crate::local::sort::locate;
use crate::sharding::Split;

/// Fewer rows than these are not worth a round of their own.
pub(super) const LEAST_ROUND: usize = 1 << 10;

/// Which rows go to which rank. They arrive in the order of their senders.
#[derive(Clone)]
pub(super) struct Exchange {
    comm: Communicator,
    /// The number of rows that there are to choose from.
    len: usize,
    sent: Vec<Rows>,
    /// Where the rows of each sender start among those that arrive, and then their end.
    starts: Vec<usize>,
}

impl Exchange {
    /// Plans to send `sent[i]` of `rows` to rank `i`.
    pub fn new(comm: &Communicator, rows: &Tensor, sent: Vec<Rows>) -> Result<Self> {
        let arriving = Split::from_shares(&tell(comm, sent.iter().map(Rows::len))?);
        Ok(Self {
            comm: comm.clone(),
            len: rows.dim(0)?,
            sent,
            starts: arriving.offsets().to_vec(),
        })
    }

    /// The most rows that any rank sends or gets, and the most that any has.
    pub fn load(&self) -> Result<[usize; 2]> {
        let moved =
            self.sent.iter().map(Rows::len).sum::<usize>().max(self.starts[self.comm.size()]);
        let all = self.comm.all_gather_object("neighbor search", &[moved, self.len])?;
        Ok([0, 1].map(|at| all.iter().map(|rank| rank[at]).max().unwrap_or(0)))
    }

    /// The same in so many rounds that none moves more rows than a rank has.
    pub fn in_rounds(self) -> Result<impl Iterator<Item = Result<Self>>> {
        let [moved, held] = self.load()?;
        let rounds = moved.div_ceil(held.max(LEAST_ROUND)).max(1);
        Ok((0..rounds).map(move |round| {
            let sent =
                self.sent.iter().map(|rows| rows.part(round, rounds)).collect::<Result<_>>()?;
            let arriving =
                Vec::from_iter(lens(&self.starts).map(|len| part_of(len, round, rounds).len()));
            let starts = Split::from_shares(&arriving).offsets().to_vec();
            Ok(Self { comm: self.comm.clone(), len: self.len, sent, starts })
        }))
    }

    pub fn send(&self, values: &Tensor) -> Result<Tensor> {
        self.send_each(|rows| rows.select(values, 0))
    }

    /// The rows that arrive, as a cloud. Without `ids` its ids mean nothing.
    pub fn send_cloud(&self, space: &Space, rows: &Tensor, ids: Option<&Ids>) -> Result<Cloud> {
        let ids = match ids {
            Some(ids) => Ids::List(self.send_each(|chosen| ids.select(chosen, rows.device()))?),
            None => Ids::From(0),
        };
        Cloud::new(space, self.send(rows)?, ids)
    }

    fn send_each(&self, select: impl Fn(&Rows) -> Result<Tensor>) -> Result<Tensor> {
        let parts: Vec<Tensor> = self.sent.iter().map(select).collect::<Result<_>>()?;
        join(&swap(&self.comm, &parts, lens(&self.starts))?, 0)
    }

    /// Returns a count for each row that arrived, and sums those of each row that was sent.
    pub fn return_counts(&self, counts: &Tensor) -> Result<Tensor> {
        let counts =
            swap(&self.comm, &cut(counts, &self.starts)?, self.sent.iter().map(Rows::len))?;
        add_rows(&self.sent.iter().zip(&counts).collect::<Vec<_>>(), 0, self.len)
    }

    /// Returns a list for each row that arrived, and merges it into the list of the row that was sent.
    pub fn return_lists(&self, answers: &Packed, lists: &mut Lists) -> Result<()> {
        let answers = self.swap_lists(answers, &self.starts, self.sent.iter().map(Rows::len))?;
        for (rows, answers) in self.sent.iter().zip(answers).filter(|(rows, _)| rows.len() > 0) {
            lists.merge(&rows.list(self.comm.device())?, answers)?;
        }
        Ok(())
    }

    /// Like `return_lists`, for some of the rows that arrived, in ascending order.
    pub fn return_some(&self, rows: &Tensor, answers: &Packed, lists: &mut Lists) -> Result<()> {
        let starts = locate(rows, &self.starts)?;
        let arriving = tell(&self.comm, lens(&starts))?;
        // Each sender learns which of its rows these are.
        let among = |(rows, &first)| cast(&with_each(&rows, Binary::Sub, first)?, DType::U32);
        let places = cut(rows, &starts)?.into_iter().zip(&self.starts).map(among);
        let places =
            swap(&self.comm, &places.collect::<Result<Vec<_>>>()?, arriving.iter().copied())?;
        let answers = self.swap_lists(answers, &starts, arriving.into_iter())?;
        for ((sent, places), answers) in self.sent.iter().zip(places).zip(answers) {
            if places.elem_count() > 0 {
                let places = Rows::List(vector(&places)?);
                lists.merge(&Ids::from(sent.clone()).select(&places, rows.device())?, answers)?;
            }
        }
        Ok(())
    }

    /// Sends the lists from `starts[i]` to rank `i`, and receives `arriving[i]` lists from it.
    fn swap_lists(
        &self,
        all: &Packed,
        starts: &[usize],
        arriving: impl Iterator<Item = usize>,
    ) -> Result<Vec<Packed>> {
        let (comm, cuts) = (&self.comm, read_at(&offsets(&all.lens)?, starts)?);
        let sizes = tell(comm, lens(&cuts))?;
        let lens = swap(comm, &cut(&all.lens, starts)?, arriving)?;
        let squared = swap(comm, &cut(&all.squared, &cuts)?, sizes.iter().copied())?;
        let ids = swap(comm, &cut(&all.ids, &cuts)?, sizes.into_iter())?;
        let parts = lens.into_iter().zip(squared).zip(ids);
        Ok(parts.map(|((lens, squared), ids)| Packed { lens, squared, ids }).collect())
    }
}

/// Tells each rank a number, and gives the numbers that they tell this one.
fn tell(comm: &Communicator, numbers: impl Iterator<Item = usize>) -> Result<Vec<usize>> {
    let numbers = into_id_tensor(numbers.collect(), comm.device())?;
    let parts = cut(&numbers, &Vec::from_iter(0..=comm.size()))?;
    tensor_ids(&join(&swap(comm, &parts, std::iter::repeat_n(1, comm.size()))?, 0)?)
}

/// An all-to-all in which `lens[i]` rows come from rank `i`.
fn swap(
    comm: &Communicator,
    parts: &[Tensor],
    lens: impl Iterator<Item = usize>,
) -> Result<Vec<Tensor>> {
    let shapes: Vec<Shape> = lens.map(|len| with_len(parts[0].dims(), 0, len).into()).collect();
    comm.all_to_all_into(parts, &shapes)
}

fn lens(cuts: &[usize]) -> impl Iterator<Item = usize> {
    cuts.array_windows().map(|[start, end]| end - start)
}
