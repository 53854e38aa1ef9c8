//! Fetches the next operands from memory while the processor multiplies these.

use crate::local::memory::{LINE, prefetch};

/// Rows of bytes. They are only ever hinted at, so any address will do.
#[derive(Clone, Copy, Default)]
pub(super) struct Region {
    start: usize,
    rows: usize,
    pitch: usize,
    bytes: usize,
}

impl Region {
    /// Rows of `len` elements that start `pitch` apart, given the address and size of the first.
    pub fn new((start, size): (*const u8, usize), [rows, len]: [usize; 2], pitch: usize) -> Self {
        let (rows, len) = if pitch <= len { (1, (rows - 1) * pitch + len) } else { (rows, len) };
        let skew = start.addr() % LINE;
        Self { start: start.addr() - skew, rows, pitch: pitch * size, bytes: len * size + skew }
    }
}

/// The lines that are still to be fetched. They go a few at a time, between two runs of terms, as a
/// burst would stall the loads behind it.
#[derive(Default)]
pub(crate) struct Ahead {
    lines: Vec<usize>,
    done: usize,
    pace: usize,
}

impl Ahead {
    /// Replaces them.
    pub(super) fn expect(&mut self, regions: impl Iterator<Item = Region>) {
        self.lines.clear();
        self.done = 0;
        for Region { start, rows, pitch, bytes } in regions {
            for row in (0..rows).map(|row| start + row * pitch) {
                self.lines.extend((0..bytes.div_ceil(LINE)).map(move |line| row + line * LINE));
            }
        }
    }

    pub(super) fn spread(&mut self, steps: usize) {
        self.pace = self.lines.len().div_ceil(steps).min(12);
    }

    #[inline(always)]
    pub(super) fn step(&mut self) {
        let end = self.lines.len().min(self.done + self.pace);
        self.lines.get(self.done..end).unwrap_or(&[]).iter().for_each(|&line| prefetch(line));
        self.done = end;
    }
}
