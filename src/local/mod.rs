//! Kernels for one device. They know no ranks, and they mend candle's faults once for all ops.

pub(crate) mod combine;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod device;
pub(crate) mod host;
pub(crate) mod number;
pub(crate) mod rows;
pub(crate) mod search;
