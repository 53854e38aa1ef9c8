//! Weighted sums of a few columns of a `[channels, cells]` table for each point, and their transpose.
//!
//! `places` and `weights` are `[points, taps]`. The place `cells` stands for a column of zeros. Weights
//! and results have the dtype in which the values are summed.

use candle_core::{Device, Tensor};

use super::check::{FLOATS, check};
use super::copy::{contiguous, flatten};
use super::cuda::{Gpu, Grid, typed};
use super::device::zeros;
use super::host::view;
use super::kernel::{Kernel, movable};
use super::memory::{GRAIN, filled};
use super::number::{LONG_SUM, accumulator};
use super::real::Real;
use super::sort::Groups;
use super::stored::{Stored, with_stored};
use crate::error::Result;

/// From the table to `[channels, points]`.
pub(crate) fn blend(table: &Tensor, places: &Tensor, weights: &Tensor) -> Result<Tensor> {
    run(table, weights, (flatten(places)?, None), places.dims()[0])
}

/// From `[channels, points]` to a table, in an order that no thread count changes.
pub(crate) fn spread(
    values: &Tensor,
    places: &Tensor,
    weights: &Tensor,
    cells: usize,
) -> Result<Tensor> {
    if values.elem_count() == 0 {
        return zeros((values.dims()[0], cells), weights.dtype(), values.device());
    }
    let Groups { members, starts } = Groups::new(&flatten(places)?, cells + 1)?;
    run(values, weights, (members, Some(starts)), cells)
}

fn run(
    input: &Tensor,
    weights: &Tensor,
    (list, starts): (Tensor, Option<Tensor>),
    results: usize,
) -> Result<Tensor> {
    if input.dims()[0] * results == 0 {
        return zeros((input.dims()[0], results), weights.dtype(), input.device());
    }
    Blend { input: contiguous(input)?, weights: contiguous(weights)?, list, starts, results }
        .run(input.device())
}

struct Blend {
    input: Tensor,
    weights: Tensor,
    /// Without `starts`, each tap's place. With it, the taps grouped by their place.
    list: Tensor,
    starts: Option<Tensor>,
    results: usize,
}
movable!(Blend { input, weights, list, starts });

impl Kernel for Blend {
    const NAME: &str = "blend";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        with_stored!(self.input.dtype(), S => self.on_host::<S>())
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let Self { input, weights, list, starts, results } = &self;
        let ((channels, sources), taps) = (input.dims2()?, weights.dims()[1]);
        let output = gpu.uninit((channels, *results), weights.dtype())?;
        // SAFETY: the fields of `blend` in `kernels/blend.cu`.
        unsafe {
            gpu.launch(
                &typed("blend", input.dtype()),
                Grid::threads(output.elem_count()),
                &[input, weights, list, starts, &taps, &channels, &sources, results, &output],
            )
        }?;
        Ok(output)
    }
}

impl Blend {
    fn on_host<S: Stored>(&self) -> Result<Tensor> {
        let ((channels, sources), taps) = (self.input.dims2()?, self.weights.dims()[1]);
        let (input, weights) = (&*view::<S>(&self.input)?, &*view::<S::Wide>(&self.weights)?);
        let (list, zero) = (&*view::<i64>(&self.list)?, <S::Wide>::of(0.));
        let starts = self.starts.as_ref().map(view::<i64>).transpose()?;
        let (starts, results) = (starts.as_deref(), self.results);
        let total = |row: &[S], result: usize| {
            let term = |tap: usize, source: usize| {
                weights[tap] * row.get(source).map_or(zero, |x| x.widen())
            };
            let Some(starts) = starts else {
                let own = result * taps..(result + 1) * taps;
                return own.fold(zero, |sum, tap| sum + term(tap, list[tap] as usize));
            };
            let own = &list[starts[result] as usize..starts[result + 1] as usize];
            let terms = own.iter().map(|&tap| term(tap as usize, tap as usize / taps));
            match own.len() > LONG_SUM {
                true => <S::Wide>::of(terms.map(candle_core::WithDType::to_f64).sum()),
                false => terms.fold(zero, |sum, term| sum + term),
            }
        };
        let sums = filled(channels * results, GRAIN, &|start, output: &mut [S::Wide]| {
            let (mut channel, mut result) = (start / results, start % results);
            for output in output {
                *output = total(&input[channel * sources..][..sources], result);
                (channel, result) =
                    if result + 1 == results { (channel + 1, 0) } else { (channel, result + 1) };
            }
        })?;
        Ok(Tensor::from_vec(sums, (channels, results), &Device::Cpu)?)
    }
}

check!(Blend, |trial| {
    for dtype in FLOATS {
        for [channels, cells, points, taps] in [[1, 0, 2, 2], [3, 50, 47, 8], [2, 2, 131, 4]] {
            let places = trial.ids(points * taps, cells + 1)?.reshape((points, taps))?;
            let weights = trial.random(&[points, taps], accumulator(dtype))?;
            let table = trial.random(&[channels, cells], dtype)?;
            trial.close("to points", &blend(&table, &places, &weights)?)?;
            let values = trial.random(&[channels, points], dtype)?;
            trial.close("to cells", &spread(&values, &places, &weights, cells)?)?;
        }
    }
    Ok(())
});
