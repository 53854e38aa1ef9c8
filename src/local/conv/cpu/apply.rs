//! A convolution or its transpose. Rows of the product are output channels, and columns positions.
//!
//! The positions of a transpose fall into *phases*, by their remainders of the strides. Each is a
//! plain convolution with some of the taps.

use std::ops::Range;

use candle_core::{Device, Tensor};

use super::stage::{DEPTH, Reads, Source, Stage, Tiles, chunks};
use crate::error::Result;
use crate::local::conv::geometry::{Conv, Piece, volume};
use crate::local::floats::{FloatView, append};
use crate::local::matmul::{Ahead, Engine, Output, Side, Terms, pair, pitch};
use crate::local::memory::{GRAIN, Scratch, check_allocation, filled, tiled};
use crate::local::real::{Real, vectorized};
use crate::local::stored::Stored;
use crate::sharding::Block;

/// The positions in a tile.
const TILE: usize = 1024;
/// The most channels that one task writes.
const CHANNELS: usize = 132;

/// Threads take tiles of some output channels.
pub(super) fn run<U: Stored>(
    engine: Engine<U::Wide>,
    (conv, transposed): (&Conv, bool),
    pieces: &[Piece],
    (weight, bias): (&Tensor, Option<&Tensor>),
    (dims, block): (&[usize], &Block),
) -> Result<Tensor> {
    let stored = pieces.iter().map(|piece| FloatView::new(&piece.values));
    let stored = stored.collect::<Result<Vec<_>>>()?;
    let pieces = pieces.iter().zip(&stored).map(|(piece, stored)| (&piece.block, stored.floats()));
    let mut biases = vec![Real::of(0.); dims[1]];
    if let Some(bias) = bias {
        FloatView::new(bias)?.floats().read(0, bias.stride()[0], &mut biases);
    }
    let weight = Weight::new(engine, (conv, transposed), weight)?;
    let job = Job { engine, conv, transposed, pieces: pieces.collect(), weight, biases };

    let stride = if transposed { conv.windows[block.len() - 1].stride.min(4) } else { 1 };
    // The list of tiles would fill the memory before an absurd result was refused.
    check_allocation(dims.iter().product::<usize>().saturating_mul(size_of::<U>()))?;
    let tiles = Tiles::new(block, TILE * stride);
    let columns = Vec::from_iter((0..tiles.len()).map(|tile| tiles.get(tile).1));
    let rows = bands(dims[0] * conv.groups, job.weight.outputs, tiles.len());
    let result = tiled([&rows, &columns], &|[band, tile], sinks| {
        let first = rows[band].start;
        job.run(rows[band].clone(), &tiles.get(tile).0, &mut |channel, values| {
            append::<U>(values, &mut sinks[channel - first]);
        });
    })?;
    Ok(Tensor::from_vec(result, dims, &Device::Cpu)?)
}

/// Cuts the channels of some slabs, each a group of one sample, into whole slabs or parts of one.
fn bands(slabs: usize, outputs: usize, tiles: usize) -> Vec<Range<usize>> {
    let wanted = rayon::current_num_threads().div_ceil(tiles);
    let parts = outputs.div_ceil(CHANNELS).max(wanted.div_ceil(slabs));
    if parts == 1 {
        let together = (CHANNELS / 4 / outputs).min(slabs / wanted).max(1);
        return chunks(0..slabs * outputs, together * outputs).collect();
    }
    let size = outputs.div_ceil(parts).next_multiple_of(6);
    (0..slabs).flat_map(|slab| chunks(slab * outputs..(slab + 1) * outputs, size)).collect()
}

/// As the engine reads it: `[groups, outputs, factors of the inputs, taps]`.
struct Weight<T> {
    factors: Vec<T>,
    /// The channels of a group.
    inputs: usize,
    outputs: usize,
    taps: usize,
    /// From one output to the next.
    pitch: usize,
}

