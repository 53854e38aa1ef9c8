//! Compiles users' kernels while the program runs, for the GPU that it has.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, LazyLock};

use candle_core::cuda::cudarc::driver::{CudaContext, CudaFunction};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use libloading::Library;
use parking_lot::{Mutex, RwLock};

use super::fault::fault;
use super::library::{open, reason};
use crate::error::{Error, Result};

/// Those of CUDA 13 and 12.
const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

type Program = *mut c_void;
type Texts = *const *const c_char;

/// Two calls that give the size of some bytes, and then those.
struct Getter(
    unsafe extern "C" fn(Program, *mut usize) -> c_int,
    unsafe extern "C" fn(Program, *mut u8) -> c_int,
);

struct Api {
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    log: Getter,
    cubin: Getter,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    _library: Library,
}

// SAFETY: the library is NVIDIA's, and the signatures are those of `nvrtc.h`.
static API: LazyLock<Result<Api, String>> = LazyLock::new(|| unsafe {
    let library = open(NAMES)?;
    let getter = |name: &str| {
        let size = library.get(&*format!("{name}Size")).map_err(reason)?;
        Ok::<_, String>(Getter(*size, *library.get(name).map_err(reason)?))
    };
    Ok(Api {
        create: *library.get("nvrtcCreateProgram").map_err(reason)?,
        compile: *library.get("nvrtcCompileProgram").map_err(reason)?,
        log: getter("nvrtcGetProgramLog")?,
        cubin: getter("nvrtcGetCUBIN")?,
        destroy: *library.get("nvrtcDestroyProgram").map_err(reason)?,
        _library: library,
    })
});

/// The kernel `entry` of a source text, on one GPU.
pub(super) fn function(
    context: &Arc<CudaContext>,
    source: &dyn Fn() -> String,
    entry: &str,
) -> Result<&'static CudaFunction> {
    static LOADED: RwLock<BTreeMap<(usize, String), &CudaFunction>> = RwLock::new(BTreeMap::new());
    // By architecture. Ranks that are threads wait for one compilation.
    static COMPILED: Mutex<BTreeMap<[String; 2], Vec<u8>>> = Mutex::new(BTreeMap::new());

    let key = (context.ordinal(), entry.to_owned());
    if let Some(function) = LOADED.read().get(&key) {
        return Ok(function);
    }
    let (major, minor) = context.compute_capability().map_err(fault)?;
    let target = [format!("sm_{major}{minor}"), entry.to_owned()];
    let mut compiled = COMPILED.lock();
    if !compiled.contains_key(&target) {
        let cubin = compile(&source(), &target[0])?;
        compiled.insert(target.clone(), cubin);
    }
    let image = Ptx::from_binary(compiled[&target].clone());
    drop(compiled);
    let function =
        context.load_module(image).and_then(|module| module.load_function(entry)).map_err(fault)?;
    Ok(LOADED.write().entry(key).or_insert_with(|| Box::leak(Box::new(function))))
}

fn compile(source: &str, architecture: &str) -> Result<Vec<u8>> {
    let failure = |reason: &str| Error::other(format!("NVRTC: {reason}"));
    let api = API.as_ref().map_err(|reason| failure(&format!("cannot be loaded ({reason})")))?;
    let home = std::env::var("CUDA_HOME").unwrap_or("/usr/local/cuda".into());
    let texts = [
        source.to_owned(),
        format!("--gpu-architecture={architecture}"),
        format!("--include-path={home}/include"),
        // Where conda keeps them.
        format!("--include-path={home}/targets/{}-linux/include", std::env::consts::ARCH),
    ];
    let texts =
        texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>().map_err(Error::other)?;
    let options = Vec::from_iter(texts[1..].iter().map(|option| option.as_ptr()));
    let mut program = null_mut();
    // SAFETY: the texts outlive the program, and each buffer has the size that was asked for.
    unsafe {
        if (api.create)(&mut program, texts[0].as_ptr(), null(), 0, null(), null()) != 0 {
            return Err(failure("cannot create a program"));
        }
        let status = (api.compile)(program, options.len() as c_int, options.as_ptr());
        let (Getter(size, get), mut len) = (if status == 0 { &api.cubin } else { &api.log }, 0);
        size(program, &mut len);
        let mut bytes = vec![0; len + 1];
        let got = get(program, bytes.as_mut_ptr());
        (api.destroy)(&mut program);
        match (status, got) {
            (0, 0) => Ok(bytes),
            _ => Err(failure(
                CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().trim(),
            )),
        }
    }
}
