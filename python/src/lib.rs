//! The native half of the Python package. It moves arrays in and out of a job, and has no ops of its own.

mod array;
mod call;
mod dlpack;
mod files;
#[cfg_attr(not(feature = "cuda"), path = "gpu_absent.rs")]
mod gpu;
mod graph;
mod job;
mod loan;
mod search;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        array::Array,
        call::Pullback,
        files::read,
        graph::{Graph, bisect, lookup, metis},
        job::Job,
        search::{SearchIndex, farthest_points, search, signed_distance},
    };
}
