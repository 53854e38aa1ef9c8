//! Sums and linear maps over the planes of `[batch, channels, ..]`, for norms. A *table* has a number for
//! each *entry*, which is a plane, or a channel through the whole batch. Tables are contiguous
//! `[tables, batch or 1, channels]`, in the dtype in which the planes are summed.

use std::ops::Range;

use candle_core::{Device, Tensor};

use super::check::{FLOATS, Trial, check};
use super::copy::{contiguous, reshape};
use super::cuda::{Gpu, Grid, Team, fields, typed};
use super::device::zeros;
use super::host::view;
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, filled, written};
use super::number::accumulator;
use super::real::{Real, vectorized};
use super::reduce::reduce;
use super::rowwise::sum;
use super::stored::{Stored, with_stored};
use crate::error::Result;
use crate::sharding::ReduceOp;

/// Values, and what is known of their statistics so far.
#[derive(Clone)]
pub(crate) struct Planes {
    values: Tensor,
    /// `[outer, rows, channels, inner]`, where an entry has a row and a channel.
    dims: [usize; 4],
    /// A table of sums over `count` values. Their mean is the *center*.
    pub sums: Option<Tensor>,
    /// Tables of such sums of the deviations from the center, and of their squares.
    pub moments: Option<Tensor>,
    pub count: f64,
    pub eps: f64,
}

movable!(Planes { values, sums, moments });
fields!(Planes: |x| [&x.values, &x.dims[0], &x.entries(), &x.dims[3], &x.sums, &x.moments, &x.count, &x.eps]);

/// Subtracting the center first keeps the digits of values that are far from zero.
#[derive(Clone, Copy)]
struct Statistics<T> {
    center: T,
    offset: T,
    scale: T,
}

impl<T: Real> Statistics<T> {
    #[inline(always)]
    fn normal(self, x: T) -> T {
        (x - self.center - self.offset) * self.scale
    }
}

impl Planes {
    /// With no statistics yet. An entry is a plane, unless it runs `through_batch`.
    pub fn new(x: &Tensor, through_batch: bool) -> Result<Self> {
        let (batch, channels, inner) = (x.dims()[0], x.dims()[1], x.dims()[2..].iter().product());
        let dims =
            if through_batch { [batch, 1, channels, inner] } else { [1, batch, channels, inner] };
        Ok(Self { values: contiguous(x)?, dims, sums: None, moments: None, count: 1., eps: 0. })
    }

    /// The table of the values' sums.
    pub fn total(&self) -> Result<Tensor> {
        self.sum(None, 1)
    }

    /// The tables of `Σ a` and `Σ a n`. `n` are the values, normalized as far as their statistics are known,
    /// and `a` are the factors, or else `n`.
    pub fn moments(&self, factors: Option<&Tensor>) -> Result<Tensor> {
        self.sum(factors, 2)
    }

    /// The normalized values times each channel's weight, plus its bias.
    pub fn normalize(&self, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
        self.map(None, weight, bias)
    }

    /// The gradient of the values, from `g` of the result, and sums of `g weight` and `g weight n` over `count`.
    pub fn gradient(&self, g: &Tensor, weight: &Tensor, sums: &Tensor) -> Result<Tensor> {
        self.map(Some(contiguous(g)?), weight, sums)
    }

    fn sum(&self, factors: Option<&Tensor>, tables: usize) -> Result<Tensor> {
        let (dims, like) = ([tables, self.dims[1], self.dims[2]], &self.values);
        if like.elem_count() == 0 {
            return zeros(&dims, accumulator(like.dtype()), like.device());
        }
        let factors = factors.map(contiguous).transpose()?;
        let terms = Moments { planes: self.clone(), factors, tables }.run(like.device())?;
        let sums =
            if terms.dims()[0] == 1 { terms } else { reduce(&terms, &[0], ReduceOp::Sum, 1.)? };
        contiguous(&reshape(&sums, &dims)?)
    }

    fn map(&self, gradient: Option<Tensor>, weight: &Tensor, shifts: &Tensor) -> Result<Tensor> {
        let (like, weight, shifts) = (&self.values, contiguous(weight)?, contiguous(shifts)?);
        match like.elem_count() {
            0 => zeros(like.shape(), like.dtype(), like.device()),
            _ => Normalize { planes: self.clone(), gradient, weight, shifts }.run(like.device()),
        }
    }

    fn entries(&self) -> usize {
        self.dims[1] * self.dims[2]
    }

