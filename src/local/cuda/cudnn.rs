//! Convolutions by cuDNN 9, if it is installed. It is loaded at the first one.

use std::ffi::{c_int, c_void};
use std::ptr::from_ref;
use std::sync::LazyLock;

use candle_core::DType;
use candle_core::cuda::cudarc::driver::sys::{CUDA_VERSION, CUstream};
use libloading::Library;

use super::kept::{PerGpu, Recent};
use super::{Convolution, Gpu, Pass, address, fault};
use crate::error::{Error, Result};
use crate::local::host::byte_len;

/// A handle or a descriptor.
type Object = usize;
type Ints = *const c_int;
type Number = *const c_void;

/// In every pass, this is the implicit matrix product that repeats its bits. The others add
/// atomically, or go through transforms that cost digits and spread NaN.
const ALGORITHM: c_int = 1;
const CROSS_CORRELATION: c_int = 1;
const NCHW: c_int = 0;

/// What makes a kind of descriptor, and what destroys it.
#[derive(Clone, Copy)]
struct Kind(unsafe extern "C" fn(*mut Object) -> c_int, unsafe extern "C" fn(Object) -> c_int);

/// Each call takes the two operands, the convolution, and the result.
struct Calls {
    workspace:
        unsafe extern "C" fn(Object, Object, Object, Object, Object, c_int, *mut usize) -> c_int,
    run: Run,
}

#[rustfmt::skip]
type Run = unsafe extern "C" fn(
    Object, Number, Object, u64, Object, u64, Object, c_int, u64, usize, Number, Object, u64,
) -> c_int;

struct Api {
    version: unsafe extern "C" fn() -> usize,
    create: unsafe extern "C" fn(*mut Object) -> c_int,
    set_stream: unsafe extern "C" fn(Object, CUstream) -> c_int,
    tensor: Kind,
    filter: Kind,
    convolution: Kind,
    set_tensor: unsafe extern "C" fn(Object, c_int, c_int, Ints, Ints) -> c_int,
    set_filter: unsafe extern "C" fn(Object, c_int, c_int, c_int, Ints) -> c_int,
    set_convolution: unsafe extern "C" fn(Object, c_int, Ints, Ints, Ints, c_int, c_int) -> c_int,
    set_groups: unsafe extern "C" fn(Object, c_int) -> c_int,
    set_math: unsafe extern "C" fn(Object, c_int) -> c_int,
    /// In the order of [`Pass`].
    passes: [Calls; 3],
    _library: Library,
}

// SAFETY: the library is NVIDIA's, and the signatures are those of `cudnn.h`.
static API: LazyLock<Option<Api>> = LazyLock::new(|| unsafe {
    let library = Library::new("libcudnn.so.9").ok()?;
    // Its builds for each CUDA have one name, and one whose libraries are missing aborts the process.
    let built_for: unsafe extern "C" fn() -> usize = *library.get("cudnnGetCudartVersion").ok()?;
    if built_for() / 1000 != CUDA_VERSION as usize / 1000 {
        return None;
    }
    let kind = |name: &str| {
        let [create, destroy] =
            ["Create", "Destroy"].map(|verb| format!("cudnn{verb}{name}Descriptor"));
        Some(Kind(*library.get(&*create).ok()?, *library.get(&*destroy).ok()?))
    };
    let calls = |name: &str| {
        let workspace = *library.get(&*format!("cudnnGetConvolution{name}WorkspaceSize")).ok()?;
        Some(Calls { workspace, run: *library.get(&*format!("cudnnConvolution{name}")).ok()? })
    };
    Some(Api {
        version: *library.get("cudnnGetVersion").ok()?,
        create: *library.get("cudnnCreate").ok()?,
        set_stream: *library.get("cudnnSetStream").ok()?,
        tensor: kind("Tensor")?,
        filter: kind("Filter")?,
        convolution: kind("Convolution")?,
        set_tensor: *library.get("cudnnSetTensorNdDescriptor").ok()?,
        set_filter: *library.get("cudnnSetFilterNdDescriptor").ok()?,
        set_convolution: *library.get("cudnnSetConvolutionNdDescriptor").ok()?,
        set_groups: *library.get("cudnnSetConvolutionGroupCount").ok()?,
        set_math: *library.get("cudnnSetConvolutionMathType").ok()?,
        passes: [calls("BackwardData")?, calls("BackwardFilter")?, calls("Forward")?],
        _library: library,
    })
});

