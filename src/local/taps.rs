//! Makes each row along a dim from a few others: their weighted sum, or their maximum.

use candle_core::op::CmpOp;
use candle_core::{DType, Device, Tensor};

use super::add_rows::add_rows;
use super::binary::{Binary, compare, select};
use super::cast::{cast, widen};
use super::check::check;
use super::copy::{contiguous, join};
use super::cuda::Gpu;
use super::device::zeros;
use super::dims::with_len;
use super::fill::repeated;
use super::host::{view, with_accumulator};
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, filled, out_of_memory, with_capacity};
use super::number::{LONG_SUM, Number, accumulator, no_arithmetic};
use super::real::with_real;
use super::rows::Rows;
use super::unary::Unary;
use crate::error::Result;

/// For each row of a result, rows of the source with their weights: a sparse matrix.
pub(crate) struct Taps {
    /// Where each result's runs start, and then their end.
    starts: Vec<usize>,
    runs: Vec<Run>,
    sources: usize,
    /// What divides each sum.
    divisor: f64,
}

/// Consecutive rows of one weight. A pool's window is one, however wide.
#[derive(Clone, Copy, Default)]
struct Run {
    start: usize,
    end: usize,
    weight: f64,
}

impl Run {
    /// Takes the next row, if it fits.
    fn extend(&mut self, row: usize, weight: f64) -> bool {
        let fits = (self.end, self.weight) == (row, weight) && self.start < self.end;
        self.end += usize::from(fits);
        fits
    }
}

impl Taps {
    pub fn new(
        sources: usize,
        results: impl Iterator<Item = impl Iterator<Item = (usize, f64)>>,
    ) -> Result<Self> {
        let len = results.size_hint().0;
        let (mut starts, mut runs) =
            (with_capacity(len.saturating_add(1))?, with_capacity::<Run>(len)?);
        starts.push(0);
        for result in results {
            let first = runs.len();
            for (row, weight) in result {
                if !runs[first..].last_mut().is_some_and(|run| run.extend(row, weight)) {
                    runs.try_reserve(1).map_err(|_| out_of_memory::<Run>(2 * runs.len()))?;
                    runs.push(Run { start: row, end: row + 1, weight });
                }
            }
            starts.push(runs.len());
        }
        Ok(Self { starts, runs, sources, divisor: 1. })
    }

