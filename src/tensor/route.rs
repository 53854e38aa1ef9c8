//! A plan that says which rows go to which rank.

use std::fmt;
use std::ops::Range;

use candle_core::{Shape, Tensor};

use super::shard_tensor::ShardTensor;
use super::spec::Spec;
use crate::comm::{Communicator, Pending, Scope};
use crate::error::{Error, Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::add_rows::Adder;
use crate::local::binary::Binary;
use crate::local::cast::{cast, widen};
use crate::local::copy::{compact, join, to_device};
use crate::local::dims::{part_of, with_len};
use crate::local::indices::{Indices, with_each};
use crate::local::rows::{Rows, cut};
use crate::local::sort::locate;
use crate::sharding::{Split, overlap};

const OP: &str = "route";

/// Fewer rows than these are not worth a round of their own.
const LEAST_ROUND: usize = 1 << 10;

/// A plan by which each rank gets the rows that it wants of a sharded dim.
///
/// Forward it gathers them, and each row crosses to a rank once, however often it is wanted there.
/// Reversed it adds rows into their owners, which is the gradient. Making a route and running it
/// both communicate, along one mesh axis. Keep it to run it again.
///
/// ```
/// # use shardtensor::{Launcher, Placement::Shard, Route, ShardTensor, candle::Tensor};
/// Launcher::new().ranks(2).run(|world| {
///     let whole = Tensor::new(&[0f32, 10., 20., 30.], world.device())?;
///     let x = ShardTensor::from_full(&whole, &world.mesh(), &[Shard(0)])?;
///     let route = Route::to_rows_of(x.spec(), 0, &[3, 0, 3])?;
///     assert_eq!(route.forward(&x, 0)?.to_vec1::<f32>()?, [30., 0., 30.]);
///     Ok(())
/// })?;
/// # Ok::<(), shardtensor::Error>(())
/// ```
pub struct Route {
    comm: Communicator,
    split: Split,
    /// Tells this route from the group's others, in headers.
    serial: u64,
    /// The local rows that each rank gets from this one.
    sends: Vec<Rows>,
    /// How many rows come from each rank.
    arrivals: Split,
    /// The wanted rows, among those that arrive.
    places: Rows,
    /// In how many rounds the rows travel. Many ranks may want the same rows of one.
    rounds: usize,
    /// What the reverse keeps: for `places`, and for `sends`.
    adders: [Adder; 2],
}

impl Route {
    /// The route to the rows with these global ids, along a sharded dim of tensors like `spec`.
    /// Each rank lists its own, in any order and with any repeats.
    #[track_caller]
    pub fn to_rows_of(spec: &Spec, dim: usize, wanted: &[usize]) -> Result<Self> {
        Self::to_indices(spec, dim, &Indices::upload(wanted, spec.mesh().world().device())?)
    }

    #[track_caller]
    pub(crate) fn to_indices(spec: &Spec, dim: usize, wanted: &Indices) -> Result<Self> {
        let sharded = spec.sharding().sharded(dim);
        let (axis, split) = sharded
            .ok_or_else(|| Error::invalid(OP, format!("dim {dim} of {spec:?} is not sharded")))?;
        Self::new(spec.mesh().axis_comm(axis)?, split, wanted)
    }

    /// The ids stay on the device. The host learns a few numbers for each rank.
    pub(crate) fn new(comm: &Communicator, split: &Split, wanted: &Indices) -> Result<Self> {
        let _scope = Scope::enter(OP, fingerprint(split));
        if let Some((_, id)) = wanted.first_beyond(split.len())? {
            let op = Scope::current().map_or(OP, |(op, _)| op);
            return Err(
                comm.fail(op, format!("index {id} is out of range for {} rows", split.len()))
            );
        }
        let (positions, own) = (split.positions(comm, wanted)?, split.span(comm.rank()));
        // If nothing crosses, picking the rows once is enough.
        let stays = positions.lie_in(&own);
        let (rows, places) = match stays {
            true => (Rows::Range(0..0).select(&positions.list, 0)?, Rows::Range(0..wanted.len())),
            false => positions.distinct()?,
        };
        let requests = cut(&rows, &locate(&rows, split.offsets())?)?;
        let lens = |lists: &[Tensor]| lists.iter().map(Tensor::elem_count).collect::<Vec<_>>();
        let (mut arrivals, asked) = (lens(&requests), comm.all_to_all(&requests)?);
        let local = with_each(&join(&asked, 0)?, Binary::Sub, own.start)?;
        let mut sends = Rows::runs(&local, Split::from_shares(&lens(&asked)).offsets())?;
        let (sent, wanted_here) = (local.elem_count(), wanted.len());
        let all = comm.all_gather_object(OP, &[sent, wanted_here])?;
        let [most_sent, most_wanted] =
            [0, 1].map(|at| all.iter().map(|rank| rank[at]).max().unwrap_or(0));
        let rounds =
            most_sent.div_ceil((2 * most_wanted.max(split.largest())).max(LEAST_ROUND)).max(1);
        if stays {
            (sends[comm.rank()], arrivals[comm.rank()]) =
                (positions.rows_from(own.start)?, wanted.len());
        }
        Ok(Self {
            comm: comm.clone(),
            split: split.clone(),
            serial: comm.serial(OP)?,
            sends,
            arrivals: Split::from_shares(&arrivals),
            places,
            rounds,
            adders: Default::default(),
        })
    }

    /// The route to the ascending runs of rows that `runs` lists for each rank, from ranges. Every
    /// rank can work out what the others want, so making it does not communicate.
    pub(crate) fn to_runs(
        comm: &Communicator,
        split: &Split,
        runs: &dyn Fn(usize) -> Vec<Range<usize>>,
    ) -> Result<Self> {
        let between = |owner: usize, rank: usize| -> Vec<Range<usize>> {
            let held = runs(rank).into_iter().map(|run| overlap(&run, &split.span(owner)));
            held.filter(|run| !run.is_empty()).collect()
        };
        let send = |rank| match &between(comm.rank(), rank)[..] {
            [run] => Ok(Rows::Range(run.clone())),
            runs => Rows::new(&runs.iter().cloned().flatten().collect::<Vec<_>>(), comm.device()),
        };
        let count = |owner| between(owner, comm.rank()).iter().map(Range::len).sum();
        let arrivals = Split::from_shares(&(0..comm.size()).map(count).collect::<Vec<_>>());
        Ok(Self {
            comm: comm.clone(),
            split: split.clone(),
            serial: fingerprint((split, (0..comm.size()).map(runs).collect::<Vec<_>>())),
            sends: (0..comm.size()).map(send).collect::<Result<_>>()?,
            places: Rows::Range(0..arrivals.len()),
            arrivals,
            rounds: 1,
            adders: Default::default(),
        })
    }

    /// The rows that this rank wanted, of a tensor whose `dim` is split as the route's was.
    #[track_caller]
    pub fn forward(&self, tensor: &ShardTensor, dim: usize) -> Result<Tensor> {
        self.check(tensor, dim)?;
        let _scope = Scope::enter(OP, tensor.lineage);
        self.gather(&tensor.to_local()?, dim)
    }

    /// Begins [`forward`](Self::forward), and returns while the rows travel. If many ranks want the
    /// same rows, those travel in rounds, and only during the wait.
    #[track_caller]
    pub fn start(&self, tensor: &ShardTensor, dim: usize) -> Result<PendingRows<'_>> {
        self.check(tensor, dim)?;
        let _scope = Scope::enter(OP, tensor.lineage);
        Ok(PendingRows { lineage: tensor.lineage, ..self.start_gather(&tensor.to_local()?, dim)? })
    }

    fn check(&self, tensor: &ShardTensor, dim: usize) -> Result<()> {
        let axis = tensor
            .sharding()
            .axis_of(dim)
            .filter(|_| tensor.sharding().split_of(dim) == Some(&self.split));
        let comm = axis.map(|axis| tensor.mesh().axis_comm(axis)).transpose()?;
        ensure!(
            comm.is_some_and(|comm| comm.id() == self.comm.id()),
            OP,
            "{self:?} does not fit dim {dim} of {tensor}"
        );
        ensure!(
            std::ptr::eq(tensor.mesh().comm()?.endpoint(), self.comm.endpoint()),
            OP,
            "the route and the tensor are of different worlds"
        );
        Ok(())
    }

    /// Adds a row for each that this rank wanted into its owner, and gives this rank's share of the
    /// sums. Floats narrower than f32 are summed in f32.
    #[track_caller]
    pub fn reverse(&self, rows: &Tensor, dim: usize) -> Result<Tensor> {
        if rows.dims().get(dim) != Some(&self.places.len()) {
            let reason = format!(
                "{} rows were wanted, which dim {dim} of {:?} does not have",
                self.places.len(),
                rows.dims()
            );
            return Err(self.comm.fail(OP, reason));
        }
        let _scope = self.scope(rows, dim);
        let (dtype, len) = (rows.dtype(), self.split.share(self.comm.rank()));
        let mut rows = to_device(rows, self.comm.device())?;
        if self.comm.size() > 1 {
            rows = widen(&rows)?;
        }
        let sums = self.adders[0].add(&[(&self.places, &rows)], dim, self.arrivals.len())?;
        let terms_of = |round| {
            let arrivals = (0..self.comm.size()).map(|rank| Rows::Range(self.arrivals.span(rank)));
            let parts = arrivals.map(|rows| rows.part(round, self.rounds)?.select(&sums, dim));
            let sends = self.sends_in(round)?;
            let shapes = shapes(&sums, dim, sends.iter().map(Rows::len));
            let terms = self.comm.all_to_all_into(&parts.collect::<Result<Vec<_>>>()?, &shapes)?;
            let adder = if round == 0 { &self.adders[1] } else { &Adder::default() };
            adder.add(&sends.iter().zip(&terms).collect::<Vec<_>>(), dim, len)
        };
        let add = |total: Tensor, round| Binary::Add.apply(&total, &terms_of(round)?);
        cast(&(1..self.rounds).try_fold(terms_of(0)?, add)?, dtype)
    }

    /// [`forward`](Self::forward) on a share.
    pub(crate) fn gather(&self, share: &Tensor, dim: usize) -> Result<Tensor> {
        self.places.select(&join(&self.pieces(share, dim)?, dim)?, dim)
    }

    /// The distinct rows that come from each rank, in one piece or more.
    pub(crate) fn pieces(&self, share: &Tensor, dim: usize) -> Result<Vec<Tensor>> {
        let _scope = self.scope(share, dim);
        if self.rounds == 1 {
            let (parts, shapes) = self.round(0, share, dim)?;
            return self.comm.all_to_all_into(&parts, &shapes);
        }
        // Between threads a piece is its sender's buffer, so it is copied, and the sender frees that.
        let (mut pieces, mut _sent) = (vec![Vec::new(); self.comm.size()], Vec::new());
        for round in 0..self.rounds {
            let (parts, shapes) = self.round(round, share, dim)?;
            for (pieces, piece) in
                pieces.iter_mut().zip(self.comm.all_to_all_into(&parts, &shapes)?)
            {
                pieces.push(compact(&piece)?);
            }
            _sent = parts;
        }
        Ok(pieces.concat())
    }

    /// [`start`](Self::start) on a share.
    pub(crate) fn start_gather(&self, share: &Tensor, dim: usize) -> Result<PendingRows<'_>> {
        let pending = self.departure(share, dim)?;
        Ok(PendingRows { route: self, share: share.clone(), dim, lineage: 0, pending })
    }

    /// Begins [`pieces`](Self::pieces), unless they travel in rounds.
    pub(crate) fn departure(&self, share: &Tensor, dim: usize) -> Result<Option<Pending>> {
        let begin = || {
            let _scope = self.scope(share, dim);
            let (parts, shapes) = self.round(0, share, dim)?;
            self.comm.start_all_to_all(&parts, &shapes)
        };
        (self.rounds == 1).then(begin).transpose()
    }

    /// Ends it.
    pub(crate) fn arrival(
        &self,
        pending: Option<Pending>,
        share: &Tensor,
        dim: usize,
    ) -> Result<Vec<Tensor>> {
        pending.map_or_else(|| self.pieces(share, dim), Pending::wait)
    }

    fn sends_in(&self, round: usize) -> Result<Vec<Rows>> {
        self.sends.iter().map(|rows| rows.part(round, self.rounds)).collect()
    }

    /// What goes to each rank in a round, and the shape of what comes from each.
    fn round(&self, round: usize, share: &Tensor, dim: usize) -> Result<(Vec<Tensor>, Vec<Shape>)> {
        let parts = self.sends_in(round)?.into_iter().map(|rows| rows.select(share, dim));
        let lens =
            self.arrivals.shares().into_iter().map(|len| part_of(len, round, self.rounds).len());
        Ok((parts.collect::<Result<_>>()?, shapes(share, dim, lens)))
    }

    /// Makes headers tell routes apart, and rows of different shapes.
    fn scope(&self, rows: &Tensor, dim: usize) -> Scope {
        Scope::enter(OP, fingerprint((self.serial, dim, with_len(rows.dims(), dim, 0))))
    }
}