impl<T: Real> Weight<T> {
    fn new(engine: Engine<T>, (conv, transposed): (&Conv, bool), weight: &Tensor) -> Result<Self> {
        let (coarse, fine) = (weight.dims()[0] / conv.groups, weight.dims()[1]);
        let taps = weight.dims()[2..].iter().product::<usize>();
        let (outputs, inputs, [down, across]) = match transposed {
            false => (coarse, fine, [fine * taps, taps]),
            true => (fine, coarse, [taps, fine * taps]),
        };
        let (stored, len) = (FloatView::new(weight)?, engine.factors(inputs) * taps);
        let (values, pitch) = (stored.floats(), pitch::<T>(len));
        let piece = GRAIN.div_ceil(pitch) * pitch;
        let factors = filled(conv.groups * outputs * pitch, piece, &|start, rows: &mut [T]| {
            let mut other = vec![T::of(0.); taps];
            for (output, row) in (start / pitch..).zip(rows.chunks_mut(pitch)) {
                let first = output / outputs * coarse * fine * taps + output % outputs * down;
                if !transposed && !engine.pairs {
                    values.read(first, 1, &mut row[..len]);
                    continue;
                }
                for (at, factors) in row[..len].chunks_mut(taps).enumerate() {
                    let input = if engine.pairs { 2 * at } else { at };
                    values.read(first + input * across, 1, factors);
                    if engine.pairs && input + 1 < inputs {
                        values.read(first + (input + 1) * across, 1, &mut other);
                        pair(factors, &other);
                    }
                }
            }
        })?;
        Ok(Self { factors, inputs, outputs, taps, pitch })
    }
}

struct Job<'a, T> {
    engine: Engine<T>,
    conv: &'a Conv,
    transposed: bool,
    pieces: Vec<Source<'a, T>>,
    weight: Weight<T>,
    biases: Vec<T>,
}

/// One phase of a tile.
struct Phase {
    stage: Stage,
    /// Strips on the stage that cover the lines, and whatever lies between.
    strips: Vec<usize>,
    /// Those of the sums.
    columns: Range<usize>,
    /// Where each line starts among the sums, and in the tile.
    lines: Vec<[usize; 2]>,
}