struct Descriptor(Object, Kind);

impl Descriptor {
    /// `set` gives cuDNN's status.
    fn new(kind: Kind, set: impl FnOnce(Object) -> c_int) -> Option<Self> {
        let mut object = 0;
        // SAFETY: the output is a local.
        let made = (unsafe { kind.0(&mut object) } == 0).then(|| Self(object, kind))?;
        (set(object) == 0).then_some(made)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and work that was started with it does not need it.
        unsafe { self.1.1(self.0) };
    }
}

/// All that a plan follows from. cuDNN needs two spatial dims or three.
#[derive(PartialEq, Eq, Hash)]
struct Problem {
    pass: Pass,
    dtype: DType,
    tf32: bool,
    dims: [Vec<c_int>; 3],
    /// The paddings, the strides and the dilations.
    windows: [Vec<c_int>; 3],
    groups: c_int,
}

impl Problem {
    /// `None` if it does not fit cuDNN's 32 bits.
    fn new(conv: &Convolution, tf32: bool) -> Option<Self> {
        let ints = |sizes: Vec<usize>| {
            sizes.into_iter().map(|size| size.try_into().ok()).collect::<Option<Vec<c_int>>>()
        };
        let added = usize::from(conv.windows.len() == 1);
        let [fine, weight, coarse] = conv.tensors.map(|x| {
            c_int::try_from(x.elem_count()).ok()?;
            ints([&x.dims()[..2], &[1][..added], &x.dims()[2..]].concat())
        });
        let windows = [&[[0, 1, 1]][..added], &conv.windows].concat();
        let [padding, stride, dilation] =
            [0, 1, 2].map(|at| ints(windows.iter().map(|window| window[at]).collect()));
        Some(Self {
            pass: conv.pass,
            dtype: conv.tensors[0].dtype(),
            tf32,
            dims: [fine?, weight?, coarse?],
            windows: [padding?, stride?, dilation?],
            groups: conv.groups.try_into().ok()?,
        })
    }

    /// The places of the two operands and of the result.
    fn order(&self) -> [usize; 3] {
        [[1, 2, 0], [0, 2, 1], [0, 1, 2]][self.pass as usize]
    }

    /// `None` if cuDNN refuses.
    fn plan(&self, api: &Api, handle: Object) -> Option<Plan> {
        // The numbers of the data type, the compute type and the math: default, tensor cores, or FMA alone.
        let (element, compute, math) = match self.dtype {
            DType::F64 => (1, 1, 0),
            DType::BF16 => (9, 0, 1),
            DType::F16 => (2, 0, 1),
            _ => (0, 0, if self.tf32 { 1 } else { 3 }),
        };
        let rank = self.dims[0].len() as c_int;
        let [padding, stride, dilation] = self.windows.each_ref().map(|sizes| sizes.as_ptr());
        // SAFETY: each array has the length that is given with it, and the outputs are locals.
        unsafe {
            let describe = |place: usize| {
                let dims = &self.dims[place];
                let strides = Vec::from_iter(
                    (1..=dims.len()).map(|dim| dims[dim..].iter().product::<c_int>()),
                );
                match place {
                    1 => Descriptor::new(api.filter, |made| {
                        (api.set_filter)(made, element, NCHW, rank, dims.as_ptr())
                    }),
                    _ => Descriptor::new(api.tensor, |made| {
                        (api.set_tensor)(made, element, rank, dims.as_ptr(), strides.as_ptr())
                    }),
                }
            };
            let [a, b, result] = self.order().map(describe);
            let conv = Descriptor::new(api.convolution, |made| {
                (api.set_convolution)(
                    made,
                    rank - 2,
                    padding,
                    stride,
                    dilation,
                    CROSS_CORRELATION,
                    compute,
                ) | (api.set_groups)(made, self.groups)
                    | (api.set_math)(made, math)
            });
            let mut plan = Plan { descriptors: [a?, b?, conv?, result?], workspace: 0 };
            let [a, b, conv, result] = plan.descriptors.each_ref().map(|made| made.0);
            let ask = api.passes[self.pass as usize].workspace;
            (ask(handle, a, b, conv, result, ALGORITHM, &mut plan.workspace) == 0).then_some(plan)
        }
    }
}

