//! A stable sort, and what is made of it.
//!
//! Along a sharded dim each rank sorts its share, and keeps what could be among the wanted. Many
//! lines are then divided among the ranks. A few are instead cut exactly where the result's shares
//! end, so that each value goes straight to its rank.

use candle_core::shape::Dim;
use candle_core::{D, DType, Shape, Tensor};

use super::lines::transpose;
use crate::comm::Communicator;
use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call_many, check_numbers};
use crate::error::{Error, Result, ensure};
use crate::local::cast::cast;
use crate::local::copy::{flatten, join, reshape};

use crate::local::dims::with_len;
use crate::local::ids::{id_tensor, tensor_ids};
use crate::local::number::accumulator;
use crate::local::order::{Order, key_bits};
use crate::local::rows::{Rows, cut};
use crate::local::sort::locate;
use crate::register;
use crate::sharding::{ReduceOp, Split};
use crate::tensor::{ShardTensor, Spec};

/// The bits of a key that one round of the search for a cut settles.
const DIGIT_BITS: u32 = 4;

/// The first values along the last dim when it is sorted, and their indices as u32. Equal values
/// keep their order, and NaN is the greatest.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sort {
    /// Whether the greatest comes first.
    pub descending: bool,
    /// How many values of each line are wanted.
    pub len: usize,
}

impl Op for Sort {
    const NAME: &str = "sort";

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_numbers(Self::NAME, inputs, 1)?;
        let len = inputs[0].dims().last().copied().unwrap_or(0);
        ensure!(u32::try_from(len).is_ok(), Self::NAME, "an index among {len} does not fit in u32");
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        let shape = Shape::from(inputs[0].dims().split_last()?.1).extend(&[self.len]);
        Some(vec![(shape.clone(), inputs[0].dtype()), (shape, DType::U32)])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (zeros, indices) = (backward.spec(0)?.zeros()?, backward.output(1)?);
        backward.each(|_| zeros.scatter_add(indices, &backward.grad()?, D::Minus1))
    }

    fn keep(&self) -> Keep {
        Keep::Outputs
    }
}

fn sort(op: &Sort, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (dim, order) = (inputs[0].rank() - 1, Order { descending: op.descending });
    let x = inputs[0].reduced()?.in_order(dim)?;
    let (&len, others) = x.local.dims().split_last().expect("a last dim");
    let lines: usize = others.iter().product();
    let ids = cast(&x.spec.rows(dim)?.list(x.device())?, DType::U32)?.broadcast_as((lines, len))?;
    let (mut sorted, mut sharding) =
        (order.sort([&reshape(&x.local, &[lines, len])?, &ids], op.len)?, x.sharding().clone());
    if let Some((axis, held)) = x.sharding().sharded(dim) {
        let (comm, ranks) = (x.mesh().axis_comm(axis)?, held.parts());
        let owned = if op.len == held.len() { held.clone() } else { Split::even(op.len, ranks) };
        let kept =
            Split::from_shares(&Vec::from_iter(held.shares().iter().map(|&len| len.min(op.len))));
        // The ranks of an axis have as many lines.
        sorted = match lines {
            _ if ranks == 1 || lines == 0 => sorted,
            _ if lines < ranks => by_cuts(comm, order, sorted, &owned)?,
            _ => by_lines(comm, order, sorted, [&kept, &owned])?,
        };
        sharding = sharding.with_split(dim, owned);
    }
    let output = |share: &Tensor| {
        let spec = Spec::new(with_len(x.dims(), dim, op.len), share.dtype(), x.mesh(), &sharding)?;
        ShardTensor::from_share(reshape(share, spec.local_shape().dims())?, spec)
    };
    Ok([output(&sorted[0])?, output(&sorted[1])?].into())
}

register!(Handler::new("merge", sort));

/// From this rank's sorted run of each line, values and ids, to its `owned` part of the whole lines.
fn by_lines(
    comm: &Communicator,
    order: Order,
    [values, ids]: [Tensor; 2],
    [kept, owned]: [&Split; 2],
) -> Result<[Tensor; 2]> {
    let lines = Split::even(values.dims()[0], comm.size());
    let whole = |runs: &Tensor| transpose(comm, runs, (1, kept), &lines);
    let [values, ids] = order.sort([&whole(&values)?, &whole(&ids)?], owned.len())?;
    let part = |whole: &Tensor| transpose(comm, whole, (0, &lines), owned);
    Ok([part(&values)?, part(&ids)?])
}

/// The same with the lines end to end, where each value goes straight to its rank.
fn by_cuts(
    comm: &Communicator,
    order: Order,
    runs: [Tensor; 2],
    owned: &Split,
) -> Result<[Tensor; 2]> {
    let mut merged = [Vec::new(), Vec::new()];
    for line in 0..runs[0].dims()[0] {
        let line = |x: &Tensor| flatten(&Rows::Range(line..line + 1).select(x, 0)?);
        let (values, ids) = (line(&runs[0])?, line(&runs[1])?);
        let cuts =
            find_cuts(comm, &order.keys(&values)?, key_bits(values.dtype()), owned.offsets())?;
        let trade = |run: &Tensor| join(&comm.all_to_all(&cut(run, &cuts)?)?, 0);
        let sorted = order.sort([&trade(&values)?, &trade(&ids)?], usize::MAX)?;
        merged.iter_mut().zip(sorted).for_each(|(all, line)| all.push(line));
    }
    Ok([join(&merged[0], 0)?, join(&merged[1], 0)?])
}

