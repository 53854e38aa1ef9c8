//! What an optimizer does to many tensors at once. Those of one call have one float dtype.

use candle_core::{DType, Device, Tensor, WithDType};
use rayon::prelude::*;

use super::cast::{cast, widen};
use super::check::{FLOATS, Trial, check};
use super::copy::contiguous;
use super::cuda::{Batch, Gpu, Grid, typed};
use super::elementwise::map;
use super::host::view;
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, Sink};
use super::number::accumulator;
use super::real::{Real, fold_lanes, vectorized, with_real};
use super::reduce::reduce;
use super::unary::Unary;
use crate::error::Result;
use crate::sharding::ReduceOp;

/// Which way a step goes. It keeps running averages for that, called moments.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Direction {
    Gradient,
    Momentum(f64),
    Adam { betas: [f64; 2], eps: f64 },
}

impl Direction {
    pub fn moments(self) -> usize {
        match self {
            Self::Gradient => 0,
            Self::Momentum(_) => 1,
            Self::Adam { .. } => 2,
        }
    }
}

/// One parameter in a step.
pub(crate) struct Slot {
    pub value: Tensor,
    pub gradient: Tensor,
    /// In the accumulator's dtype. Before the first step there are none.
    pub moments: Vec<Tensor>,
    pub rate: f64,
    /// What Adam multiplies the root of its second moment by.
    pub unbias: f64,
}
movable!(Slot { value, gradient, moments });

/// For each slot, `kept * value - rate * direction`, and then its new moments.
pub(crate) fn update(
    mut slots: Vec<Slot>,
    direction: Direction,
    kept: f64,
) -> Result<Vec<Vec<Tensor>>> {
    for Slot { value, gradient, moments, .. } in &mut slots {
        for tensor in [value, gradient].into_iter().chain(moments) {
            *tensor = contiguous(tensor)?;
        }
    }
    let device = slots[0].value.device().clone();
    Update { slots, direction, kept }.run(&device)
}

struct Update {
    slots: Vec<Slot>,
    direction: Direction,
    kept: f64,
}
movable!(Update { slots });

impl Kernel for Update {
    const NAME: &str = "optimizer_step";
    type Output = Vec<Vec<Tensor>>;

    fn cpu(self) -> Result<Self::Output> {
        let step = |slot: &Slot| with_real!(slot.value.dtype(), T => self.step::<T>(slot));
        self.slots.par_iter().map(step).collect()
    }

    fn cuda(self, gpu: &Gpu) -> Result<Self::Output> {
        let (dtype, count) = (self.slots[0].value.dtype(), self.direction.moments());
        let (mut batch, mut results) = (Batch::default(), Vec::with_capacity(self.slots.len()));
        for Slot { value, gradient, moments: old, rate, unbias } in &self.slots {
            let fresh =
                |at| gpu.uninit(value.shape(), if at == 0 { dtype } else { accumulator(dtype) });
            let (new, len) =
                ((0..=count).map(fresh).collect::<Result<Vec<_>>>()?, value.elem_count());
            let [a, b, c, d] = [old.first(), new.get(1), old.get(1), new.get(2)];
            batch.add(
                Grid::packets(1, len),
                &[value, gradient, &new[0], &a, &b, &c, &d, &len, rate, unbias],
            )?;
            results.push(new);
        }
        let (decays, eps) = match self.direction {
            Direction::Gradient => ([0.; 2], 0.),
            Direction::Momentum(decay) => ([decay, 0.], 0.),
            Direction::Adam { betas, eps } => (betas, eps),
        };
        // SAFETY: the fields of `update` in `kernels/exact/optimizer.cu`.
        unsafe {
            batch.launch(
                gpu,
                &typed("update", dtype),
                &[&count, &decays[0], &decays[1], &eps, &self.kept],
            )
        }?;
        Ok(results)
    }
}

impl Update {
    fn step<T: Real>(&self, slot: &Slot) -> Result<Vec<Tensor>> {
        fn zip<T: Real>(a: &Tensor, b: &Tensor, f: impl Fn(T, T) -> T + Sync) -> Result<Tensor> {
            map([a, b], &|[a, b], output: &mut Sink<T>| {
                vectorized!(output.zip(a, b, &f));
            })
        }

        let g = widen(&slot.gradient)?;
        macro_rules! blend {
            ($moment:literal, $decay:expr, $term:expr) => {
                match slot.moments.get($moment) {
                    Some(old) => zip::<T>(old, &g, |old, g| old * T::of($decay) + $term(g))?,
                    None => zip::<T>(&g, &g, |g, _| $term(g))?,
                }
            };
        }
        let (direction, mut results) = match self.direction {
            Direction::Gradient => (g, Vec::new()),
            Direction::Momentum(decay) => {
                let speed = blend!(0, decay, std::convert::identity);
                (speed.clone(), vec![speed])
            }
            Direction::Adam { betas, eps } => {
                let mean = blend!(0, betas[0], |g: T| g * T::of(1. - betas[0]));
                let square = blend!(1, betas[1], |g: T| g * g * T::of(1. - betas[1]));
                let (unbias, eps) = (T::of(slot.unbias), T::of(eps));
                let ratio =
                    zip::<T>(&mean, &square, |mean, square| mean / (square.sqrt() * unbias + eps))?;
                (ratio, vec![mean, square])
            }
        };
        let (kept, rate) = (T::of(self.kept), T::of(slot.rate));
        let value =
            zip::<T>(&widen(&slot.value)?, &direction, |value, way| value * kept - way * rate)?;
        results.insert(0, cast(&value, slot.value.dtype())?);
        Ok(results)
    }
}

