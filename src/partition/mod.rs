//! Ways to give rows to ranks.

pub(crate) mod bisection;

pub use bisection::bisect;
