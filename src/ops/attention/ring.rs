//! On a sharded sequence, blocks of keys and values go round a ring while each rank keeps a running
//! softmax for its queries.
//!
//! Under a causal mask late tokens cost more, so the ranks first trade tokens: each takes one run
//! from the front and its mirror image from the back. Every step of the ring is then balanced.

use candle_core::{DType, Tensor};

use super::settings::Settings;
use crate::comm::{Communicator, Pending};
use crate::error::Result;
use crate::local::attention::{Attention, Dropout, Mask, Running, Tokens, Upstream, overlap};
use crate::local::binary::Binary;
use crate::local::cast::cast;
use crate::local::copy::{contiguous, join};
use crate::local::number::accumulator;
use crate::local::rows::Rows;
use crate::sharding::{Along, Sharding, Split};
use crate::tensor::{Route, ShardTensor, Spec};

/// The dim of the tokens.
const TOKENS: usize = 2;
/// The samples or the heads go round the ring in so many turns, which divides the memory of what travels.
const TURNS: usize = 4;

/// The tokens that each rank of the ring works on.
struct Assignment {
    tokens: Vec<Tokens>,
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
            Some(_) => [halves.span(part), halves.span(2 * parts - 1 - part)],
            None => [split.span(part), len..len],
        };
        let route =
            ring.map(|ring| Route::to_runs(ring, &split, &|part| runs(part).into())).transpose()?;
        Ok(Self { tokens: (0..parts).map(runs).map(Tokens).collect(), route })
    }

    /// The tokens that this rank works on, from its share.
    fn take(&self, share: Tensor) -> Result<Tensor> {
        self.route.as_ref().map_or(Ok(share.clone()), |route| route.gather(&share, TOKENS))
    }

    fn give_back(&self, rows: Tensor) -> Result<Tensor> {
        self.route.as_ref().map_or(Ok(rows.clone()), |route| route.reverse(&rows, TOKENS))
    }
}

/// One call, laid out on the ranks.
pub(super) struct Plan<'a> {
    settings: &'a Settings,
    /// The queries, keys and values, each where it must be.
    inputs: [ShardTensor; 3],
    /// Each with the rows of this rank's queries, and all keys.
    masks: Vec<ShardTensor>,
    result: Spec,
    ring: Option<Communicator>,
    queries: Assignment,
    keys: Assignment,
    /// The dim that the turns divide, and how they divide the keys' share of it.
    dim: usize,
    turns: Split,
}

/// For each turn, those of the softmax of the queries that this rank works on; and where the queries and keys were.
pub(super) struct Statistics(Vec<Tensor>, [Spec; 2]);

impl<'a> Plan<'a> {
    pub fn new(settings: &'a Settings, inputs: &[&ShardTensor]) -> Result<Self> {
        let (q, k, v) = (inputs[0], inputs[1], inputs[2]);
        let (of_queries, of_keys) = place(q.spec(), k.spec(), settings);
        let masks = inputs[3..]
            .iter()
            .map(|mask| mask.redistribute(of_mask(&of_queries, mask.dims())))
            .collect::<Result<_>>()?;
        let inputs =
            [q.redistribute(&of_queries)?, k.redistribute(&of_keys)?, v.redistribute(&of_keys)?];
        let (mesh, shape) = (q.mesh(), [&q.dims()[..3], &v.dims()[3..]].concat());
        let axis = of_queries.axis_of(TOKENS).filter(|&axis| mesh.shape()[axis] > 1);
        let ring = axis.map(|axis| mesh.axis_comm(axis).cloned()).transpose()?;
        let assign =
            |input: usize| Assignment::new(inputs[input].spec(), ring.as_ref(), settings.causal);
        let (queries, keys, local) = (assign(0)?, assign(1)?, inputs[1].local.dims());
        let dim = usize::from(local[1] > local[0]);
        let turns =
            Split::even(local[dim], if ring.is_some() { local[dim].clamp(1, TURNS) } else { 1 });
        let result = Spec::new(shape, q.dtype(), mesh, of_queries)?;
        Ok(Self { settings, inputs, masks, result, ring, queries, keys, dim, turns })
    }

