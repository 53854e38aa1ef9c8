//! The gradient of distances: a unit vector for each pair, and zero where the two coincide.

use candle_core::{DType, Tensor, WithDType};

use super::cpu::simd::SimdFloat;
use super::lists::with_layout;
use super::space::{metric, periods};
use super::{Capacity, REALS, Space, cpu};
use crate::error::Result;
use crate::local::check::check;
use crate::local::cuda::{Gpu, Grid, typed};
use crate::local::host::view;
use crate::local::kernel::{Kernel, movable};
use crate::local::memory::zeroed;
use crate::local::real::with_real;

/// Gives the gradient for each entry's neighbor, and for each query. Tensors are contiguous, and
/// the space has no batches.
pub(crate) struct Pulls<'a> {
    pub space: &'a Space,
    /// Which entries each query has.
    pub capacity: Capacity,
    pub queries: Tensor,
    /// For each entry: the neighbor's coordinates, its id or -1, and the gradient of the distance.
    pub neighbors: Tensor,
    pub ids: Tensor,
    pub weights: Tensor,
}
movable!(Pulls<'_> { capacity, queries, neighbors, ids, weights });

impl Kernel for Pulls<'_> {
    const NAME: &'static str = "distance_gradient";
    type Output = [Tensor; 2];

    fn cpu(self) -> Result<[Tensor; 2]> {
        with_real!(self.queries.dtype(), T => pulls_on_host::<T>(&self))
    }

    fn cuda(self, gpu: &Gpu) -> Result<[Tensor; 2]> {
        let Self { space, capacity, queries, neighbors, ids, weights } = self;
        let (dtype, rows, entries) = (queries.dtype(), queries.dim(0)?, ids.elem_count());
        let of_neighbors = gpu.uninit(neighbors.shape(), dtype)?;
        // SAFETY: the fields of `pull_neighbors` in `kernels/exact/pulls.cu`.
        unsafe {
            gpu.launch(
                &typed("pull_neighbors", dtype),
                Grid::threads(entries),
                &[
                    &space.beside(&queries)?,
                    &capacity,
                    &queries,
                    &neighbors,
                    &weights,
                    &ids,
                    &of_neighbors,
                    &rows,
                    &entries,
                ],
            )
        }?;
        let (of_queries, elements) = (gpu.uninit(queries.shape(), dtype)?, queries.elem_count());
        // SAFETY: the fields of `pull_queries` in `kernels/exact/pulls.cu`.
        unsafe {
            gpu.launch(
                &typed("pull_queries", dtype),
                Grid::threads(elements),
                &[&capacity, &of_neighbors, &of_queries, &elements, &space.dim],
            )
        }?;
        Ok([of_neighbors, of_queries])
    }
}

check!(Pulls, |trial| {
    for (dtype, periods) in
        REALS.into_iter().flat_map(|dtype| [(dtype, vec![]), (dtype, vec![0.7, f64::INFINITY])])
    {
        let space = &Space { dim: 2, batched: false, periods };
        for capacity in [Capacity::Every(3), Capacity::for_lens(&trial.ids(50, 6)?)?] {
            let (entries, on_grid) =
                (capacity.entries(50), |uniform: f64| (3. * uniform).floor() / 2.);
            let pulls = Pulls {
                space,
                capacity,
                queries: trial.draw(&[50, 2], dtype, on_grid)?,
                neighbors: trial.draw(&[entries, 2], dtype, on_grid)?,
                ids: trial.draw(&[entries], DType::I64, |uniform| (9. * uniform).floor() - 1.)?,
                weights: trial.random(&[entries], dtype)?,
            };
            for gradient in pulls.run(trial.device())? {
                trial.exact(format_args!("{space:?}"), &gradient)?;
            }
        }
    }
    Ok(())
});

fn pulls_on_host<T: SimdFloat + WithDType>(kernel: &Pulls) -> Result<[Tensor; 2]> {
    let (dim, periods) = (kernel.space.dim, periods::<T>(kernel.space));
    let (queries, neighbors) = (&*view::<T>(&kernel.queries)?, &*view::<T>(&kernel.neighbors)?);
    let (ids, weights) = (&*view::<i64>(&kernel.ids)?, &*view::<T>(&kernel.weights)?);
    let (mut of_neighbors, mut of_queries) =
        (zeroed::<T>(neighbors.len())?, zeroed::<T>(queries.len())?);
    with_layout(&kernel.capacity, |layout| {
        for (row, (query, sums)) in queries.chunks(dim).zip(of_queries.chunks_mut(dim)).enumerate()
        {
            for entry in layout.range(row).filter(|&entry| ids[entry] >= 0) {
                let pull = &mut of_neighbors[entry * dim..][..dim];
                let neighbor = &neighbors[entry * dim..][..dim];
                metric(kernel.space, &periods).pull(query, neighbor, weights[entry], pull);
                sums.iter_mut().zip(pull).for_each(|(sum, pull)| *sum -= *pull);
            }
        }
    })?;
    Ok([
        cpu::tensor(of_neighbors, kernel.neighbors.dims())?,
        cpu::tensor(of_queries, kernel.queries.dims())?,
    ])
}
