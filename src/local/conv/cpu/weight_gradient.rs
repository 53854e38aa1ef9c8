//! The gradient of a weight. Rows of the product are taps of fine channels, columns are coarse
//! channels, and terms are positions.

use candle_core::{Device, Tensor};

use super::stage::{DEPTH, Reads, Stage, Tiles, chunks};
use crate::error::Result;
use crate::local::conv::geometry::{Conv, Piece, volume};
use crate::local::copy::reshape;
use crate::local::dims::part_of;
use crate::local::floats::FloatView;
use crate::local::matmul::{Ahead, Engine, Matrix, Output, Packer, Side, Terms};
use crate::local::memory::{Scratch, filled};
use crate::local::real::{Real, vectorized};
use crate::local::reduce::reduce;
use crate::sharding::ReduceOp;

/// The bytes of a tile of the coarse channels, which stay in the second cache.
const ROOM: usize = 128 << 10;
/// The parts of tiles that are added to one sum. More would lose digits.
const PARTS: usize = 512;

/// Threads take runs of tiles, each with sums of its own, and if those are few, fine channels.
pub(super) fn run<T: Real>(
    engine: Engine<T>,
    conv: &Conv,
    (fine, coarse): (&[Piece], &Piece),
    dims: &[usize],
) -> Result<Tensor> {
    let stored = fine.iter().map(|piece| FloatView::new(&piece.values));
    let (stored, values) = (stored.collect::<Result<Vec<_>>>()?, FloatView::new(&coarse.values)?);
    let fine = fine.iter().zip(&stored).map(|(piece, stored)| (&piece.block, stored.floats()));
    let (fine, values, plane) = (Vec::from_iter(fine), values.floats(), volume(&coarse.block));
    let (outputs, inputs, taps) =
        (dims[0] / conv.groups, dims[1], dims[2..].iter().product::<usize>());

    let tiles = Tiles::new(&coarse.block, (ROOM / size_of::<T>() / outputs).clamp(128, 1024));
    let (batch, threads) = (coarse.values.dims()[0], rayon::current_num_threads());
    let (turns, channels) = (tiles.len() * batch, conv.groups * inputs);
    let lanes = turns
        .max(plane * batch / 256)
        .div_ceil(PARTS)
        .next_multiple_of(threads)
        .min(turns.div_ceil(8));
    let (each, bands) = (taps * outputs, threads.div_ceil(lanes));
    let band = channels.div_ceil(bands);
    let (bands, piece) = (channels.div_ceil(band), band * each);
    let sums = filled(lanes * bands * piece, piece, &|start, sums: &mut [T]| {
        let (lane, first) = (start / piece / bands, start / piece % bands * band);
        let (end, mut packer, mut room) =
            (channels.min(first + band), Packer::new(), Scratch::new());
        for turn in part_of(turns, lane, lanes) {
            let (sample, (tile, positions)) = (turn / tiles.len(), tiles.get(turn % tiles.len()));
            let reads =
                conv.windows.iter().zip(&tile).map(|(window, rows)| Reads::plain(window, rows));
            let stage = Stage::new(&Vec::from_iter(reads), &fine);
            // A pair is two neighbors in a line.
            let engine =
                if stage.width.is_multiple_of(2) { engine } else { engine.without_pairs() };
            let (len, most) = (engine.factors(stage.width), stage.channels::<T>(inputs));
            let parts = parts(&stage, len, engine.strip);
            let shifts = |at| stage.taps.iter().map(move |[_, shift]| at * stage.pitch + shift);
            let rows = Vec::from_iter((0..most).flat_map(shifts));
            for group in first / inputs..end.div_ceil(inputs) {
                let start = (sample * conv.groups + group) * outputs * plane + positions.start;
                let matrix = Matrix::new(values.from(start), [plane, 1]);
                let right = packer.strips(engine, matrix, [outputs, positions.len()]);
                for some in chunks(first.max(group * inputs)..end.min((group + 1) * inputs), most) {
                    let staged = room.take(some.len() * stage.pitch);
                    for (channel, plane) in some.clone().zip(staged.chunks_mut(stage.pitch)) {
                        stage.fill(&fine, sample * channels + channel, plane);
                        if engine.pairs {
                            vectorized!(pair_neighbors(bytemuck::cast_slice_mut(plane)));
                        }
                    }
                    let (starts, step) = (&rows[..some.len() * taps], stage.width / len);
                    let sums = &mut sums[(some.start - first) * each..];
                    let sides = [Side { factors: staged, starts, step }, right];
                    for (runs, len) in &parts {
                        let (terms, output) =
                            (Terms { runs, len: *len }, Output::new(sums, outputs, outputs, true));
                        engine.multiply(sides, terms, output, &mut Ahead::default());
                    }
                }
            }
        }
    })?;
    let sums = Tensor::from_vec(sums, (lanes, bands * piece), &Device::Cpu)?;
    let total = if lanes == 1 { sums } else { reduce(&sums, &[0], ReduceOp::Sum, 1.)? };
    let total = total.get(0)?.narrow(0, 0, channels * each)?;
    reshape(&total.reshape((conv.groups, inputs * taps, outputs))?.t()?, dims)
}

/// Cuts the terms of a tile, which has `len` factors in each line, into parts that are short enough
/// to sum one after another. Each has its runs, and their length.
fn parts(stage: &Stage, len: usize, strip: usize) -> Vec<(Vec<[usize; 2]>, usize)> {
    let (mut parts, step) = (Vec::new(), stage.width / len);
    for within in chunks(0..len, len.div_ceil(len.div_ceil(DEPTH))) {
        let run = |line: usize| {
            [stage.lines[line] + within.start * step, (line * len + within.start) * strip]
        };
        let lines = chunks(0..stage.lines.len(), DEPTH / within.len());
        parts.extend(lines.map(|lines| (lines.map(run).collect(), within.len())));
    }
    parts
}

/// Joins each widened bf16 with the next.
#[inline(always)]
fn pair_neighbors(line: &mut [u32]) {
    for at in 1..line.len() {
        line[at - 1] |= line[at] >> 16;
    }
}
