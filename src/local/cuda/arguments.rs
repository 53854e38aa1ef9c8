//! What a launch is told: its size, and the fields of the kernel's struct.

use candle_core::{DType, Tensor};

use super::address::address;
use crate::error::Result;
use crate::sharding::ReduceOp;

/// The warps of every block, as in `kernels/common.cuh`.
pub(crate) const WARPS: usize = 4;
pub(crate) const THREADS: usize = 32 * WARPS;
/// The elements that a thread moves at once, as in `kernels/packet.cuh`.
pub(crate) const PACKET: usize = 4;

/// How much of a GPU a kernel gets. Kernels check for the surplus of the last block.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: usize,
    /// The bytes of `extern __shared__` memory.
    pub shared: usize,
}

impl Grid {
    /// So many blocks keep any GPU busy.
    pub const FULL: usize = 2048;

    pub fn blocks(blocks: usize) -> Self {
        Self { blocks, shared: 0 }
    }

    pub fn threads(threads: usize) -> Self {
        Self::blocks(threads.div_ceil(THREADS))
    }

    pub fn warps(warps: usize) -> Self {
        Self::blocks(warps.div_ceil(WARPS))
    }

    /// A thread for each packet of each row.
    pub fn packets(rows: usize, width: usize) -> Self {
        Self::threads(rows * width.div_ceil(PACKET))
    }

    /// For threads that take turns at some items, and pay once for what they leave behind.
    pub fn turns(items: usize) -> Self {
        Self::blocks(items.div_ceil(8 * THREADS).min(Self::FULL))
    }
}

/// The number of threads that work on one row together, as in `kernels/team.cuh`.
#[derive(Clone, Copy)]
pub(crate) struct Team(usize);

impl Team {
    pub fn for_width(width: usize) -> Self {
        let within_warp = width.div_ceil(PACKET).next_power_of_two().min(32);
        Self(if width > 1024 { THREADS } else { within_warp })
    }

    pub fn size(self) -> usize {
        self.0
    }

    pub fn per_block(self) -> usize {
        THREADS / self.0
    }

    pub fn grid(self, rows: usize) -> Grid {
        Grid::threads(rows * self.0)
    }
}

/// One or more fields of a kernel's struct.
pub(crate) trait Argument {
    fn write(&self, words: &mut Vec<u64>) -> Result<()>;
}

macro_rules! words {
    ($($type:ty: $word:expr),+ $(,)?) => {$(
        impl Argument for $type {
            fn write(&self, words: &mut Vec<u64>) -> Result<()> {
                let word: fn(&Self) -> Result<u64> = $word;
                words.push(word(self)?);
                Ok(())
            }
        }
    )+};
}
words! {
    usize: |&value| Ok(value as u64),
    u64: |&value| Ok(value),
    i64: |&value| Ok(value as u64),
    bool: |&value| Ok(value.into()),
    f64: |value| Ok(value.to_bits()),
    ReduceOp: |op| Ok(match op {
        ReduceOp::Sum => 0,
        ReduceOp::Product => 1,
        ReduceOp::Min => 2,
        ReduceOp::Max => 3,
    }),
    Team: |team| Ok(team.0 as u64),
    Tensor: address,
    Option<&Tensor>: |tensor| tensor.map_or(Ok(0), address),
    Option<Tensor>: |tensor| tensor.as_ref().map_or(Ok(0), address),
}

impl<const N: usize> Argument for [&dyn Argument; N] {
    fn write(&self, words: &mut Vec<u64>) -> Result<()> {
        self.iter().try_for_each(|field| field.write(words))
    }
}

impl Argument for Vec<u64> {
    fn write(&self, words: &mut Vec<u64>) -> Result<()> {
        words.extend_from_slice(self);
        Ok(())
    }
}

/// Says which fields of a kernel's struct a value fills.
macro_rules! fields {
    ($type:ty: |$value:pat_param| $fields:expr) => {
        impl $crate::local::cuda::Argument for $type {
            fn write(&self, words: &mut Vec<u64>) -> $crate::Result<()> {
                let $value = self;
                <[&dyn $crate::local::cuda::Argument; _] as $crate::local::cuda::Argument>::write(
                    &$fields, words,
                )
            }
        }
    };
}
pub(crate) use fields;

/// The name of a kernel's instance for a dtype.
pub(crate) fn typed(kernel: &str, dtype: DType) -> String {
    format!("{kernel}_{}", dtype.as_str())
}

/// The same, for a kernel that moves elements without reading them as numbers.
pub(crate) fn sized(kernel: &str, dtype: DType) -> String {
    format!("{kernel}_{}", dtype.size_in_bytes())
}