    fn statistics<T: Real>(&self) -> Result<Vec<Statistics<T>>> {
        let [sums, moments] =
            [&self.sums, &self.moments].map(|table| table.as_ref().map(view::<T>).transpose());
        let (sums, moments, count, zero) = (sums?, moments?, T::of(self.count), T::of(0.));
        let of = |entry: usize| {
            let center = sums.as_ref().map_or(zero, |sums| sums[entry] / count);
            let Some(moments) = &moments else {
                return Statistics { center, offset: zero, scale: T::of(1.) };
            };
            let offset = moments[entry] / count;
            let variance = zero.greater(moments[self.entries() + entry] / count - offset * offset);
            Statistics { center, offset, scale: (variance + T::of(self.eps)).sqrt().recip() }
        };
        Ok((0..self.entries()).map(of).collect())
    }
}

/// It gives `[any, tables, entries]` terms.
struct Moments {
    planes: Planes,
    factors: Option<Tensor>,
    tables: usize,
}

movable!(Moments { planes, factors });

impl Kernel for Moments {
    const NAME: &str = "plane_moments";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        with_stored!(self.planes.values.dtype(), S => self.on_host::<S>())
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        /// The elements that a thread sums, one after another.
        const DEPTH: usize = 128;
        let (Self { planes, factors, tables }, [outer, .., inner]) = (&self, self.planes.dims);
        // Where planes are short, neighbors in memory are of other entries, and so of other teams.
        let team = Team::for_width(if inner < 32 { 16 } else { outer * inner });
        let turns = (outer * inner.next_multiple_of(4)).div_ceil(team.size() * DEPTH);
        let dtype = planes.values.dtype();
        let terms = gpu.uninit((turns, *tables, planes.entries()), accumulator(dtype))?;
        let grid = team.grid(turns * planes.entries());
        // SAFETY: the fields of `plane_moments` in `kernels/planes.cu`.
        unsafe {
            gpu.launch(
                &typed("plane_moments", dtype),
                grid,
                &[&team, planes, factors, &turns, tables, &terms],
            )
        }?;
        Ok(terms)
    }
}

impl Moments {
    fn on_host<S: Stored>(&self) -> Result<Tensor> {
        /// The planes of an entry that are added one after another.
        const BAND: usize = 64;
        #[inline(always)]
        fn of_plane<S: Stored>(
            x: &[S],
            factors: Option<&[S]>,
            of: Statistics<S::Wide>,
            is_total: bool,
        ) -> [S::Wide; 2] {
            let n = |x: S| of.normal(x.widen());
            match factors {
                Some(a) => [sum(a, a, |a, _| a.widen()), sum(a, x, |a, x| a.widen() * n(x))],
                None if is_total => [sum(x, x, |x, _| n(x)); 2],
                None => [sum(x, x, |x, _| n(x)), sum(x, x, |x, _| n(x) * n(x))],
            }
        }
        let (planes, [outer, .., inner], entries) =
            (&self.planes, self.planes.dims, self.planes.entries());
        let (x, statistics) = (&*view::<S>(&planes.values)?, planes.statistics()?);
        let factors = self.factors.as_ref().map(view::<S>).transpose()?;
        let (factors, bands) = (factors.as_deref(), outer.div_ceil(BAND));
        let piece = 2 * GRAIN.div_ceil(inner * outer.min(BAND));
        let sums = filled(2 * bands * entries, piece, &|start, sums: &mut [S::Wide]| {
            for (at, sums) in (start / 2..).zip(sums.as_chunks_mut::<2>().0) {
                let (first, entry) = (at / entries * BAND, at % entries);
                for row in first..outer.min(first + BAND) {
                    let plane =
                        (row * entries + entry) * inner..(row * entries + entry + 1) * inner;
                    let (x, factors) = (&x[plane.clone()], factors.map(|all| &all[plane]));
                    let terms =
                        vectorized!(of_plane(x, factors, statistics[entry], self.tables == 1));
                    *sums = [sums[0] + terms[0], sums[1] + terms[1]];
                }
            }
        })?;
        Ok(Tensor::from_vec(sums, (bands, entries, 2), &Device::Cpu)?.t()?.narrow(
            1,
            0,
            self.tables,
        )?)
    }
}

struct Normalize {
    planes: Planes,
    gradient: Option<Tensor>,
    weight: Tensor,
    /// The bias, or with a gradient its sums.
    shifts: Tensor,
}

movable!(Normalize { planes, gradient, weight, shifts });

