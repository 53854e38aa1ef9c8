//! The built-in tensor ops.

mod cases;
mod costs;
mod coverage;
mod programs;
