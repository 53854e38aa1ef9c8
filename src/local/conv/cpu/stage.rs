//! Tiles, and the copies of what they read.

use std::ops::Range;

use crate::local::conv::geometry::{Window, volume};
use crate::local::floats::Floats;
use crate::local::matmul::pitch;
use crate::local::real::Real;
use crate::sharding::Block;

/// The most terms that are summed in registers, one after another.
pub(super) const DEPTH: usize = 288;
/// The bytes of a stage, which stays in the second cache.
const ROOM: usize = 200 << 10;

/// The elements of a piece of a grid.
pub(super) type Source<'a, T> = (&'a Block, Floats<'a, T>);

/// Runs of at most `size`.
pub(super) fn chunks(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(size).map(move |start| start..all.end.min(start + size))
}

/// Cuts a block into tiles of about `size` positions.
pub(super) struct Tiles<'a> {
    block: &'a Block,
    /// The dim that is cut into runs. A tile has one row of those before, and all of those after.
    dim: usize,
    run: usize,
}

impl<'a> Tiles<'a> {
    pub fn new(block: &'a Block, size: usize) -> Self {
        let (mut dim, mut inner) = (block.len() - 1, 1);
        while dim > 0 && inner * block[dim].len() <= size {
            (dim, inner) = (dim - 1, inner * block[dim].len());
        }
        let len = block[dim].len();
        let run = len.div_ceil(len.div_ceil(size / inner));
        // Whole strips.
        Self { block, dim, run: if inner == 1 { run.next_multiple_of(64) } else { run } }
    }

    pub fn len(&self) -> usize {
        let outer: usize = self.block[..self.dim].iter().map(Range::len).product();
        outer * self.block[self.dim].len().div_ceil(self.run)
    }

    /// A tile, and its positions in the block.
    pub fn get(&self, index: usize) -> (Block, Range<usize>) {
        let (mut tile, all) = (self.block.clone(), &self.block[self.dim]);
        let runs = all.len().div_ceil(self.run);
        let (mut outer, first) = (index / runs, index % runs * self.run);
        let inner: usize = tile[self.dim + 1..].iter().map(Range::len).product();
        let start = (outer * all.len() + first) * inner;
        tile[self.dim] = all.start + first..all.end.min(all.start + first + self.run);
        for rows in tile[..self.dim].iter_mut().rev() {
            let row = rows.start + outer % rows.len();
            (outer, *rows) = (outer / rows.len(), row..row + 1);
        }
        let end = start + volume(&tile);
        (tile, start..end)
    }
}

/// What some rows read along one dim: for row `at`, each tap reads its first row plus `at * step`.
#[derive(Clone)]
pub(super) struct Reads {
    pub len: usize,
    step: usize,
    kernel: usize,
    /// Each with its first row, and in the order of those.
    taps: Vec<(usize, i64)>,
}

impl Reads {
    /// Of coarse rows.
    pub fn plain(window: &Window, rows: &Range<usize>) -> Self {
        let taps = (0..window.kernel).map(|tap| (tap, window.fine(rows.start, tap))).collect();
        Self { len: rows.len(), step: window.stride, kernel: window.kernel, taps }
    }

    /// Of the fine rows that are whole strides from the first, which all have the same taps.
    pub fn transposed(window: &Window, rows: &Range<usize>) -> Self {
        let stride = window.stride as i64;
        let taps = (0..window.kernel).rev().filter_map(|tap| {
            let distance = rows.start as i64 - window.fine(0, tap);
            (distance % stride == 0).then_some((tap, distance / stride))
        });
        let len = rows.len().div_ceil(window.stride);
        Self { len, step: 1, kernel: window.kernel, taps: taps.collect() }
    }

    /// Lays the rows out in segments, which taps share where they can. Gives each tap's segment and
    /// its start there too.
    fn segments(&self) -> (Vec<Segment>, Vec<[usize; 2]>) {
        let (mut segments, mut places) = (Vec::<Segment>::new(), Vec::new());
        for &(_, first) in &self.taps {
            let shared = segments.iter().enumerate().rev().find_map(|(index, segment)| {
                let distance = (first - segment.first) as usize;
                let shift = distance / self.step;
                (shift * self.step == distance && shift <= segment.len).then_some([index, shift])
            });
            let [index, shift] = shared.unwrap_or_else(|| {
                segments.push(Segment { first, len: 0 });
                [segments.len() - 1, 0]
            });
            segments[index].len = shift + self.len;
            places.push([index, shift]);
        }
        (segments, places)
    }
}

