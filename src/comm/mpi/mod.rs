//! Ranks as processes, through an MPI library that is loaded at run time.

mod abi;
#[cfg(test)]
mod abi_tests;
mod job;
mod launcher;
mod native;
mod process;
mod region;
mod requests;
mod rma;
mod transport;
mod turn;

pub(crate) use launcher::{MpiLauncher, TO_RUN_ALONE};
