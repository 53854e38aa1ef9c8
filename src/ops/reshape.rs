//! Gives the same elements another shape.
//!
//! The old and the new dims fall into *groups* that hold the same elements. A share of a group's
//! first dim is a run of its elements, and so can be a share of the first dim on the other side.
//! That of a later dim is many runs, which are traded.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_core::shape::{Dim, ShapeWithOneHole};
use candle_core::{DType, Shape};

use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call, check_count};
use crate::error::{Error, Result, ensure};
use crate::local::copy::reshape;
use crate::register;
use crate::sharding::{Along, Sharding, Split};
use crate::tensor::{ShardTensor, Spec, check_size, refused, restripe};

/// The same elements in row-major order, under another shape.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reshape {
    /// The shape of the result.
    pub shape: Shape,
}

impl Op for Reshape {
    const NAME: &str = "reshape";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_count(Self::NAME, inputs, 1)
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(self.shape.clone(), inputs[0].dtype())])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        backward.each(|_| backward.grad()?.reshape(backward.spec(0)?.shape()))
    }

    fn keep(&self) -> Keep {
        Keep::Nothing
    }
}

struct Group {
    from: Range<usize>,
    to: Range<usize>,
    len: usize,
}

impl Group {
    /// How an axis that splits `dim` now shards this group before and after.
    fn place(&self, [from, to]: [&[usize]; 2], (dim, split): (usize, &Split)) -> [Along; 2] {
        let (ranks, is_first) = (split.parts(), dim == self.from.start);
        let after = |split: &Split| split.resized(self.len)?.resized(to[self.to.start]);
        if let Some(after) = after(split).filter(|_| is_first) {
            return [Along::shard(dim, split.clone()), Along::shard(self.to.start, after)];
        }
        // A dim with fewer rows than there are ranks would pile them up on some.
        let evenly = |dims: &[usize], range: &Range<usize>| {
            let dim = range.clone().rev().max_by_key(|&dim| dims[dim].min(ranks)).expect("a dim");
            (dim, Split::even(dims[dim], ranks))
        };
        // A share has a run for each row of the dims before it, and many would be slow to trade.
        let runs = || from[self.from.start..dim].iter().product::<usize>();
        let stays = is_first || (self.from.contains(&dim) && runs() < ranks);
        let (dim, split) = if stays { (dim, split.as_ranges()) } else { evenly(from, &self.from) };
        let aligned = after(&split).filter(|_| dim == self.from.start);
        let (new, after) =
            aligned.map_or_else(|| evenly(to, &self.to), |split| (self.to.start, split));
        [Along::shard(dim, split), Along::shard(new, after)]
    }
}

/// The groups of two shapes with as many elements, and some. A dim of length 1 that would begin
/// a group is one of its own, with such a dim of the other side if there is one.
fn groups(from: &[usize], to: &[usize]) -> Vec<Group> {
    let (mut groups, mut i, mut j) = (Vec::new(), 0, 0);
    while i < from.len() || j < to.len() {
        let (start, mut lens) = ((i, j), (1, 1));
        let ones = (from.get(i) == Some(&1), to.get(j) == Some(&1));
        (i, j) = (i + usize::from(ones.0), j + usize::from(ones.1));
        while (i, j) == start || lens.0 != lens.1 {
            if lens.0 <= lens.1 {
                (lens.0, i) = (lens.0 * from[i], i + 1);
            } else {
                (lens.1, j) = (lens.1 * to[j], j + 1);
            }
        }
        groups.push(Group { from: start.0..i, to: start.1..j, len: lens.0 });
    }
    groups
}

/// The group that each mesh axis will shard: its own if it can, or else the longest free one.
/// With none free, as when two sharded dims merge, the axis has to replicate.
fn assign(sharding: &Sharding, groups: &[Group]) -> Vec<Option<usize>> {
    let mut sharded: Vec<(usize, usize)> = sharding
        .axes()
        .iter()
        .zip(0..)
        .filter_map(|(along, axis)| Some((along.sharded()?.0, axis)))
        .collect();
    sharded.sort_unstable();
    let mut chosen = vec![None; sharding.axes().len()];
    for own_only in [true, false] {
        for &(dim, axis) in &sharded {
            let fits = |&index: &usize| {
                let group: &Group = &groups[index];
                let wanted = if own_only { group.from.contains(&dim) } else { group.len > 1 };
                wanted && !group.to.is_empty() && !chosen.contains(&Some(index))
            };
            chosen[axis] = chosen[axis]
                .or((0..groups.len()).filter(fits).max_by_key(|&index| groups[index].len));
        }
    }
    chosen
}

