//! What lies beyond the ends of a dim.

use std::ops::Range;

use crate::error::{Result, ensure};

/// No padding, stride or length may be larger, so that rows can be counted in an `i64`.
pub(crate) const LIMIT: usize = 1 << 48;

/// What lies beyond the ends of a dim, shown here for the rows `a b c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Boundary {
    /// `0 0 | a b c | 0 0`
    Zeros,
    /// `a a | a b c | c c`
    Replicate,
    /// `c b | a b c | b a`, which must be narrower than the dim.
    Reflect,
    /// `b c | a b c | a b`
    Periodic,
}

impl Boundary {
    /// Checks that a dim can be extended by so many rows at either end.
    pub(crate) fn check(
        self,
        op: &'static str,
        dims: &[usize],
        dim: usize,
        width: usize,
    ) -> Result<()> {
        ensure!(dim < dims.len(), op, "shape {dims:?} has no dim {dim}");
        let most = match (self, dims[dim]) {
            (Self::Zeros, _) => LIMIT,
            (_, 0) => 0,
            (Self::Reflect, len) => len - 1,
            _ => LIMIT,
        };
        ensure!(
            width <= most,
            op,
            "{self:?} extends dim {dim} of {dims:?} by {most} rows at most, but {width} were asked for"
        );
        Ok(())
    }

    /// The row of a dim of `len` whose values a row of the extended dim has, unless it is zero.
    pub(super) fn source(self, row: i64, len: usize) -> Option<usize> {
        let last = len as i64 - 1;
        match self {
            _ if (0..=last).contains(&row) => Some(row as usize),
            Self::Zeros => None,
            Self::Replicate => Some(row.clamp(0, last) as usize),
            Self::Reflect => Some((last - (last - row.abs()).abs()) as usize),
            Self::Periodic => Some(row.rem_euclid(len as i64) as usize),
        }
    }

    /// The sources of a range of the extended dim, as ascending runs.
    pub(super) fn runs(self, rows: Range<i64>, len: usize) -> Vec<Range<usize>> {
        if rows.is_empty() {
            return Vec::new();
        }
        if self == Self::Periodic {
            let count = len.min((rows.end - rows.start) as usize);
            let start = rows.start.rem_euclid(len as i64) as usize;
            return vec![0..(start + count).saturating_sub(len), start..len.min(start + count)];
        }
        // The sources are one run, which ends where the range does or where it meets a boundary.
        let ends = [rows.start, rows.end - 1, 0, len as i64 - 1];
        let ends = ends.map(|row| self.source(row, len).filter(|_| rows.contains(&row)));
        let (first, last) = (ends.iter().flatten().min(), ends.iter().flatten().max());
        first.zip(last).map(|(&first, &last)| first..last + 1).into_iter().collect()
    }
}
