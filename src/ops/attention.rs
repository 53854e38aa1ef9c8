//! Scaled dot-product attention. On a sharded sequence, blocks of keys and values go round a ring
//! while each rank keeps a running softmax for its queries.
//!
//! Under a causal mask late tokens cost more, so the ranks first trade tokens: each takes one run
//! from the front and its mirror image from the back. Every step of the ring is then balanced.

use std::ops::Range;

use candle_core::{DType, Shape, Tensor};

use crate::comm::Communicator;
use crate::dispatch::{Backward, Cast, Handler, Op, Outputs, call, check_floats};
use crate::error::{Result, ensure};
use crate::local::attention::{self, Running, Upstream};
use crate::local::binary::Binary;
use crate::local::cast::{cast, widen};
use crate::local::copy::{contiguous, join, reshape};
use crate::local::number::accumulator;
use crate::local::reduce::reduce;
use crate::local::rows::Rows;
use crate::register;
use crate::sharding::{Along, ReduceOp, Sharding, Split};
use crate::tensor::{Route, ShardTensor, Spec};

/// The dim of the tokens.
const TOKENS: usize = 2;
/// The heads go round the ring in so many turns, which divides the memory of what travels.
const TURNS: usize = 4;

/// `softmax(q kᵀ scale) v` of three inputs that are `[batch, heads, tokens, width]`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Attention {
    /// Whether query `i` sees only keys `0..=i`.
    pub causal: bool,
    /// What the scores are multiplied by.
    pub scale: f64,
}

/// The tokens that each rank of the ring works on.
struct Assignment {
    runs: Vec<Vec<Range<usize>>>,
    /// From the shares to those, if they differ.
    route: Option<Route>,
}

impl Assignment {
    fn new(spec: &Spec, ring: Option<&Communicator>, mirrored: bool) -> Result<Self> {
        let len = spec.dims()[TOKENS];
        let split =
            spec.sharding().split_of(TOKENS).cloned().unwrap_or_else(|| Split::even(len, 1));
        let (parts, halves) = (split.parts(), Split::even(len, 2 * split.parts()));
        let ring = ring.filter(|_| mirrored);
        let runs = |part| match ring {
            Some(_) => vec![halves.span(part), halves.span(2 * parts - 1 - part)],
            None => Vec::from_iter(Some(split.span(part))),
        };
        let route = ring.map(|ring| Route::to_runs(ring, &split, &runs)).transpose()?;
        Ok(Self { runs: (0..parts).map(runs).collect(), route })
    }

    /// The tokens that this rank works on, of some slabs of its share.
    fn take(&self, share: &Tensor, slabs: &Rows) -> Result<Tensor> {
        let share = slabs.select(share, 0)?;
        let taken =
            self.route.as_ref().map_or(Ok(share.clone()), |route| route.gather(&share, TOKENS))?;
        contiguous(&widen(&taken)?)
    }

    fn give_back(&self, rows: Tensor) -> Result<Tensor> {
        self.route.as_ref().map_or(Ok(rows.clone()), |route| route.reverse(&rows, TOKENS))
    }
}

/// One call, laid out on the ranks.
struct Plan<'a> {
    op: &'a Attention,
    /// The queries, keys and values, each where it must be.
    inputs: [ShardTensor; 3],
    result: Spec,
    ring: Option<Communicator>,
    queries: Assignment,
    keys: Assignment,
}

impl<'a> Plan<'a> {
    fn new(op: &'a Attention, [q, k, v]: [&ShardTensor; 3]) -> Result<Self> {
        let (of_queries, of_keys) = place(q.spec(), k.spec());
        let inputs =
            [q.redistribute(&of_queries)?, k.redistribute(&of_keys)?, v.redistribute(&of_keys)?];
        let (mesh, shape) = (q.mesh(), [&q.dims()[..3], &v.dims()[3..]].concat());
        let axis = of_queries.axis_of(TOKENS).filter(|&axis| mesh.shape()[axis] > 1);
        let ring = axis.map(|axis| mesh.axis_comm(axis).cloned()).transpose()?;
        let assign = |input: usize| Assignment::new(inputs[input].spec(), ring.as_ref(), op.causal);
        let (queries, keys) = (assign(0)?, assign(1)?);
        let result = Spec::new(shape, q.dtype(), mesh, of_queries)?;
        Ok(Self { op, inputs, result, ring, queries, keys })
    }

