//! Convolutions as matrix products, on tiles that stay in cache.
//!
//! A tile is a run of coarse positions. Its *columns* are a matrix with a column for each position
//! and a row for each fine channel and tap.

use std::ops::Range;

use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::geometry::{Conv, Piece, volume};
use crate::error::Result;
use crate::local::host::view;
use crate::local::matmul::{Matrix, multiply_onto};
use crate::local::memory::{filled, zeroed};
use crate::local::real::{Real, vectorized};
use crate::local::reduce::reduce;
use crate::sharding::{Block, ReduceOp, overlap};

/// The positions in a tile.
const TILE: usize = 384;
/// The rows of columns that are held at once.
const DEPTH: usize = 288;

/// Neighbors in one channel's columns, and where the first lies in that channel of a fine block.
struct Run {
    columns: Range<usize>,
    at: usize,
}

impl Conv {
    /// Where the columns of a tile of `coarse` meet `fine`.
    fn runs(&self, coarse: &Block, tile: &Range<usize>, fine: &Block) -> Vec<Run> {
        let last = self.windows.len() - 1;
        let (window, width, left) = (self.windows[last], coarse[last].len(), coarse[last].start);
        let mut runs = Vec::new();
        for line in tile.start / width..tile.end.div_ceil(width) {
            let within = overlap(tile, &(line * width..(line + 1) * width));
            let within = left + within.start..left + within.end;
            'taps: for tap in 0..self.taps() {
                let (mut lines, mut taps) = (line, tap / window.kernel);
                let (mut at, mut pitch) = (0, fine[last].len());
                for dim in (0..last).rev() {
                    let (window, coarse, fine) = (self.windows[dim], &coarse[dim], &fine[dim]);
                    let row =
                        window.fine(coarse.start + lines % coarse.len(), taps % window.kernel);
                    if !(fine.start as i64..fine.end as i64).contains(&row) {
                        continue 'taps;
                    }
                    at += (row as usize - fine.start) * pitch;
                    (lines, taps) = (lines / coarse.len(), taps / window.kernel);
                    pitch *= fine.len();
                }
                let rows = window.landing(tap % window.kernel, &within, &fine[last]);
                if !rows.is_empty() {
                    let start = tap * tile.len() + line * width + rows.start - left - tile.start;
                    at += window.fine(rows.start, tap % window.kernel) as usize - fine[last].start;
                    runs.push(Run { columns: start..start + rows.len(), at });
                }
            }
        }
        runs
    }

    /// The distance on the fine grid between neighbors in a run.
    fn step(&self) -> usize {
        self.windows[self.windows.len() - 1].stride
    }

    /// Calls `take` on the columns of a tile, some channels at a time, with the rows that they are
    /// among the columns of all `channels`. Those count through the whole batch.
    fn unfold<T: Real>(
        &self,
        fine: &[(&Block, &[T])],
        channels: Range<usize>,
        (coarse, tile): (&Block, &Range<usize>),
        columns: &mut Vec<T>,
        mut take: impl FnMut(Range<usize>, &[T]),
    ) {
        let (taps, step) = (self.taps(), self.step());
        let runs: Vec<_> = fine.iter().map(|(block, _)| self.runs(coarse, tile, block)).collect();
        for some in chunks(channels.len(), DEPTH.div_ceil(taps)) {
            columns.resize(some.len() * taps * tile.len(), T::of(0.));
            for (channel, columns) in some.clone().zip(columns.chunks_mut(taps * tile.len())) {
                columns.fill(T::of(0.));
                for ((block, values), runs) in fine.iter().zip(&runs) {
                    let plane = &values[(channels.start + channel) * volume(block)..];
                    for run in runs {
                        let (to, from) = (&mut columns[run.columns.clone()], &plane[run.at..]);
                        match step {
                            1 => to.copy_from_slice(&from[..to.len()]),
                            _ => (0..to.len()).for_each(|at| to[at] = from[at * step]),
                        }
                    }
                }
            }
            take(some.start * taps..some.end * taps, columns);
        }
    }
}

/// Adds one channel's columns into its plane.
#[inline(always)]
fn fold<T: Real>(columns: &[T], runs: &[Run], step: usize, plane: &mut [T]) {
    for run in runs {
        let (from, to) = (&columns[run.columns.clone()], &mut plane[run.at..]);
        match step {
            1 => to.iter_mut().zip(from).for_each(|(to, &from)| *to += from),
            _ => (0..from.len()).for_each(|at| to[at * step] += from[at]),
        }
    }
}

fn chunks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// Lends the pieces' elements to `work`.
fn borrow<T: Real, R>(pieces: &[Piece], work: impl FnOnce(&[(&Block, &[T])]) -> R) -> Result<R> {
    let views = pieces.iter().map(|piece| view::<T>(&piece.values)).collect::<Result<Vec<_>>>()?;
    let lent = pieces.iter().zip(&views).map(|(piece, view)| (&piece.block, &**view));
    Ok(work(&lent.collect::<Vec<_>>()))
}

