//! Sums and linear maps over the planes of `[batch, channels, ..]`, for norms. A *table* has a
//! number for each plane. All tensors are f32, or all f64.

use candle_core::{DType, Device, Tensor};

use super::binary::Binary;
use super::check::{Trial, check};
use super::copy::reshape;
use super::cuda::Gpu;
use super::device::zeros;
use super::host::view;
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, filled};
use super::number::accumulator;
use super::real::{Real, vectorized, with_real};
use super::reduce::reduce_to;
use super::rowwise::sum;
use crate::error::Result;
use crate::sharding::ReduceOp;

/// Planes, less a table. Subtracting first keeps the digits of values that are far from zero.
#[derive(Clone)]
pub(crate) struct Centered {
    pub planes: Tensor,
    pub center: Tensor,
}
movable!(Centered { planes, center });

impl Centered {
    fn composed(&self) -> Result<Tensor> {
        Binary::Sub.apply(&self.planes, &over_planes(&self.center, &self.planes)?)
    }
}

fn over_planes(table: &Tensor, like: &Tensor) -> Result<Tensor> {
    let dims: Vec<_> = (0..like.rank()).map(|dim| *table.dims().get(dim).unwrap_or(&1)).collect();
    Ok(reshape(table, &dims)?.broadcast_as(like.shape())?)
}

fn numbers<T: Real>(table: &Tensor) -> Result<Vec<T>> {
    Ok(table.flatten_all()?.to_vec1()?)
}

/// The table of each plane's sum. These planes may have 16 bits.
pub(crate) fn total(x: &Tensor) -> Result<Tensor> {
    let sums = reduce_to(
        accumulator(x.dtype()),
        x,
        &(2..x.rank()).collect::<Vec<_>>(),
        ReduceOp::Sum,
        1.,
    )?;
    reshape(&sums, &x.dims()[..2])
}

/// The tables of `Σ a` and `Σ a b`.
pub(crate) fn moments(a: Centered, b: Centered) -> Result<[Tensor; 2]> {
    let device = a.planes.device().clone();
    match a.planes.elem_count() {
        0 => Ok([total(&a.planes)?, total(&a.planes)?]),
        _ => Moments(a, b).run(&device),
    }
}

struct Moments(Centered, Centered);
movable!(Moments { 0, 1 });

impl Kernel for Moments {
    const NAME: &str = "plane_moments";
    type Output = [Tensor; 2];

    fn cpu(self) -> Result<[Tensor; 2]> {
        with_real!(self.0.planes.dtype(), T => moments_on_host::<T>(&self.0, &self.1))
    }

    fn cuda(self, _: &Gpu) -> Result<[Tensor; 2]> {
        let a = self.0.composed()?;
        Ok([total(&a)?, total(&Binary::Mul.apply(&a, &self.1.composed()?)?)?])
    }
}

fn moments_on_host<T: Real>(a: &Centered, b: &Centered) -> Result<[Tensor; 2]> {
    #[inline(always)]
    fn of_plane<T: Real>(a: &[T], b: &[T], [p, q]: [T; 2]) -> [T; 2] {
        [sum(a, a, |a, _| a - p), sum(a, b, |a, b| (a - p) * (b - q))]
    }

    let (dims, p, q) = (a.planes.dims(), numbers::<T>(&a.center)?, numbers::<T>(&b.center)?);
    let (a, b) = (a.planes.contiguous()?, b.planes.contiguous()?);
    let (a, b, len) = (&*view::<T>(&a)?, &*view::<T>(&b)?, a.elem_count() / p.len());
    let sums = filled(2 * p.len(), 2 * GRAIN.div_ceil(len), &|start, sums: &mut [T]| {
        for (plane, sums) in (start / 2..).zip(sums.as_chunks_mut().0) {
            let [a, b] = [a, b].map(|all| &all[plane * len..][..len]);
            *sums = vectorized!(of_plane(a, b, [p[plane], q[plane]]));
        }
    })?;
    let sums = Tensor::from_vec(sums, (dims[0], dims[1], 2), &Device::Cpu)?;
    Ok([sums.get_on_dim(2, 0)?, sums.get_on_dim(2, 1)?])
}