    fn steps(&self) -> usize {
        self.ring.as_ref().map_or(1, Communicator::size)
    }

    /// A share as `[slabs, heads of a slab, tokens, width]`.
    fn as_slabs(&self, x: &ShardTensor) -> Result<Tensor> {
        let (keys, dims) = (&self.inputs[1], x.local.dims());
        let slabs = dims[0] * keys.local.dims()[1];
        reshape(&x.local, &[slabs, x.dims()[1] / keys.dims()[1], dims[2], dims[3]])
    }

    /// The slabs of each turn.
    fn turns(&self) -> Vec<Rows> {
        let slabs = self.inputs[1].local.dims()[..2].iter().product::<usize>();
        let turns = Split::even(slabs, if self.ring.is_some() { slabs.clamp(1, TURNS) } else { 1 });
        (0..turns.parts()).map(|turn| Rows::Range(turns.span(turn))).collect()
    }

    /// Calls `visit` on this rank's queries with each rank's keys and values in turn. The next
    /// block travels meanwhile.
    fn go_round(
        &self,
        [q, k, v]: &[Tensor; 3],
        slabs: &Rows,
        mut visit: impl FnMut(&attention::Attention) -> Result<()>,
    ) -> Result<()> {
        let (me, steps) = (self.ring.as_ref().map_or(0, Communicator::rank), self.steps());
        let queries = &self.queries.take(q, slabs)?;
        let mut block = vec![self.keys.take(k, slabs)?, self.keys.take(v, slabs)?];
        for step in 0..steps {
            let onward = self.ring.as_ref().filter(|_| step + 1 < steps);
            let next = onward.map(|ring| ring.ring_shift(&block)).transpose()?;
            let keys = &self.keys.runs[(me + steps - step) % steps];
            let seen_by = |query: usize| {
                let end = if self.op.causal { query + 1 } else { usize::MAX };
                keys.iter().map(|run| (run.start..run.end.min(end)).len()).sum()
            };
            let seen =
                &self.queries.runs[me].iter().cloned().flatten().map(seen_by).collect::<Vec<_>>();
            let [queries, keys, values] = [queries, &block[0], &block[1]].map(Tensor::clone);
            visit(&attention::Attention { queries, keys, values, seen, scale: self.op.scale })?;
            block = next.map_or(Ok(block), |next| next.wait())?;
        }
        Ok(())
    }

    fn shares(&self) -> Result<[Tensor; 3]> {
        let [q, k, v] = &self.inputs;
        Ok([self.as_slabs(q)?, self.as_slabs(k)?, self.as_slabs(v)?])
    }

    fn forward(&self) -> Result<(ShardTensor, LogTotals)> {
        let (shares, mut results, mut log_totals) = (self.shares()?, Vec::new(), Vec::new());
        for slabs in self.turns() {
            let mut running: Option<Running> = None;
            self.go_round(&shares, &slabs, |block| {
                let new = block.forward()?;
                running = Some(match running.take() {
                    Some(old) => old.merge(new)?,
                    None => new,
                });
                Ok(())
            })?;
            let [result, log_total] = running.expect("a ring has a step").finish()?;
            results.push(self.queries.give_back(result)?);
            log_totals.push(log_total);
        }
        Ok((assemble(results, &self.result)?, LogTotals(log_totals)))
    }

