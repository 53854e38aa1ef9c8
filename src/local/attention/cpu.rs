//! Attention on tiles of scores that stay in cache. Tiles that no query sees are skipped.

use std::ops::Range;

use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::rules::Rules;
use super::state::{Attention, Running, Upstream};
use crate::error::Result;
use crate::local::dims::with_len;
use crate::local::host::view;
use crate::local::matmul::{Matrix, multiply_onto};
use crate::local::memory::zeroed;
use crate::local::real::{Real, fold_lanes, vectorized};
use crate::local::reduce::reduce;
use crate::sharding::ReduceOp;

/// The queries in a tile.
const QUERIES: usize = 192;
/// The keys in a tile.
const KEYS: usize = 384;

/// The tiles of keys that some queries see, each after the number of queries that see none of it.
fn tiles(seen: &[usize]) -> impl Iterator<Item = (usize, Range<usize>)> {
    let end = seen[seen.len() - 1];
    let blind = |start| seen.partition_point(|&seen| seen <= start);
    (0..end).step_by(KEYS).map(move |start| (blind(start), start..end.min(start + KEYS)))
}

/// Turns a query's scores into weights, and brings its running softmax up to date.
#[inline(always)]
fn advance<T: Real>(scores: &mut [T], [top, total]: &mut [T; 2], sum: &mut [T]) {
    // A NaN that this skips still reaches the total.
    let higher = fold_lanes(scores, scores, *top, |x, _| x, |a, b| if b > a { b } else { a });
    for score in &mut *scores {
        *score = (*score - higher).quick_decay();
    }
    let factor = (*top - higher).quick_decay();
    sum.iter_mut().for_each(|sum| *sum *= factor);
    *total = *total * factor + fold_lanes(scores, scores, T::of(0.), |x, _| x, T::plus);
    *top = higher;
}

/// Turns a query's scores into weights, and the weights' gradients into the scores'.
#[inline(always)]
fn retreat<T: Real>(scores: &mut [T], slopes: &mut [T], [top, total]: [T; 2], overlap: T) {
    let share = if total == T::of(0.) { total } else { total.recip() };
    for (score, slope) in scores.iter_mut().zip(slopes) {
        let weight = (*score - top).quick_decay() * share;
        *slope = if *score == T::LEAST { T::of(0.) } else { weight * (*slope - overlap) };
        *score = weight;
    }
}

/// The *slabs*, each of which is one head of keys in one sample, the heads of queries that share one, and
/// the number and width of the queries and of the values.
fn sizes(block: &Attention) -> Result<[usize; 6]> {
    let ((_, heads, len, width), (samples, slabs, count, depth)) =
        (block.queries.dims4()?, block.values.dims4()?);
    Ok([samples * slabs, heads / slabs, len, width, count, depth])
}

/// Threads take tiles of queries. All tensors are contiguous, and of `T`.
pub(super) fn forward<T: Real>(block: &Attention, earlier: Option<&Running>) -> Result<Running> {
    let &Attention { ref queries, ref keys, ref values, scale, .. } = block;
    let ([slabs, heads, len, width, count, depth], rules) =
        (sizes(block)?, &Rules::<T>::new(block)?);
    let (q, k, v) = (&*view::<T>(queries)?, &*view::<T>(keys)?, &*view::<T>(values)?);
    let mut sums = zeroed::<T>(slabs * heads * len * depth)?;
    let mut states = vec![[T::min_value(), T::of(0.)]; slabs * heads * len];
    if let Some(Running { result, statistics }) = earlier {
        states.copy_from_slice(view::<T>(statistics)?.as_chunks().0);
        sums.copy_from_slice(&view::<T>(result)?);
        for (sum, [_, total]) in sums.chunks_mut(depth).zip(&states) {
            sum.iter_mut().for_each(|sum| *sum *= *total);
        }
    }
    let by_head = sums.par_chunks_mut(len * depth).zip(states.par_chunks_mut(len));
    by_head.enumerate().for_each(|(head, (sums, states))| {
        let (k, v) = (&k[head / heads * count * width..], &v[head / heads * count * depth..]);
        let tasks = sums.par_chunks_mut(QUERIES * depth).zip(states.par_chunks_mut(QUERIES));
        tasks.enumerate().for_each_init(Vec::new, |scores, (task, (sums, states))| {
            let seen = &rules.seen[task * QUERIES..][..states.len()];
            let q = &q[(head * len + task * QUERIES) * width..][..seen.len() * width];
            let q: Vec<T> = q.iter().map(|&q| q * T::of(scale)).collect();
            for (blind, keys) in tiles(seen) {
                let (q, seen) = (&q[blind * width..], &seen[blind..]);
                let (sums, states) = (&mut sums[blind * depth..], &mut states[blind..]);
                let (k, v, n) = (&k[keys.start * width..], &v[keys.start * depth..], keys.len());
                scores.resize(seen.len() * n, T::of(0.));
                let (q, k) = (Matrix::rows(q, width), Matrix::rows(k, width));
                multiply_onto(q, k.t(), width, n, scores, false);
                for (query, (row, sum)) in
                    scores.chunks_mut(n).zip(sums.chunks_mut(depth)).enumerate()
                {
                    let at = task * QUERIES + blind + query;
                    vectorized!({
                        let row = rules.visible(row, head, at, &keys);
                        advance(row, &mut states[query], sum);
                        rules.drop_out(row, head, at, keys.start);
                    });
                }
                multiply_onto(
                    Matrix::rows(scores, n),
                    Matrix::rows(v, depth),
                    n,
                    depth,
                    sums,
                    true,
                );
            }
            for (sum, [_, total]) in
                sums.chunks_mut(depth).zip(&*states).filter(|row| row.1[1] != T::of(0.))
            {
                sum.iter_mut().for_each(|sum| *sum /= *total);
            }
        });
    });
    let rows =
        |values, width| Tensor::from_vec(values, with_len(queries.dims(), 3, width), &Device::Cpu);
    Ok(Running { result: rows(sums, depth)?, statistics: rows(states.into_flattened(), 2)? })
}

