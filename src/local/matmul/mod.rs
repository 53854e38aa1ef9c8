//! Matrix products, with a bias and a ReLU.

mod ahead;
mod cpu;
mod engine;
mod epilogue;
mod lanes;
mod matrix;
mod product;
#[cfg(test)]
pub(super) mod tests;
mod thin;

use candle_core::{DType, Tensor};

pub(super) use ahead::Ahead;
pub(super) use engine::{Engine, Output, Side, Terms};
pub(crate) use epilogue::Epilogue;
pub(super) use matrix::{Matrix, Packer, pair, pitch};
pub(super) use product::multiply_onto;

use super::cast::widen;
use super::check::{FLOATS, check};
use super::copy::{compact, contiguous};
use super::cuda::{Gemm, Gpu, Matrices, sized, typed};
use super::device::zeros;
use super::dims::with_len;
use super::kernel::{Kernel, movable};
use super::number::accumulator;
use super::real::with_real;
use super::unary::Unary;
use crate::error::Result;

/// `[.., m, k]` times `[.., k, n]`. The leading dims are equal, and may be broadcast views.
pub(crate) fn matmul(a: &Tensor, b: &Tensor, epilogue: Epilogue) -> Result<Tensor> {
    let dims = with_len(a.dims(), a.rank() - 1, b.dims()[b.rank() - 1]);
    let dtype = if epilogue.wide { accumulator(a.dtype()) } else { a.dtype() };
    if a.elem_count() == 0 || b.elem_count() == 0 {
        return epilogue.apply(zeros(dims, dtype, a.device())?);
    }
    let bias = epilogue.bias.map(contiguous).transpose()?;
    Matmul { a: a.clone(), b: b.clone(), bias, relu: epilogue.relu, dims, dtype }.run(a.device())
}

struct Matmul {
    a: Tensor,
    b: Tensor,
    bias: Option<Tensor>,
    relu: bool,
    /// Of the result.
    dims: Vec<usize>,
    dtype: DType,
}
movable!(Matmul { a, b, bias });

impl Kernel for Matmul {
    const NAME: &str = "matmul";
    type Output = Tensor;

    fn cpu(self) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(widen).transpose()?;
        let epilogue = Epilogue { bias: bias.as_ref(), relu: self.relu, wide: true };
        let (sides, result, dtype) = ([&self.a, &self.b], (self.dims, self.dtype), self.a.dtype());
        with_real!(dtype, T => cpu::multiply_all::<T>(Engine::new(dtype), sides, result, epilogue))
    }

    fn cuda(self, gpu: &Gpu) -> Result<Tensor> {
        let matrices = |x: &Tensor| match Matrices::new(x) {
            Some(matrices) => Result::<_>::Ok(matrices),
            None => Ok(Matrices::new(&compact(x)?).expect("BLAS reads any contiguous tensor")),
        };
        let (dtype, relu) = (self.dtype, self.relu);
        let output = gpu.uninit(self.dims, dtype)?;
        let gemm = Gemm { a: matrices(&self.a)?, b: matrices(&self.b)?, output: &output };
        match &self.bias {
            None => gpu.gemm(&gemm, false)?,
            Some(bias) if gpu.gemm_with_bias(&gemm, bias)? => {}
            // The product is added to the bias, so that the sum is rounded once.
            Some(bias) => {
                let rows = bias.broadcast_as(output.shape())?;
                // SAFETY: the fields of `copy` in `kernels/copy.cu`.
                unsafe { gpu.map_into(&sized("copy", dtype), &[], [&rows], &output) }?;
                gpu.gemm(&gemm, true)?;
            }
        }
        // cuBLASLt has a ReLU too, but does not promise that NaN stays NaN.
        if relu {
            // SAFETY: the fields of `unary` in `kernels/unary.cu`.
            unsafe { gpu.map_into(&typed("unary", dtype), &[&Unary::Relu], [&output], &output) }?;
        }
        Ok(output)
    }
}

check!(Matmul, |trial| {
    for dtype in FLOATS {
        for [m, k, n] in [[1, 1, 1], [1, 9, 3], [5, 1, 1], [33, 17, 9], [16, 32, 8]] {
            let mut make = |dims: &[usize]| trial.random(dims, dtype);
            let (biases, deep) = (make(&[n + 1])?, make(&[2, k, 3, n])?.transpose(1, 2)?);
            let pairs = [
                [make(&[m, k])?, make(&[n, k + 3])?.narrow(1, 1, k)?.t()?],
                [make(&[k, m])?.t()?, make(&[k, n])?],
                [make(&[k])?.broadcast_as((m, k))?, make(&[k, n, 2])?.get_on_dim(2, 1)?],
                [make(&[m, 3, k])?.transpose(0, 1)?, make(&[k, n])?.broadcast_left(3)?],
                [make(&[2, 3, m, k])?, deep],
            ];
            let [aligned, shifted] = [biases.narrow(0, 0, n)?, biases.narrow(0, 1, n)?];
            let epilogues = [(None, false), (Some(&aligned), true), (Some(&shifted), true)];
            for ([a, b], (bias, relu)) in pairs.iter().flat_map(|pair| epilogues.map(|e| (pair, e)))
            {
                let case = format_args!("strides {:?} and {:?}", a.stride(), b.stride());
                trial.close(case, &matmul(a, b, Epilogue { bias, relu, wide: false })?)?;
            }
            let wide = Epilogue { wide: true, ..Epilogue::default() };
            trial.close("left in f32", &matmul(&pairs[1][0], &pairs[1][1], wide)?)?;
        }
        let a =
            trial.draw(&[9, 4], dtype, |uniform| if uniform < 0.1 { f64::NAN } else { uniform })?;
        let (b, bias) = (trial.random(&[4, 8], dtype)?, trial.random(&[8], dtype)?);
        trial.close(
            "NaN",
            &matmul(&a, &b, Epilogue { bias: Some(&bias), relu: true, wide: false })?,
        )?;
    }
    Ok(())
});