    /// The gradients of a block follow it round the ring, one step behind, and so come home.
    fn backward(
        &self,
        g: &ShardTensor,
        y: &ShardTensor,
        log_totals: &LogTotals,
    ) -> Result<Vec<ShardTensor>> {
        let (shares, mut gradients) = (self.shares()?, [Vec::new(), Vec::new(), Vec::new()]);
        let (g, y) =
            (self.as_slabs(&g.moved(&self.result)?)?, self.as_slabs(&y.moved(&self.result)?)?);
        let add = |total: Option<&Tensor>, term: Tensor| {
            total.map_or(Ok(term.clone()), |total| Binary::Add.apply(total, &term))
        };
        for (slabs, log_total) in self.turns().iter().zip(&log_totals.0) {
            let [g_here, y_here] = [&g, &y].map(|x| widen(&slabs.select(x, 0)?));
            let overlap = reduce(&Binary::Mul.apply(&g_here?, &y_here?)?, &[3], ReduceOp::Sum, 1.)?;
            let upstream = Upstream {
                gradient: self.queries.take(&g, slabs)?,
                overlap: self.queries.take(&overlap, &Rows::Range(0..slabs.len()))?,
                log_total: contiguous(log_total)?,
            };
            let (mut of_queries, mut of_block, mut coming) = (None, Vec::new(), None);
            self.go_round(&shares, slabs, |block| {
                let [of_q, of_k, of_v] = block.backward(&upstream)?;
                of_queries = Some(add(of_queries.as_ref(), of_q)?);
                let earlier = coming.take().map_or(Ok(Vec::new()), crate::comm::Pending::wait)?;
                let sums = vec![add(earlier.first(), of_k)?, add(earlier.get(1), of_v)?];
                match &self.ring {
                    Some(ring) => coming = Some(ring.ring_shift(&sums)?),
                    None => of_block = sums,
                }
                Ok(())
            })?;
            let of_block = coming.map_or(Ok(of_block), |coming| coming.wait())?;
            let assignments = [&self.queries, &self.keys, &self.keys];
            for (input, rows) in of_queries.into_iter().chain(of_block).enumerate() {
                gradients[input].push(assignments[input].give_back(rows)?);
            }
        }
        gradients
            .into_iter()
            .zip(&self.inputs)
            .map(|(turns, x)| assemble(turns, x.spec()))
            .collect()
    }
}

/// For each turn, the logarithm of the softmax's denominator for the queries that this rank works on.
struct LogTotals(Vec<Tensor>);

fn assemble(turns: Vec<Tensor>, spec: &Spec) -> Result<ShardTensor> {
    let share = reshape(&join(&turns, 0)?, spec.local_shape().dims())?;
    ShardTensor::from_share(cast(&share, spec.dtype())?, spec.clone())
}

/// The shardings of the queries, and of the keys and values. Each mesh axis splits what it splits
/// of the queries, or else of the keys, unless that is the width.
fn place(q: &Spec, k: &Spec) -> (Sharding, Sharding) {
    let group = q.dims()[1] / k.dims()[1];
    let (mut queries, mut keys) = (q.mesh().replicated(), q.mesh().replicated());
    for (axis, &ranks) in q.mesh().shape().iter().enumerate() {
        let now = [q, k].map(|spec| spec.axes()[axis].sharded());
        let Some((wish, _)) = now[0].or(now[1]) else { continue };
        // With fewer heads of keys than ranks, a few ranks would get all queries.
        let free = |&dim: &usize| {
            dim < 3 && queries.axis_of(dim).is_none() && (dim != 1 || k.dims()[1] >= ranks)
        };
        let Some(dim) = [wish, TOKENS, 1, 0].into_iter().find(free) else { continue };
        let [of_q, of_k] = now.map(|now| now.filter(|now| now.0 == dim).map(|now| now.1));
        let even = |spec: &Spec| Split::even(spec.dims()[dim], ranks);
        let splits = match dim {
            0 => [(); 2].map(|()| of_q.or(of_k).cloned().unwrap_or_else(|| even(q))),
            1 => {
                // The heads that share their keys stay together.
                let whole = of_q.and_then(|split| split.as_ranges().resized(k.dims()[1]));
                let of_k = whole.or(of_k.map(Split::as_ranges)).unwrap_or_else(|| even(k));
                let shares: Vec<usize> = of_k.shares().iter().map(|share| share * group).collect();
                [Split::from_shares(&shares), of_k]
            }
            _ => [(of_q, q), (of_k, k)]
                .map(|(now, spec)| now.map_or_else(|| even(spec), Split::as_ranges)),
        };
        let [of_q, of_k] = splits.map(|split| Along::shard(dim, split));
        (queries, keys) = (queries.with(axis, of_q), keys.with(axis, of_k));
    }
    (queries, keys)
}

impl Op for Attention {
    const NAME: &str = "attention";

    fn cast(&self) -> Cast {
        Cast::Narrow
    }

