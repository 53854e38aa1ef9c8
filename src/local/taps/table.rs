//! Which rows make each row of a result.

use crate::error::Result;
use crate::local::memory::{out_of_memory, with_capacity};

/// For each row of a result, rows of the source with their weights: a sparse matrix.
pub(crate) struct Taps {
    /// Where each result's runs start, and then their end.
    starts: Vec<usize>,
    runs: Vec<Run>,
    pub(super) sources: usize,
    /// What divides each sum.
    pub(super) divisor: f64,
}

/// Consecutive rows of one weight. A pool's window is one, however wide.
#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    pub start: usize,
    pub end: usize,
    pub weight: f64,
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
    pub(super) fn runs_of(&self, result: usize) -> &[Run] {
        &self.runs[self.starts[result]..self.starts[result + 1]]
    }

    pub(super) fn of(&self, result: usize) -> impl Iterator<Item = (usize, f64)> {
        self.runs_of(result)
            .iter()
            .flat_map(|run| (run.start..run.end).map(|row| (row, run.weight)))
    }

    /// The most taps of any result.
    pub(super) fn widest(&self) -> usize {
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

    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// If the taps of each result are those of the first, moved on by a step, that step.
    pub(super) fn step(&self) -> Option<usize> {
        let (first, second) = self.runs.first().zip(self.runs.get(1))?;
        let step = second.start.checked_sub(first.start).filter(|&step| step > 0)?;
        let is_moved = |result: usize| {
            let (start, end) = (first.start + result * step, first.end + result * step);
            matches!(self.runs_of(result), [run] if (run.start, run.end, run.weight) == (start, end, first.weight))
        };
        (0..self.len()).all(is_moved).then_some(step)
    }

    /// As `Taps` in `kernels/taps.cu` reads them.
    pub(super) fn words(&self) -> Vec<i64> {
        let runs = self
            .runs
            .iter()
            .flat_map(|run| [run.start as i64, run.end as i64, run.weight.to_bits() as i64]);
        self.starts.iter().map(|&start| start as i64).chain(runs).collect()
    }
}
