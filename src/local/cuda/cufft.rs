//! Fourier transforms by cuFFT. It is large, so it is loaded at the first transform, and programs
//! without one need not have it.

use std::ffi::c_int;
use std::sync::LazyLock;

use candle_core::cuda::cudarc::driver::sys::CUstream;
use candle_core::{DType, Tensor};
use libloading::Library;

use super::library::{open, reason};
use super::{Gpu, address, fault};
use crate::error::{Error, Result};

/// Those of CUDA 13 and 12.
const NAMES: [&str; 2] = ["libcufft.so.12", "libcufft.so.11"];
const C2C: c_int = 0x29;
const Z2Z: c_int = 0x69;

type Execute = unsafe extern "C" fn(plan: c_int, input: u64, output: u64, sign: c_int) -> c_int;

struct Api {
    plan: unsafe extern "C" fn(plan: *mut c_int, len: c_int, kind: c_int, lines: c_int) -> c_int,
    set_stream: unsafe extern "C" fn(plan: c_int, stream: CUstream) -> c_int,
    single: Execute,
    double: Execute,
    destroy: unsafe extern "C" fn(plan: c_int) -> c_int,
    _library: Library,
}

static API: LazyLock<Result<Api, String>> = LazyLock::new(|| {
    // SAFETY: the library is NVIDIA's, and the signatures are those of `cufft.h`.
    unsafe {
        let library = open(NAMES)?;
        Ok(Api {
            plan: *library.get("cufftPlan1d").map_err(reason)?,
            set_stream: *library.get("cufftSetStream").map_err(reason)?,
            single: *library.get("cufftExecC2C").map_err(reason)?,
            double: *library.get("cufftExecZ2Z").map_err(reason)?,
            destroy: *library.get("cufftDestroy").map_err(reason)?,
            _library: library,
        })
    }
});

fn failure(reason: String) -> Error {
    Error::other(format!("cuFFT: {reason}"))
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(failure(format!("status {status}"))) }
}

impl Gpu<'_> {
    /// The unscaled transform of `[lines, length, 2]` in f32 or f64, in place.
    pub fn fft(&self, lines: &Tensor, inverse: bool) -> Result<()> {
        let missing = |reason| failure(format!("cannot be loaded: {reason}"));
        let (api, (count, len, _)) = (API.as_ref().map_err(missing)?, lines.dims3()?);
        // A plan counts its elements in an `int`.
        let most = c_int::MAX as usize / len;
        if most == 0 {
            return Err(failure(format!("a line of {len} elements is too long")));
        }
        let (kind, execute) =
            if lines.dtype() == DType::F64 { (Z2Z, api.double) } else { (C2C, api.single) };
        let stream = self.cuda.cuda_stream();
        stream.context().bind_to_thread().map_err(fault)?;
        for start in (0..count).step_by(most) {
            let (batch, mut plan) = (most.min(count - start), 0);
            let data = address(&lines.narrow(0, start, batch)?)?;
            // SAFETY: `data` holds `batch` lines, and the plan is destroyed after its work is done.
            unsafe {
                check((api.plan)(&mut plan, len as c_int, kind, batch as c_int))?;
                let done = check((api.set_stream)(plan, stream.cu_stream()))
                    .and_then(|()| check(execute(plan, data, data, if inverse { 1 } else { -1 })))
                    .and(stream.synchronize().map_err(fault));
                done.and(check((api.destroy)(plan)))?;
            }
        }
        Ok(())
    }
}
