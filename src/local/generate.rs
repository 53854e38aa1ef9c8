//! Values that follow from an element's position in the whole tensor, and so from no split.
//! They are made on the host, which keeps their bits the same on every device.

use candle_core::{Device, Tensor};

use super::memory::{GRAIN, filled};
use super::number::Number;
use crate::error::Result;
use crate::fingerprint::{GOLDEN, fingerprint, scramble};

/// The elements of a tensor of `dims` at the given ids of each dim, from their row-major positions.
pub(crate) fn by_position<T: Number>(
    dims: &[usize],
    ids: &[Vec<usize>],
    value: impl Fn(u64) -> T + Sync,
) -> Result<Tensor> {
    let shape: Vec<usize> = ids.iter().map(Vec::len).collect();
    let (columns, outer) =
        ids.split_last().map_or((&[0][..], &[][..]), |(last, outer)| (last.as_slice(), outer));
    let row_start = |row: usize| {
        let place = |(rest, position, stride), (ids, len): (&Vec<usize>, &usize)| {
            (rest / ids.len(), position + ids[rest % ids.len()] * stride, stride * len)
        };
        outer.iter().zip(dims).rfold((row, 0, dims.last().copied().unwrap_or(1)), place).1
    };
    let values = filled(shape.iter().product(), GRAIN, &|start, output: &mut [T]| {
        let (mut row, mut column) = (start / columns.len(), start % columns.len());
        let mut base = row_start(row);
        for output in output {
            if column == columns.len() {
                (row, column) = (row + 1, 0);
                base = row_start(row);
            }
            *output = value((base + columns[column]) as u64);
            column += 1;
        }
    });
    Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
}

/// A counter-based random generator: SplitMix64, entered at any point of its sequence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream(pub u64);

impl Stream {
    pub fn bits(self, position: u64) -> u64 {
        scramble(self.0.wrapping_add(position.wrapping_add(1).wrapping_mul(GOLDEN)))
    }

    /// In `[0, 1)`, with so many binary digits.
    pub fn uniform(self, position: u64, digits: u32) -> f64 {
        (self.bits(position) >> (64 - digits)) as f64 / (1u64 << digits) as f64
    }

    /// By Box and Muller, with a math library that is the same on every machine.
    pub fn normal(self, position: u64) -> f64 {
        let [radius, angle] = [0, 1].map(|half| self.uniform(2 * position + half, 53));
        libm::sqrt(-2. * libm::log(1. - radius)) * libm::cos(std::f64::consts::TAU * angle)
    }
}

/// An f64 tensor of reproducible numbers from -1 to 1, to check a function on.
pub fn sample(dims: &[usize], seed: u64) -> Tensor {
    let (stream, len) = (Stream(fingerprint(seed)), dims.iter().product::<usize>());
    let values = (0..len as u64).map(|at| 2. * stream.uniform(at, 53) - 1.).collect();
    Tensor::from_vec(values, dims, &Device::Cpu).expect("the values fill the shape")
}
