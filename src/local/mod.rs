//! Kernels for one device. They know no ranks, and they mend candle's faults once for all ops.

pub(crate) mod combine;
pub(crate) mod host;
pub(crate) mod number;
pub(crate) mod rows;
pub(crate) mod search;
