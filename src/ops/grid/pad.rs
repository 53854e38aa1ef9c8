//! Extends a dim beyond its ends, or turns it like a ring.

use std::ops::Range;

use candle_core::shape::Dim;

use super::boundary::Boundary;
use super::stencil::{Stencil, linear_stencil};
use crate::dispatch::{Op, call};
use crate::error::Result;
use crate::tensor::{ShardTensor, Spec};

/// Adds rows at both ends of a dim.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pad {
    /// The dim.
    pub dim: usize,
    /// The rows before the first.
    pub left: usize,
    /// The rows after the last.
    pub right: usize,
    /// What they hold.
    pub boundary: Boundary,
}

impl Pad {
    fn fits(&self, x: &Spec) -> Result<()> {
        self.boundary.check(Self::NAME, x.dims(), self.dim, self.left.max(self.right))
    }
}

impl Stencil for Pad {
    fn dim(&self) -> usize {
        self.dim
    }

    fn result_len(&self, len: usize) -> usize {
        self.left + len + self.right
    }

    fn window(&self, _: usize, row: usize) -> Range<i64> {
        let source = row as i64 - self.left as i64;
        source..source + 1
    }

    fn boundary(&self) -> Boundary {
        self.boundary
    }
}

linear_stencil!(Pad, "pad");

/// Moves the rows of a dim onward, and those that leave its end to its start.
#[derive(Debug)]
#[non_exhaustive]
pub struct Roll {
    /// The dim.
    pub dim: usize,
    /// By how many rows.
    pub shift: i32,
}

impl Roll {
    fn fits(&self, x: &Spec) -> Result<()> {
        Boundary::Periodic.check(Self::NAME, x.dims(), self.dim, 0)
    }
}

impl Stencil for Roll {
    fn dim(&self) -> usize {
        self.dim
    }

    fn result_len(&self, len: usize) -> usize {
        len
    }

    fn window(&self, _: usize, row: usize) -> Range<i64> {
        let source = row as i64 - i64::from(self.shift);
        source..source + 1
    }

    fn boundary(&self) -> Boundary {
        Boundary::Periodic
    }

    fn middle(&self, _: usize, row: usize) -> i64 {
        row as i64
    }
}

linear_stencil!(Roll, "roll");

impl ShardTensor {
    /// Adds `left` rows before a dim and `right` after it. They go to the ranks that hold its ends.
    /// Communicates the rows that those copy from others.
    #[track_caller]
    pub fn pad(
        &self,
        dim: impl Dim,
        left: usize,
        right: usize,
        boundary: Boundary,
    ) -> Result<Self> {
        call(Pad { dim: self.dim_index(Pad::NAME, dim)?, left, right, boundary }, &[self])
    }

    /// [`pad`](Self::pad) with zeros. Communicates as that does.
    #[track_caller]
    pub fn pad_with_zeros(&self, dim: impl Dim, left: usize, right: usize) -> Result<Self> {
        self.pad(dim, left, right, Boundary::Zeros)
    }

    /// [`pad`](Self::pad) with copies of the first and the last row. Communicates as that does.
    #[track_caller]
    pub fn pad_with_same(&self, dim: impl Dim, left: usize, right: usize) -> Result<Self> {
        self.pad(dim, left, right, Boundary::Replicate)
    }

    /// Moves each row of a dim `shift` places onward, around its end. The shares keep their
    /// lengths. Communicates the rows that change rank.
    #[track_caller]
    pub fn roll(&self, shift: i32, dim: impl Dim) -> Result<Self> {
        call(Roll { dim: self.dim_index(Roll::NAME, dim)?, shift }, &[self])
    }
}
