//! Tensors too big for one device.

mod error;

pub use candle_core as candle;
pub use error::{Error, Result};
