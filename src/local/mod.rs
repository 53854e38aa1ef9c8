//! Kernels for one device. They know no ranks, and they mend candle's faults once for all ops.

pub(crate) mod add_rows;
pub(crate) mod attention;
pub(crate) mod binary;
pub(crate) mod cast;
pub(crate) mod check;
pub(crate) mod checksum;
pub(crate) mod combine;
pub(crate) mod conv;
pub(crate) mod copy;
pub(crate) mod cuda;
pub(crate) mod device;
pub(crate) mod dims;
pub(crate) mod dropout;
pub(crate) mod elementwise;
pub(crate) mod fft;
pub(crate) mod fill;
pub(crate) mod generate;
pub(crate) mod host;
pub(crate) mod ids;
pub(crate) mod indices;
pub(crate) mod kernel;
pub(crate) mod matmul;
pub(crate) mod memory;
pub(crate) mod norm;
pub(crate) mod number;
pub(crate) mod optimizer;
pub(crate) mod order;
pub(crate) mod planes;
pub(crate) mod positions;
pub(crate) mod real;
pub(crate) mod reduce;
pub(crate) mod rows;
pub(crate) mod rowwise;
pub(crate) mod scan;
pub(crate) mod search;
pub(crate) mod segments;
pub(crate) mod softmax;
pub(crate) mod sort;
pub(crate) mod strides;
pub(crate) mod taps;
pub(crate) mod unary;
pub(crate) mod uninit;

/// Asserts that two f64 tensors agree to rounding.
#[cfg(test)]
#[track_caller]
fn assert_near(a: &candle_core::Tensor, b: &candle_core::Tensor) {
    assert_eq!(a.dims(), b.dims());
    let [a, b] = [a, b].map(|x| x.flatten_all().unwrap().to_vec1::<f64>().unwrap());
    for (a, b) in a.into_iter().zip(b) {
        assert!((a - b).abs() <= 1e-11 * b.abs().max(1.), "{a} is not {b}");
    }
}
