//! Fourier transforms by cuFFT. It is large, so it is loaded at the first transform, and programs
//! without one need not have it.

use std::ffi::c_int;
use std::sync::{Arc, LazyLock};

use candle_core::cuda::DeviceId;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::driver::sys::CUstream;
use candle_core::{DType, Tensor};
use libloading::Library;

use super::kept::{PerGpu, Recent};
use super::library::{open, reason};
use super::{Gpu, address, fault};
use crate::error::{Error, Result};

/// Those of CUDA 13 and 12.
const NAMES: [&str; 2] = ["libcufft.so.12", "libcufft.so.11"];
const C2C: c_int = 0x29;
const Z2Z: c_int = 0x69;

type Execute = unsafe extern "C" fn(plan: c_int, input: u64, output: u64, sign: c_int) -> c_int;

struct Api {
    create: unsafe extern "C" fn(plan: *mut c_int) -> c_int,
    set_allocates: unsafe extern "C" fn(plan: c_int, allocates: c_int) -> c_int,
    make: unsafe extern "C" fn(
        plan: c_int,
        len: c_int,
        kind: c_int,
        lines: c_int,
        work_area: *mut usize,
    ) -> c_int,
    set_work_area: unsafe extern "C" fn(plan: c_int, area: u64) -> c_int,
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
            create: *library.get("cufftCreate").map_err(reason)?,
            set_allocates: *library.get("cufftSetAutoAllocation").map_err(reason)?,
            make: *library.get("cufftMakePlan1d").map_err(reason)?,
            set_work_area: *library.get("cufftSetWorkArea").map_err(reason)?,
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

pub(super) static PLANS: PerGpu<Recent<(DeviceId, [c_int; 3]), Plan>> = PerGpu::new();

/// It gets a work area from the pool for each transform, and so holds little memory.
pub(super) struct Plan {
    api: &'static Api,
    handle: c_int,
    work_area: usize,
    stream: Arc<CudaStream>,
}

impl Plan {
    fn new(
        api: &'static Api,
        stream: Arc<CudaStream>,
        [len, kind, lines]: [c_int; 3],
    ) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the outputs live, and the plan keeps its stream alive.
        unsafe {
            check((api.create)(&mut handle))?;
            let mut plan = Self { api, handle, work_area: 0, stream };
            check((api.set_allocates)(handle, 0))?;
            check((api.make)(handle, len, kind, lines, &mut plan.work_area))?;
            check((api.set_stream)(handle, plan.stream.cu_stream()))?;
            Ok(plan)
        }
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        if self.stream.synchronize().is_ok() {
            // SAFETY: its work is done.
            unsafe { (self.api.destroy)(self.handle) };
        }
    }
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
        let mut plans = PLANS.lock(self);
        for start in (0..count).step_by(most) {
            let batch = most.min(count - start);
            let key = (self.cuda.id(), [len as c_int, kind, batch as c_int]);
            let plan = plans.get(key, |key| Plan::new(api, stream.clone(), key.1))?;
            let data = address(&lines.narrow(0, start, batch)?)?;
            let area = self.uninit(plan.work_area.max(1), DType::U8)?;
            // SAFETY: `data` holds `batch` lines. It and the area lie on the plan's stream.
            unsafe {
                check((api.set_work_area)(plan.handle, address(&area)?))?;
                check(execute(plan.handle, data, data, if inverse { 1 } else { -1 }))?;
            }
        }
        Ok(())
    }
}
