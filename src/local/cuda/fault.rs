//! The driver's errors as ours.

use candle_core::cuda::cudarc::driver::DriverError;

use crate::error::Error;

pub(crate) fn fault(error: DriverError) -> Error {
    Error::other(format!("CUDA: {:?}", error.0))
}