/// Threads take tiles.
pub(super) fn correlate<T: Real>(
    conv: &Conv,
    fine: &[Piece],
    (weight, bias): (&Tensor, &Tensor),
    (dims, coarse): (&[usize], &Block),
) -> Result<Tensor> {
    let (outputs, inputs, plane) = (dims[1] / conv.groups, weight.dims()[1], volume(coarse));
    let (weight, bias, depth) = (&*view::<T>(weight)?, &*view::<T>(bias)?, inputs * conv.taps());
    let mut result = zeroed::<T>(dims.iter().product())?;
    borrow(fine, |fine| {
        result.par_chunks_mut(outputs * plane).enumerate().for_each(|(slab, result)| {
            let first = slab % conv.groups * outputs;
            let mut tiles: Vec<_> = chunks(plane, TILE).map(|tile| (tile, Vec::new())).collect();
            for plane in result.chunks_mut(plane) {
                tiles
                    .iter_mut()
                    .zip(plane.chunks_mut(TILE))
                    .for_each(|(tile, row)| tile.1.push(row));
            }
            let scratch = || (Vec::new(), Vec::new());
            tiles.into_par_iter().for_each_init(scratch, |(columns, sums), (tile, rows)| {
                sums.clear();
                for &bias in &bias[first..][..outputs] {
                    sums.resize(sums.len() + tile.len(), bias);
                }
                let channels = slab * inputs..(slab + 1) * inputs;
                conv.unfold(fine, channels, (coarse, &tile), columns, |terms, columns| {
                    let weight = Matrix::rows(&weight[first * depth + terms.start..], depth);
                    let columns = Matrix::rows(columns, tile.len());
                    multiply_onto(weight, columns, terms.len(), tile.len(), sums, true);
                });
                for (row, sums) in rows.into_iter().zip(sums.chunks(tile.len())) {
                    row.copy_from_slice(sums);
                }
            });
        });
    })?;
    Ok(Tensor::from_vec(result, dims, &Device::Cpu)?)
}

/// Threads take fine channels, since tiles overlap on the fine grid.
pub(super) fn transposed<T: Real>(
    conv: &Conv,
    coarse: &[Piece],
    (weight, bias): (&Tensor, &Tensor),
    (dims, fine): (&[usize], &Block),
) -> Result<Tensor> {
    let (outputs, inputs) = (weight.dims()[0] / conv.groups, weight.dims()[1]);
    let (weight, bias) = (&*view::<T>(weight)?, &*view::<T>(bias)?);
    let (taps, plane, step) = (conv.taps(), volume(fine), conv.step());
    let some = DEPTH.div_ceil(taps).min((dims[0] * dims[1]).div_ceil(rayon::current_num_threads()));
    let mut result = zeroed::<T>(dims.iter().product())?;
    borrow(coarse, |coarse| {
        result.par_chunks_mut(inputs * plane).enumerate().for_each(|(slab, result)| {
            result.par_chunks_mut(some * plane).enumerate().for_each(|(task, planes)| {
                let (group, first) = (slab % conv.groups, task * some);
                for (plane, &bias) in planes.chunks_mut(plane).zip(&bias[group * inputs + first..])
                {
                    if bias != T::of(0.) {
                        plane.fill(bias);
                    }
                }
                let weight = &weight[(group * outputs * inputs + first) * taps..];
                let (weight, mut columns) = (Matrix::rows(weight, inputs * taps).t(), Vec::new());
                for (block, values) in coarse {
                    let len = volume(block);
                    for tile in chunks(len, TILE) {
                        columns.resize(planes.len() / plane * taps * tile.len(), T::of(0.));
                        let values =
                            Matrix::rows(&values[slab * outputs * len + tile.start..], len);
                        multiply_onto(weight, values, outputs, tile.len(), &mut columns, false);
                        let runs = conv.runs(block, &tile, fine);
                        let channels = columns.chunks(taps * tile.len());
                        for (columns, plane) in channels.zip(planes.chunks_mut(plane)) {
                            vectorized!(fold(columns, &runs, step, plane));
                        }
                    }
                }
            });
        });
    })?;
    Ok(Tensor::from_vec(result, dims, &Device::Cpu)?)
}

/// Lanes take turns at the tiles, each with sums of its own. More turns would lose digits.
pub(super) fn weight_gradient<T: Real>(
    conv: &Conv,
    fine: &[Piece],
    coarse: &Piece,
    dims: &[usize],
) -> Result<Tensor> {
    let (outputs, inputs, plane) = (dims[0] / conv.groups, dims[1], volume(&coarse.block));
    let (values, block, depth) =
        (&*view::<T>(&coarse.values)?, &coarse.block, inputs * conv.taps());
    const TURNS: usize = 512;
    let (slabs, per_slab) = (values.len() / (outputs * plane), plane.div_ceil(TILE));
    let tiles = slabs * per_slab;
    let lanes = tiles.div_ceil(TURNS).next_multiple_of(rayon::current_num_threads()).min(tiles);
    let len = dims[0] * depth;
    // Transposed, the product has the larger operand in the order in which it reads it.
    let sums = borrow(fine, |fine| {
        filled(lanes * len, len, &|start, sums: &mut [T]| {
            let mut columns = Vec::new();
            for at in (start / len..tiles).step_by(lanes) {
                let (slab, first) = (at / per_slab, at % per_slab * TILE);
                let tile = first..plane.min(first + TILE);
                let values =
                    Matrix::rows(&values[slab * outputs * plane + tile.start..], plane).t();
                let sums = &mut sums[slab % conv.groups * depth * outputs..];
                let channels = slab * inputs..(slab + 1) * inputs;
                conv.unfold(fine, channels, (block, &tile), &mut columns, |terms, columns| {
                    let sums = &mut sums[terms.start * outputs..terms.end * outputs];
                    let columns = Matrix::rows(columns, tile.len());
                    multiply_onto(columns, values, tile.len(), outputs, sums, true);
                });
            }
        })
    })??;
    let sums = Tensor::from_vec(sums, (lanes, conv.groups, depth, outputs), &Device::Cpu)?;
    let total = if lanes == 1 { sums } else { reduce(&sums, &[0], ReduceOp::Sum, 1.)? };
    Ok(total.t()?.reshape(dims)?)
}