    fn specs(&self) -> [Spec; 2] {
        [0, 1].map(|input| self.inputs[input].spec.clone())
    }

    /// An override may have handed its call on under another sharding.
    pub fn fits(&self, statistics: &Statistics) -> bool {
        statistics.1 == self.specs()
    }

    fn steps(&self) -> usize {
        self.ring.as_ref().map_or(1, Communicator::size)
    }

    /// The samples or heads of a turn, among those of a tensor's share.
    fn span(&self, x: &ShardTensor, turn: usize) -> std::ops::Range<usize> {
        let (keys, each) =
            (self.turns.span(turn), x.dims()[self.dim] / self.inputs[1].dims()[self.dim].max(1));
        keys.start * each..keys.end * each
    }

    fn part(&self, x: &ShardTensor, turn: usize) -> Result<Tensor> {
        Rows::Range(self.span(x, turn)).select(&x.local, self.dim)
    }

    /// This rank's queries of a turn, with its own keys and values.
    fn first_block(&self, turn: usize) -> Result<Attention> {
        let ([q, k, v], &Settings { causal, scale, dropout, .. }) = (&self.inputs, self.settings);
        let mut masks = Vec::new();
        for (mask, &kind) in self.masks.iter().zip(&self.settings.masks) {
            let rows = if mask.dims()[self.dim] == 1 {
                mask.local.clone()
            } else {
                self.part(mask, turn)?
            };
            masks.push(Mask {
                kind,
                values: if mask.dims()[TOKENS] == 1 { rows } else { self.queries.take(rows)? },
            });
        }
        let dropout = dropout.map(|(stream, p)| {
            let [heads, queries, keys] =
                [q.dims()[1], q.dims()[TOKENS], k.dims()[TOKENS]].map(|len| len as u64);
            let strides = [heads * queries * keys, queries * keys, keys];
            let first = |dim| {
                q.spec.span(dim).start + if dim == self.dim { self.span(q, turn).start } else { 0 }
            };
            Dropout {
                stream,
                p,
                start: first(0) as u64 * strides[0] + first(1) as u64 * strides[1],
                strides,
            }
        });
        let me = self.ring.as_ref().map_or(0, Communicator::rank);
        Ok(Attention {
            queries: self.queries.take(self.part(q, turn)?)?,
            keys: self.keys.take(self.part(k, turn)?)?,
            values: self.keys.take(self.part(v, turn)?)?,
            tokens: [self.queries.tokens[me].clone(), self.keys.tokens[me].clone()],
            causal,
            scale,
            masks,
            dropout,
        })
    }

    /// Calls `visit` on this rank's queries with each rank's keys and values in turn, and with whether they
    /// are the last. The next block travels meanwhile.
    fn go_round(
        &self,
        turn: usize,
        mut visit: impl FnMut(&Attention, bool) -> Result<()>,
    ) -> Result<()> {
        let (mut block, steps) = (self.first_block(turn)?, self.steps());
        if let Some(ring) = &self.ring {
            for step in 1..steps {
                let next =
                    ring.ring_shift(&[contiguous(&block.keys)?, contiguous(&block.values)?])?;
                visit(&block, false)?;
                [block.keys, block.values] = next.wait()?.try_into().expect("as many as were sent");
                block.tokens[1] = self.keys.tokens[(ring.rank() + steps - step) % steps].clone();
            }
        }
        visit(&block, true)
    }

    /// What is still to be added to stays wide.
    fn dtype(&self, is_final: bool) -> DType {
        if is_final { self.result.dtype() } else { accumulator(self.result.dtype()) }
    }