/// For each of `places` in the merger of all ranks' ascending keys, how many of this rank's come
/// before it. Equal keys are in the order of their ranks.
fn find_cuts(
    comm: &Communicator,
    keys: &Tensor,
    bits: u32,
    places: &[usize],
) -> Result<Vec<usize>> {
    // The key at a place is the greatest that has no more keys below it than that.
    let mut found = vec![0; places.len()];
    for shift in (0..bits).step_by(DIGIT_BITS as usize).rev() {
        let digits =
            |&key: &usize| (1..1 << DIGIT_BITS).map(move |digit: usize| key | digit << shift);
        let below = locate(keys, &Vec::from_iter(found.iter().flat_map(digits)))?;
        let below =
            tensor_ids(&comm.all_reduce(&id_tensor(&below, comm.device())?, ReduceOp::Sum)?)?;
        for ((key, place), below) in
            found.iter_mut().zip(places).zip(below.chunks((1 << DIGIT_BITS) - 1))
        {
            *key |= below.partition_point(|below| below <= place) << shift;
        }
    }
    let after = Vec::from_iter(found.iter().map(|key| key.wrapping_add(1)));
    let ends = locate(keys, &after)?.into_iter().zip(after);
    let ends = ends.map(|(end, after)| if after == 0 { keys.elem_count() } else { end });
    let equal = Vec::from_iter(locate(keys, &found)?.into_iter().zip(ends));
    let all = comm.all_gather_object(Sort::NAME, &equal)?;
    let cut = |(at, place): (usize, &usize)| {
        let of_rank = |(rank, equal): (usize, &Vec<(usize, usize)>)| {
            if rank < comm.rank() { equal[at].1 } else { equal[at].0 }
        };
        let (before, (start, end)) = (all.iter().enumerate().map(of_rank).sum(), equal[at]);
        end.min(start + place.saturating_sub(before))
    };
    Ok(places.iter().enumerate().map(cut).collect())
}

impl ShardTensor {
    /// The first `len` values along a dim when it is sorted, and their indices.
    #[track_caller]
    pub(super) fn sorted(&self, dim: usize, descending: bool, len: usize) -> Result<(Self, Self)> {
        let swap = |x: &Self| {
            if dim + 1 == x.rank() { Ok(x.clone()) } else { x.transpose(dim, D::Minus1) }
        };
        match &call_many(Sort { descending, len }, &[&swap(self)?])?[..] {
            [values, indices] => Ok((swap(values)?, swap(indices)?)),
            _ => Err(Error::invalid(Sort::NAME, "a handler must give two tensors")),
        }
    }

    /// The values sorted along the last dim, and their indices as u32. Equal values keep their
    /// order, and NaN is the greatest. If the dim is sharded, communicates the values and indices
    /// that change rank.
    #[track_caller]
    pub fn sort_last_dim(&self, ascending: bool) -> Result<(Self, Self)> {
        let dim = self.dim_index(Sort::NAME, D::Minus1)?;
        self.sorted(dim, !ascending, self.dims()[dim])
    }

    /// The indices of [`sort_last_dim`](Self::sort_last_dim), and communicates as that does.
    #[track_caller]
    pub fn arg_sort_last_dim(&self, ascending: bool) -> Result<Self> {
        Ok(self.sort_last_dim(ascending)?.1)
    }

    /// The `k` greatest values along a dim, from the greatest, and their indices as i64. Of equal
    /// values the first wins. If the dim is sharded, communicates up to `k` of each line from each rank.
    #[track_caller]
    pub fn topk(&self, k: usize, dim: impl Dim) -> Result<(Self, Self)> {
        let (dim, dims) = (self.dim_index("topk", dim)?, self.dims());
        ensure!(k <= dims[dim], "topk", "k = {k}, but dim {dim} of {dims:?} has fewer rows");
        let (values, indices) = self.sorted(dim, true, k)?;
        Ok((values, indices.to_dtype(DType::I64)?))
    }

    /// The value below which a fraction `q` of a dim lies, interpolated linearly, or NaN if there is
    /// one. The dim is dropped. Communicates as [`sort_last_dim`](Self::sort_last_dim).
    #[track_caller]
    pub fn quantile(&self, q: f64, dim: impl Dim) -> Result<Self> {
        const OP: &str = "quantile";
        let (dim, dims, dtype) = (self.dim_index(OP, dim)?, self.dims(), self.dtype());
        ensure!((0. ..=1.).contains(&q), OP, "q must be from 0 to 1, but is {q}");
        ensure!(dtype.is_float(), OP, "needs floats, but got {dtype:?}");
        ensure!(dims[dim] > 0, OP, "dim {dim} of {dims:?} has no elements");
        let (sorted, last) = (self.sorted(dim, false, dims[dim])?.0, dims[dim] - 1);
        let row = |row: usize| sorted.get_on_dim(dim, row)?.to_dtype(accumulator(dtype));
        let place = q * last as f64;
        let mut value = row(place as usize)?;
        if place.fract() > 0. {
            let next = row(place as usize + 1)?;
            let (gap, part) = (next.sub(&value)?, place.fract());
            // The first form is exact between equal values, and the second takes infinite ones.
            let (stepped, mixed) =
                ((&value + &gap * part)?, ((&value * (1. - part))? + next * part)?);
            value = gap.abs()?.lt(f64::INFINITY)?.where_cond(&stepped, &mixed)?;
        }
        let greatest = row(last)?;
        greatest.eq(&greatest)?.where_cond(&value, &greatest)?.to_dtype(dtype)
    }
}
