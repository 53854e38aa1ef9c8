//! What a transport provides for a window.

use std::ops::{Add, Neg, Range};

use candle_core::{DType, Tensor};

use crate::error::Result;

/// The buffers of one window, by index. Each call is complete at the owner when it returns.
///
/// Callers keep ranges within the buffer, and never let a write overlap another read or write.
pub(crate) trait Memory: Send + Sync {
    /// The bytes of all readings end to end, as a vector on the CPU.
    fn read(&self, readings: &[Reading], dtype: DType) -> Result<Tensor>;

    fn write(&self, buffer: usize, start: usize, bytes: &[u8]) -> Result<()>;

    /// Adds to a buffer's control words, each atomically, and gives what they were.
    fn add(&self, buffer: usize, change: Control) -> Result<Control>;

    /// Says that no rank will use a buffer again.
    fn discard(&self, _buffer: usize) {}

    /// Ends the window. A collective.
    fn free(&self) -> Result<()> {
        Ok(())
    }
}

/// The room that a buffer needs.
pub(crate) struct Extent {
    /// A rank of the group.
    pub owner: usize,
    pub bytes: usize,
}

/// One transfer out of a buffer.
pub(crate) struct Reading {
    pub buffer: usize,
    /// Ranges of bytes that do not overlap.
    pub runs: Vec<Range<usize>>,
}

impl Reading {
    /// How many elements some readings hold together.
    pub fn total(readings: &[Self], dtype: DType) -> usize {
        readings.iter().map(Self::bytes).sum::<usize>() / dtype.size_in_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }
}

/// The words that the owner keeps beside each buffer. They start at zero.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Control {
    /// Ranks that read in the low half, and ranks that write or try to in the high half.
    pub users: i64,
    /// The sum of the writers' tokens.
    pub holder: i64,
    pub sent: i64,
    pub received: i64,
}

impl Add for Control {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let [mine, theirs]: [[i64; 4]; 2] = bytemuck::cast([self, other]);
        bytemuck::cast([0, 1, 2, 3].map(|word| mine[word].wrapping_add(theirs[word])))
    }
}

impl Neg for Control {
    type Output = Self;

    fn neg(self) -> Self {
        bytemuck::cast(bytemuck::cast::<_, [i64; 4]>(self).map(i64::wrapping_neg))
    }
}