    pub fn forward(&self) -> Result<(ShardTensor, Statistics)> {
        let (mut results, mut all) = (Vec::new(), Vec::new());
        for turn in 0..self.turns.parts() {
            let mut running = None;
            self.go_round(turn, |block, is_last| {
                running = Some(block.forward(running.take(), self.dtype(is_last))?);
                Ok(())
            })?;
            let Running { result, statistics } = running.expect("a ring has a step");
            results.push(self.queries.give_back(result)?);
            all.push(statistics);
        }
        Ok((self.assemble(&results, &self.result)?, Statistics(all, self.specs())))
    }

    /// The gradients of a block follow it round the ring, one step behind, and so come home.
    pub fn backward(
        &self,
        g: &ShardTensor,
        y: &ShardTensor,
        statistics: &Statistics,
    ) -> Result<Vec<ShardTensor>> {
        let (g, y, mut gradients) =
            (g.moved(&self.result)?, y.moved(&self.result)?, [const { Vec::new() }; 3]);
        let add = |total: Option<&Tensor>, term: Tensor| {
            total.map_or(Ok(term.clone()), |total| Binary::Add.apply(total, &term))
        };
        for (turn, statistics) in statistics.0.iter().enumerate() {
            let gradient = self.part(&g, turn)?;
            // The gradient of a sum is broadcast, and each kernel would copy it.
            let gradient =
                if gradient.stride()[3] == 1 { gradient } else { contiguous(&gradient)? };
            let overlap =
                contiguous(&self.queries.take(overlap(&self.part(&y, turn)?, &gradient)?)?)?;
            let upstream = Upstream {
                gradient: self.queries.take(gradient)?,
                statistics: statistics.clone(),
                overlap,
            };
            let (mut of_queries, mut of_block, mut coming) = (None, Vec::new(), None);
            self.go_round(turn, |block, _| {
                let [of_q, of_k, of_v] =
                    block.backward(&upstream, self.dtype(self.ring.is_none()))?;
                of_queries = Some(add(of_queries.as_ref(), of_q)?);
                let earlier = coming.take().map_or(Ok(Vec::new()), Pending::wait)?;
                let sums = vec![add(earlier.first(), of_k)?, add(earlier.get(1), of_v)?];
                match &self.ring {
                    Some(ring) => coming = Some(ring.ring_shift(&sums)?),
                    None => of_block = sums,
                }
                Ok(())
            })?;
            let of_block = coming.map_or(Ok(of_block), Pending::wait)?;
            let assignments = [&self.queries, &self.keys, &self.keys];
            for (input, rows) in of_queries.into_iter().chain(of_block).enumerate() {
                gradients[input].push(assignments[input].give_back(rows)?);
            }
        }
        gradients
            .into_iter()
            .zip(&self.inputs)
            .map(|(turns, x)| self.assemble(&turns, x.spec()))
            .collect()
    }

    fn assemble(&self, turns: &[Tensor], spec: &Spec) -> Result<ShardTensor> {
        ShardTensor::from_share(cast(&join(turns, self.dim)?, spec.dtype())?, spec.clone())
    }
}

/// A mask is split as the queries are, along the dims that it has.
pub(super) fn of_mask(queries: &Sharding, dims: &[usize]) -> Sharding {
    queries
        .map(|along| along.sharded().filter(|&(dim, _)| dims[dim] == 1).map(|_| Along::REPLICATE))
}

/// The shardings of the queries, and of the keys and values. Each mesh axis splits what it splits
/// of the queries, or else of the keys, unless that is the width.
pub(super) fn place(q: &Spec, k: &Spec, settings: &Settings) -> (Sharding, Sharding) {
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
            0 => {
                // Dropout counts a rank's samples on from its first.
                let keep = if settings.dropout.is_some() { Split::as_ranges } else { Split::clone };
                [(); 2].map(|()| of_q.or(of_k).map_or_else(|| even(q), keep))
            }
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
