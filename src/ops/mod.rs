//! The built-in ops, a file or a folder for each family.

pub mod search;