/// Rows of the grid a step apart, which are neighbors on the stage.
struct Segment {
    first: i64,
    len: usize,
}

impl Segment {
    /// The part that some rows have, with its first among those.
    fn within(&self, rows: &Range<usize>, step: usize) -> Option<(Range<usize>, usize)> {
        let index = |row: usize| ((row as i64 - self.first).max(0) as usize).div_ceil(step);
        let (start, end) = (index(rows.start), index(rows.end).min(self.len));
        let first = || (self.first + (start * step) as i64) as usize - rows.start;
        (start < end).then(|| (start..end, first()))
    }
}

/// How one channel lies on the stage: as a box for each choice of a segment in every dim. So lines
/// are close together whatever the stride, and a strip may cover several.
pub(super) struct Stage {
    /// From one channel to the next.
    pub pitch: usize,
    /// Where each line of the tile starts.
    pub lines: Vec<usize>,
    /// The positions in a line.
    pub width: usize,
    /// Each tap that takes part, and by how much it shifts a position.
    pub taps: Vec<[usize; 2]>,
    /// Where a run goes, its piece, and where it starts there. Between the runs are zeros.
    copies: Vec<(Range<usize>, usize, usize)>,
    step: usize,
}

impl Stage {
    pub fn new<T>(dims: &[Reads], pieces: &[Source<T>]) -> Self {
        let (last, layouts) = (dims.len() - 1, Vec::from_iter(dims.iter().map(Reads::segments)));
        let longest = |segments: &[Segment]| segments.iter().map(|it| it.len).max().unwrap_or(0);
        // From one row to the next, and from one segment to the next.
        let mut down: usize = layouts.iter().map(|layout| longest(&layout.0)).product();
        let size = layouts.iter().map(|layout| layout.0.len()).product::<usize>() * down;
        let (mut lines, mut taps, mut across) = (vec![0], vec![[0, 0]], size);
        let mut copies = Vec::from_iter((0..pieces.len()).map(|piece| (0..0, piece, 0)));
        for (dim, (reads, (segments, places))) in dims.iter().zip(&layouts).enumerate() {
            (down, across) = (down / longest(segments).max(1), across / segments.len().max(1));
            let rows = if dim == last { 1 } else { reads.len };
            lines =
                lines.iter().flat_map(|line| (0..rows).map(move |row| line + row * down)).collect();
            let each = |[tap, shift]: [usize; 2]| {
                reads.taps.iter().zip(places).map(move |(own, [segment, row])| {
                    [tap * reads.kernel + own.0, shift + segment * across + row * down]
                })
            };
            taps = taps.into_iter().flat_map(each).collect();
            for (outer, piece, from) in std::mem::take(&mut copies) {
                let rows = &pieces[piece].0[dim];
                for (index, segment) in segments.iter().enumerate() {
                    let Some((run, first)) = segment.within(rows, reads.step) else { continue };
                    let to = outer.start + index * across + run.start * down;
                    let from = from * rows.len() + first;
                    if dim == last {
                        copies.push((to..to + run.len(), piece, from));
                    } else {
                        let row = |at| (to + at * down..0, piece, from + at * reads.step);
                        copies.extend((0..run.len()).map(row));
                    }
                }
            }
        }
        copies.sort_unstable_by_key(|copy| copy.0.start);
        let (width, step) = (dims[last].len, dims[last].step);
        Self { pitch: pitch::<T>(size), lines, width, taps, copies, step }
    }

    /// How many of some channels to hold at once.
    pub fn channels<T>(&self, all: usize) -> usize {
        let most = (DEPTH / self.taps.len()).min(ROOM / size_of::<T>() / self.pitch);
        all.div_ceil(all.div_ceil(most.max(1)))
    }

    /// Copies a channel, which counts through the whole batch.
    pub fn fill<T: Real>(&self, pieces: &[Source<T>], channel: usize, stage: &mut [T]) {
        let mut done = 0;
        for (to, piece, from) in &self.copies {
            let (block, values) = pieces[*piece];
            stage[done..to.start].fill(T::of(0.));
            values.read(channel * volume(block) + from, self.step, &mut stage[to.clone()]);
            done = to.end;
        }
        stage[done..].fill(T::of(0.));
    }
}