fn regroup(op: &Reshape, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (x, to) = (inputs[0], op.shape.dims());
    if x.elem_count() == 0 {
        let changed = |along: &Along| {
            along
                .sharded()
                .filter(|&(dim, split)| to.get(dim) != Some(&split.len()))
                .map(|_| Along::REPLICATE)
        };
        return Ok(ShardTensor::zeros(to, x.dtype(), x.mesh(), x.sharding().map(changed))?.into());
    }
    let groups = groups(x.dims(), to);
    let chosen = assign(x.sharding(), &groups);
    let (mut held, mut taken) = (x.sharding().clone(), x.sharding().clone());
    for (axis, along) in x.spec.axes().iter().enumerate() {
        let Some(now) = along.sharded() else { continue };
        let [before, after] = match chosen[axis] {
            Some(group) => groups[group].place([x.dims(), to], now),
            None => [Along::REPLICATE; 2],
        };
        (held, taken) = (held.with(axis, before), taken.with(axis, after));
    }
    let x = x.redistribute(held)?;
    let result = Spec::resolve(Reshape::NAME, op.shape.clone(), x.dtype(), x.mesh(), taken)?;
    let lens = groups.iter().map(|group| x.local.dims()[group.from.clone()].iter().product());
    let mut share = reshape(&x.local, &Vec::from_iter(lens))?;
    for (axis, &dim) in
        chosen.iter().enumerate().filter_map(|(axis, dim)| Some((axis, dim.as_ref()?)))
    {
        let stripes = |spec: &Spec, end: usize| {
            let (dim, split) = spec.axes()[axis].sharded().expect("the axis has a group");
            split.resized(spec.dims()[dim..end].iter().product()).expect("a multiple")
        };
        let Group { from, to, len } = &groups[dim];
        let stripes = [stripes(&x.spec, from.end), stripes(&result, to.end)];
        if stripes[0] != stripes[1] {
            share = restripe(x.mesh().axis_comm(axis)?, &share, dim, *len, &stripes)?;
        }
    }
    Ok(ShardTensor::from_share(reshape(&share, result.local_shape().dims())?, result)?.into())
}

register!(Handler::new("view", regroup));

impl ShardTensor {
    /// The same elements under another shape, in which one dim may be `()`.
    ///
    /// Merging a sharded dim with those after it, or splitting it where its shares end, moves
    /// nothing. Otherwise it communicates, and the result is still sharded if it has a dim for
    /// each mesh axis.
    #[track_caller]
    pub fn reshape(&self, shape: impl ShapeWithOneHole) -> Result<Self> {
        let unfit = |error| {
            let why = match Error::from(error) {
                // candle's own words call the shapes compatible.
                Error::Candle(candle_core::Error::ShapeMismatch { shape, .. }) => {
                    format!("{shape:?} has another number of elements")
                }
                error => error.to_string(),
            };
            Error::invalid(Reshape::NAME, format!("cannot reshape {:?}: {why}", self.dims()))
        };
        // candle multiplies the dims unchecked, and with overflow checks on it then panics.
        let shape = catch_unwind(AssertUnwindSafe(|| shape.into_shape(self.elem_count())));
        let too_large = |_| {
            Error::invalid(Reshape::NAME, "the shape is too large: a tensor has under 2^63 bytes")
        };
        let shape = shape.map_err(too_large)?.map_err(unfit)?;
        check_size(Reshape::NAME, shape.dims(), self.dtype())?;
        if shape == *self.shape() { Ok(self.clone()) } else { call(Reshape { shape }, &[self]) }
    }

    /// Merges the dims from `start` to `end`, both included. Communicates as [`reshape`](Self::reshape).
    #[track_caller]
    pub fn flatten(&self, start: impl Dim, end: impl Dim) -> Result<Self> {
        if self.rank() == 0 {
            return self.reshape(1);
        }
        let (start, end, dims) =
            (self.dim_index("flatten", start)?, self.dim_index("flatten", end)?, self.dims());
        ensure!(start <= end, "flatten", "dim {start} comes after dim {end}");
        self.reshape(
            [&dims[..start], &[dims[start..=end].iter().product()], &dims[end + 1..]].concat(),
        )
    }

    /// Merges the dims up to `end`. Communicates as [`reshape`](Self::reshape).
    #[track_caller]
    pub fn flatten_to(&self, end: impl Dim) -> Result<Self> {
        self.flatten(0, end)
    }

    /// Merges the dims from `start` on. Communicates as [`reshape`](Self::reshape).
    #[track_caller]
    pub fn flatten_from(&self, start: impl Dim) -> Result<Self> {
        self.flatten(start, self.rank().saturating_sub(1))
    }

    /// Merges all dims. Communicates as [`reshape`](Self::reshape).
    #[track_caller]
    pub fn flatten_all(&self) -> Result<Self> {
        self.reshape(self.elem_count())
    }

    /// Drops a dim if its length is 1. Communicates only if that dim is sharded.
    #[track_caller]
    pub fn squeeze(&self, dim: impl Dim) -> Result<Self> {
        let (dim, mut dims) = (self.dim_index("squeeze", dim)?, self.dims().to_vec());
        if dims[dim] == 1 {
            dims.remove(dim);
        }
        self.reshape(dims)
    }

    /// Inserts a dim of length 1. Does not communicate.
    #[track_caller]
    pub fn unsqueeze(&self, dim: impl Dim) -> Result<Self> {
        let dim = dim
            .to_index_plus_one(self.shape(), "unsqueeze")
            .map_err(|error| refused("unsqueeze", error))?;
        let mut dims = self.dims().to_vec();
        dims.insert(dim, 1);
        self.reshape(dims)
    }
}
