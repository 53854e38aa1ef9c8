//! Which keys a query sees, and which queries see a key.

use std::ops::Range;

use crate::error::Result;
use crate::local::cuda::Argument;

/// The windows along one dim. Rows that are a multiple of `dilation` apart form a *group*, within
/// which a window of `size` rows lies. Every group has at least that many.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Windows {
    pub len: usize,
    pub size: usize,
    pub dilation: usize,
}

impl Windows {
    /// The first key of a query. An even window has one more before the query than after it.
    pub fn first(&self, query: usize) -> usize {
        let group = query % self.dilation;
        let start = (query / self.dilation).saturating_sub(self.size / 2);
        group + start.min(self.members(group, self.len) - self.size) * self.dilation
    }

    /// From the first to the last key of some queries.
    pub fn reach(&self, queries: Range<usize>) -> Range<usize> {
        // Windows only advance within a group, so its outermost queries decide.
        let first = queries.clone().take(self.dilation).map(|query| self.first(query)).min();
        let last = queries.rev().take(self.dilation).map(|query| self.first(query)).max();
        let span = (self.size - 1) * self.dilation + 1;
        first.zip(last).map_or(0..0, |(first, last)| first..last + span)
    }

    /// How many rows before `end` are in a group.
    fn members(&self, group: usize, end: usize) -> usize {
        (end + self.dilation - 1 - group) / self.dilation
    }
}

/// One dim of a block of queries, and of the block of keys that they reach.
#[derive(Clone, Debug)]
pub(super) struct Axis {
    windows: Windows,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Axis {
    /// The first key of a query and their number, counted within the blocks.
    fn keys_of(&self, query: usize) -> (usize, usize) {
        (self.windows.first(self.queries.start + query) - self.keys.start, self.windows.size)
    }

    /// The same for the queries of the block that see a key.
    fn queries_of(&self, key: usize) -> (usize, usize) {
        let (Windows { len, size, dilation }, row) = (self.windows, self.keys.start + key);
        let (group, at) = (row % dilation, row / dilation);
        let members = |end| self.windows.members(group, end);
        let start = if at < size { 0 } else { at + 1 + size / 2 - size };
        let end = if at + size >= members(len) { members(len) } else { at + 1 + size / 2 };
        let (start, end) =
            (start.max(members(self.queries.start)), end.min(members(self.queries.end)));
        (group + start * dilation - self.queries.start, end.saturating_sub(start))
    }
}

/// The blocks of `slabs` grids, one for each head of each sample. Their rows are in row-major order.
#[derive(Clone, Debug)]
pub(super) struct Geometry {
    axes: [Axis; 3],
    slabs: usize,
}

impl Geometry {
    /// From the windows and the rows of the queries along one to three dims.
    pub fn new(dims: &[(Windows, Range<usize>)], slabs: usize) -> Self {
        let flat = (Windows { len: 1, size: 1, dilation: 1 }, 0..1);
        let axes = std::array::from_fn(|at| {
            let dim = (at + dims.len()).checked_sub(3);
            let (windows, queries) = dim.map_or(&flat, |dim| &dims[dim]).clone();
            Axis { windows, keys: windows.reach(queries.clone()), queries }
        });
        Self { axes, slabs }
    }

    /// Lists the keys of a query, or else the queries of a key.
    pub fn partners(&self, mut row: usize, of_query: bool, list: &mut Vec<usize>) {
        let (mut first, mut stride, mut runs) = (0, 1, [(0, 0); 3]);
        for (axis, run) in self.axes.iter().zip(&mut runs).rev() {
            let (own, other, (start, count)) = match of_query {
                true => (&axis.queries, &axis.keys, axis.keys_of(row % axis.queries.len())),
                false => (&axis.keys, &axis.queries, axis.queries_of(row % axis.keys.len())),
            };
            *run = (count, axis.windows.dilation * stride);
            (first, row, stride) = (first + start * stride, row / own.len(), stride * other.len());
        }
        let [slow, middle, fast] = runs.map(|(count, step)| (0..count).map(move |at| at * step));
        list.clear();
        for plane in slow {
            for line in middle.clone() {
                list.extend(fast.clone().map(|at| row * stride + first + plane + line + at));
            }
        }
    }
}

impl Argument for Geometry {
    fn write(&self, words: &mut Vec<u64>) -> Result<()> {
        for Axis { windows: Windows { len, size, dilation }, queries, keys } in &self.axes {
            let fields =
                [*len, *size, *dilation, queries.start, queries.len(), keys.start, keys.len()];
            words.extend(fields.map(|field| field as u64));
        }
        self.slabs.write(words)
    }
}
