//! Matrix products by cuBLAS. It stores matrices by column, so it is asked for `outputᵀ = bᵀ aᵀ`.

use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, without_provenance_mut};

use candle_core::cuda::cudarc::cublas::sys as blas;
use candle_core::cuda::cudarc::cublaslt::{result as lt, sys};
use candle_core::{DType, Tensor};

use super::{Gemm, Gpu, Matrices, address, fault, origin};
use crate::error::{Error, Result};

/// What NVIDIA recommends for Hopper. An algorithm gets only what it asks for.
const MOST_WORKSPACE: usize = 32 << 20;

/// The element, compute and scale types of a dtype, in the bindings of either library.
macro_rules! types {
    ($sys:ident, $gpu:expr, $dtype:expr) => {{
        use $sys::cublasComputeType_t::*;
        use $sys::cudaDataType_t::*;
        match $dtype {
            DType::F64 => (CUDA_R_64F, CUBLAS_COMPUTE_64F, CUDA_R_64F),
            DType::BF16 => (CUDA_R_16BF, CUBLAS_COMPUTE_32F, CUDA_R_32F),
            DType::F16 => (CUDA_R_16F, CUBLAS_COMPUTE_32F, CUDA_R_32F),
            _ if $gpu.allows_tf32() => (CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F),
            _ => (CUDA_R_32F, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        }
    }};
}

impl Gemm<'_> {
    /// The number of matrices, and cuBLAS's `m`, `n` and `k`.
    fn sizes(&self) -> Result<[c_int; 4]> {
        let (dims, last) = (self.output.dims(), self.output.rank() - 1);
        let (batch, inner) = (dims[..last - 1].iter().product(), self.a.tensor.dims()[last]);
        Ok([int(batch)?, int(dims[last])?, int(dims[last - 1])?, int(inner)?])
    }

    /// One and zero, in the scale type.
    fn factors(&self) -> [*const c_void; 2] {
        match self.output.dtype() {
            DType::F64 => [&1f64, &0.].map(|factor| from_ref(factor).cast()),
            _ => [&1f32, &0.].map(|factor| from_ref(factor).cast()),
        }
    }
}

