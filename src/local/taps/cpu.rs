//! Taps on the CPU, in *strips*: neighboring results whose taps lie a constant step apart, and so fill
//! vectors. A strip is a row, or along the last dim the whole line of a pool.

use candle_core::{Device, Tensor};

use super::table::Taps;
use crate::error::Result;
use crate::local::dims::{row_width, with_len};
use crate::local::host::view;
use crate::local::memory::{GRAIN, filled};
use crate::local::number::Number;
use crate::local::real::vectorized;
use crate::local::stored::Stored;

/// How the results of a slab fall into strips.
#[derive(Clone, Copy)]
struct Strips {
    count: usize,
    len: usize,
    /// Between the taps of neighbors in a strip, and between rows.
    step: usize,
    width: usize,
}

impl Strips {
    fn new(taps: &Taps, width: usize) -> Self {
        match (width == 1).then(|| taps.step()).flatten() {
            Some(step) => Self { count: 1, len: taps.len(), step, width },
            None => Self { count: taps.len(), len: width, step: 1, width },
        }
    }
}

/// Evaluates `$body` with the usual steps as constants.
macro_rules! with_step {
    ($step:ident = $value:expr => $body:expr) => {
        match $value {
            1 => {
                let $step = 1;
                $body
            }
            2 => {
                let $step = 2;
                $body
            }
            $step => $body,
        }
    };
}

/// Folds the weighted taps of `x`, which `read` and `write` bring to and from the type of the sums.
pub(super) fn fold<S: Number, T: Number>(
    taps: &Taps,
    (x, dim): (&Tensor, usize),
    (read, write): (impl Fn(S) -> T + Sync, impl Fn(T) -> S + Sync),
    fold: impl Fn(T, T) -> T + Sync,
) -> Result<Tensor> {
    let (dims, input) = (with_len(x.dims(), dim, taps.len()), &*view::<S>(x)?);
    let Strips { count, len, step, width } = Strips::new(taps, row_width(x, dim));
    let divisor = T::from_f64(taps.divisor);
    let result = filled(
        dims.iter().product(),
        GRAIN.next_multiple_of(len),
        &|start, output: &mut [S]| {
            let (mut slab, mut strip) = (start / len / count, start / len % count);
            let mut totals = vec![T::zero(); len];
            vectorized!(for output in output.chunks_exact_mut(len) {
                let mut is_first = true;
                for run in taps.runs_of(strip) {
                    let weight = T::from_f64(run.weight);
                    for row in run.start..run.end {
                        let terms =
                            &input[(slab * taps.sources + row) * width..][..(len - 1) * step + 1];
                        with_step!(step = step => for (at, total) in totals.iter_mut().enumerate() {
                            // SAFETY: `at` is below `len`.
                            let term = read(unsafe { *terms.get_unchecked(at * step) }).times(weight);
                            *total = if is_first { term } else { fold(*total, term) };
                        });
                        is_first = false;
                    }
                }
                match (is_first, taps.divisor == 1.) {
                    (true, _) => {}
                    (_, true) => {
                        output.iter_mut().zip(&totals).for_each(|(y, &total)| *y = write(total))
                    }
                    _ => output
                        .iter_mut()
                        .zip(&totals)
                        .for_each(|(y, &total)| *y = write(total.over(divisor))),
                }
                (slab, strip) = if strip + 1 == count { (slab + 1, 0) } else { (slab, strip + 1) };
            })
        },
    )?;
    Ok(Tensor::from_vec(result, dims, &Device::Cpu)?)
}

/// Adds each result's gradient to its greatest tap.
pub(super) fn to_winners<S: Stored>(
    taps: &Taps,
    g: &Tensor,
    x: &Tensor,
    dim: usize,
) -> Result<Tensor> {
    let Strips { count, len, step, width } = Strips::new(taps, row_width(x, dim));
    let (g, input, slab) = (&*view::<S>(g)?, &*view::<S>(x)?, taps.sources * width);
    let (zero, reach) = (<S::Wide as num_traits::Zero>::zero(), (len - 1) * step + 1);
    let result = filled(
        input.len(),
        GRAIN.next_multiple_of(slab),
        &|start, output: &mut [S::Wide]| {
            let slabs = input[start..].chunks(slab).zip(g.chunks(count * len).skip(start / slab));
            let (mut tops, mut winners) = (vec![zero; len], vec![0u32; len]);
            vectorized!(for (output, (x, g)) in output.chunks_mut(slab).zip(slabs) {
                for (strip, g) in g.chunks_exact(len).enumerate() {
                    for (tap, (row, _)) in (0..).zip(taps.of(strip)) {
                        let x = &x[row * width..][..reach];
                        with_step!(step = step => for (at, (top, winner)) in tops.iter_mut().zip(&mut winners).enumerate() {
                            // SAFETY: `at` is below `len`.
                            let x = unsafe { x.get_unchecked(at * step) }.widen();
                            let wins = (tap == 0) | (x > *top) | (x.is_unordered() & !top.is_unordered());
                            (*top, *winner) = (if wins { x } else { *top }, if wins { tap } else { *winner });
                        });
                    }
                    for (tap, (row, _)) in (0..).zip(taps.of(strip)) {
                        let output = &mut output[row * width..][..reach];
                        with_step!(step = step => for (at, (g, &winner)) in g.iter().zip(&winners).enumerate() {
                            // SAFETY: `at` is below `len`.
                            *unsafe { output.get_unchecked_mut(at * step) } += if winner == tap { g.widen() } else { zero };
                        });
                    }
                }
            })
        },
    )?;
    Ok(Tensor::from_vec(result, x.shape(), &Device::Cpu)?)
}
