//! Distances from many rows to a few boxes.

use pulp::Arch;
use rayon::prelude::*;

use super::LEAF;
use super::build::widen;
use super::metric::Metric;
use super::simd::{Isa, Lanes, Row, SimdFloat, Task, ones};
use crate::local::memory::GRAIN;
use crate::local::real::vectorized;

/// The sides of the box around the finite rows, or none.
pub fn around<T: SimdFloat>(rows: &[T], columns: usize) -> Vec<[T; 2]> {
    let join = |a: Vec<[T; 2]>, b: Vec<[T; 2]>| a.into_iter().zip(b).map(hull).collect();
    let runs = rows.par_chunks(4 * GRAIN * columns).map(|run| vectorized!(extremes(run, columns)));
    let mut sides = runs.reduce_with(join).unwrap_or_default();
    sides.retain(|[low, high]| low <= high);
    sides
}

#[inline(always)]
fn extremes<T: SimdFloat>(rows: &[T], columns: usize) -> Vec<[T; 2]> {
    // Blocks of whole rows fill vectors whatever the number of columns.
    let empty = [T::infinity(), T::neg_infinity()];
    let (mut lows, mut highs) = (vec![empty[0]; LEAF * columns], vec![empty[1]; LEAF * columns]);
    let mut add = |values: &[T]| {
        for ((low, high), &x) in lows.iter_mut().zip(&mut highs).zip(values) {
            [*low, *high] = widen([*low, *high], x);
        }
    };
    for block in rows.chunks(LEAF * columns) {
        if finite(block) {
            add(block);
        } else {
            block.chunks(columns).filter(|row| finite(row)).for_each(&mut add);
        }
    }
    let mut sides = vec![empty; columns];
    for (i, (&low, &high)) in lows.iter().zip(&highs).enumerate() {
        sides[i % columns] = hull((sides[i % columns], [low, high]));
    }
    sides
}

fn hull<T: SimdFloat>((a, b): ([T; 2], [T; 2])) -> [T; 2] {
    [a[0].min(b[0]), a[1].max(b[1])]
}

#[inline(always)]
fn finite<T: SimdFloat>(values: &[T]) -> bool {
    values.iter().fold(true, |all, x| all & (x.abs() < T::infinity()))
}

/// What to find out about each row.
pub enum Question<'a, T> {
    /// The boxes, other than `own`, that are within its bound. There is one a row, or one for all.
    Reached(&'a [T]),
    /// The nearest box.
    Nearest,
}

/// Lists, for each box, the finite rows for which it is an answer. An empty box never is.
pub fn survey<T: SimdFloat>(
    metric: Metric<T>,
    rows: &[T],
    (boxes, own): (&[Vec<[T; 2]>], usize),
    question: Question<T>,
) -> Vec<Vec<usize>> {
    let mut answers = vec![Vec::new(); boxes.len()];
    Survey { metric, rows, boxes, own, question, answers: &mut answers }.run_on(Arch::new());
    answers
}

struct Survey<'a, T> {
    metric: Metric<'a, T>,
    rows: &'a [T],
    boxes: &'a [Vec<[T; 2]>],
    own: usize,
    question: Question<'a, T>,
    answers: &'a mut [Vec<usize>],
}

impl<T: SimdFloat> Task for Survey<'_, T> {
    fn run<S: Isa>(mut self, isa: S) {
        let width = self.metric.columns();
        let mut columns = vec![[T::zero(); LEAF]; width];
        isa.enter(
            #[inline(always)]
            || {
                for (packet, block) in self.rows.chunks(LEAF * width).enumerate() {
                    let (all, mut live) = (finite(block), 0);
                    for (lane, row) in block.chunks_exact(width).enumerate() {
                        columns.iter_mut().zip(row).for_each(|(column, &x)| column[lane] = x);
                        live |= u32::from(all || finite(row)) << lane;
                    }
                    match self.question {
                        Question::Reached(bounds) => {
                            self.reached(isa, &columns, live, packet * LEAF, bounds)
                        }
                        Question::Nearest => self.nearest(isa, &columns, live, packet * LEAF),
                    }
                }
            },
        );
    }
}

impl<T: SimdFloat> Survey<'_, T> {
    #[inline(always)]
    fn reached<S: Isa>(
        &mut self,
        isa: S,
        columns: &[Row<T>],
        live: u32,
        first: usize,
        bounds: &[T],
    ) {
        let bounds = std::array::from_fn(|lane| bounds[(first + lane).min(bounds.len() - 1)]);
        for (i, sides) in self.boxes.iter().enumerate() {
            if i != self.own && !sides.is_empty() {
                let (gaps, in_batch) = self.metric.to_box(isa, columns, sides);
                let within = live & in_batch & gaps.at_most(Lanes::load(isa, &bounds));
                self.answers[i].extend(ones(within).map(|lane| first + lane));
            }
        }
    }

    #[inline(always)]
    fn nearest<S: Isa>(&mut self, isa: S, columns: &[Row<T>], live: u32, first: usize) {
        let (mut least, mut nearest) = ([T::infinity(); LEAF], [self.own; LEAF]);
        for i in (self.own..self.boxes.len()).chain(0..self.own) {
            if !self.boxes[i].is_empty() {
                let (gaps, in_batch) = self.metric.to_box(isa, columns, &self.boxes[i]);
                for lane in ones(live & in_batch & !Lanes::load(isa, &least).at_most(gaps)) {
                    (least[lane], nearest[lane]) = (gaps.row[lane], i);
                }
            }
        }
        ones(live).for_each(|lane| self.answers[nearest[lane]].push(first + lane));
    }
}