/// The rows of a [`Route`] that has been [started](Route::start).
#[must_use = "the rows arrive through `wait`"]
pub struct PendingRows<'a> {
    route: &'a Route,
    share: Tensor,
    dim: usize,
    lineage: u64,
    pending: Option<Pending>,
}

impl PendingRows<'_> {
    /// The rows that this rank wanted. Every rank of the route waits, in the same order.
    #[track_caller]
    pub fn wait(self) -> Result<Tensor> {
        let (route, dim, _scope) = (self.route, self.dim, Scope::enter(OP, self.lineage));
        route.places.select(&join(&route.arrival(self.pending, &self.share, dim)?, dim)?, dim)
    }
}

impl Split {
    /// The position of each of some ids, which are in range. Communicates if the split is scattered.
    pub(crate) fn positions(&self, comm: &Communicator, ids: &Indices) -> Result<Indices> {
        let Some((scatter, block)) = self.scatter() else { return Ok(ids.clone()) };
        let look_up = |entries: &Indices| {
            // The split may come from an earlier job, on another device.
            let directory = to_device(&scatter.directory, comm.device())?;
            Route::new(comm, &self.pages(block), entries)?.gather(&directory, 0)
        };
        if block == 1 {
            return Indices::new(&look_up(ids)?);
        }
        // The rows of a block move together.
        let entries = with_each(&ids.list, Binary::Div, block)?;
        let moves = Binary::Sub.apply(&look_up(&Indices::new(&entries)?)?, &entries)?;
        Indices::new(&Binary::Add.apply(&ids.list, &with_each(&moves, Binary::Mul, block)?)?)
    }
}

fn shapes(like: &Tensor, dim: usize, lens: impl IntoIterator<Item = usize>) -> Vec<Shape> {
    lens.into_iter().map(|len| with_len(like.dims(), dim, len).into()).collect()
}

/// The same on every rank, so that an op may hold a route.
impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a route from {:?}", self.split)
    }
}