    fn check(&self, inputs: &[&Spec]) -> Result<()> {
        check_floats(Self::NAME, inputs, 3)?;
        let [q, k, v] = [0, 1, 2].map(|input| inputs[input].dims());
        let shapes = || format!("the queries are {q:?}, the keys {k:?} and the values {v:?}");
        ensure!(
            [q, k, v].iter().all(|dims| dims.len() == 4) && !k[1..].contains(&0) && v[3] > 0,
            Self::NAME,
            "each input must be [batch, heads, tokens, width], with at least one key, but {}",
            shapes()
        );
        ensure!(
            (q[0], q[3]) == (k[0], k[3]) && k[..3] == v[..3] && q[1].is_multiple_of(k[1]),
            Self::NAME,
            "each key needs a value, and the batch and width of the queries, whose heads must be a multiple of its own, but {}",
            shapes()
        );
        ensure!(self.scale.is_finite(), Self::NAME, "the scale cannot be {}", self.scale);
        Ok(())
    }

    fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
        Some(vec![(
            Shape::from(&inputs[0].dims()[..3]).extend(&inputs[2].dims()[3..]),
            inputs[0].dtype(),
        )])
    }

    fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        if backward.is_recorded() {
            return self.composed_gradient(backward);
        }
        let plan = Plan::new(self, [backward.input(0)?, backward.input(1)?, backward.input(2)?])?;
        let (g, y) = (backward.grad()?, backward.output(0)?);
        let gradients = match backward.saved() {
            Some(log_totals) => plan.backward(&g, y, log_totals)?,
            None => plan.backward(&g, y, &plan.forward()?.1)?,
        };
        Ok(gradients.into_iter().map(Some).collect())
    }
}

impl Attention {
    /// It stores the scores of this rank's queries.
    fn composed_gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (of_queries, of_keys) = place(backward.spec(0)?, backward.spec(1)?);
        let heads = backward.spec(1)?.dims()[1];
        // As `[batch, heads of keys, heads that share them, tokens, width]`.
        let grouped = |x: &ShardTensor, sharding: &Sharding| {
            let (batch, all, tokens, width) = x.dims4()?;
            let x = x.redistribute(sharding)?.to_dtype(accumulator(x.dtype()))?;
            x.reshape((batch, heads, all / heads, tokens, width))
        };
        let (q, g) =
            (grouped(backward.input(0)?, &of_queries)?, grouped(&backward.grad()?, &of_queries)?);
        let (k, v) =
            (grouped(backward.input(1)?, &of_keys)?, grouped(backward.input(2)?, &of_keys)?);
        let mut scores = (q.broadcast_matmul(&k.t()?)? * self.scale)?.reduced()?;
        if self.causal {
            let [query, key] = [3, 4].map(|dim| scores.spec().positions_along(dim, DType::I64));
            scores = scores.masked_fill(&key?.broadcast_gt(&query?)?, f64::NEG_INFINITY)?;
        }
        let weights = scores.softmax(4)?;
        let of_weights = g.broadcast_matmul(&v.t()?)?.reduced()?;
        let mean = of_weights.mul(&weights)?.sum_keepdim(4)?.reduced()?;
        let of_scores = (of_weights.broadcast_sub(&mean)?.mul(&weights)? * self.scale)?;
        backward.each(|input| {
            let gradient = match input {
                0 => of_scores.broadcast_matmul(&k)?,
                1 => of_scores.t()?.matmul(&q)?.sum(2)?,
                _ => weights.t()?.matmul(&g)?.sum(2)?,
            };
            let x = backward.spec(input)?;
            gradient.reshape(x.shape())?.to_dtype(x.dtype())
        })
    }
}

fn by_ring(op: &Attention, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let (y, log_totals) = Plan::new(op, [inputs[0], inputs[1], inputs[2]])?.forward()?;
    Ok(Outputs::from(y).save(log_totals))
}

register!(Handler::new("ring", by_ring));

impl ShardTensor {
    /// The attention of these queries to `keys` and `values`, all `[batch, heads, tokens, width]`.
    ///
    /// If `causal`, query `i` sees keys `0..=i`. The scale is `1 / √width` unless given. Keys and
    /// values may have fewer heads, each of which serves a run of the queries' heads. If the tokens
    /// are sharded, it communicates each rank's keys and values to every other, one block at a time.
    #[track_caller]
    pub fn scaled_dot_product_attention(
        &self,
        keys: &Self,
        values: &Self,
        causal: bool,
        scale: Option<f64>,
    ) -> Result<Self> {
        let width = self.dims().last().map_or(1., |&width| width as f64);
        call(
            Attention { causal, scale: scale.unwrap_or(width.sqrt().recip()) },
            &[self, keys, values],
        )
    }
}
