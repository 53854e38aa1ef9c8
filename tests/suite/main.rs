//! The integration tests, in one binary so that they link once.
//!
//! Tests that start their jobs with `common::on_ranks` run on threads, and `transports` runs the
//! modules that it lists again under each MPI.

mod checkpoints;
mod collectives;
#[cfg(feature = "cli")]
mod command_line;
mod common;
mod compat;
mod datasets;
mod endings;
mod endurance;
mod extension;
mod faults;
#[cfg(feature = "formats")]
mod files;
mod floors;
mod geometry;
#[cfg(feature = "cuda")]
mod gpu;
mod graphs;
mod grids;
mod guest;
mod handlers;
mod higher_order;
mod hosts;
mod jobs;
#[path = "../../examples/laplacian/src/lib.rs"]
mod laplacian;
mod limits;
mod memory;
mod meshes;
#[cfg(feature = "cli")]
mod nfs;
mod numbers;
mod ops;
mod pipelines;
mod properties;
mod redistribution;
mod registry;
mod rules;
mod search;
mod tracing;
mod training;
mod transports;
mod windows;
mod workloads;