    pub fn over(self, divisor: f64) -> Self {
        Self { divisor, ..self }
    }

    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline(always)]
    fn runs_of(&self, result: usize) -> &[Run] {
        &self.runs[self.starts[result]..self.starts[result + 1]]
    }

    fn of(&self, result: usize) -> impl Iterator<Item = (usize, f64)> {
        self.runs_of(result)
            .iter()
            .flat_map(|run| (run.start..run.end).map(|row| (row, run.weight)))
    }

    /// The most taps of any result.
    fn widest(&self) -> usize {
        let taps = |result| self.runs_of(result).iter().map(|run| run.end - run.start).sum();
        (0..self.len()).map(taps).max().unwrap_or(0)
    }

    /// The taps whose sum is the gradient of this one's.
    pub fn transposed(&self) -> Result<Self> {
        // Calls `close` with each run of the transpose and its row, in order for each row.
        let each_run = |close: &mut dyn FnMut(usize, Run)| {
            let mut open = with_capacity(self.sources)?;
            open.resize(self.sources, Run::default());
            for result in 0..self.len() {
                for (row, weight) in self.of(result) {
                    if !open[row].extend(result, weight) {
                        let new = Run { start: result, end: result + 1, weight };
                        let old = std::mem::replace(&mut open[row], new);
                        (old.end > 0).then(|| close(row, old));
                    }
                }
            }
            open.into_iter()
                .enumerate()
                .filter(|(_, run)| run.end > 0)
                .for_each(|(row, run)| close(row, run));
            Result::<_>::Ok(())
        };
        let mut starts = vec![0; self.sources + 2];
        each_run(&mut |row, _| starts[row + 2] += 1)?;
        (2..starts.len()).for_each(|row| starts[row] += starts[row - 1]);
        let mut runs = vec![Run::default(); starts.pop().unwrap_or_default()];
        each_run(&mut |row, run| {
            runs[starts[row + 1]] = run;
            starts[row + 1] += 1;
        })?;
        Ok(Self { starts, runs, sources: self.len(), divisor: self.divisor })
    }

    /// The weighted sums. A row without taps is zero.
    pub fn sum(&self, x: &Tensor, dim: usize) -> Result<Tensor> {
        self.fold(x, dim, Binary::Add)
    }

    /// The maxima, or NaN where a tap is.
    pub fn max(&self, x: &Tensor, dim: usize) -> Result<Tensor> {
        self.fold(x, dim, Binary::Maximum)
    }

    fn fold(&self, x: &Tensor, dim: usize, op: Binary) -> Result<Tensor> {
        let dims = with_len(x.dims(), dim, self.len());
        if x.elem_count() == 0 || self.runs.is_empty() {
            return zeros(dims, x.dtype(), x.device());
        }
        let is_long = op == Binary::Add && x.dtype().is_float() && self.widest() > LONG_SUM;
        let wide = contiguous(&if is_long { cast(x, DType::F64)? } else { widen(x)? })?;
        let mut result = Fold { taps: self, x: wide, dim, op }.run(x.device())?;
        if self.divisor != 1. {
            result = Unary::Over(self.divisor).apply(&result)?;
        }
        cast(&result, x.dtype())
    }

    fn on_host<T: Number>(
        &self,
        x: &Tensor,
        dim: usize,
        fold: impl Fn(T, T) -> T + Sync,
    ) -> Result<Tensor> {
        let (dims, input) = (with_len(x.dims(), dim, self.len()), &*view::<T>(x)?);
        let width: usize = dims[dim + 1..].iter().product();
        let piece = GRAIN.next_multiple_of(width);
        let result = filled(dims.iter().product(), piece, &|start, output: &mut [T]| {
            let (mut slab, mut result) = (start / width / self.len(), start / width % self.len());
            for output in output.chunks_exact_mut(width) {
                let (first, mut is_first) = (slab * self.sources, true);
                for run in self.runs_of(result) {
                    let weight = T::from_f64(run.weight);
                    for row in first + run.start..first + run.end {
                        let terms = input[row * width..][..width].iter().map(|x| x.times(weight));
                        for (total, term) in output.iter_mut().zip(terms) {
                            *total = if is_first { term } else { fold(*total, term) };
                        }
                        is_first = false;
                    }
                }
                (slab, result) =
                    if result + 1 == self.len() { (slab + 1, 0) } else { (slab, result + 1) };
            }
        })?;
        Ok(Tensor::from_vec(result, dims, &Device::Cpu)?)
    }

    /// The first tap of every result, then the second, and so on. A result that has no more gets
    /// the row after the last.
    fn layers(&self) -> impl Iterator<Item = (Vec<usize>, Vec<f64>)> {
        (0..self.widest()).map(move |layer| {
            let tap = |result| self.of(result).nth(layer).unwrap_or((self.sources, 1.));
            (0..self.len()).map(tap).unzip()
        })
    }

    /// From other kernels.
    fn composed(&self, x: &Tensor, dim: usize, op: Binary) -> Result<Tensor> {
        let zero = zeros(with_len(x.dims(), dim, 1), x.dtype(), x.device())?;
        let (x, mut total) = (join(&[x.clone(), zero.clone()], dim)?, None);
        for (rows, weights) in self.layers() {
            let mut term = Rows::new(&rows, x.device())?.select(&x, dim)?;
            if weights.iter().any(|&weight| weight != 1.) {
                let shape = with_len(&vec![1; x.rank()], dim, self.len());
                let weights = cast(&Tensor::from_vec(weights, shape, x.device())?, x.dtype())?;
                term = Binary::Mul.apply(&term, &weights.broadcast_as(term.shape())?)?;
            }
            total = Some(total.map_or(Ok(term.clone()), |total| op.apply(&total, &term))?);
        }
        Ok(total.unwrap_or(zero))
    }

    /// The gradient of [`max`](Self::max), in which the first of equal taps wins, in at least f32.
    pub fn max_backward(&self, gradient: &Tensor, x: &Tensor, dim: usize) -> Result<Tensor> {
        if gradient.elem_count() == 0 {
            return zeros(x.shape(), accumulator(x.dtype()), x.device());
        }
        let inputs = [contiguous(&widen(gradient)?)?, contiguous(&widen(x)?)?];
        ToWinners { taps: self, inputs, dim }.run(x.device())
    }

    fn to_winners<T: Number>(&self, g: &Tensor, x: &Tensor, dim: usize) -> Result<Tensor> {
        let width: usize = x.dims()[dim + 1..].iter().product();
        let (g, input, slab) = (&*view::<T>(g)?, &*view::<T>(x)?, self.sources * width);
        let result =
            filled(input.len(), GRAIN.next_multiple_of(slab), &|start, output: &mut [T]| {
                let slabs = input[start..]
                    .chunks(slab)
                    .zip(g.chunks(self.len() * width).skip(start / slab));
                for (output, (x, g)) in output.chunks_mut(slab).zip(slabs) {
                    for (result, g) in g.chunks_exact(width).enumerate() {
                        let better = |best: usize, at: usize| {
                            let wins = (x[at] > x[best])
                                | (x[at].is_unordered() & !x[best].is_unordered());
                            std::hint::select_unpredictable(wins, at, best)
                        };
                        for (column, &g) in g.iter().enumerate() {
                            let places = self.of(result).map(|tap| tap.0 * width + column);
                            places.reduce(better).into_iter().for_each(|best| output[best] += g);
                        }
                    }
                }
            })?;
        Ok(Tensor::from_vec(result, x.shape(), &Device::Cpu)?)
    }

    /// From other kernels. Every result has as many taps.
    fn composed_to_winners(&self, g: &Tensor, x: &Tensor, dim: usize) -> Result<Tensor> {
        let (top, zero) = (self.composed(x, dim, Binary::Maximum)?, repeated(0u8, g)?);
        let (mut left, mut total) = (g.clone(), repeated(0u8, x)?);
        for (rows, _) in self.layers() {
            let rows = Rows::new(&rows, x.device())?;
            let tap = rows.select(x, dim)?;
            let is_nan = compare(&tap, &tap, CmpOp::Ne)?;
            let wins = Binary::Maximum.apply(&compare(&tap, &top, CmpOp::Eq)?, &is_nan)?;
            let won = add_rows(&[(&rows, &select(&wins, &left, &zero)?)], dim, self.sources)?;
            (total, left) = (Binary::Add.apply(&total, &won)?, select(&wins, &zero, &left)?);
        }
        Ok(total)
    }
}

