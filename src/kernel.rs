//! Your own kernels: the elements of a CPU tensor as a slice, and CUDA C++ with typed arguments.
//!
//! A build without the `cuda` feature has all of this too, so a crate needs no `cfg`.

use std::ops::Deref;

use candle_core::{DType, Device, Shape, Tensor, WithDType};

use self::sealed::Parameter;
use crate::error::{Error, Result};
use crate::fingerprint::fingerprint;
use crate::local::copy::contiguous;
use crate::local::cuda::{Gpu, Grid, address};
use crate::local::device::zeros;
use crate::local::host;

const PRELUDE: &str = include_str!("../kernels/user/prelude.cuh");

/// What the compiler's messages call the code that calls the function.
const CALL: &str = "the launch";

/// Borrows the elements of a contiguous CPU tensor.
pub fn view<T: WithDType>(tensor: &Tensor) -> Result<impl Deref<Target = [T]>> {
    host::view(tensor)
}

/// A `__device__` function of CUDA C++ that returns `void`, and runs once on each of many threads.
///
/// NVRTC compiles it at its first launch with each list of [`Argument`] types, which must be exactly
/// those of its parameters. It may be a template, whose types then follow from the arguments. Its
/// source has `Span`, `thread_index()` and Rust's names of integers. An index out of a span's range fails
/// an `assert`, after which CUDA lets the process use that GPU no more.
///
/// ```
/// use shardtensor::candle::Tensor;
/// use shardtensor::kernel::{CudaKernel, Output};
///
/// const SOURCE: &str = "
///     template <class T> __device__ void scale(Span<const T> x, Span<T> y, double factor) {
///         y[thread_index()] = x[thread_index()] * factor;
///     }";
/// // SAFETY: it uses only the spans' `[]`, and each thread writes an element of its own.
/// const SCALE: CudaKernel = unsafe { CudaKernel::new(SOURCE, "scale") };
///
/// fn double(x: &Tensor) -> shardtensor::Result<Tensor> {
///     let y = Output::zeros(x.shape(), x.dtype(), x.device())?;
///     SCALE.launch(x.device(), x.elem_count(), &[x, &y, &2f64])?;
///     Ok(y.into_tensor())
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct CudaKernel {
    source: &'static str,
    name: &'static str,
}

impl CudaKernel {
    /// The function of this name in a source text.
    ///
    /// # Safety
    /// With any arguments of its types, and on any number of threads, the function reads only within its
    /// spans, and writes only within those that are not `const`. A span's `[]` checks that. Its
    /// threads do not race, also if one [`Output`] is passed twice.
    pub const unsafe fn new(source: &'static str, name: &'static str) -> Self {
        Self { source, name }
    }

    /// Enqueues the function on a GPU's stream, for each `thread_index()` below `threads`. Blocks have
    /// 128 threads, so a function whose threads cooperate takes a multiple of that.
    pub fn launch(
        &self,
        device: &Device,
        threads: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let failure =
            |reason: String| Error::other(format!("the CUDA kernel {}: {reason}", self.name));
        if self.source.contains("__global__") {
            return Err(failure("write a `__device__` function, and no `__global__` one".into()));
        }
        let gpu = Gpu::of(device).ok_or_else(|| failure("the device is no GPU".into()))?;
        let parameters = arguments.iter().enumerate().map(|(index, argument)| {
            argument.on(device).map_err(|error| failure(format!("argument {index}: {error}")))
        });
        let parameters = parameters.collect::<Result<Vec<_>>>()?;
        let types = Vec::from_iter(parameters.iter().map(|parameter| &*parameter.c_type));
        let words = Vec::from_iter(parameters.iter().flat_map(|parameter| parameter.words.clone()));
        let entry = format!("entry_{:016x}", fingerprint((self.source, self.name, &types)));
        let source = || self.with_entry(&entry, &types);
        // SAFETY: the entry's struct is made from the arguments' types, and `new` has the promise
        // for the function. Only an `Output` is not `const`, and nobody else has its tensor.
        unsafe { gpu.launch_source(&source, &entry, Grid::threads(threads), &[&threads, &words]) }
            .map_err(|error| match error.to_string() {
                log if log.starts_with(&format!("NVRTC: {CALL}")) => failure(format!(
                    "it must be a function whose parameters are exactly ({})\n{log}",
                    types.join(", ")
                )),
                error => failure(error),
            })
    }

