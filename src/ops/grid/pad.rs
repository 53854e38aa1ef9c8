//! Extends a dim beyond its ends, or turns it like a ring.

use crate::candle::shape::Dim;
use crate::candle::{DType, Shape};
use crate::dispatch::{Backward, Handler, Keep, Op, call, check_count};
use crate::rules::Stencil;
use crate::{Boundary, Result, ShardTensor, Spec, register};

/// Adds rows at both ends of a dim.
#[derive(Clone, Debug)]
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
    fn stencil(&self, _: &Spec) -> Stencil {
        let padding = [self.left, self.right].map(|rows| rows.try_into().unwrap_or(i64::MAX));
        Stencil::new(Self::NAME).windows(self.dim, 1, 1, padding, self.boundary)
    }
}

/// Moves the rows of a dim onward, and those that leave its end to its start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Roll {
    /// The dim.
    pub dim: usize,
    /// By how many rows.
    pub shift: i32,
}

impl Roll {
    fn stencil(&self, x: &Spec) -> Stencil {
        let len = x.dims().get(self.dim).map_or(1, |&len| len.max(1) as i64);
        let shift = i64::from(self.shift) % len;
        Stencil::new(Self::NAME).windows(self.dim, 1, 1, [shift, -shift], Boundary::Periodic)
    }
}

/// Each window is one row, which the kernels of both directions leave as it is.
macro_rules! copying_ops {
    ($($Op:ident $name:literal),+) => {$(
        impl Op for $Op {
            const NAME: &str = $name;

            fn check(&self, inputs: &[&Spec]) -> Result<()> {
                check_count($name, inputs, 1)?;
                self.stencil(inputs[0]).shape(inputs[0]).map(drop)
            }

            fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
                Some(vec![(self.stencil(inputs[0]).shape(inputs[0]).ok()?, inputs[0].dtype())])
            }

            fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
                let (x, stencil) = (backward.spec(0)?, self.stencil(backward.spec(0)?));
                backward.transposed(self, |g| stencil.backward(x, g, [], |g, []| Ok(g.clone())))
            }

            fn keep(&self) -> Keep {
                Keep::Nothing
            }
        }

        register!(Handler::<$Op>::new("halo", |op, inputs| {
            Ok(op.stencil(inputs[0].spec()).forward([inputs[0]], |[wide]| Ok(wide.clone()))?.into())
        }));
    )+};
}
copying_ops!(Pad "pad", Roll "roll");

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