/// Threads take slabs. If those are too few, they take turns at a slab's tiles of queries, in lanes
/// that each have their own sums for the keys and values.
pub(super) fn backward<T: Real>(block: &Attention, upstream: &Upstream) -> Result<[Tensor; 3]> {
    let &Attention { ref queries, ref keys, ref values, scale, .. } = block;
    let ([slabs, heads, len, width, count, depth], rules) =
        (sizes(block)?, &Rules::<T>::new(block)?);
    let (q, k, v) = (&*view::<T>(queries)?, &*view::<T>(keys)?, &*view::<T>(values)?);
    let (g, states) = (&*view::<T>(&upstream.gradient)?, view::<T>(&upstream.statistics)?);
    let states = states.as_chunks().0;
    let (overlaps, scale) = (&*view::<T>(&upstream.overlap)?, T::of(scale));
    let lanes = rayon::current_num_threads().div_ceil(slabs);
    let (mut of_q, mut of_k, mut of_v) =
        (zeroed::<T>(q.len())?, zeroed::<T>(lanes * k.len())?, zeroed::<T>(lanes * v.len())?);

    let mut tasks: Vec<Vec<_>> = (0..slabs * lanes).map(|_| Vec::new()).collect();
    for (head, of_q) in of_q.chunks_mut(len * width).enumerate() {
        for (tile, of_q) in of_q.chunks_mut(QUERIES * width).enumerate() {
            tasks[head / heads * lanes + (head + tile) % lanes].push((head, tile * QUERIES, of_q));
        }
    }
    let sums = of_k.par_chunks_mut(count * width).zip(of_v.par_chunks_mut(count * depth));
    sums.zip(tasks).for_each(|((of_k, of_v), tasks)| {
        let (mut scores, mut slopes) = (Vec::new(), Vec::new());
        for (head, first, of_q) in tasks {
            let (m, row, slab) = (of_q.len() / width, head * len + first, head / heads * count);
            let q: Vec<T> = q[row * width..][..m * width].iter().map(|&q| q * scale).collect();
            for (blind, keys) in tiles(&rules.seen[first..][..m]) {
                let (m, first, row) = (m - blind, first + blind, row + blind);
                let (q, of_q) =
                    (Matrix::rows(&q[blind * width..], width), &mut of_q[blind * width..]);
                let g = Matrix::rows(&g[row * depth..], depth);
                let k = Matrix::rows(&k[(slab + keys.start) * width..], width);
                let (v, n) = (Matrix::rows(&v[(slab + keys.start) * depth..], depth), keys.len());
                scores.resize(m * n, T::of(0.));
                slopes.resize(m * n, T::of(0.));
                multiply_onto(q, k.t(), width, n, &mut scores, false);
                multiply_onto(g, v.t(), depth, n, &mut slopes, false);
                for (at, rows) in scores.chunks_mut(n).zip(slopes.chunks_mut(n)).enumerate() {
                    vectorized!({
                        let scores = rules.visible(rows.0, head, first + at, &keys);
                        let (slopes, hidden) = rows.1.split_at_mut(scores.len());
                        hidden.fill(T::of(0.));
                        rules.drop_out(slopes, head, first + at, keys.start);
                        retreat(scores, slopes, states[row + at], overlaps[row + at]);
                        rules.drop_out(scores, head, first + at, keys.start);
                    });
                }
                let (weights, slopes) = (Matrix::rows(&scores, n), Matrix::rows(&slopes, n));
                multiply_onto(slopes, k, n, width, of_q, true);
                multiply_onto(
                    slopes.t(),
                    q,
                    m,
                    width,
                    &mut of_k[keys.start * width..][..n * width],
                    true,
                );
                multiply_onto(
                    weights.t(),
                    g,
                    m,
                    depth,
                    &mut of_v[keys.start * depth..][..n * depth],
                    true,
                );
            }
            of_q.iter_mut().for_each(|of_q| *of_q *= scale);
        }
    });
    let total = |sums: Vec<T>, like: &Tensor| {
        let sums = Tensor::from_vec(sums, (slabs, lanes, ()), &Device::Cpu)?;
        let sums = if lanes == 1 { sums } else { reduce(&sums, &[1], ReduceOp::Sum, 1.)? };
        Result::<_>::Ok(sums.reshape(like.shape())?)
    };
    Ok([
        Tensor::from_vec(of_q, queries.shape(), &Device::Cpu)?,
        total(of_k, keys)?,
        total(of_v, values)?,
    ])
}
