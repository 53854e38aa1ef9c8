//! The search on a CPU, on slices.

pub(super) mod build;
mod collect;
mod filter;
pub(super) mod lists;
mod memory;
mod merge;
pub(super) mod metric;
pub(super) mod names;
mod network;
pub(super) mod packets;
pub(super) mod regions;
pub(super) mod simd;
pub(super) mod walk;

use candle_core::{Device, Tensor, WithDType};

use super::{LEAF, NONE};
use crate::error::Result;

pub(super) fn tensor<T: WithDType>(values: Vec<T>, dims: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_vec(values, dims, &Device::Cpu)?)
}

pub(super) fn vector<T: WithDType>(values: Vec<T>) -> Result<Tensor> {
    let len = values.len();
    tensor(values, &[len])
}
