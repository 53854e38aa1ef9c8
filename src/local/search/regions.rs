//! Which queries concern which part of space. This plans messages, so it runs on the host.

use candle_core::{Device, Tensor};

use super::{Space, cpu};
use crate::error::Result;

/// The least and the greatest value of each column. It is empty if there are no points.
pub(crate) type Region = Vec<[f64; 2]>;

/// The boxes around the points of several ranks.
#[derive(Clone)]
pub(crate) struct Regions {
    pub space: Space,
    pub boxes: Vec<Region>,
    /// The position of the caller's own box.
    pub own: usize,
}

impl Regions {
    /// The box around the finite rows.
    pub fn around(rows: &Tensor) -> Result<Region> {
        cpu::around(&on_host(rows)?)
    }

    /// For each box but the caller's, the finite rows whose squared distance to it is within their
    /// bound. `bounds` has one for each row, or one for all.
    pub fn reached(&self, rows: &Tensor, bounds: &Tensor) -> Result<Vec<Vec<usize>>> {
        cpu::reached(self, &on_host(rows)?, &on_host(bounds)?)
    }

    /// For each box, the finite rows to which it is the nearest. Ties go to the caller's.
    pub fn nearest(&self, rows: &Tensor) -> Result<Vec<Vec<usize>>> {
        cpu::nearest(self, &on_host(rows)?)
    }
}

fn on_host(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.to_device(&Device::Cpu)?.contiguous()?)
}