impl Gpu<'_> {
    /// Writes the product, or `adds` it to the output.
    pub fn gemm(&self, gemm: &Gemm, adds: bool) -> Result<()> {
        use blas::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        let ([batch, m, n, k], [one, zero]) = (gemm.sizes()?, gemm.factors());
        let (Gemm { a, b, output }, (element, compute, _)) =
            (gemm, types!(blas, self, gemm.a.tensor.dtype()));
        let (of_output, ..) = types!(blas, self, output.dtype());
        let [of_a, of_b] = [a, b].map(|x| if x.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N });
        self.cuda.cuda_stream().context().bind_to_thread().map_err(fault)?;
        // SAFETY: the sizes and strides are those of the tensors, which lie on the handle's stream.
        let status = unsafe {
            blas::cublasGemmStridedBatchedEx(
                *self.cuda.cublas_handle().handle(),
                of_b,
                of_a,
                m,
                n,
                k,
                one,
                pointer(origin(&b.tensor)?),
                element,
                int(b.leading)?,
                b.stride as i64,
                pointer(origin(&a.tensor)?),
                element,
                int(a.leading)?,
                a.stride as i64,
                if adds { one } else { zero },
                pointer(address(output)?),
                of_output,
                m,
                i64::from(m) * i64::from(n),
                batch,
                compute,
                blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        status.result().map_err(failure)
    }

    /// One product with `bias` added to its rows, in one launch. It gives false if cuBLASLt
    /// refuses.
    pub fn gemm_with_bias(&self, gemm: &Gemm, bias: &Tensor) -> Result<bool> {
        use sys::cublasLtMatmulDescAttributes_t::*;
        use sys::cublasLtMatmulPreferenceAttributes_t::*;
        let ([batch, m, n, k], [one, zero]) = (gemm.sizes()?, gemm.factors());
        let (Gemm { a, b, output }, (element, compute, scale)) =
            (gemm, types!(sys, self, gemm.output.dtype()));
        // The heuristic cannot be told of a bias that is less aligned than its vector loads.
        if batch > 1 || address(bias)? % 16 != 0 {
            return Ok(false);
        }
        let layout = |[rows, columns]: [c_int; 2], transposed, leading: usize| {
            let [rows, columns] = if transposed { [columns, rows] } else { [rows, columns] };
            let made =
                lt::create_matrix_layout(element, rows as u64, columns as u64, leading as i64);
            Owned::new(made, lt::destroy_matrix_layout)
        };
        let of = |x: &Matrices, dims| layout(dims, x.transposed, x.leading);
        let (left, right, result) =
            (of(b, [m, k])?, of(a, [k, n])?, layout([m, n], false, m as usize)?);
        let product = Owned::new(lt::create_matmul_desc(compute, scale), lt::destroy_matmul_desc)?;
        let wishes = Owned::new(lt::create_matmul_pref(), lt::destroy_matmul_pref)?;
        let places = [origin(&b.tensor)?, origin(&a.tensor)?, address(output)?];
        let [of_b, of_a, of_output] = places.map(|place| 1u32 << (place | 256).trailing_zeros());
        let (handle, stream) = (self.cuda.cublas_handle().handle().cast(), self.cuda.cuda_stream());
        stream.context().bind_to_thread().map_err(fault)?;

        // SAFETY: each attribute has the type that the manual gives it, and a cuBLAS handle serves
        // as a cuBLASLt one. The layouts are those of the tensors, which lie on this stream.
        unsafe {
            let (describe, wish) = (lt::set_matmul_desc_attribute, lt::set_matmul_pref_attribute);
            let with_bias = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32;
            let wide =
                sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
            product.set(describe, CUBLASLT_MATMUL_DESC_TRANSA, i32::from(b.transposed))?;
            product.set(describe, CUBLASLT_MATMUL_DESC_TRANSB, i32::from(a.transposed))?;
            product.set(describe, CUBLASLT_MATMUL_DESC_EPILOGUE, with_bias)?;
            product.set(describe, CUBLASLT_MATMUL_DESC_BIAS_POINTER, address(bias)?)?;
            wishes.set(wish, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE)?;
            wishes.set(wish, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, wide)?;
            wishes.set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, of_b)?;
            wishes.set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, of_a)?;
            wishes.set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, of_output)?;
            wishes.set(wish, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, of_output)?;
            let (product, left, right, result) = (product.0, left.0, right.0, result.0);
            let Ok(choice) = lt::get_matmul_algo_heuristic(
                handle, product, left, right, result, result, wishes.0,
            ) else {
                return Ok(false);
            };
            let workspace = self.uninit(choice.workspaceSize, DType::U8)?;
            let [b, a, output] = places.map(pointer);
            let status = lt::matmul(
                handle,
                product,
                one,
                zero,
                b,
                left,
                a,
                right,
                output,
                result,
                output,
                result,
                &choice.algo,
                pointer(address(&workspace)?),
                choice.workspaceSize,
                stream.cu_stream().cast(),
            );
            Ok(status.is_ok())
        }
    }
}

type Status<T = ()> = Result<T, lt::CublasError>;

/// A descriptor, with the function that destroys it.
struct Owned<T: Copy>(T, unsafe fn(T) -> Status);

impl<T: Copy> Owned<T> {
    fn new(made: Status<T>, destroy: unsafe fn(T) -> Status) -> Result<Self> {
        Ok(Self(made.map_err(failure)?, destroy))
    }

    /// # Safety
    /// `value` has the attribute's type.
    unsafe fn set<A, V>(
        &self,
        set: unsafe fn(T, A, *const c_void, usize) -> Status,
        attribute: A,
        value: V,
    ) -> Result<()> {
        // SAFETY: the caller's, and the library copies the value.
        unsafe { set(self.0, attribute, from_ref(&value).cast(), size_of::<V>()) }.map_err(failure)
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and work that was started with it does not need it.
        let _ = unsafe { self.1(self.0) };
    }
}

fn int(size: usize) -> Result<c_int> {
    let refusal =
        |_| format!("cuBLAS takes dims below 2^31, but a share has {size}: use more ranks");
    size.try_into().map_err(refusal).map_err(Error::other)
}

fn pointer(address: u64) -> *mut c_void {
    without_provenance_mut(address as usize)
}

fn failure(error: impl std::fmt::Debug) -> Error {
    Error::other(format!("cuBLAS: {error:?}"))
}