/// Vectors of awkward lengths, and more than a launch takes.
fn samples(trial: &mut Trial, count: usize, dtype: DType) -> Result<Vec<Tensor>> {
    let lens = [517, 0, 1, 8195].into_iter().chain((2..7).cycle()).take(count);
    lens.map(|len| Ok(trial.random(&[len + 1], dtype)?.narrow(0, len % 2, len)?)).collect()
}

check!(Update, |trial| {
    let adam = Direction::Adam { betas: [0.9, 0.99], eps: 1e-3 };
    let ways = [(Direction::Gradient, 3), (Direction::Momentum(0.8), 3), (adam, 45)];
    for (dtype, (direction, count)) in FLOATS.into_iter().flat_map(|d| ways.map(|way| (d, way))) {
        let mut state: Vec<_> =
            samples(trial, count, dtype)?.into_iter().map(|x| vec![x]).collect();
        for step in 1..=2 {
            let slots =
                state.iter().zip(samples(trial, count, dtype)?).map(|(old, gradient)| Slot {
                    value: old[0].clone(),
                    gradient,
                    moments: old[1..].to_vec(),
                    rate: 0.1,
                    unbias: 1.5,
                });
            state = update(slots.collect(), direction, 0.99)?;
            for result in state.iter().flatten() {
                trial.exact(format_args!("step {step} of {direction:?}"), result)?;
            }
        }
    }
    Ok(())
});

/// Each tensor times a number.
pub(crate) fn scale(tensors: &[&Tensor], factor: f64) -> Result<Vec<Tensor>> {
    Scale { tensors: all_contiguous(tensors)?, factor }.run(tensors[0].device())
}

fn all_contiguous(tensors: &[&Tensor]) -> Result<Vec<Tensor>> {
    tensors.iter().copied().map(contiguous).collect()
}

struct Scale {
    tensors: Vec<Tensor>,
    factor: f64,
}
movable!(Scale { tensors });

impl Kernel for Scale {
    const NAME: &str = "scale";
    type Output = Vec<Tensor>;

    fn cpu(self) -> Result<Vec<Tensor>> {
        self.tensors.par_iter().map(|x| Unary::Affine(self.factor, 0.).apply(x)).collect()
    }

    fn cuda(self, gpu: &Gpu) -> Result<Vec<Tensor>> {
        let (mut batch, mut results) = (Batch::default(), Vec::with_capacity(self.tensors.len()));
        for x in &self.tensors {
            let (y, len) = (gpu.uninit(x.shape(), x.dtype())?, x.elem_count());
            batch.add(Grid::packets(1, len), &[x, &y, &len])?;
            results.push(y);
        }
        // SAFETY: the fields of `scale` in `kernels/exact/optimizer.cu`.
        unsafe { batch.launch(gpu, &typed("scale", self.tensors[0].dtype()), &[&self.factor]) }?;
        Ok(results)
    }
}

check!(Scale, |trial| {
    for dtype in FLOATS {
        for result in scale(&Vec::from_iter(&samples(trial, 123, dtype)?), 0.3)? {
            trial.close("times 0.3", &result)?;
        }
    }
    Ok(())
});

/// The sum of the squares of all elements, as an f64 scalar.
pub(crate) fn sum_of_squares(tensors: &[&Tensor]) -> Result<Tensor> {
    let terms = SumOfSquares(all_contiguous(tensors)?).run(tensors[0].device())?;
    Ok(reduce(&terms, &[0], ReduceOp::Sum, 1.)?.reshape(())?)
}

/// Gives a term for each run of [`GRAIN`] elements of each tensor.
struct SumOfSquares(Vec<Tensor>);
movable!(SumOfSquares { 0 });

impl Kernel for SumOfSquares {
    const NAME: &str = "sum_of_squares";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        fn terms<T: Real>(x: &Tensor) -> Result<Vec<f64>> {
            let square = |x: T, _| WithDType::to_f64(x) * WithDType::to_f64(x);
            let of_run = |run: &[T]| vectorized!(fold_lanes(run, run, 0., square, |a, b| a + b));
            Ok(view::<T>(x)?.par_chunks(GRAIN).map(of_run).collect())
        }

        let of_tensor = |x: &Tensor| with_real!(x.dtype(), T => terms::<T>(&widen(x)?));
        let terms = self.0.par_iter().map(of_tensor).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::new(terms.concat(), &Device::Cpu)?)
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (mut batch, mut count) = (Batch::default(), 0);
        for x in &self.0 {
            let runs = x.elem_count().div_ceil(GRAIN);
            batch.add(Grid::blocks(runs), &[x, &x.elem_count(), &count])?;
            count += runs;
        }
        let terms = gpu.uninit(count, DType::F64)?;
        // SAFETY: the fields of `sum_squares` in `kernels/exact/optimizer.cu`.
        unsafe { batch.launch(gpu, &typed("sum_squares", self.0[0].dtype()), &[&terms, &GRAIN]) }?;
        Ok(terms)
    }
}

check!(SumOfSquares, |trial| {
    for dtype in FLOATS {
        let total = sum_of_squares(&Vec::from_iter(&samples(trial, 123, dtype)?))?;
        trial.close(format_args!("of {}", dtype.as_str()), &total)?;
    }
    Ok(())
});