struct Fold<'a> {
    taps: &'a Taps,
    x: Tensor,
    dim: usize,
    op: Binary,
}
movable!(Fold<'_> { x });

impl Kernel for Fold<'_> {
    const NAME: &'static str = "taps";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        with_accumulator!(self.x.dtype(), T => match self.op {
            Binary::Add => self.taps.on_host(&self.x, self.dim, T::plus),
            _ => self.taps.on_host(&self.x, self.dim, T::greater),
        }, else Err(no_arithmetic(self.x.dtype())))
    }

    fn cuda(self, _: &Gpu) -> Result<Tensor> {
        self.taps.composed(&self.x, self.dim, self.op)
    }
}

struct ToWinners<'a> {
    taps: &'a Taps,
    /// The gradient, and the argument of the maxima.
    inputs: [Tensor; 2],
    dim: usize,
}
movable!(ToWinners<'_> { inputs });

impl Kernel for ToWinners<'_> {
    const NAME: &'static str = "max_pool_backward";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let Self { taps, inputs: [g, x], dim } = self;
        with_real!(x.dtype(), T => taps.to_winners::<T>(&g, &x, dim))
    }

    fn cuda(self, _: &Gpu) -> Result<Tensor> {
        self.taps.composed_to_winners(&self.inputs[0], &self.inputs[1], self.dim)
    }
}

/// For checks: three windows that overlap, over seven rows.
fn pool() -> Result<Taps> {
    Taps::new(7, (0..3).map(|row| (2 * row..2 * row + 3).map(|at| (at, 1.))))
}

check!(Fold<'_>, |trial| {
    let ragged = Taps::new(7, (0..4).map(|row| (row..2 * row).map(|at| (at, at as f64 / 3.))))?;
    [DType::F32, DType::F64, DType::I32].into_iter().try_for_each(|dtype| {
        let x = trial.random(&[2, 7, 3], dtype)?;
        trial.close("sums", &ragged.sum(&x, 1)?)?;
        trial.close("maxima", &pool()?.max(&x, 1)?)
    })
});

check!(ToWinners<'_>, |trial| {
    [DType::F32, DType::F64].into_iter().try_for_each(|dtype| {
        let ties = trial.draw(&[2, 7, 3], dtype, |uniform| (3. * uniform).floor())?;
        let gradient = trial.random(&[2, 3, 3], dtype)?;
        trial.close("with ties", &pool()?.max_backward(&gradient, &ties, 1)?)
    })
});
