//! The built-in tensor ops.

mod cases;
mod costs;
pub mod coverage;
mod programs;
mod sorting;