    /// The source with a `__global__` function that unpacks a struct of 8-byte words. The cast makes
    /// the compiler refuse what it would otherwise convert.
    fn with_entry(&self, entry: &str, types: &[&str]) -> String {
        let (Self { source, name }, list) = (self, types.join(", "));
        let headers = [("__half", "cuda_fp16.h"), ("__nv_bfloat16", "cuda_bf16.h")];
        let headers = headers.iter().filter(|(name, _)| list.contains(name));
        let headers: String = headers.map(|(_, header)| format!("#include <{header}>\n")).collect();
        let prelude = PRELUDE.replace("KERNEL_NAME", name);
        let fields =
            types.iter().enumerate().map(|(at, name)| format!("alignas(8) {name} a{at}; "));
        let fields: String = fields.collect();
        let values = Vec::from_iter((0..types.len()).map(|at| format!("words.a{at}"))).join(", ");
        format!(
            "{headers}#line 1 \"Span\"\n{prelude}\n#line 1 \"{name}\"\n{source}\n#line 1 \"{CALL}\"\n\
             struct {entry}_words {{ i64 threads; {fields}}};\n\
             extern \"C\" __global__ void {entry}({entry}_words words) {{\n\
             if (thread_index() < words.threads) static_cast<void (*)({list})>({name})({values});\n}}\n"
        )
    }
}

/// A tensor that nobody else has yet, and so the only kind that a kernel may write.
#[derive(Debug)]
pub struct Output(Tensor);

impl Output {
    /// A tensor of zeros.
    pub fn zeros(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Self> {
        zeros(shape, dtype, device).map(Self)
    }

    /// What the kernels that have been launched make of it.
    pub fn into_tensor(self) -> Tensor {
        self.0
    }
}

/// What a [`CudaKernel`] takes.
///
/// | Rust | CUDA C++ |
/// |---|---|
/// | `Tensor`, of any strides | `Span<const T>` |
/// | [`Output`] | `Span<T>` |
/// | `usize` | `i64` |
/// | `f32`, `f64` | `float`, `double` |
/// | `bool`, `i32`, `i64`, `u32`, `u64` | the same |
///
/// `T` is named likewise, or is `__half` or `__nv_bfloat16`. Those two need CUDA's headers, under
/// `CUDA_HOME` or `/usr/local/cuda`.
pub trait Argument: sealed::Argument {}

impl<T: sealed::Argument> Argument for T {}

mod sealed {
    use super::{Device, Result, Tensor};

    pub struct Parameter {
        pub c_type: String,
        pub words: Vec<u64>,
        /// Kept until the launch.
        pub _tensor: Option<Tensor>,
    }

    pub trait Argument {
        fn on(&self, device: &Device) -> Result<Parameter>;
    }
}

impl sealed::Argument for Tensor {
    fn on(&self, device: &Device) -> Result<Parameter> {
        span("const ", contiguous(self)?, device)
    }
}

impl sealed::Argument for Output {
    fn on(&self, device: &Device) -> Result<Parameter> {
        span("", self.0.clone(), device)
    }
}

fn span(qualifier: &str, tensor: Tensor, device: &Device) -> Result<Parameter> {
    if !tensor.device().same_device(device) {
        return Err(Error::other("the tensor is on another device"));
    }
    let element = match tensor.dtype() {
        DType::F64 => "double",
        DType::F32 => "float",
        DType::F16 => "__half",
        DType::BF16 => "__nv_bfloat16",
        dtype if dtype.is_int() => dtype.as_str(),
        dtype => return Err(Error::other(format!("a kernel cannot take {dtype:?}"))),
    };
    let words = vec![address(&tensor)?, tensor.elem_count() as u64];
    Ok(Parameter { c_type: format!("Span<{qualifier}{element}>"), words, _tensor: Some(tensor) })
}

macro_rules! scalars {
    ($($type:ty => $c_type:literal: $word:expr),+ $(,)?) => {$(
        impl sealed::Argument for $type {
            fn on(&self, _: &Device) -> Result<Parameter> {
                let word: fn(Self) -> u64 = $word;
                Ok(Parameter { c_type: $c_type.into(), words: vec![word(*self)], _tensor: None })
            }
        }
    )+};
}
scalars! {
    bool => "bool": u64::from,
    i32 => "i32": |value| value as u64,
    i64 => "i64": |value| value as u64,
    u32 => "u32": u64::from,
    u64 => "u64": |value| value,
    usize => "i64": |value| value as u64,
    f32 => "float": |value| value.to_bits().into(),
    f64 => "double": f64::to_bits,
}
