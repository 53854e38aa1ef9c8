//! Changes where a tensor's elements live, and nothing else.

use candle_core::{Shape, Tensor};

use super::blocks::move_blocks;
use super::route::Route;
use super::shard_tensor::ShardTensor;
use super::spec::Spec;
use super::tape;
use crate::comm::Scope;
use crate::error::{Result, ensure};
use crate::fingerprint::fingerprint;
use crate::local::cast::cast;
use crate::local::copy::join;
use crate::local::dims::with_len;
use crate::local::fill::identity;
use crate::local::indices::Indices;
use crate::local::kernel::Movable;
use crate::local::rows::Rows;
use crate::sharding::{Along, ReduceOp, Sharding, Split};

const OP: &str = "redistribute";

impl ShardTensor {
    /// The same tensor under another sharding. Communicates unless each rank already holds its
    /// new share. A `Shard` without a split keeps the one that the axis has, or else is even.
    ///
    /// ```
    /// # use shardtensor::{Launcher, Placement::Shard, ShardTensor, candle::{DType, Tensor}};
    /// Launcher::new().ranks(2).run(|world| {
    ///     let whole = Tensor::ones((4, 6), DType::F32, world.device())?;
    ///     let rows = ShardTensor::from_full(&whole, &world.mesh(), &[Shard(0)])?;
    ///     assert_eq!(rows.redistribute(&[Shard(1)])?.to_local()?.dims(), [4, 3]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn redistribute(&self, sharding: impl Into<Sharding>) -> Result<Self> {
        self.move_on_tape(
            OP,
            &self.spec.with_sharding(OP, sharding.into().inherit(self.sharding()))?,
        )
    }

    /// The same tensor with every sharded dim in even ranges. Communicates unless it is so.
    #[track_caller]
    pub fn rebalance(&self) -> Result<Self> {
        let even = self.spec.with_sharding("rebalance", Sharding::from(&self.placements()))?;
        self.move_on_tape("rebalance", &even)
    }

    /// The same tensor with all its rows on one rank, whose `to_local` is then the whole.
    /// Communicates, and stays on the tape.
    ///
    /// `root` counts within the mesh. The result is on the flattened mesh; a scalar is replicated.
    #[track_caller]
    pub fn to_root(&self, root: usize) -> Result<Self> {
        ensure!(root < self.mesh().size(), "to_root", "{:?} has no rank {root}", self.mesh());
        match self.rank() {
            0 => self.redistribute(self.sharding().reduced()),
            _ => self.move_on_tape("to_root", &self.spec.at_root("to_root", root)?),
        }
    }

    /// The same tensor with no reduction pending.
    #[track_caller]
    pub(crate) fn reduced(&self) -> Result<Self> {
        match self.sharding().is_partial() {
            true => self.redistribute(self.sharding().reduced()),
            false => Ok(self.clone()),
        }
    }

    /// The same tensor, whole on every rank.
    pub(crate) fn replicated(&self) -> Result<Self> {
        self.redistribute(self.mesh().replicated())
    }

    /// The same tensor with a dim in ranges if it is scattered, for ops that need its order.
    pub(crate) fn in_order(&self, dim: usize) -> Result<Self> {
        match self.sharding().split_of(dim).filter(|split| split.is_scattered()) {
            Some(split) => {
                self.redistribute(self.sharding().clone().with_split(dim, split.as_ranges()))
            }
            None => Ok(self.clone()),
        }
    }

    #[track_caller]
    pub(crate) fn move_on_tape(&self, op: &'static str, target: &Spec) -> Result<Self> {
        // Whether anything moves depends on the ranks, and what `grad` gives must not.
        if self.spec == *target {
            return Ok(self.alias());
        }
        let _scope = Scope::enter(op, fingerprint((self.lineage, target.fingerprint())));
        let mut moved = [self.with_edge(None).moved(target)?];
        if tape::wanted(&[self]) {
            // The value is unchanged, and so is its gradient. Backward gives that its sharding.
            tape::record(op, &[self], &mut moved, tape::identity);
        }
        let [moved] = moved;
        Ok(moved)
    }

    /// The same value under any spec on the same ranks, off the tape.
    #[track_caller]
    pub(crate) fn moved(&self, target: &Spec) -> Result<Self> {
        if self.spec == *target {
            return Ok(self.detach());
        }
        let lineage = fingerprint((self.lineage, target.fingerprint()));
        let _scope = Scope::enter(OP, lineage);
        // Whatever shrinks the share comes first, and whatever needs a list of ids comes last.
        let tensor = self.detach().keep_shares(target)?.reduce(target)?.keep_shares(target)?;
        let tensor = tensor.leave_lists(target)?.move_ranges(target)?;
        Ok(tensor.enter_lists(target)?.keep_terms(target)?.with_lineage(lineage))
    }

    /// `Replicate` to `Shard`, where no other axis splits the dim. Moves nothing.
    pub(super) fn keep_shares(self, target: &Spec) -> Result<Self> {
        self.each_axis(target, |tensor, axis, goal| {
            let Some((dim, split)) = tensor.free_dim(goal) else { return Ok(None) };
            if tensor.spec.axes()[axis] != Along::REPLICATE {
                return Ok(None);
            }
            let mut rows = split.rows(tensor.spec.part(axis), tensor.mesh().world().device())?;
            // The whole of `from_full` may be elsewhere.
            rows.move_to(tensor.device())?;
            Ok(Some((goal.clone(), rows.select(&tensor.local, dim)?)))
        })
    }

    /// `Partial` to `Shard` by a reduce-scatter where that is the goal, and else to `Replicate`.
    fn reduce(self, target: &Spec) -> Result<Self> {
        self.each_axis(target, |tensor, axis, goal| {
            let Some(op) = tensor.spec.axes()[axis].partial() else { return Ok(None) };
            let comm = tensor.mesh().axis_comm(axis)?;
            let Some((dim, split)) = tensor.free_dim(goal) else {
                return Ok(Some((Along::REPLICATE, comm.all_reduce(&tensor.local, op)?)));
            };
            let parts = (0..comm.size())
                .map(|part| Rows::Range(split.span(part)).select(&tensor.local, dim));
            let share = comm.reduce_scatter(&parts.collect::<Result<Vec<_>>>()?, op)?;
            Ok(Some((Along::shard(dim, split.as_ranges()), share)))
        })
    }

    /// A scattered split to the goal's split of the same dim, or else to ranges.
    fn leave_lists(self, target: &Spec) -> Result<Self> {
        self.each_axis(target, |tensor, axis, goal| match tensor.spec.axes()[axis].sharded() {
            Some((dim, split)) if split.is_scattered() => {
                let direct = goal.sharded().filter(|&(to, _)| to == dim);
                tensor.reroute(
                    axis,
                    dim,
                    direct.map_or_else(|| split.as_ranges(), |(_, split)| split.clone()),
                )
            }
            _ => Ok(None),
        })
    }

    /// Every other change at once, with ranges for the target's new lists and replicas for its
    /// new terms.
    fn move_ranges(self, target: &Spec) -> Result<Self> {
        let same_mesh = self.mesh() == target.mesh();
        let stage = target.axes().iter().enumerate().map(|(axis, goal)| {
            let now = same_mesh.then(|| &self.spec.axes()[axis]);
            match (now, goal.sharded()) {
                (Some(now), _) if now == goal => goal.clone(),
                (Some(now), Some((_, split)))
                    if split.is_scattered() && now.placement == goal.placement =>
                {
                    now.clone()
                }
                (_, Some((dim, split))) => Along::shard(dim, split.as_ranges()),
                (_, None) => Along::REPLICATE,
            }
        });
        let stage = target.with_sharding(OP, Sharding::from_axes(stage))?;
        if !same_mesh {
            return Self::from_share(
                move_blocks(self.mesh().comm()?, &self.local, &self.spec, &stage)?,
                stage,
            );
        }
        let changed: Vec<usize> = (0..stage.axes().len())
            .filter(|&axis| self.spec.axes()[axis] != stage.axes()[axis])
            .collect();
        let share = match changed[..] {
            [] => return Ok(self),
            [axis] if stage.axes()[axis] == Along::REPLICATE => self.all_gather(axis)?,
            _ => move_blocks(&self.mesh().comm_along(&changed)?, &self.local, &self.spec, &stage)?,
        };
        Self::from_share(share, stage)
    }

    /// Ranges to a scattered split of the same dim.
    fn enter_lists(self, target: &Spec) -> Result<Self> {
        self.each_axis(target, |tensor, axis, goal| match goal.sharded() {
            Some((dim, split)) => tensor.reroute(axis, dim, split.clone()),
            None => Ok(None),
        })
    }

    /// `Replicate` to `Partial`. Moves nothing: one rank keeps the value, and the rest add nothing.
    pub(super) fn keep_terms(self, target: &Spec) -> Result<Self> {
        self.each_axis(target, |tensor, axis, goal| {
            let Some(op) = goal.partial() else { return Ok(None) };
            let term = match op {
                ReduceOp::Sum | ReduceOp::Product if tensor.spec.part(axis) > 0 => {
                    identity(op, tensor.local.shape(), tensor.local.dtype(), tensor.device())?
                }
                _ => tensor.local.clone(),
            };
            Ok(Some((goal.clone(), term)))
        })
    }

    /// Lets `step` change each axis that is not yet as in the target. On the way to another mesh,
    /// the goal of every axis is to be done with its terms and lists.
    fn each_axis(
        mut self,
        target: &Spec,
        step: impl Fn(&Self, usize, &Along) -> Result<Option<(Along, Tensor)>>,
    ) -> Result<Self> {
        for axis in 0..self.spec.axes().len() {
            let goal =
                if self.mesh() == target.mesh() { &target.axes()[axis] } else { &Along::REPLICATE };
            if self.spec.axes()[axis] != *goal
                && let Some((along, local)) = step(&self, axis, goal)?
            {
                self.spec = self.spec.with_sharding(OP, self.sharding().with(axis, along))?;
                self.local = cast(&local, self.spec.local_dtype())?;
            }
        }
        Ok(self)
    }

    /// The dim and split of a goal that shards a dim which is still whole.
    fn free_dim<'a>(&self, goal: &'a Along) -> Option<(usize, &'a Split)> {
        goal.sharded().filter(|&(dim, _)| self.sharding().axis_of(dim).is_none())
    }

    fn reroute(&self, axis: usize, dim: usize, to: Split) -> Result<Option<(Along, Tensor)>> {
        let wanted = to.rows(self.spec.part(axis), self.device())?.list(self.device())?;
        let route = Route::to_indices(&self.spec, dim, &Indices::new(&wanted)?)?;
        Ok(Some((Along::shard(dim, to), route.gather(&self.local, dim)?)))
    }

    fn all_gather(&self, axis: usize) -> Result<Tensor> {
        let (dim, split) =
            self.spec.axes()[axis].sharded().expect("only shards are left to replicate");
        let shape = |share| Shape::from(with_len(self.local.dims(), dim, share));
        let shapes: Vec<Shape> = split.shares().into_iter().map(shape).collect();
        join(&self.mesh().axis_comm(axis)?.all_gather_into(&self.local, &shapes)?, dim)
    }
}
