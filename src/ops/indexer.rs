//! Indexing by numbers, ranges and lists, as candle's `IndexOp` does it.

use std::ops::{
    Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive,
};

use candle_core::{Device, Tensor};

use crate::error::{Result, ensure};
use crate::tensor::ShardTensor;

/// What [`ShardTensor::i`] takes: for one dim a `usize`, a range, a `&[u32]`, a `Vec<u32>` or a
/// vector `&ShardTensor`, and for the first few dims a tuple of those.
pub trait Indexer: Apply {}

impl<T: Apply> Indexer for T {}

/// Not exported, which keeps other crates from implementing [`Indexer`].
pub trait Apply {
    /// The number of dims that it indexes.
    const DIMS: usize = 1;

    /// Indexes from `dim` on, and moves that past the dims that stay.
    #[track_caller]
    fn apply(self, x: &ShardTensor, dim: &mut usize) -> Result<ShardTensor>;
}

/// The rows that a range means in a dim of `len`.
pub(super) fn run_of(range: &impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&row) => row,
        Bound::Excluded(row) => row.saturating_add(1),
        Bound::Unbounded => 0,
    };
    match range.end_bound() {
        Bound::Included(row) => start..row.saturating_add(1),
        Bound::Excluded(&row) => start..row,
        Bound::Unbounded => start..len,
    }
}

impl Apply for usize {
    fn apply(self, x: &ShardTensor, dim: &mut usize) -> Result<ShardTensor> {
        x.get_on_dim(*dim, self)
    }
}

macro_rules! ranges {
    ($($Range:ty),+) => {$(
        impl Apply for $Range {
            fn apply(self, x: &ShardTensor, dim: &mut usize) -> Result<ShardTensor> {
                let (rows, len) = (run_of(&self, x.dims()[*dim]), x.dims()[*dim]);
                *dim += 1;
                if rows == (0..len) { Ok(x.clone()) } else { x.narrow(*dim - 1, rows.start, rows.len()) }
            }
        }
    )+};
}

ranges!(
    Range<usize>,
    RangeFrom<usize>,
    RangeFull,
    RangeInclusive<usize>,
    RangeTo<usize>,
    RangeToInclusive<usize>
);

impl Apply for &ShardTensor {
    fn apply(self, x: &ShardTensor, dim: &mut usize) -> Result<ShardTensor> {
        *dim += 1;
        x.index_select(self, *dim - 1)
    }
}

impl Apply for &[u32] {
    fn apply(self, x: &ShardTensor, dim: &mut usize) -> Result<ShardTensor> {
        let rows = Tensor::new(self, &Device::Cpu)?;
        Apply::apply(&ShardTensor::from_full(&rows, x.mesh(), x.mesh().replicated())?, x, dim)
    }
}

impl Apply for Vec<u32> {
    fn apply(self, x: &ShardTensor, dim: &mut usize) -> Result<ShardTensor> {
        self.as_slice().apply(x, dim)
    }
}

macro_rules! tuples {
    () => {};
    ($First:ident $($T:ident)*) => {
        impl<$First: Apply, $($T: Apply),*> Apply for ($First, $($T),*) {
            const DIMS: usize = $First::DIMS $(+ $T::DIMS)*;

            #[allow(non_snake_case)]
            fn apply(self, x: &ShardTensor, dim: &mut usize) -> Result<ShardTensor> {
                let ($First, $($T),*) = self;
                let x = $First.apply(x, dim);
                $(let x = $T.apply(&x?, dim);)*
                x
            }
        }
        tuples!($($T)*);
    };
}

tuples!(A B C D E F G);

impl ShardTensor {
    /// Indexes the first dims, as in `x.i((0, .., 2..5))`. A number drops its dim. Communicates as
    /// [`get`](Self::get), [`narrow`](Self::narrow) and [`index_select`](Self::index_select) do.
    #[track_caller]
    pub fn i<I: Indexer>(&self, index: I) -> Result<Self> {
        ensure!(
            I::DIMS <= self.rank(),
            "i",
            "{} indices are too many for shape {:?}",
            I::DIMS,
            self.dims()
        );
        index.apply(self, &mut 0)
    }
}