impl Kernel for Normalize {
    const NAME: &str = "plane_mix";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        with_stored!(self.planes.values.dtype(), S => self.on_host::<S>())
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let (Self { planes, gradient, weight, shifts }, [outer, _, channels, inner]) =
            (&self, self.planes.dims);
        let output = gpu.uninit(planes.values.shape(), planes.values.dtype())?;
        let (kernel, grid) = (
            typed("plane_normalize", output.dtype()),
            Grid::packets(outer * planes.entries(), inner),
        );
        // SAFETY: the fields of `plane_normalize` in `kernels/planes.cu`.
        unsafe {
            gpu.launch(&kernel, grid, &[planes, gradient, weight, &channels, shifts, &output])
        }?;
        Ok(output)
    }
}

impl Normalize {
    fn on_host<S: Stored>(&self) -> Result<Tensor> {
        let (planes, [.., channels, inner], entries) =
            (&self.planes, self.planes.dims, self.planes.entries());
        let (x, statistics) = (&*view::<S>(&planes.values)?, planes.statistics::<S::Wide>()?);
        let (weight, shifts) = (&*view::<S::Wide>(&self.weight)?, &*view::<S::Wide>(&self.shifts)?);
        let gradient = self.gradient.as_ref().map(view::<S>).transpose()?;
        let (gradient, count) = (gradient.as_deref(), <S::Wide>::of(planes.count));
        let result = written(x.len(), GRAIN, &|mut start, output| {
            vectorized!(while output.len() > 0 {
                let run: Range<usize> = start..start + output.len().min(inner - start % inner);
                let entry = start / inner % entries;
                let (of, factor) = (statistics[entry], weight[entry % channels]);
                start = run.end;
                if let Some(g) = gradient {
                    let (shift, tilt) = (shifts[entry] / count, shifts[entries + entry] / count);
                    output.zip(&g[run.clone()], &x[run], |g, x| {
                        S::narrow(
                            (g.widen() * factor - shift - of.normal(x.widen()) * tilt) * of.scale,
                        )
                    });
                } else {
                    let bias = shifts[entry % channels];
                    output.map(&x[run], |x| S::narrow(of.normal(x.widen()) * factor + bias));
                }
            })
        })?;
        Ok(Tensor::from_vec(result, planes.values.shape(), &Device::Cpu)?)
    }
}

/// For checks: planes with all their statistics, and a gradient.
fn samples(
    trial: &mut Trial,
    visit: impl Fn(&mut Trial, Planes, Tensor) -> Result<()>,
) -> Result<()> {
    let cases =
        [([2, 3, 35], false), ([3, 2, 35], true), ([300, 5, 1], true), ([1, 1, 16_500], false)];
    for (dtype, (dims, through_batch)) in
        FLOATS.into_iter().flat_map(|dtype| cases.map(|case| (dtype, case)))
    {
        let mut planes = Planes::new(&trial.random(&dims, dtype)?, through_batch)?;
        (planes.count, planes.eps) = ((planes.dims[0] * dims[2]) as f64, 1e-3);
        let [count, rows, channels] = [planes.dims[0] * dims[2], planes.dims[1], dims[1]];
        let mut tables = |tables| {
            trial.draw(&[tables, rows, channels], accumulator(dtype), |x| {
                (0.3 + 0.2 * x) * count as f64
            })
        };
        (planes.sums, planes.moments) = (Some(tables(1)?), Some(tables(2)?));
        let gradient = trial.draw(&dims, dtype, |uniform| uniform)?;
        visit(trial, planes, gradient)?;
    }
    Ok(())
}

check!(Moments, |trial| samples(trial, |trial, planes, gradient| {
    trial.close("of the values", &Planes::new(&gradient, true)?.total()?)?;
    trial.close("of deviations", &Planes { moments: None, ..planes.clone() }.moments(None)?)?;
    trial.close("of a gradient", &planes.moments(Some(&gradient))?)
}));

check!(Normalize, |trial| samples(trial, |trial, planes, gradient| {
    let mut random = |dims: &[usize]| trial.random(dims, accumulator(gradient.dtype()));
    let [_, rows, channels, _] = planes.dims;
    let (weight, bias, sums) =
        (random(&[channels])?, random(&[channels])?, random(&[2, rows, channels])?);
    trial.close("forward", &planes.normalize(&weight, &bias)?)?;
    trial.close("backward", &planes.gradient(&gradient, &weight, &sums)?)
}));
