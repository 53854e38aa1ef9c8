//! Where the elements of a share lie in the whole tensor.

use std::ops::Range;

use candle_core::{Device, Tensor};

use super::cuda::{Argument, Grid};
use super::host::{View, view};
use super::kernel::Movable;
use super::memory::{GRAIN, Scratch, written};
use super::number::Number;
use super::rows::Rows;
use crate::error::{Error, Result};

/// As in `kernels/exact/generate.cu`.
const MOST_AXES: usize = 12;

type Locate<'a> = &'a (dyn Fn(usize, &mut [i64]) + Sync);

/// The row-major positions of a share's elements.
#[derive(Clone)]
pub(crate) struct Positions {
    /// From the innermost: the indices that the share has, and the positions between two indices.
    axes: Vec<(Rows, usize)>,
}

impl Positions {
    /// From the indices that the share has of each dim, and the dim's whole length.
    pub fn new(dims: impl DoubleEndedIterator<Item = (Rows, usize)>) -> Self {
        let (mut axes, mut stride) = (vec![(Rows::Range(0..1), 1)], 1);
        for (rows, len) in dims.rev() {
            match (axes.last_mut(), rows) {
                // An axis that the share has whole continues into the next.
                (Some((Rows::Range(inner), step)), Rows::Range(rows))
                    if inner.start == 0 && inner.end * *step == stride =>
                {
                    *inner = rows.start * inner.end..rows.end * inner.end;
                }
                (Some(inner @ (Rows::Range(Range { start: 0, end: 1 }), _)), rows) => {
                    *inner = (rows, stride);
                }
                (_, rows) => axes.push((rows, stride)),
            }
            stride *= len;
        }
        Self { axes }
    }

    fn width(&self) -> usize {
        self.axes[0].0.len()
    }

    fn height(&self) -> usize {
        self.axes[1..].iter().map(|(rows, _)| rows.len()).product()
    }

    pub fn grid(&self) -> Grid {
        Grid::packets(self.height(), self.width())
    }

    /// On the CPU, a value for each element, from its index in the share and its position.
    pub fn map<T: Number>(&self, value: impl Fn(usize, u64) -> T + Sync) -> Result<Vec<T>> {
        self.on_host(|locate| {
            written(self.height() * self.width(), GRAIN, &|start, output| {
                let mut positions = Scratch::new();
                let positions = positions.take(output.len());
                locate(start, positions);
                for ((index, output), &at) in (start..).zip(output.zeros()).zip(&*positions) {
                    *output = value(index, at as u64);
                }
            })
        })
    }

    /// Lends `work` a function that gives the positions of the elements from some index on.
    pub fn on_host<R>(&self, work: impl FnOnce(Locate) -> Result<R>) -> Result<R> {
        let views = self.axes.iter().map(|(rows, _)| match rows {
            Rows::List(list) => view(list).map(Some),
            Rows::Range(_) => Ok(None),
        });
        let views: Vec<Option<View<i64>>> = views.collect::<Result<_>>()?;
        let lists: Vec<Option<&[i64]>> = views.iter().map(Option::as_deref).collect();
        let at = |axis: usize, index: usize| match (&self.axes[axis], lists[axis]) {
            ((Rows::Range(rows), stride), _) => (rows.start + index) * stride,
            ((_, stride), list) => list.map_or(0, |list| list[index] as usize * stride),
        };
        let row_start = |row: usize| {
            let place = |(rest, position), axis: usize| {
                let len = self.axes[axis].0.len();
                (rest / len, position + at(axis, rest % len))
            };
            (1..self.axes.len()).fold((row, 0), place).1
        };
        let width = self.width();
        work(&|mut start, mut output: &mut [i64]| {
            while !output.is_empty() {
                let (base, column) = (row_start(start / width), start % width);
                let (run, rest) = output.split_at_mut(output.len().min(width - column));
                let columns = (column..).zip(&mut *run);
                match &self.axes[0] {
                    (Rows::Range(rows), 1) => {
                        columns.for_each(|(at, to)| *to = (base + rows.start + at) as i64)
                    }
                    _ => columns.for_each(|(column, to)| *to = (base + at(0, column)) as i64),
                }
                (start, output) = (start + run.len(), rest);
            }
        })
    }

    /// Shares of `[9, 7, 11]` for checks, each with its dims.
    pub(super) fn samples(list: Tensor) -> impl Iterator<Item = (Self, [usize; 3])> {
        let (listed, run) = (Rows::List(list), Rows::Range);
        let shares = [
            [run(2..9), run(0..7), run(0..11)],
            [run(0..9), run(3..5), run(1..10)],
            [listed.clone(), run(0..7), run(0..11)],
            [run(0..9), run(6..7), listed],
            [run(4..4), run(0..7), run(0..11)],
        ];
        shares.into_iter().map(|rows| {
            let dims = rows.each_ref().map(Rows::len);
            (Self::new(rows.into_iter().zip([9, 7, 11])), dims)
        })
    }
}

impl Movable for Positions {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        self.axes.iter_mut().try_for_each(|(rows, _)| rows.move_to(device))
    }
}

impl Argument for Positions {
    fn write(&self, words: &mut Vec<u64>) -> Result<()> {
        if self.axes.len() > MOST_AXES {
            return Err(Error::other("a GPU cannot generate a tensor with so many sharded dims"));
        }
        words.extend([self.height(), self.axes.len()].map(|word| word as u64));
        for (rows, stride) in &self.axes {
            let (start, list) = match rows {
                Rows::Range(rows) => (rows.start, None),
                Rows::List(list) => (0, Some(list)),
            };
            <[&dyn Argument; _]>::write(&[&rows.len(), &start, &list, stride], words)?;
        }
        words.resize(words.len() + 4 * (MOST_AXES - self.axes.len()), 0);
        Ok(())
    }
}