/// A table, plus each of one or more terms times its table.
pub(crate) fn mix(shift: &Tensor, terms: Vec<(Centered, Tensor)>) -> Result<Tensor> {
    let like = &terms[0].0.planes;
    match like.elem_count() {
        0 => zeros(like.shape(), like.dtype(), like.device()),
        _ => Mix { shift: shift.clone(), terms }.run(shift.device()),
    }
}

struct Mix {
    shift: Tensor,
    terms: Vec<(Centered, Tensor)>,
}
movable!(Mix { shift, terms });

impl Kernel for Mix {
    const NAME: &str = "plane_mix";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        with_real!(self.shift.dtype(), T => mix_on_host::<T>(&self.shift, &self.terms))
    }

    fn cuda(self, _: &Gpu) -> Result<Tensor> {
        let shift = over_planes(&self.shift, &self.terms[0].0.planes)?;
        self.terms.iter().try_fold(shift, |total, (x, scale)| {
            let term = Binary::Mul.apply(&x.composed()?, &over_planes(scale, &x.planes)?)?;
            Binary::Add.apply(&total, &term)
        })
    }
}

fn mix_on_host<T: Real>(shift: &Tensor, terms: &[(Centered, Tensor)]) -> Result<Tensor> {
    #[inline(always)]
    fn add<T: Real>(output: &mut [T], x: &[T], center: T, scale: T) {
        output.iter_mut().zip(x).for_each(|(total, &x)| *total += (x - center) * scale);
    }

    let (like, shift) = (&terms[0].0.planes, numbers::<T>(shift)?);
    let packed = terms.iter().map(|(x, _)| x.planes.contiguous()).collect::<Result<Vec<_>, _>>()?;
    let views = packed.iter().map(view::<T>).collect::<Result<Vec<_>>>()?;
    let term = |index: usize| {
        let (x, scale) = &terms[index];
        Ok((&*views[index], numbers::<T>(&x.center)?, numbers::<T>(scale)?))
    };
    let terms = (0..terms.len()).map(term).collect::<Result<Vec<_>>>()?;
    let len = like.elem_count() / shift.len();
    let result = filled(like.elem_count(), GRAIN, &|mut start, mut rest: &mut [T]| {
        while !rest.is_empty() {
            let (output, later) = rest.split_at_mut(rest.len().min(len - start % len));
            output.fill(shift[start / len]);
            for (x, center, scale) in &terms {
                vectorized!(add(output, &x[start..], center[start / len], scale[start / len]));
            }
            (start, rest) = (start + output.len(), later);
        }
    })?;
    Ok(Tensor::from_vec(result, like.shape(), &Device::Cpu)?)
}

/// For checks.
fn sample(trial: &mut Trial, dtype: DType) -> Result<Centered> {
    Ok(Centered {
        planes: trial.random(&[2, 3, 5, 7], dtype)?,
        center: trial.random(&[2, 3], dtype)?,
    })
}

check!(Moments, |trial| {
    [DType::F32, DType::F64].into_iter().try_for_each(|dtype| {
        let [first, second] = moments(sample(trial, dtype)?, sample(trial, dtype)?)?;
        trial.close("first", &first).and(trial.close("second", &second))
    })
});

check!(Mix, |trial| {
    [DType::F32, DType::F64].into_iter().try_for_each(|dtype| {
        let mut term = || Result::<_>::Ok((sample(trial, dtype)?, trial.random(&[2, 3], dtype)?));
        let (terms, shift) = (vec![term()?, term()?], term()?.1);
        trial.close("two terms", &mix(&shift, terms)?)
    })
});