struct Plan {
    /// In the order of the calls.
    descriptors: [Descriptor; 4],
    workspace: usize,
}

#[derive(Default)]
struct State {
    /// Once it has been asked for, unless cuDNN refused this GPU.
    handle: Option<Option<Object>>,
    plans: Recent<Problem, Option<Plan>>,
}

fn check(status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::other(format!(
            "cuDNN: status {status}; to do without it, set SHARDTENSOR_CUDNN=0"
        ))),
    }
}

impl Gpu<'_> {
    /// The version of cuDNN, if convolutions use it.
    pub fn cudnn(&self) -> Option<usize> {
        // SAFETY: the call takes nothing.
        self.choices().cudnn.then(|| API.as_ref().map(|api| unsafe { (api.version)() }))?
    }

    /// Writes the result, or `adds` to it. It gives false if cuDNN is missing or refuses.
    pub fn convolve(&self, conv: &Convolution, adds: bool) -> Result<bool> {
        static STATES: PerGpu<State> = PerGpu::new();
        let Some((api, problem)) = API.as_ref().zip(Problem::new(conv, self.allows_tf32())) else {
            return Ok(false);
        };
        let [a, b, result] = problem.order().map(|place| address(conv.tensors[place]));
        let (a, b, result) = (a?, b?, result?);
        if (a | b | result) % 16 != 0 {
            return Ok(false);
        }
        let [one, zero] = match problem.dtype {
            DType::F64 => [&1f64, &0.].map(|factor| from_ref(factor).cast()),
            _ => [&1f32, &0.].map(|factor| from_ref(factor).cast()),
        };
        let (stream, run) = (self.cuda.cuda_stream(), api.passes[conv.pass as usize].run);
        stream.context().bind_to_thread().map_err(fault)?;
        let State { handle, plans } = &mut *STATES.lock(self);
        let create = || {
            let mut made = 0;
            // SAFETY: the output is a local, and the GPU's context is current.
            (unsafe { (api.create)(&mut made) } == 0).then_some(made)
        };
        let Some(handle) = handle.get_or_insert_with(create) else { return Ok(false) };
        // SAFETY: the lock makes the handle this thread's.
        check(unsafe { (api.set_stream)(*handle, stream.cu_stream()) })?;
        // It may copy the tensors into another layout, but must not need much more than that.
        let most = 4 * conv.tensors.map(byte_len).iter().sum::<usize>() + (256 << 20);
        let plan = plans.get(problem, |problem| Ok(problem.plan(api, *handle)))?;
        let Some(Plan { descriptors, workspace: size }) =
            plan.as_ref().filter(|plan| plan.workspace <= most)
        else {
            return Ok(false);
        };
        let [of_a, of_b, of_conv, of_result] = descriptors.each_ref().map(|made| made.0);
        // Our own kernel needs none.
        let Ok(workspace) = self.uninit(*size, DType::U8) else { return Ok(false) };
        let (space, beta) = (address(&workspace)?, if adds { one } else { zero });
        // SAFETY: the descriptors are those of the tensors, which lie on the handle's stream.
        match unsafe {
            run(
                *handle, one, of_a, a, of_b, b, of_conv, ALGORITHM, space, *size, beta, of_result,
                result,
            )
        } {
            // The kinds of "not supported".
            3000..4000 => {
                *plan = None;
                Ok(false)
            }
            status => check(status).map(|()| true),
        }
    }
}
