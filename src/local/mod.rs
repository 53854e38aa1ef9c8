//! Kernels for one device. They know no ranks, and they mend candle's faults once for all ops.

pub(crate) mod binary;
pub(crate) mod combine;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod detour;
pub(crate) mod device;
pub(crate) mod elementwise;
pub(crate) mod generate;
pub(crate) mod host;
pub(crate) mod matmul;
pub(crate) mod memory;
pub(crate) mod number;
pub(crate) mod real;
pub(crate) mod reduce;
pub(crate) mod rows;
pub(crate) mod rowwise;
pub(crate) mod search;
pub(crate) mod segments;
pub(crate) mod unary;
pub(crate) mod vacant;