impl<T: Real> Job<'_, T> {
    fn stride(&self, dim: usize) -> usize {
        if self.transposed { self.conv.windows[dim].stride } else { 1 }
    }

    /// Those that have any taps.
    fn phases(&self, tile: &Block) -> Vec<Phase> {
        // What each reads, and where its lines start in the tile.
        let mut all = vec![(Vec::new(), vec![0])];
        for (dim, (window, rows)) in self.conv.windows.iter().zip(tile).enumerate() {
            let (outer, stride) = (std::mem::take(&mut all), self.stride(dim));
            for first in 0..stride.min(rows.len()) {
                let reads = match self.transposed {
                    false => Reads::plain(window, rows),
                    true => Reads::transposed(window, &(rows.start + first..rows.end)),
                };
                let lines = if dim + 1 == tile.len() { 1 } else { reads.len };
                let each = |start: &usize| {
                    let start = start * rows.len() + first;
                    (0..lines).map(move |line| start + line * stride)
                };
                for (dims, starts) in &outer {
                    let dims = dims.iter().chain([&reads]).cloned().collect();
                    all.push((dims, starts.iter().flat_map(each).collect()));
                }
            }
        }
        let (mut phases, strip) = (Vec::<Phase>::new(), self.engine.strip);
        for (dims, starts) in all {
            let stage = Stage::new(&dims, &self.pieces);
            if stage.taps.is_empty() {
                continue;
            }
            let first = phases.last().map_or(0, |phase| phase.columns.end);
            let (mut strips, mut lines, mut covered) = (Vec::new(), Vec::new(), 0);
            for (&line, start) in stage.lines.iter().zip(starts) {
                covered = line.max(covered);
                lines.push([first + strips.len() * strip - (covered - line), start]);
                while covered < line + stage.width {
                    strips.push(covered);
                    covered += strip;
                }
            }
            phases.push(Phase {
                stage,
                columns: first..first + strips.len() * strip,
                strips,
                lines,
            });
        }
        phases
    }

    /// Gives `take` a tile of each of some channels, which count through the whole batch.
    fn run(&self, channels: Range<usize>, tile: &Block, take: &mut dyn FnMut(usize, &[T])) {
        let (phases, step) = (self.phases(tile), self.stride(tile.len() - 1));
        let pitch = pitch::<T>(phases.last().map_or(0, |phase| phase.columns.end));
        let (mut sums, mut room) = (Scratch::new(), Scratch::new());
        for channels in chunks(channels, self.weight.outputs) {
            let sums = sums.take(channels.len() * pitch);
            for phase in &phases {
                self.sum(&channels, phase, (&mut sums[phase.columns.start..], pitch), &mut room);
            }
            let values = room.take(volume(tile));
            for (channel, sums) in channels.zip(sums.chunks(pitch)) {
                let bias = self.biases[channel % self.biases.len()];
                vectorized!(place(&phases, (sums, bias), step, values));
                take(channel, values);
            }
        }
    }

    /// The sums of one phase, for some channels of one slab.
    fn sum(
        &self,
        channels: &Range<usize>,
        Phase { stage, strips, columns, .. }: &Phase,
        (sums, pitch): (&mut [T], usize),
        room: &mut Scratch<T>,
    ) {
        let (engine, weight) = (self.engine, &self.weight);
        let (first, factors) =
            (channels.start / weight.outputs * weight.inputs, engine.factors(weight.inputs));
        let rows = channels.clone().map(|channel| channel % self.biases.len() * weight.pitch);
        let (rows, mut add) = (Vec::from_iter(rows), false);
        for some in chunks(0..factors, stage.channels::<T>(factors)) {
            // The last strip may reach beyond the last channel.
            let len = some.len() * stage.pitch;
            let staged = room.take(len + engine.strip.max(stage.pitch));
            let (filled, other) = staged.split_at_mut(len);
            for (at, plane) in some.clone().zip(filled.chunks_mut(stage.pitch)) {
                let input = if engine.pairs { 2 * at } else { at };
                stage.fill(&self.pieces, first + input, plane);
                if engine.pairs && input + 1 < weight.inputs {
                    stage.fill(&self.pieces, first + input + 1, &mut other[..stage.pitch]);
                    pair(plane, other);
                }
            }
            other[..engine.strip].fill(T::of(0.));
            let factors = &weight.factors[some.start * weight.taps..];
            let left = Side { factors, starts: &rows, step: weight.taps };
            let right = Side { factors: staged, starts: strips, step: stage.pitch };
            for runs in stage.taps.chunks(DEPTH) {
                let (terms, output) =
                    (Terms { runs, len: some.len() }, Output::new(sums, pitch, columns.len(), add));
                engine.multiply([left, right], terms, output, &mut Ahead::default());
                add = true;
            }
        }
    }
}

/// Puts one channel's sums in the order of the tile.
#[inline(always)]
fn place<T: Real>(phases: &[Phase], (sums, bias): (&[T], T), step: usize, values: &mut [T]) {
    if phases.iter().map(|phase| phase.lines.len() * phase.stage.width).sum::<usize>()
        < values.len()
    {
        values.fill(bias);
    }
    for phase in phases {
        for &[column, start] in &phase.lines {
            let (from, to) = (&sums[column..][..phase.stage.width], &mut values[start..]);
            match step {
                1 => to.iter_mut().zip(from).for_each(|(to, &from)| *to = from + bias),
                _ => {
                    to.iter_mut().step_by(step).zip(from).for_each(|(to, &from)| *to = from + bias)
                }
            }
        }
    }
}
