//! What the sharded tests cannot reach: every instruction set, and ids beyond 32 bits.

use candle_core::{DType, WithDType};
use pulp::Arch;
use rand::prelude::*;

use super::cpu::simd::SimdFloat;
use super::cpu::{tensor, vector};
use super::probe::search_on_host;
use super::*;
use crate::error::Result;

fn instruction_sets() -> Vec<Arch> {
    let mut sets = vec![Arch::Scalar, Arch::new()];
    #[cfg(target_arch = "x86_64")]
    sets.extend(pulp::x86::V3::try_new().map(Arch::V3));
    sets
}

/// Searches two trees in turn, leaving each point itself out, and compares with a sort of all pairs.
fn check<T: SimdFloat + WithDType>(
    values: Vec<T>,
    dim: usize,
    ids: &[i64],
    k: usize,
) -> Result<()> {
    let space = Space { dim, batched: false, periods: Vec::new() };
    let rows = tensor(values.clone(), &[ids.len(), dim])?;
    let cloud = |start, len| {
        let ids = Ids::List(vector(ids[start..start + len].to_vec())?);
        Cloud::new(&space, rows.narrow(0, start, len)?, ids)
    };
    let (queries, half) = (cloud(0, 70)?, ids.len() / 2);
    let mut expected = Vec::new();
    for (query, own) in values.chunks(dim).zip(ids).take(queries.len()) {
        let squared = |point: &[T]| {
            point.iter().zip(query).fold(T::nearest(0.), |sum, (&p, &q)| sum + (q - p) * (q - p))
        };
        let mut all: Vec<_> = values.chunks(dim).map(squared).zip(ids.iter().copied()).collect();
        all.retain(|(_, id)| id != own);
        all.sort_by(|a, b| a.partial_cmp(b).unwrap());
        expected.extend(all[..k].iter().map(|&(squared, id)| (id, squared.sqrt().to_f64())));
    }
    let limits = vector(vec![T::infinity()])?;
    let probe = Probe {
        space: &space,
        queries: queries.clone(),
        limits,
        exclude_self: true,
        progress: &drop,
    };
    for arch in instruction_sets() {
        let lists = Lists::new(&queries.rows, Capacity::Every(k))?;
        for block in [cloud(half, ids.len() - half)?, cloud(0, half)?] {
            search_on_host::<T>(arch, &probe, &Tree::new(&block)?, &lists)?;
        }
        let (ids, distances) = lists.finish()?;
        let found: Vec<(i64, f64)> =
            ids.to_vec1()?.into_iter().zip(distances.to_dtype(DType::F64)?.to_vec1()?).collect();
        assert!(found == expected, "{arch:?}, {:?}, dim {dim}, k {k}", T::DTYPE);
    }
    Ok(())
}

#[test]
fn every_instruction_set_finds_the_same_neighbors_with_any_ids() -> Result<()> {
    let mut random = StdRng::seed_from_u64(1);
    for (dim, k, step) in [(1, 1, 1), (3, 16, 1 << 33), (2, 37, 3), (3, 1100, 1 << 40), (20, 5, 1)]
    {
        let mut ids: Vec<i64> = (0..2500).map(|i| (5 << 32) + i * step).collect();
        ids.shuffle(&mut random);
        // A coarse grid makes many ties.
        let values: Vec<f64> =
            (0..ids.len() * dim).map(|_| random.random_range(0..12) as f64 * 0.1).collect();
        check::<f32>(values.iter().map(|&x| x as f32).collect(), dim, &ids, k)?;
        check(values, dim, &ids, k)?;
    }
    Ok(())
}

#[test]
fn the_filter_loses_no_neighbor_to_cancellation_underflow_or_overflow() -> Result<()> {
    let mut random = StdRng::seed_from_u64(2);
    let ids: Vec<i64> = (0..600).collect();
    for (apart, spread) in [(1e4, 1.), (1e-19, 1e-22), (1e19, 1e17), (1e30, 1e25)] {
        // A packet spans the clusters, so its norms dwarf the distances within one.
        let value = |i: usize| (i / 16 % 7) as f32 * apart + random.random::<f32>() * spread;
        check((0..ids.len() * 16).map(value).collect(), 16, &ids, 4)?;
    }
    Ok(())
}
